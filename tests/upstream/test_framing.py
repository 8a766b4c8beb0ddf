"""A differential test: the transport, httpx and curl parse the same raw responses.

If both httpx and curl accept a response, the transport accepts it or rejects it immediately with the cause.
"""

import json
import shutil
import subprocess
import time
from dataclasses import dataclass, replace

import httpx
import pytest

from finish_guard.upstream.response import TransportFailure
from tests.upstream.raw_server import CHUNKED_HEADERS, LAST_CHUNK, build_response, encode_chunks

BODY = b"Hello"
CHUNKS = encode_chunks(b"He", b"llo") + LAST_CHUNK
OK = b"HTTP/1.1 200 OK\r\n"


@dataclass(frozen=True)
class Case:
    wire: bytes
    expected: bytes | str = BODY  # The body, or a substring of the error message.
    closes: bool = False  # If False, the connection stays open, so a framing bug causes a hang.


def build_framed_response(*header_lines, body=BODY):
    return OK + b"".join(line + b"\r\n" for line in header_lines) + b"\r\n" + body


def build_chunked(*header_lines):
    return build_framed_response(*header_lines, body=CHUNKS)


def build_chunk(size_line, terminator=LAST_CHUNK):
    return CHUNKED_HEADERS + size_line + b"\r\nHello\r\n" + terminator


