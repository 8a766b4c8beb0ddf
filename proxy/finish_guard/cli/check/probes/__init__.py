"""The probes of a live check, one subject per module. Each sends requests and records the results in the report."""
