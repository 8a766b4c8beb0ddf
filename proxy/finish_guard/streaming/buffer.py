"""Buffers the unsent bytes of one attempt, exactly as they were received."""

from collections import deque
from collections.abc import Iterator
from compression import zstd

BLOCK_BYTES = 64 * 1024


class CompressedBuffer:
    """A FIFO byte queue.

    Stream chunks repeat about 280 of their 300 bytes, so each full block is compressed.
    """

    def __init__(self) -> None:
        self.memory_bytes = 0
        self._compressed_blocks: deque[bytes] = deque()
        self._pending_chunks: list[bytes] = []
        self._pending_bytes = 0

    def append_and_pop(self, chunk: bytes, count: int) -> bytes:
        """Appends `chunk`, then removes and returns the first `count` bytes."""
        if not self.memory_bytes and count == len(chunk):
            return chunk
        buffered = b"".join([*self.drain(), chunk]) if self.memory_bytes else chunk
        self.append(buffered[count:])
        return buffered[:count]

    def append(self, chunk: bytes) -> None:
        if not chunk:
            return
        self._pending_chunks.append(chunk)
        self._pending_bytes += len(chunk)
        self.memory_bytes += len(chunk)
        if self._pending_bytes >= BLOCK_BYTES:
            self._compressed_blocks.append(zstd.compress(b"".join(self._pending_chunks), 1))
            self.memory_bytes += len(self._compressed_blocks[-1]) - self._pending_bytes
            self._clear_pending()

    def drain(self) -> Iterator[bytes]:
        """Removes and yields all bytes, one block at a time, so that only one block is decompressed at once."""
        while self._compressed_blocks:
            self.memory_bytes -= len(self._compressed_blocks[0])
            yield zstd.decompress(self._compressed_blocks.popleft())
        remainder = b"".join(self._pending_chunks)
        self._clear_pending()
        self.memory_bytes = 0
        yield remainder

    def _clear_pending(self) -> None:
        self._pending_chunks = []
        self._pending_bytes = 0