LENGTH = b"Content-Length: 5"
ENCODING = b"Transfer-Encoding: chunked"
CASES = {
    "length": Case(build_response(BODY)),
    "length 0": Case(build_response(b""), b""),
    "length repeated": Case(build_framed_response(LENGTH, LENGTH)),
    "length listed": Case(build_framed_response(b"Content-Length: 5, 5")),
    "length listed and repeated": Case(build_framed_response(b"Content-Length: 5,5", LENGTH)),
    "length with leading zeros": Case(build_framed_response(b"Content-Length: 0000000000000000005")),
    "length between tabs": Case(build_framed_response(b"CONTENT-LENGTH:\t5\t")),
    "length folded": Case(build_framed_response(b"Content-Length:", b" 5")),
    "length conflicting": Case(build_framed_response(LENGTH, b"Content-Length: 0"), "conflicting values"),
    "length list conflicting": Case(build_framed_response(b"Content-Length: 5, 6"), "conflicting values"),
    "length signed": Case(build_framed_response(b"Content-Length: +5"), "not a decimal number"),
    "length negative": Case(build_framed_response(b"Content-Length: -1"), "not a decimal number"),
    "length empty": Case(build_framed_response(b"Content-Length:"), "not a decimal number"),
    "length overflowing": Case(build_framed_response(b"Content-Length: " + b"9" * 30), "not a decimal number"),
    "length with surplus": Case(build_response(BODY) + b"\r\n"),
    "length truncated": Case(build_response(BODY)[:-1], "connection dropped", closes=True),
    "chunked": Case(build_chunked(ENCODING)),
    "chunked in upper case": Case(build_chunked(ENCODING.upper())),
    "chunked then tab": Case(build_chunked(ENCODING + b"\t")),
    "chunked then spaces": Case(build_chunked(ENCODING + b"  ")),
    "chunked after tab": Case(build_chunked(b"Transfer-Encoding:\tchunked")),
    "chunked folded": Case(build_chunked(b"Transfer-Encoding:", b"\tchunked")),
    "chunked repeated": Case(build_chunked(ENCODING, ENCODING)),
    "chunked then comma": Case(build_chunked(ENCODING + b",")),
    "chunked after identity": Case(build_chunked(b"Transfer-Encoding: identity, chunked")),
    "chunked after gzip": Case(build_chunked(b"Transfer-Encoding: gzip, chunked"), "other than chunked"),
    "chunked misspelled": Case(build_chunked(b"Transfer-Encoding: xchunked"), "other than chunked"),
    "chunked after length 0": Case(build_chunked(b"Content-Length: 0", ENCODING)),
    "chunked before length 0": Case(build_chunked(ENCODING, b"Content-Length: 0")),
    "chunked with a larger length": Case(build_chunked(ENCODING, b"Content-Length: 500")),
    "chunked truncated": Case(CHUNKED_HEADERS + encode_chunks(BODY), "connection dropped", closes=True),
    "identity with length": Case(build_framed_response(b"Transfer-Encoding: identity", LENGTH)),
    "chunk size with leading zeros": Case(build_chunk(b"0005", b"000\r\n\r\n")),
    "chunk size in upper case": Case(CHUNKED_HEADERS + b"A\r\nHelloHello\r\n" + LAST_CHUNK, BODY * 2),
    "chunk size then space": Case(build_chunk(b"5  ")),
    "chunk size then tab": Case(build_chunk(b"5\t")),
    "chunk size not hexadecimal": Case(build_chunk(b"zz"), "chunk size"),
    "chunk size too small": Case(build_chunk(b"4"), "after chunk data"),
    "chunk extension": Case(build_chunk(b"5;a=b;c", b"0;d\r\n\r\n")),
    "chunk extension quoted": Case(build_chunk(b'5;a="b; c"')),
    "chunk extension after space": Case(build_chunk(b"5; a=b"), "chunk extensions"),
    "chunk extension with space": Case(build_chunk(b"5;a=b c"), "chunk extensions"),
    "chunk extension empty": Case(build_chunk(b"5;"), "chunk extensions"),
    "chunk extension with slash": Case(build_chunk(b"5;a=b/c="), "chunk extensions"),
    "chunks with bare LF": Case(CHUNKED_HEADERS + b"5\nHello\n0\n\n", "chunk"),
    "trailers": Case(build_chunk(b"5", b"0\r\nA: b\r\nC:\r\n\r\n")),
    "trailer folded": Case(build_chunk(b"5", b"0\r\nA: b\r\n c\r\n\r\n")),
    "trailer with bare LF": Case(build_chunk(b"5", b"0\r\nA: b\n\n")),
    "trailer length": Case(build_chunk(b"5", b"0\r\nContent-Length: 5\r\n\r\n")),
    "trailer encoding": Case(build_chunk(b"5", b"0\r\nTransfer-Encoding: chunked\r\n\r\n")),
    "headers with bare LF": Case(b"HTTP/1.1 200 OK\nContent-Length: 5\n\nHello"),
    "headers with mixed line endings": Case(b"HTTP/1.1 200 OK\nA: b\r\nContent-Length: 5\n\r\nHello"),
    "headers with bare CR": Case(b"HTTP/1.1 200 OK\rContent-Length: 5\r\rHello", "CR without an LF"),
    "headers after empty line": Case(b"\r\n" + build_response(BODY)),
    "header folded": Case(build_framed_response(b"A: b", b" Content-Length: 0", LENGTH)),
    "header with odd bytes": Case(build_framed_response(b"A: \x01\xff", b"B:", b"C_d.e: f", LENGTH)),
    "header of 60 kB": Case(build_framed_response(b"A: " + b"b" * 60_000, LENGTH)),
    "header without colon": Case(build_framed_response(b"A", LENGTH), "no colon"),
    "header with space before colon": Case(build_framed_response(b"Content-Length : 5"), "invalid name"),
    "upgrade offered": Case(build_framed_response(b"Connection: upgrade", b"Upgrade: h2c", LENGTH)),
    "status without reason": Case(build_response(BODY).replace(b" OK", b"")),
    "status with empty reason": Case(build_response(BODY).replace(b"OK", b"")),
    "status with non-ASCII reason": Case(build_response(BODY).replace(b"OK", "成功".encode())),
    "status not numeric": Case(build_response(BODY).replace(b"200", b"2xx"), "status line"),
    "not HTTP": Case(b"SSH-2.0-server\r\n", "not valid HTTP"),
    "100": Case(b"HTTP/1.1 100 Continue\r\n\r\n" + build_response(BODY)),
    "102 and 103": Case(b"HTTP/1.1 102 Wait\r\n\r\nHTTP/1.1 103 Hints\r\nLink: a\r\n\r\n" + build_chunked(ENCODING)),
    "100 with length": Case(b"HTTP/1.1 100 Continue\r\nContent-Length: 9\r\n\r\n" + build_response(BODY)),
    "199 with chunked": Case(CHUNKED_HEADERS.replace(b"200", b"199") + build_response(BODY)),
    "204": Case(b"HTTP/1.1 204 No Content\r\n\r\n", b""),
    "204 with chunked": Case(CHUNKED_HEADERS.replace(b"200", b"204"), b""),
    "304 with length": Case(b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", b""),
    "HTTP/1.0 with length": Case(build_response(BODY).replace(b"1.1", b"1.0")),
    "HTTP/1.0 chunked": Case(build_chunked(ENCODING).replace(b"1.1", b"1.0")),
    "HTTP/1.0 close-delimited": Case(b"HTTP/1.0 200 OK\r\n\r\nHello", closes=True),
    "close-delimited": Case(build_framed_response(b"Connection: close"), closes=True),
    "close-delimited with keep-alive": Case(build_framed_response(b"Connection: keep-alive"), closes=True),
}
# Both other clients read these, and llhttp's chunk parser has no option to accept them.
STRICTER_CASES = {f"chunk extension {form}" for form in ("after space", "with space", "empty", "with slash")}


@pytest.fixture
def serve_case(start_raw_server):
    def serve_case(case, write_size=1_000_000):
        def handle_connection(connection):
            connection.read_request()
            for offset in range(0, len(case.wire), write_size):
                connection.sendall(case.wire[offset : offset + write_size])
                time.sleep(0.0002)
            if not case.closes:
                connection.file.read()

        return start_raw_server("http", handle_connection)

    return serve_case


def read_with_httpx(url):
    """Returns the body, or None if httpx rejects the response."""
    try:
        with httpx.Client(trust_env=False, verify=False, timeout=10) as client:
            return client.get(url).content
    except httpx.RemoteProtocolError:
        return None


def read_with_curl(url):
    """Returns the body, or None if curl rejects the response."""
    result = subprocess.run(["curl", "--disable", "--silent", "--max-time", "10", url], capture_output=True)
    return None if result.returncode else result.stdout


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("is_fragmented", [False, True], ids=["one write", "fragmented"])
def test_a_response_is_read_or_rejected_with_the_cause(serve_case, create_client, name, is_fragmented):
    case = CASES[name]
    write_size = len(case.wire) // 100 + 1 if is_fragmented else len(case.wire)
    result = create_client(serve_case(case, write_size).url).fetch_body()

    if isinstance(case.expected, bytes):
        assert result == case.expected
    else:
        assert isinstance(result, TransportFailure)
        assert case.expected in result.error.description


@pytest.mark.parametrize("name", [name for name in CASES if name not in STRICTER_CASES])
def test_httpx_parses_expected_body_or_rejects_response(serve_case, name):
    case = replace(CASES[name], closes=True)  # httpx would otherwise wait for its timeout on some invalid responses

    assert read_with_httpx(serve_case(case).url) in (None, case.expected)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
@pytest.mark.parametrize("name", CASES)
def test_response_accepted_by_httpx_and_curl_is_parsed_or_rejected_with_the_cause(serve_case, create_client, name):
    url = serve_case(replace(CASES[name], closes=True)).url
    body = read_with_httpx(url)
    both_read = body is not None and body == read_with_curl(url)
    result = create_client(url).fetch_body()

    if name in STRICTER_CASES:
        assert CASES[name].expected in result.error.description
    elif both_read:
        assert result == body


@pytest.mark.parametrize("name", ["length repeated", "length listed", "chunked after length 0", "chunked then tab"])
def test_a_pass_through_path_relays_the_body(harness, serve_case, name):
    response = harness.start_proxy(serve_case(CASES[name]).url).send_request("GET", "/models")

    assert (response.status, response.body, response.aborted) == (200, BODY, False)


def test_a_repeated_content_length_succeeds_in_one_attempt(harness, serve_case):
    body = json.dumps({"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}).encode()
    length = b"Content-Length: %d" % len(body)
    server = serve_case(Case(build_framed_response(length, length, body=body)))

    assert harness.start_proxy(server.url).post_completion().body == body
    assert len(server.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["length conflicting", "chunked after gzip", "chunk size not hexadecimal"])
def test_invalid_framing_is_reported_without_a_retry(harness, serve_case, name, stream):
    server = serve_case(CASES[name])
    response = harness.start_proxy(server.url).post_completion(stream=stream)

    assert (response.status, response.outcome) == (502, "malformed_response")
    assert CASES[name].expected in response.error["message"]
    assert len(server.requests) == 1


def test_invalid_framing_fails_over_to_a_fallback(harness, deepseek, serve_case):
    server = serve_case(CASES["length conflicting"])
    guard = harness.start_proxy(server.url, fallbacks=[{"url": deepseek.url, "proxy": ""}])

    assert guard.post_completion().outcome == "ok"
    assert len(server.requests) == 1
