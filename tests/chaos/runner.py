"""Runs the phases: a warm-up, mixed requests, a total outage and the recovery. It then checks for leaks."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from itertools import takewhile
from time import monotonic, process_time

from tests.chaos import oracle, parsing
from tests.chaos.adaptations import ADAPTATION_NAMES
from tests.chaos.client import Client
from tests.chaos.continuations import CONTINUATION_BEHAVIORS
from tests.chaos.faults import FAULTS
from tests.chaos.lag_monitor import LagMonitor
from tests.chaos.oracle import invariants
from tests.chaos.proxy import start_chaos_proxy
from tests.chaos.rejections import REJECTION_NAMES
from tests.chaos.upstream import ChaosUpstream
from tests.chaos.workload import generate_request

_CLIENT_COUNT = 128
_REQUEST_TIMEOUT_FACTOR = 20  # It multiplies the stall timeout, because several attempts of a request can stall.
_DISRUPTION_INTERVAL_REQUESTS = 300
_MAX_WARM_UP_REQUESTS = 10_000
_MAX_PHASE_REQUESTS = 250_000
_MAX_PRINTED_VIOLATIONS = 8  # For each invariant.
_PROGRESS_INTERVAL_REQUESTS = 5000
_POOL_EXPIRY_SECONDS = 17
_LOG_FLUSH_SECONDS = 1
# Caches and label sets still grow a little after the warm-up, and malloc retains memory after large responses.
_MAX_GROWTH = {"memory blocks": 10_000, "resident MB": 40}
_REQUIRED_EVENTS = (
    *FAULTS,
    *CONTINUATION_BEHAVIORS,
    *REJECTION_NAMES,
    *(f"adapted with {name}" for name in ADAPTATION_NAMES),
    *("allowed", "partial body", "interrupted", "dead_connection", "surplus after a response", "surplus while idle"),
    *("disconnected", "failed", "passed on the first attempt", "retried", "passed at the fallback", "reloads"),
    *("retained text merged", "suspicion delivered", "finished at the anchor", "waited in the queue"),
    *("handed over", "corrected", "closed normally after an error", "failed after partial JSON"),
    *(
        f"{dialect} {outcome}"
        for dialect in ("chat", "messages", "responses")
        for outcome in ("rescued", "rescued after a search", "merged by follow_up", "failed after a partial tool call")
    ),
    *("chat merged by prefix", "chat merged by prefill", "messages merged by prefill"),
)


class ChaosRunner:
    def __init__(self, seed, tls_context, proxy_options):
        self.event_counts = Counter()
        self.violation_counts = Counter()
        self.request_count = 0
        self._seed = seed
        self._proxy_options = proxy_options
        self._stall_timeout = proxy_options.stall_timeout
        self._skips_mixed_requests = False
        self._active_requests = {}
        self._abandoned_numbers = set()  # These requests ended while an upstream request may have been in transit.
        self._early_stops = {}  # Each is a violation, unless the log names a limit for that request number.
        self._servers = [
            ChaosUpstream(name, self._find_request, self._record_violations, tls_context, self._stall_timeout)
            for name in ("primary", "fallback")
        ]
        self._proxy = None
        self._lag_monitor = LagMonitor(self._stall_timeout)
        self._pending_violations = {}  # A list for each active request, which is reported when the request ends.

    def skip_mixed_requests(self):
        """The later phases and all checks still run."""
        self._skips_mixed_requests = True

    @asynccontextmanager
    async def _start_servers_and_proxy(self):
        asyncio.get_running_loop().set_exception_handler(
            lambda _, context: self._add_violation(invariants.HARNESS_ERROR, str(context))
        )
        for server in self._servers:
            await server.start_server()
        with start_chaos_proxy(*(server.url for server in self._servers), self._proxy_options) as self._proxy:
            monitor_task = asyncio.create_task(self._lag_monitor.run())
            yield
            monitor_task.cancel()
            await asyncio.sleep(_LOG_FLUSH_SECONDS)
            self._check_log()
        for server in self._servers:
            server.stop_server()
        await asyncio.sleep(0.5)  # Lets the connections close.

    async def run_all_phases(self, request_count):
        async with self._start_servers_and_proxy():
            await self._run_mixed_phase("warm-up", min(request_count // 2, _MAX_WARM_UP_REQUESTS))
            initial_usage = await self._measure_idle_usage()
            while self.request_count < request_count:
                await self._write_to_idle_connections()
                await self._run_mixed_phase("mixed", min(request_count - self.request_count, _MAX_PHASE_REQUESTS))
                if self._skips_mixed_requests:
                    break
            print(f"{self.request_count:,} mixed requests; stopped by a limit: {dict(self._proxy.limit_counts)}")
            self._check_required_events()
            await self._run_outage(min(max(self.request_count // 8, 4 * _CLIENT_COUNT), 5000))
            await self._run_recovery()
            self._check_usage_growth(initial_usage, await self._measure_idle_usage())

    async def run_mixed_phase_only(self, request_count):
        async with self._start_servers_and_proxy():
            await self._run_mixed_phase("mixed", request_count)

    async def replay_request(self, number):
        """Restarts, dead connections, the concurrency limit and cached adaptations are not reproduced."""
        async with self._start_servers_and_proxy():
            request = generate_request(self._seed, number)
            client = Client(self._proxy.port)
            response = await self._send_and_check(client, request)
            client.close()
        print(request)
        self._proxy.print_log_lines(request.marker)
        for index, exchange in enumerate(request.exchanges, 1):
            print(f"--- request {index}\n{exchange.request_body.decode()}")
            print(f"--- response {index}: HTTP {exchange.status}\n{exchange.body.decode(errors='replace')}")
        if response:
            print(f"--- client response: HTTP {response.status} {response.headers}")
            print(response.body.decode(errors="replace"))

    async def _write_to_idle_connections(self):
        """The pool is empty after a pause, and can expire again during a stalled request."""
        for _ in range(10):
            if count := sum(server.write_to_idle_connections() for server in self._servers):
                self.event_counts["surplus while idle"] += count
                return
            await self._run_phase("filling the pool", 16)

    async def _run_mixed_phase(self, name, request_count):
        await self._run_phase(name, request_count, lambda: not self._skips_mixed_requests)

    async def _run_phase(self, name, request_count, should_continue=lambda: True, has_disruptions=True):
        first_number = self.request_count
        started_at = monotonic()
        harness_cpu_seconds = process_time()
        proxy_cpu_seconds = self._proxy.get_cpu_seconds()
        numbers = takewhile(lambda _: should_continue(), range(first_number, first_number + request_count))
        await asyncio.gather(*(self._run_client(numbers, has_disruptions) for _ in range(_CLIENT_COUNT)))
        print(
            f"{name}: {self.request_count - first_number:,} requests in {monotonic() - started_at:.1f} s;"
            f" CPU {self._proxy.get_cpu_seconds() - proxy_cpu_seconds:.1f} s in the proxy,"
            f" {process_time() - harness_cpu_seconds:.1f} s in the harness",
            flush=True,
        )

    async def _run_client(self, numbers, has_disruptions):
        client = Client(self._proxy.port)
        for number in numbers:
            self.request_count += 1
            disruption_index, offset = divmod(number, _DISRUPTION_INTERVAL_REQUESTS)
            if has_disruptions and offset == _DISRUPTION_INTERVAL_REQUESTS // 2:
                await self._inject_disruption(disruption_index)
            if number and number % _PROGRESS_INTERVAL_REQUESTS == 0:
                print(f"  {number:,} requests, {self.violation_counts.total()} violations", flush=True)
            await self._send_and_check(client, generate_request(self._seed, number))
        client.close()

    async def _inject_disruption(self, index):
        primary, fallback = self._servers
        server = fallback if index % 3 == 2 else primary
        match index % 5:
            case 0:
                self.event_counts["restarts"] += 1
                await server.restart_server()
            case 1 | 3:
                server.mark_idle_connections_dead()
            case 2:
                self._proxy.rotate_fallback_key()

    async def _send_and_check(self, client, request):
        self._active_requests[request.number] = request
        self._pending_violations[request.number] = []
        started_at = monotonic()
        request.reload_count = self._proxy.reload_count
        generations = [server.generation for server in self._servers]
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT_FACTOR * self._stall_timeout):
                response = await client.send_request(request)
        except TimeoutError:
            response = None
            self._add_violation(invariants.HANG, str(request))
        else:
            request.overlaps_restart = any(
                generation % 2 or generation != server.generation
                for generation, server in zip(generations, self._servers, strict=True)
            )
            if oracle.has_possibly_abandoned_attempt(request, response):
                self._abandoned_numbers.add(request.number)
            self._record_violations(request, oracle.check_response(request, response))
            self._count_events(request, response)
        del self._active_requests[request.number]
        violations = self._pending_violations.pop(request.number)
        if self._lag_monitor.could_have_caused_timeout(started_at):
            self.event_counts["partly checked because the harness lagged"] += 1
            self._abandoned_numbers.add(request.number)
            violations = [violation for violation in violations if violation[0] not in invariants.TIMEOUT_SENSITIVE]
        self._record_violations(request, violations)
        return response

    def _find_request(self, number):
        """An upstream request can arrive after its client request has ended."""
        if request := self._active_requests.get(number):
            return request
        request = generate_request(self._seed, number)
        if request.client_behavior != "disconnects" and number not in self._abandoned_numbers:
            self._add_violation(invariants.WRONG_REQUEST, f"{request} reached the upstream after its response")
        request.client_behavior = "disconnects"
        return request

    async def _run_outage(self, request_count):
        for server in self._servers:
            server.is_outage = True
            server.attempt_count = 0
        await self._run_phase("outage", request_count, has_disruptions=False)
        attempt_count = sum(server.attempt_count for server in self._servers)
        max_attempts = request_count * 3 // 2 + 2 * _CLIENT_COUNT  # The first requests precede the outage's detection.
        print(
            f"  {attempt_count:,} attempts; the limit is {max_attempts:,}, and retrying all makes {3 * request_count:,}"
        )
        if attempt_count > max_attempts:
            self._add_violation(invariants.RETRY_AMPLIFICATION, f"{attempt_count} attempts")

    async def _run_recovery(self):
        """The primary recovers before the fallback. After that, the retry throttle must stop denying retries."""
        for server in self._servers:
            server.is_outage = False
            await asyncio.sleep(1)  # Lets `retry.skip_for` expire.
            await self._run_phase(f"{server.name} recovered", 2 * _CLIENT_COUNT, has_disruptions=False)
        await asyncio.sleep(_LOG_FLUSH_SECONDS)
        initial_count = self._proxy.limit_counts["outage"]
        await self._run_phase("after the outage", 2 * _CLIENT_COUNT, has_disruptions=False)
        await asyncio.sleep(_LOG_FLUSH_SECONDS)
        denied_count = self._proxy.limit_counts["outage"] - initial_count
        if denied_count > _CLIENT_COUNT // 10:
            self._add_violation(invariants.THROTTLE_NOT_RESET, f"{denied_count} requests were not retried")

    async def _measure_idle_usage(self):
        """Returns the proxy's resource usage after its idle connections have expired."""
        deadline = monotonic() + 2 * self._stall_timeout
        while (nonzero_gauges := self._get_nonzero_gauges()) and monotonic() < deadline:
            await asyncio.sleep(0.2)
        if nonzero_gauges:
            self._add_violation(invariants.RESOURCE_LEAK, str(nonzero_gauges))
        await asyncio.sleep(_POOL_EXPIRY_SECONDS)
        usage = self._proxy.get_resource_usage()
        for name in ("permits", "queue entries"):
            if usage[name]:
                self._add_violation(invariants.PERMIT_LEAK, f"{usage[name]} {name} remain while no request is active")
        return usage

    def _get_nonzero_gauges(self):
        gauges = self._proxy.get_gauges()
        gauges |= {f"{server.name} responses": len(server.active_attempts) for server in self._servers}
        return {name: value for name, value in gauges.items() if value}

    def _check_usage_growth(self, initial_usage, final_usage):
        for name in initial_usage:
            print(f"{name}: {initial_usage[name]:,} after the warm-up, {final_usage[name]:,} at the end")
            if final_usage[name] > initial_usage[name] + _MAX_GROWTH.get(name, 0):
                self._add_violation(invariants.RESOURCE_LEAK, name)

    def _check_required_events(self):
        self.event_counts["reloads"] = self._proxy.reload_count
        self.event_counts["waited in the queue"] = self._proxy.queued_request_count
        for event in _REQUIRED_EVENTS:
            if not self.event_counts[event]:
                self._add_violation(invariants.NOT_COVERED, event)

    def _check_log(self):
        proxy = self._proxy
        for line in proxy.unexpected_log_lines:
            self._add_violation(invariants.WRONG_LOG, line)
        min_line_count = self.request_count - self.event_counts["disconnected"]
        if proxy.log_line_count < min_line_count or proxy.reload_count < proxy.requested_reload_count:
            description = f"it has only {proxy.log_line_count} lines and {proxy.reload_count} reloads"
            self._add_violation(invariants.WRONG_LOG, description)
        for number in self._early_stops.keys() - proxy.limited_request_numbers:
            self._add_violation(invariants.STOPPED_EARLY, self._early_stops[number])

    def _count_events(self, request, response):
        counts = self.event_counts
        for exchange in request.exchanges:
            counts[exchange.fault_name] += 1
            counts["partial body"] += exchange.is_partial
            counts["interrupted"] += exchange.is_interrupted
            counts["surplus after a response"] += exchange.has_trailing_bytes
            if exchange.continuation_behavior:
                counts[exchange.continuation_behavior] += 1
        counts.update(_iter_outcomes(request, response))

    def _record_violations(self, request, violations):
        if request.number in self._pending_violations:
            self._pending_violations[request.number] += violations
            return
        for invariant, description in violations:
            if invariant == invariants.STOPPED_EARLY:
                self._early_stops[request.number] = f"{request}: {description}"
            else:
                self._add_violation(invariant, f"{request}: {description}")
                if self.violation_counts[invariant] <= _MAX_PRINTED_VIOLATIONS:
                    # A replay cannot reproduce a violation that depends on timing, but the log shows its cause.
                    asyncio.get_running_loop().call_later(
                        _LOG_FLUSH_SECONDS, self._proxy.print_log_lines, request.marker
                    )

    def _add_violation(self, invariant, description):
        self.violation_counts[invariant] += 1
        if self.violation_counts[invariant] <= _MAX_PRINTED_VIOLATIONS:
            print(f"  {invariant}: {description}", flush=True)


