"""Schedules schema checks so that a slow one does not delay the others.

The duration of a check cannot be predicted. So it starts in a tier with a small CPU limit, and restarts in the next
tier if its worker is killed. A fast check therefore never waits for a slow one.
"""

import asyncio
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from hashlib import sha256

from finish_guard.models.errors import ErrorDetail
from finish_guard.validation.checks import SchemaCheck
from finish_guard.validation.schemas.messages import SchemaJob, SchemaResult
from finish_guard.validation.schemas.worker_pool import WorkerPool

_SHORT_TIER_SECONDS = (0.02, 0.25)  # CPU limits. The last tier has the full limit.
_MAX_WORKERS_PER_TIER = 2
_EXPECTED_SECONDS_PER_MB = 0.04
_MAX_KNOWN_SCHEMA_COUNT = 10_000

log = logging.getLogger("finish_guard")


class SchemaScheduler:
    def __init__(self, seconds: float = 2) -> None:
        """The checks of one completion may use `seconds` of CPU time, plus `seconds` per megabyte of input."""
        self._seconds = seconds
        self._workers = WorkerPool()
        # Schemas whose last check finished have separate semaphores, so many slow schemas cannot block them.
        self._known_fast_schemas: OrderedDict[int, None] = OrderedDict()
        self._semaphores: dict[tuple[int, bool], asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_MAX_WORKERS_PER_TIER)
        )

    async def find_first_violation(self, checks: Iterable[SchemaCheck], request_id: str) -> ErrorDetail | None:
        """Returns None only if every check ran and passed."""
        check_list = list(checks)
        if not check_list:
            return None
        # The worker keeps running if the client disconnects, so the task is shielded to retain its semaphore.
        result = await asyncio.shield(self._run_checks(check_list, request_id))
        if result.result == "valid":
            return None
        if result.result == "invalid":
            return check_list[result.document].build_error(result.detail)
        _log_warning("schema check failed", request_id, {check.schema for check in check_list}, why=result.detail)
        return ErrorDetail(
            "check_failed", f"the answer could not be checked against its schema or pattern: {result.detail}"
        )

    async def close(self) -> None:
        self._workers.close()

    async def _run_checks(self, checks: list[SchemaCheck], request_id: str) -> SchemaResult:
        job = _build_job(checks)
        schemas = job.schemas
        megabytes = sum(len(check.document) for check in checks) / 1e6
        max_seconds = self._seconds * (1 + megabytes + sum(map(len, schemas)) / 1e6)
        is_known_fast = all(hash(schema) in self._known_fast_schemas for schema in schemas)
        result = SchemaResult("failed", detail="the check ran out of time or memory, or its worker died")
        for tier, seconds in _select_tiers(megabytes, max_seconds):
            job.seconds = seconds
            async with self._semaphores[tier, is_known_fast]:
                try:
                    worker_result = await self._workers.run_job(job)
                except OSError as error:
                    return SchemaResult("failed", detail=f"no worker could be started ({error.strerror})")
            if worker_result and worker_result.final:
                self._mark_known_fast(schemas)
                if worker_result.ignored and not is_known_fast:
                    _log_warning(
                        "schema keywords ignored", request_id, schemas, keywords=" ".join(worker_result.ignored)
                    )
                return worker_result
            result = worker_result or result
            for schema in schemas:
                self._known_fast_schemas.pop(hash(schema), None)
        return result

    def _mark_known_fast(self, schemas: Iterable[bytes]) -> None:
        for key in map(hash, schemas):
            self._known_fast_schemas[key] = None
            self._known_fast_schemas.move_to_end(key)
            if len(self._known_fast_schemas) > _MAX_KNOWN_SCHEMA_COUNT:
                self._known_fast_schemas.popitem(last=False)


def _build_job(checks: list[SchemaCheck]) -> SchemaJob:
    """Each distinct schema is sent once. The caller sets the CPU limit."""
    schemas = list(dict.fromkeys(check.schema for check in checks))
    index_by_schema = {schema: index for index, schema in enumerate(schemas)}
    documents = [(index_by_schema[check.schema], check.document) for check in checks]
    pattern_indexes = {index_by_schema[check.schema] for check in checks if check.is_pattern}
    format_indexes = {index_by_schema[check.schema] for check in checks if check.enforces_formats}
    return SchemaJob(0, schemas, documents, pattern_indexes, format_indexes)


def _log_warning(message: str, request_id: str, schemas: Iterable[bytes], **fields: str) -> None:
    digests = " ".join(sha256(schema).hexdigest() for schema in schemas)
    log.warning(message, extra={"fields": {"request_id": request_id, "schema_sha256": digests, **fields}})


def _select_tiers(megabytes: float, max_seconds: float) -> list[tuple[int, float]]:
    """Returns the index and CPU limit of each tier to try, without those that are too short for the input size."""
    expected_seconds = megabytes * _EXPECTED_SECONDS_PER_MB
    tiers = [(tier, seconds) for tier, seconds in enumerate(_SHORT_TIER_SECONDS) if seconds >= expected_seconds]
    return [*tiers, (len(_SHORT_TIER_SECONDS), max_seconds)]
