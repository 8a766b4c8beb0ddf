"""Decodes the supported values of `Content-Encoding`."""

import zlib
from collections.abc import Awaitable, Callable
from compression import zstd
from functools import partial
from typing import Protocol

from finish_guard.models.headers import Headers
from finish_guard.streaming.buffer import BLOCK_BYTES


class _Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


_create_zlib_decompressor = partial(zlib.decompressobj, 32 + zlib.MAX_WBITS)  # Accepts a gzip or a zlib header.
_DECOMPRESSORS: dict[bytes, Callable[[], _Decompressor]] = {
    b"gzip": _create_zlib_decompressor,
    b"x-gzip": _create_zlib_decompressor,
    b"deflate": _create_zlib_decompressor,
    b"zstd": zstd.ZstdDecompressor,
}


class ContentDecodingError(Exception):
    pass


def get_content_encoding(headers: Headers) -> bytes:
    """Returns b"" if the body is not encoded."""
    encodings = [value.lower() for name, value in headers if name == b"content-encoding"]
    return b",".join(encodings).removeprefix(b"identity")


def filter_accept_encoding(accept_encoding: bytes) -> bytes:
    """Removes the encodings that the proxy cannot decode from a client's `Accept-Encoding`."""
    encodings = [encoding.strip() for encoding in accept_encoding.lower().split(b",")]
    return (
        b", ".join(encoding for encoding in encodings if encoding.partition(b";")[0].strip() in _DECOMPRESSORS)
        or b"identity"
    )


class ContentDecoder:
    """Returns at most `BLOCK_BYTES` per read, so the caller can apply its size limit to a decompression bomb."""

    def __init__(self, encoding: bytes) -> None:
        self._encoding = encoding
        self._member: _Decompressor | None = None  # A body may consist of several concatenated members.
        self._has_pending_output = False  # The decompressor can produce more output without more input.

    @property
    def is_eof(self) -> bool:
        return self._member is not None and self._member.eof

    async def read(self, read_raw: Callable[[], Awaitable[bytes]]) -> bytes:
        while True:
            compressed = self._get_unconsumed_input()
            if not compressed and not self._has_pending_output:
                compressed = await read_raw()
                if not compressed:
                    return b""
            try:
                if self._member is None or self._member.eof:
                    self._member = _DECOMPRESSORS[self._encoding]()
                decompressed = self._member.decompress(compressed, BLOCK_BYTES)
            except KeyError, zlib.error, zstd.ZstdError:
                raise ContentDecodingError from None
            self._has_pending_output = len(decompressed) == BLOCK_BYTES and not self._member.eof
            if decompressed:
                return decompressed

    def _get_unconsumed_input(self) -> bytes:
        if self._member and self._member.eof:
            return self._member.unused_data
        return getattr(self._member, "unconsumed_tail", b"")  # zlib returns unconsumed input, whereas zstd buffers it.
