"""Turns the records in `models.records` into logs, metrics, traces and summaries.

logs, formatters, log_writer    the fields of each log line, its format, and the thread that writes it
log_reader                      parses the JSON log of any release back into records
metrics                         the Prometheus metrics
tracing, spans                  the OTEL_* variables, and the OpenTelemetry spans
cardinality                     the limit on distinct label values
prices                          the cost of tokens
summary                         counts, costs and advice, by app and by error
status                          the status page
"""
