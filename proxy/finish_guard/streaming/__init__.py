"""Decodes and buffers server-sent events, and decides which bytes are sent before validation. It has no I/O."""
