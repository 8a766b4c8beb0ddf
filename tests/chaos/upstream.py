"""A minimal HTTP server that sends each response in randomly split packets, and that corrupts its connections."""

import asyncio
import gzip
import json
import re
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from random import Random
from time import monotonic

from finish_guard.simulator.recorded_request import RecordedRequest
from tests.chaos import faults, oracle, rejections
from tests.chaos.appended_messages import parse_appended_messages
from tests.chaos.contract import HOLD_SECONDS, PREAMBLE_SECONDS
from tests.chaos.oracle import timing
from tests.chaos.oracle.invariants import WRONG_REQUEST
from tests.chaos.workload import Attempt

_KEEP_ALIVE_INTERVAL_SECONDS = 0.1
_RESTART_SECONDS = 0.05
# The fractions of streams with tools or JSON that pause for longer than the proxy buffers them.
_VALID_STREAM_PAUSE_RATE = 0.05
_INVALID_STREAM_PAUSE_RATE = 0.5
_SURPLUS_RATE = 0.01
_MAX_PACKET_BYTES = 8000
_SURPLUS_BODY = b'{"choices":[{"index":0,"message":{"content":"caller-999999999-"},"finish_reason":"stop"}]}'
_SURPLUS_RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(_SURPLUS_BODY), _SURPLUS_BODY)


