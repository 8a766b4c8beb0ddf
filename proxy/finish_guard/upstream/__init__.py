"""Upstream hosts, their selection and the HTTP transport, whose exceptions are converted to values."""