def _iter_outcomes(request, response):
    if response.client_disconnected:
        yield "disconnected"
    elif request.attempts and oracle.is_success(response):
        yield from _iter_success_outcomes(request, response)
    else:
        yield "failed"
        if response.status == 429:
            yield "failed with a 429"
        elif response.status == 200 and request.stream:
            yield from _iter_stream_failure_outcomes(request, response)


def _iter_stream_failure_outcomes(request, response):
    events = parsing.split_error(response.body)[0]
    if response.is_complete:
        yield "closed normally after an error"
    if b"get_weather" in events and b'"call_0_' in events:
        yield f"{request.dialect} failed after a partial tool call"
    if request.json_mode and b"city" in events:
        yield "failed after partial JSON"


def _iter_success_outcomes(request, response):
    *earlier_attempts, last = request.attempts
    yield from (f"adapted with {name}" for name in last.adaptations)
    if last.server == "fallback":
        yield "passed at the fallback"
    if last.can_pass and last.retained_text:
        yield "retained text merged"
    if last.violation == "suspicion":
        yield "suspicion delivered"
    if last.continuation_mode in ("prefix", "prefill") and earlier_attempts[-1].text == last.complete_text:
        yield "finished at the anchor"
    if not last.can_pass:
        yield "handed over"
    elif last.is_corrected:
        yield "corrected"
    elif last.continuation_mode:
        yield f"{request.dialect} merged by {last.continuation_mode}"
    elif oracle.is_merged(response):
        has_web_search = any(attempt.has_web_search for attempt in earlier_attempts)
        yield f"{request.dialect} rescued after a search" if has_web_search else f"{request.dialect} rescued"
    else:
        yield "retried" if earlier_attempts else "passed on the first attempt"