class ChaosUpstream:
    def __init__(self, name, find_request, record_violations, tls_context, stall_timeout):
        self.name = name
        self.is_outage = False
        self.attempt_count = 0
        self.active_attempts = {}  # The keys are connections.
        self.generation = 0  # It is odd during a restart.
        self._find_request = find_request
        self._record_violations = record_violations
        self._connections = set()
        self._in_flight_by_limit = Counter()
        self._server = None
        self._tls_context = tls_context
        self._stall_timeout = stall_timeout
        # This socket is bound but never listens, so that no other program gets the port during a restart.
        self._reserved_socket = socket.socket()
        self._reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        self._reserved_socket.bind(("127.0.0.1", 0))
        self.url = "{}://{}:{}".format("https" if tls_context else "http", *self._reserved_socket.getsockname())

    async def start_server(self):
        address = self._reserved_socket.getsockname()
        self._server = await asyncio.start_server(
            self._handle_connection, *address, ssl=self._tls_context, reuse_port=True, backlog=4096
        )

    def stop_server(self):
        self._server.close()
        for connection in self._connections:
            if attempt := self.active_attempts.get(connection):
                attempt.is_interrupted = True
                connection.writer.transport.abort()
            else:
                connection.writer.close()  # Under TLS, the end of a finished response may still be in a buffer.

    async def restart_server(self):
        for _ in range(100):  # Waits briefly for a response to interrupt.
            if not self.active_attempts:
                await asyncio.sleep(0.005)
        self.generation += 1
        self.stop_server()
        await asyncio.sleep(_RESTART_SECONDS)
        await self.start_server()
        self.generation += 1

    def mark_idle_connections_dead(self):
        """Simulates a firewall that drops idle connections: each one fails only when the proxy uses it."""
        for connection in self._get_idle_connections():
            connection.is_dead = True

    def write_to_idle_connections(self):
        """Call it only while no request is active, because these bytes would look like that request's response."""
        connections = self._get_idle_connections()
        for connection in connections:
            connection.has_surplus = True
            connection.writer.write(_SURPLUS_RESPONSE)
        return len(connections)

    def _get_idle_connections(self):
        return [
            connection
            for connection in self._connections
            if connection.was_used and connection not in self.active_attempts and not connection.writer.is_closing()
        ]

    async def _handle_connection(self, reader, writer):
        connection = _Connection(reader, writer)
        generation = self.generation
        self._connections.add(connection)
        try:
            with suppress(OSError, asyncio.IncompleteReadError):
                while generation % 2 == 0:
                    upstream_request = await _read_request(reader)
                    if generation != self.generation:  # A restart discards a request that has no response yet.
                        break
                    await self._handle_request(upstream_request, connection)
        finally:
            self._connections.remove(connection)
            writer.close()

    async def _handle_request(self, upstream_request, connection):
        request = self._find_request(int(re.search(rb"caller-(\d+)-", upstream_request.body)[1]))
        appended = parse_appended_messages(request, self.name, upstream_request)
        violations = oracle.check_request(request, self.name, upstream_request, appended, connection.has_surplus)
        self._record_violations(request, violations)
        if connection.is_dead:
            attempt = Attempt(self.name, "dead_connection", {"incomplete_response", "upstream_unreachable"})
            self._record_attempt(request, _attach_request(attempt, upstream_request, appended))
            connection.writer.transport.abort()
            raise ConnectionAbortedError

        limit_key = request.account if self.name == "primary" else request.shares_account
        validation_error = self._validate_request(request, upstream_request, appended.base)
        in_flight = self._in_flight_by_limit[limit_key]
        if rejection := rejections.select_rejection(request, self.name, validation_error, in_flight):
            response = rejection.response
            attempt = Attempt(self.name, rejection.name, set(), status=response.status, body=b"".join(response.chunks))
            attempt.retry_after = rejection.retry_after
            request.rejections.append(_attach_request(attempt, upstream_request, appended))
            # Rejections depend on other requests, so they must not advance the generator that selects the faults.
            await self._send_response(request, response, attempt, connection, Random(request.number))
            return

        response, attempt = faults.generate_attempt(
            request, self.name, upstream_request, appended, self.is_outage, self._stall_timeout
        )
        self._record_attempt(request, _attach_request(attempt, upstream_request, appended))
        self._in_flight_by_limit[limit_key] += 1
        try:
            await self._send_response(request, response, attempt, connection, request.upstream_rng)
        finally:
            self._in_flight_by_limit[limit_key] -= 1

    def _record_attempt(self, request, attempt):
        self.attempt_count += 1
        request.attempts.append(attempt)

    def _validate_request(self, request, upstream_request, base):
        """Returns the validation error, and records a violation if a change by the proxy caused it."""
        error = rejections.find_validation_error(self.name, upstream_request)
        if error:
            base_request = replace(upstream_request, body=json.dumps(base.json).encode())
            if not rejections.find_validation_error(self.name, base_request):
                self._record_violations(request, [(WRONG_REQUEST, error)])
        return error

    async def _send_response(self, request, response, attempt, connection, rng):
        self.active_attempts[connection] = attempt
        connection.was_used = True
        try:
            sender = _ResponseSender(request, response, attempt, connection, rng)
            if attempt.fault_name == "queued_until_heartbeat":
                self._record_violations(request, await sender.wait_for_client_heartbeat(self._stall_timeout))
            await sender.send_body()
        finally:
            del self.active_attempts[connection]


def _attach_request(attempt, upstream_request, appended):
    attempt.request_body = upstream_request.body
    attempt.adaptations = appended.base.names
    attempt.received_at = monotonic()
    return attempt


class _Connection:
    def __init__(self, reader, writer):
        self.writer = writer
        self.was_used = False
        self.is_dead = False
        self.has_surplus = False
        self._reader = reader
        writer.transport.set_write_buffer_limits(0)  # Then `send` returns only when the kernel has the data.

    async def send(self, data, delay_after=0):
        self._require_open()
        self.writer.write(data)
        if self.writer.transport.get_write_buffer_size():
            await self.writer.drain()
            self._require_open()
        if delay_after:
            await asyncio.sleep(delay_after)

    def _require_open(self):
        if self.writer.is_closing() or self._reader.at_eof():
            raise ConnectionResetError


async def _read_request(reader):
    request_line, *header_lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
    headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in header_lines)}
    method, path, _ = request_line.split()
    return RecordedRequest(method, path, headers, await reader.readexactly(int(headers["content-length"])))


