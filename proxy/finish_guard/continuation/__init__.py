"""Continues an incomplete completion, and merges the attempts into one response."""
