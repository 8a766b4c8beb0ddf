"""Detects an idle timeout in front of the proxy, from non-streaming requests that disconnect at a constant time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from finish_guard.observability.status.activity import Disconnect
from finish_guard.observability.status.scope import (
    MAX_ALARM_AGE_SECONDS,
    MIN_ALARM_REQUESTS,
    Notice,
    StatusScope,
    format_source,
)
from finish_guard.observability.status.waiting import get_silence_seconds
from finish_guard.observability.summary.advice import Recommendation
from finish_guard.observability.summary.changes import Snippet
from finish_guard.observability.summary.formatting import format_duration, format_quantity
from finish_guard.settings import TimeoutSettings

_MAX_DEVIATION_SECONDS = 0.25  # From a whole number of seconds, in which timeouts are configured.
_HEADERS_DELAY_FRACTION = 0.8  # The recommended `hold_json_headers`, as a fraction of the detected timeout.
# Setting `hold_json_headers` turns off the earlier 200 for plain HTTP clients, so the value must also suit those.
_MAX_HEADERS_DELAY_SECONDS = 24


@dataclass(frozen=True)
class IdleTimeoutAlarm:
    timeout_seconds: int
    disconnects: Sequence[Disconnect]  # The oldest is first.
    is_upstream_active: bool  # If False, a silent upstream may be the reason why the timeout expires.

    @property
    def has_gateway(self) -> bool:
        return any(disconnect.has_gateway for disconnect in self.disconnects)


def find_idle_timeout_alarm(scope: StatusScope, timeouts: TimeoutSettings) -> IdleTimeoutAlarm | None:
    groups = defaultdict[int, list[Disconnect]](list)
    for disconnect in scope.activity.disconnects:
        seconds = round(disconnect.request_seconds)
        is_whole_second = abs(disconnect.request_seconds - seconds) <= _MAX_DEVIATION_SECONDS
        is_preventable = 0 < seconds <= timeouts.hold_json_headers
        if is_whole_second and is_preventable and disconnect.timestamp >= scope.window_start:
            groups[seconds].append(disconnect)
    seconds, disconnects = max(groups.items(), key=lambda item: len(item[1]), default=(0, []))
    if len(disconnects) < MIN_ALARM_REQUESTS:
        return None
    first_started_at = disconnects[-MIN_ALARM_REQUESTS].timestamp - seconds
    alarm = IdleTimeoutAlarm(seconds, disconnects, get_silence_seconds(scope) < scope.now - first_started_at)
    if alarm.has_gateway:
        return alarm
    # Simultaneous disconnects are more likely to mean that the app was stopped.
    is_simultaneous = disconnects[-1].timestamp - disconnects[0].timestamp <= _MAX_DEVIATION_SECONDS
    return alarm if alarm.is_upstream_active and not is_simultaneous else None


def build_idle_timeout_notice(alarm: IdleTimeoutAlarm, timeouts: TimeoutSettings, now: float) -> Notice:
    seconds = alarm.timeout_seconds
    age_seconds = now - alarm.disconnects[-1].timestamp
    is_current = age_seconds < MAX_ALARM_AGE_SECONDS
    subject = "A gateway’s timeout" if alarm.has_gateway else "A timeout in a gateway or in the app"
    source = format_source(disconnect.app for disconnect in alarm.disconnects)
    title = f"{subject} {'is' if is_current else 'was'} closing requests{source} after {seconds} s"
    detail = (
        f"{format_quantity(len(alarm.disconnects), 'non-streaming request')} were each disconnected after {seconds} s,"
        f" before this proxy had sent a byte. The last was {format_duration(age_seconds)} ago."
    )
    delay = min(seconds * _HEADERS_DELAY_FRACTION, _MAX_HEADERS_DELAY_SECONDS)
    toml = f"[timeouts]\nhold_json_headers = {delay:g}"
    if timeouts.heartbeat > delay:
        toml += f"\nheartbeat = {delay:g}"
    recommendation = Recommendation(
        f"Raise that timeout, or set hold_json_headers so that this proxy sends the headers after {delay:g} s"
        " and then keeps the connection active. An error after that time arrives with status 200.",
        snippets=(Snippet("settings", toml),),
    )
    return Notice("alarm" if is_current else "past", title, detail, [recommendation])
