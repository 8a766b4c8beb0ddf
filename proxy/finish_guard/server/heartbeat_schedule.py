"""Chooses how long a client may receive nothing, from the settings and from what its request says about it."""

import math
import re
from collections.abc import Mapping

from finish_guard.forwarding.downstream import HeartbeatSchedule
from finish_guard.models.headers import parse_non_negative_float
from finish_guard.settings import TimeoutSettings

# The openai and anthropic SDKs send the first of these from Python, and the second from other languages.
_TIMEOUT_HEADERS = (b"x-stainless-read-timeout", b"x-stainless-timeout")
_ANNOUNCED_TIMEOUT_FRACTION = 0.8
_MIN_SILENCE_SECONDS = 0.05
_MAX_ACTIVE_SILENCE_SECONDS = 3.5  # Below 4 s, even on a busy event loop. The default timeout of httpx is 5 s.
_MAX_ACTIVE_JSON_HEADERS_DELAY_SECONDS = 24  # Below 25 s, and well below the common `timeout=30`.
# The timeout of these libraries restarts on each read. An SDK that uses one of them sends its own name.
_PER_READ_TIMEOUT_USER_AGENT = re.compile(
    rb"python-(?:httpx\d?|requests|urllib\d?)/|(?:python/\S+ )?aiohttp/|okhttp/", re.IGNORECASE
)


def build_heartbeat_schedule(
    timeouts: TimeoutSettings, headers: Mapping[bytes, bytes], is_stream: bool
) -> HeartbeatSchedule:
    delay_setting = "hold_stream_headers" if is_stream else "hold_json_headers"
    headers_delay = getattr(timeouts, delay_setting)
    for name in _TIMEOUT_HEADERS:
        if announced_timeout := parse_non_negative_float(headers.get(name)):
            max_silence = max(announced_timeout * _ANNOUNCED_TIMEOUT_FRACTION, _MIN_SILENCE_SECONDS)
            return HeartbeatSchedule(min(headers_delay, max_silence), min(timeouts.heartbeat, max_silence))

    if is_stream:
        active_headers_delay = _MAX_ACTIVE_SILENCE_SECONDS
    elif _PER_READ_TIMEOUT_USER_AGENT.match(headers.get(b"user-agent", b"")):
        active_headers_delay = _MAX_ACTIVE_JSON_HEADERS_DELAY_SECONDS
    else:  # An early 200 would cost a later error its status, and might not restart this client's timeout.
        return HeartbeatSchedule(headers_delay, timeouts.heartbeat)

    explicit_settings = timeouts.model_fields_set
    return HeartbeatSchedule(
        headers_delay,
        timeouts.heartbeat,
        active_headers_delay=math.inf if delay_setting in explicit_settings else active_headers_delay,
        active_interval=math.inf if "heartbeat" in explicit_settings else _MAX_ACTIVE_SILENCE_SECONDS,
    )
