"""The processes that validate documents: a fork server, and the workers that it forks."""

import gc
import os
import re
import resource
import signal
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from jsonschema_rs import Draft202012Validator, FancyRegexOptions, ValidationError, ValidationErrorKind, Validator
from msgspec import json, msgpack

from finish_guard.models.json_decode import ParseError, decode_request
from finish_guard.validation.schemas.formats import FORMAT_CHECKS
from finish_guard.validation.schemas.messages import SchemaJob, SchemaResult
from finish_guard.validation.schemas.normalization import NormalizedSchema
from finish_guard.validation.schemas.patterns import RegexFlavor

_MAX_MEMORY_BYTES = 1024**3
_MAX_SMALL_SCHEMA_BYTES = 64 * 1024
_REGEX_OPTIONS = FancyRegexOptions(backtrack_limit=10_000_000)  # A search uses one backtracking step per character.
_ANY_JSON: json.Decoder[Any] = json.Decoder()
_JOB = msgpack.Decoder(SchemaJob)


class _CompiledSchema:
    """A compiled schema. Its regex flavor is unknown, so a document is valid if it matches in either flavor."""

    def __init__(self, text: bytes, enforces_formats: bool = False) -> None:
        self._enforces_formats = enforces_formats
        self._source = decode_request(_ANY_JSON, text)
        self.normalized = NormalizedSchema(self._source, RegexFlavor.JAVASCRIPT)
        self._javascript_validator = _compile_schema(self.normalized, enforces_formats)

    @cached_property
    def _python_validator(self) -> Validator:
        python_schema = NormalizedSchema(self._source, RegexFlavor.PYTHON)
        return (
            self._javascript_validator
            if python_schema.schema == self.normalized.schema
            else _compile_schema(python_schema, self._enforces_formats)
        )

    def is_valid(self, value: Any) -> bool:
        return self._javascript_validator.is_valid(value) or self._python_validator.is_valid(value)

    def locate_violation(self, value: Any, document_index: int) -> SchemaResult:
        try:
            self._python_validator.validate(value)
        except ValidationError as error:
            if isinstance(error.kind, ValidationErrorKind.BacktrackLimitExceeded):
                return SchemaResult("failed", document_index, "a pattern backtracks too much")
            return SchemaResult("invalid", document_index, self.normalized.get_source_pointer(error.schema_path))
        except ValueError:
            pass  # The invalid value is nested too deeply for the library to report it.
        return SchemaResult("invalid", document_index)


def _compile_schema(normalized: NormalizedSchema, enforces_formats: bool) -> Validator:
    # A normalized schema has no external references. `offline` guarantees that none is fetched or read from disk.
    return Draft202012Validator(
        normalized.schema,
        offline=True,
        formats=FORMAT_CHECKS,
        validate_formats=enforces_formats,
        pattern_options=_REGEX_OPTIONS,
    )


_get_small_schema = lru_cache(maxsize=256)(_CompiledSchema)
_get_large_schema = lru_cache(maxsize=4)(_CompiledSchema)


def run_job(job: SchemaJob) -> Iterator[SchemaResult]:
    ignored: set[str] = set()
    for document_index, (index, document) in enumerate(job.documents):
        text = job.schemas[index]
        if index in job.pattern_indexes:
            if re.search(text.decode(), document.decode()):
                continue
            yield SchemaResult("invalid", document_index)
            return
        get_schema = _get_small_schema if len(text) <= _MAX_SMALL_SCHEMA_BYTES else _get_large_schema
        try:
            schema = get_schema(text, index in job.format_indexes)
        except ValueError:
            yield SchemaResult("failed", document_index, "the schema is nested too deeply or cannot be compiled")
            return
        ignored |= schema.normalized.ignored_keywords
        try:
            value = decode_request(_ANY_JSON, document)
            if schema.is_valid(value):
                continue
        except ValueError as error:
            if isinstance(error, ParseError) and "nested too deeply" not in str(error):
                yield SchemaResult("invalid", document_index)  # Invalid JSON matches no schema.
            else:
                yield SchemaResult("failed", document_index, "the answer is nested too deeply")
            return
        yield SchemaResult("invalid", document_index, final=False)
        result = schema.locate_violation(value, document_index)
        result.ignored = sorted(ignored)
        yield result
        return
    yield SchemaResult("valid", ignored=sorted(ignored))


def _serve_jobs(proxy: socket.socket) -> None:
    jobs = proxy.makefile("rb")
    while length := jobs.readline():
        job = _JOB.decode(jobs.read(int(length)))
        # SIGPROF kills the worker even in native code. The timer counts CPU time, so machine load fails no check.
        signal.setitimer(signal.ITIMER_PROF, job.seconds)
        for result in run_job(job):
            if result.final:
                signal.setitimer(signal.ITIMER_PROF, 0)
            proxy.sendall(json.encode(result) + b"\n")


def main() -> None:
    os.nice(10)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A core dump would write completion text to disk.
    with suppress(ValueError, OSError):
        # macOS does not enforce RLIMIT_DATA.
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps exited workers.
    _CompiledSchema(rb'{"pattern": "\\w"}').is_valid("")  # Initializes the library once, before the workers are forked.
    gc.freeze()  # Otherwise a worker's first garbage collection would copy all shared pages.
    control = socket.socket(fileno=0)
    while sockets := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=sockets[0]) as proxy:
            if os.fork() == 0:
                control.close()
                try:
                    _serve_jobs(proxy)
                finally:
                    os._exit(0)


if __name__ == "__main__":
    main()
