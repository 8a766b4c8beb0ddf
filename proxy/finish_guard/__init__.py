"""finish-guard: when a call succeeds, the answer is complete.

docs/architecture.md follows one request and one token through these packages.
"""

__version__ = "0.4.0"
