"""Edits a request that was written for OpenAI into one that the upstream accepts.

`table.py` lists the adaptations. The completion is always validated against the request that the client sent.
"""
