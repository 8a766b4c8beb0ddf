"""Validates a completion against its request, and returns the verdict. Only `schemas` has I/O."""
