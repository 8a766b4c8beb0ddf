"""Tunes glibc's allocator for the current load. It has no effect on C libraries that lack these functions."""

import ctypes

_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", lambda _: 0)
_mallopt = getattr(_libc, "mallopt", lambda *_: 0)
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3

_KIB = 1024
_MIB = 1024 * 1024
_HIGH_CONCURRENCY_THRESHOLD = 256  # Concurrent requests.

# Freed memory is retained until the next `trim_heap`, so a large prompt causes no page faults.
_LOW_LATENCY_OPTIONS = {_M_TRIM_THRESHOLD: 32 * _MIB, _M_TOP_PAD: 128 * _KIB, _M_MMAP_THRESHOLD: _MIB}
# Each TLS connection has several buffers of 16 KB or more. With mmap, only their written pages are resident.
_LOW_MEMORY_OPTIONS = {_M_TRIM_THRESHOLD: 16 * _KIB, _M_TOP_PAD: 0, _M_MMAP_THRESHOLD: 16 * _KIB}


def tune_allocator(request_count: int) -> None:
    options = _LOW_MEMORY_OPTIONS if request_count >= _HIGH_CONCURRENCY_THRESHOLD else _LOW_LATENCY_OPTIONS
    for option, value in options.items():
        _mallopt(option, value)


def trim_heap() -> None:
    """Returns freed memory to the operating system, which glibc would otherwise retain."""
    _malloc_trim(0)
