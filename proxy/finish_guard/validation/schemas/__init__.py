"""Validates documents against JSON Schemas. Schemas come from clients, so they run in killable processes.

In the proxy, `scheduler` queues the checks and `worker_pool` manages the processes, which exchange `messages`. In a
process, `worker` validates against the output of `normalization`, which uses `references` and `patterns`.
"""
