"""Aggregates request records and derives advice from them. The status page, `run` and `report` only render the result.

outcomes        classifies one request by its outcome and its error
counts          counts requests and tokens in bounded memory
usage_report    groups and prices those counts
changes         lists the changes that a client or an operator could make
advice          ranks those changes by their estimated savings
descriptions    has a plain sentence for each outcome, cause and stop reason
formatting      formats numbers, costs and durations
"""
