"""Python loads this module into the proxy's process. On SIGUSR1 it prints counts that other processes cannot read.

The proxy's classes are imported inside the functions, because each child process also loads this module.
"""

import gc
import signal
import sys


def _find_instances(instance_type):
    instances = [candidate for candidate in gc.get_objects() if type(candidate) is instance_type]
    if not instances:
        raise LookupError(f"the proxy has no instance of {instance_type.__name__}")
    return instances


def _count_permits_and_queue_entries():
    from finish_guard.upstream.concurrency import ConcurrencyLimiter

    limiters = _find_instances(ConcurrencyLimiter)
    # A permit that is released twice must not cancel out one that leaks.
    return sum(abs(limiter.in_flight) for limiter in limiters), sum(limiter.queue_depth for limiter in limiters)


def _clear_bounded_caches():
    """These caches take up to 30,000 requests to fill, and would hide a leak until then."""
    from finish_guard.adaptation.cache import AdaptationCache
    from finish_guard.observability.status.history import RequestHistory
    from finish_guard.upstream.concurrency import ConcurrencyLimiters

    for cache in (*_find_instances(RequestHistory), *_find_instances(AdaptationCache)):
        cache.__init__()
    for limiters in _find_instances(ConcurrencyLimiters):
        limiters._limiters.clear()


def _print_counts():
    gc.unfreeze()
    try:
        limiter_counts = _count_permits_and_queue_entries()
        _clear_bounded_caches()
    except Exception as error:
        print(f"probe failed: {error!r}", flush=True)
        raise
    gc.collect()
    gc.freeze()
    print(len(sys.modules["asyncio"].all_tasks()), sys.getallocatedblocks(), *limiter_counts, flush=True)


signal.signal(signal.SIGUSR1, lambda *_: sys.modules["asyncio"].get_running_loop().call_soon_threadsafe(_print_counts))
