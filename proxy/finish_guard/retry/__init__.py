"""Decides what follows a failed attempt: another attempt, a handover or an error. This package has no I/O."""