class _ResponseSender:
    def __init__(self, request, response, attempt, connection, rng):
        self._request = request
        self._response = response
        self._attempt = attempt
        self._connection = connection
        self._rng = rng
        self._is_stream = request.stream and response.status == 200
        has_keep_alives = response.queue_delay or attempt.fault_name == "queued_until_heartbeat"
        self._is_compressed = (
            not (self._is_stream or has_keep_alives or response.connection_fault) and rng.random() < 0.3
        )
        self._unsent_headers = self._encode_headers()

    def _encode_headers(self):
        request = self._request
        headers = {
            "content-type": "text/event-stream" if self._is_stream else "application/json",
            "transfer-encoding": "chunked",
            "x-ds-trace-id": request.marker,
            "set-cookie": f"session={request.marker}",
            **self._response.headers,
        }
        if self._is_compressed:
            headers["content-encoding"] = "gzip"
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {self._response.status} -\r\n{fields}\r\n".encode()

    async def _send_keep_alive(self):
        data = self._unsent_headers + _encode_chunk(b": keep-alive\n\n" if self._is_stream else b"\n")
        self._unsent_headers = b""
        await self._connection.send(data, _KEEP_ALIVE_INTERVAL_SECONDS)

    async def wait_for_client_heartbeat(self, tolerance):
        """Sends keep-alives until the client has read twice: the headers, and a heartbeat. Returns any violation."""
        request = self._request
        started_at = monotonic()
        expected_read_count = request.read_count + 2
        while request.read_count < expected_read_count:
            now = monotonic()
            await self._send_keep_alive()  # Its delay lets the client read the bytes that arrived before `now`.
            silence = now - max(started_at, request.last_read_at)
            if violations := [*timing.check_silence(request, silence, tolerance)]:
                return violations
        return []

    async def send_body(self):
        response = self._response
        rng = self._rng
        queued_until = monotonic() + response.queue_delay
        while monotonic() < queued_until:
            await self._send_keep_alive()

        # The body is split into chunks at random offsets, and the HTTP message into packets at other offsets.
        body = gzip.compress(self._attempt.body, 1) if self._is_compressed else self._attempt.body
        data = self._unsent_headers + b"".join(map(_encode_chunk, _split_randomly(body, rng)))
        self._unsent_headers = b""
        if not response.connection_fault:
            data += b"0\r\n\r\n"
        fits_in_packet = len(data) < _MAX_PACKET_BYTES
        pause_rate = _VALID_STREAM_PAUSE_RATE if self._attempt.can_pass else _INVALID_STREAM_PAUSE_RATE
        if self._is_stream and self._request.kind != "text" and rng.random() < pause_rate:
            offset = rng.randrange(max(0, data.find(b'"call_0_')), len(data))
            await self._connection.send(data[:offset], max(HOLD_SECONDS, PREAMBLE_SECONDS) * 1.2)
            data = data[offset:]
        *packets, last_packet = _split_randomly(data, rng) or [b""]
        for packet in packets:
            await self._connection.send(packet, response.chunk_delay or 0.002)
        if not response.connection_fault and fits_in_packet and rng.random() < _SURPLUS_RATE:
            # The proxy may read and discard these bytes with the response, so it may reuse the connection.
            last_packet += _SURPLUS_RESPONSE[: rng.choice((1, None))]
            self._attempt.has_trailing_bytes = True
        await self._connection.send(last_packet)
        while response.connection_fault == "stall":
            await self._send_keep_alive()
        if response.connection_fault:
            raise ConnectionAbortedError


def _split_randomly(data, rng):
    offsets = sorted(rng.randint(0, len(data)) for _ in range(rng.choice((0, 0, 0, 1, 1, 4))))
    return [data[start:end] for start, end in pairwise([0, *offsets, len(data)]) if start < end]


def _encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)
