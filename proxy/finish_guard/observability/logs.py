"""Logs one line for each request, and one for each attempt that was followed by another attempt.

The JSON lines are a stored format, which log_reader.py parses: fields may be added, but never renamed or redefined.
"""

import logging
import os
import re
import traceback
from collections.abc import Callable
from datetime import UTC, datetime

from finish_guard.models.records import AttemptRecord, RequestRecord
from finish_guard.observability.formatters import LogLine, TextFormatter, format_json
from finish_guard.observability.log_writer import BackgroundLogWriter

_MAX_FRAMES = 40
_MAX_EXCEPTION_CAUSES = 5


class AccessLogSink:
    def __init__(self, descriptor: int, use_text_format: bool) -> None:
        self._format_line: Callable[[LogLine], bytes] = format_json
        if use_text_format:
            self._format_line = TextFormatter(use_color=os.isatty(descriptor) and not os.environ.get("NO_COLOR"))
        self._writer = BackgroundLogWriter(descriptor, self._format_dropped_notice)

    def on_attempt_end(self, request: RequestRecord, attempt: AttemptRecord) -> None:
        if not attempt.next_step:
            return  # The request's line has the fields of the last attempt.
        line = _build_line("warning", "attempt", request.get_attempt_verdict(attempt), request)
        line["cause"] = attempt.cause
        line["next_step"] = attempt.next_step
        line["joined"] = attempt.joined
        line["carries_on"] = attempt.is_continuation
        _add_attempt_fields(line, attempt)
        self.write_line(line)

    def on_request_end(self, request: RequestRecord) -> None:
        line = _build_line("info" if request.is_success else "warning", "request", request.verdict, request)
        line["status"] = request.status
        line["seconds"] = _round_seconds(request.seconds)
        line["gave_up"] = request.gave_up
        line["enforced"] = request.enforced
        line["profiles"] = ",".join(request.profiles)
        line["would_have"] = request.would_have
        line["would_step"] = request.would_step
        line["recovery"] = ",".join(request.recoveries) or None
        line["discarded_tokens"] = request.discarded_tokens
        line["adaptations"] = ",".join(request.adaptations) or None
        line["client_retry_count"] = request.client_retry_count
        line["queue_seconds"] = _round_seconds(request.queue_seconds)
        line["rate_limit_count"] = request.rate_limit_count
        line["disconnect_phase"] = request.disconnect_phase
        if deciding_attempt := request.deciding_attempt:
            last_attempt = request.attempts[-1]
            line["cause"] = deciding_attempt.cause
            _add_attempt_fields(line, last_attempt)
            if last_attempt.number > 1 or request.handed_over:  # Otherwise these equal `verdict` and `cause`.
                line["attempt_verdict"] = request.get_attempt_verdict(last_attempt)
                line["attempt_cause"] = last_attempt.cause
                line["carries_on"] = last_attempt.is_continuation
                line["handed_over"] = request.handed_over.number if request.handed_over else None
        self.write_line(line)

    def write_line(self, line: LogLine) -> None:
        self._writer.enqueue_line(self._format_line(line))

    def close(self) -> None:
        self._writer.close()

    def _format_dropped_notice(self, line_count: int) -> bytes:
        notice = {"time": datetime.now(UTC), "level": "warning", "event": "lines dropped", "lines": line_count}
        return self._format_line(notice)


def _build_line(level: str, event: str, verdict: str, request: RequestRecord) -> LogLine:
    return {
        "time": datetime.now(UTC),
        "level": level,
        "event": event,
        "verdict": verdict,
        "request_id": request.request_id,
        "client": request.client,
        "dialect": request.dialect,
        "model": request.model,
        "stream": request.stream,
        "json": request.json,
        "tools": request.tools,
    }


def _add_attempt_fields(line: LogLine, attempt: AttemptRecord) -> None:
    usage = attempt.token_usage
    line["attempt"] = attempt.number
    line["upstream"] = attempt.upstream
    line["upstream_status"] = attempt.upstream_status
    line["transport_error"] = attempt.transport_error
    line["finish_reason"] = attempt.finish_reason
    line["response_id"] = attempt.response_id
    line["response_model"] = attempt.response_model
    line["ds_trace_id"] = attempt.ds_trace_id
    line["upstream_request_id"] = attempt.upstream_request_id
    line["system_fingerprint"] = attempt.system_fingerprint
    line["attempt_seconds"] = _round_seconds(attempt.seconds)
    line["first_output_seconds"] = attempt.first_output_seconds and _round_seconds(attempt.first_output_seconds)
    line["prompt_tokens"] = usage.prompt
    line["completion_tokens"] = usage.completion
    line["reasoning_tokens"] = usage.reasoning
    line["cache_hit_tokens"] = usage.cache_hit
    line["cache_miss_tokens"] = usage.cache_miss


def _round_seconds(seconds: float) -> float:
    return round(seconds * 10_000) / 10_000  # round(seconds, 4) is slower, because it converts to a decimal string.


class RedactingLogHandler(logging.Handler):
    """Writes `logging` records to the access log, without any text that could quote a request.

    An exception is reduced to its type and its stack frames. A message keeps its prefix and its numeric arguments.
    """

    def __init__(self, access_log: AccessLogSink) -> None:
        super().__init__(logging.WARNING)
        self._access_log = access_log

    def emit(self, record: logging.LogRecord) -> None:
        exception = record.exc_info[1] if record.exc_info else None
        if _is_expected_error(str(record.msg), exception):
            return
        line: LogLine = {
            "time": datetime.now(UTC),
            "level": record.levelname.lower(),
            "event": _redact_message(record),
            "logger": record.name,
            **getattr(record, "fields", {}),
        }
        if record.exc_info and exception:
            line["exception"] = type(exception).__name__
            line["caused_by"] = _get_cause_names(exception) or None
            line["frames"] = [
                f"{frame.f_globals.get('__name__')}:{line_number} {frame.f_code.co_name}"
                for frame, line_number in traceback.walk_tb(record.exc_info[2])
            ][-_MAX_FRAMES:]
        self._access_log.write_line(line)


def _is_expected_error(message: str, exception: BaseException | None) -> bool:
    """Whether a library logged a connection failure that the request's own log line already reports."""
    # uvicorn logs this when the proxy deliberately aborts a failed stream.
    if message == "ASGI callable returned without completing response.":
        return True
    # uvloop logs the next two when a connection closes during or just after its TLS handshake.
    if message.startswith("Future exception was never retrieved"):
        return isinstance(exception, ConnectionError)
    return message.startswith("Fatal error on SSL protocol") and str(exception).endswith("the handler is closed")


def _redact_message(record: logging.LogRecord) -> str:
    if not isinstance(record.msg, str):
        return type(record.msg).__name__
    arguments = iter(record.args if isinstance(record.args, tuple) else ())

    def format_next_argument(_: re.Match[str]) -> str:
        argument = next(arguments, None)
        return f"{argument:g}" if isinstance(argument, int | float) else "..."

    prefix = re.split(r"""[\n(<{\['"]""", record.msg)[0].strip()  # asyncio appends the repr of callback arguments.
    return re.sub(r"%[\d.]*[a-z]", format_next_argument, prefix)


def _get_cause_names(exception: BaseException) -> list[str]:
    names: list[str] = []
    cause = exception.__cause__ or exception.__context__
    while cause and len(names) < _MAX_EXCEPTION_CAUSES:
        names.append(type(cause).__name__)
        cause = cause.__cause__ or cause.__context__
    return names
