"""The order of heartbeats and writes while a slow client blocks the connection."""

import asyncio

from finish_guard.dialects import DIALECTS
from finish_guard.forwarding.downstream import Downstream, HeartbeatSchedule
from finish_guard.models.completion import Completion


class PausableWriter:
    """Like uvicorn, it waits before a write while the connection's buffer is full."""

    def __init__(self):
        self.chunks = []
        self.is_writable = asyncio.Event()

    async def send_headers(self, status, headers):
        pass

    async def send_body(self, data, more_body=True):
        await self.is_writable.wait()
        self.chunks.append(data)


def test_blocked_heartbeat_is_not_written_into_the_buffered_body():
    async def write_response():
        writer = PausableWriter()
        downstream = Downstream(writer, DIALECTS["chat"])
        downstream.expect_completion(is_stream=True)
        downstream.start_heartbeat(HeartbeatSchedule(headers_delay=1, interval=0.01))
        await downstream.start_events(Completion())
        asyncio.get_running_loop().call_later(0.05, writer.is_writable.set)
        await downstream.write(b"data: 1\n\n")
        await downstream.start_raw_body(200, [])
        await downstream.write(b"data: ")
        await asyncio.sleep(0)
        await downstream.finish(b"2\n\n")
        return b"".join(writer.chunks)

    assert asyncio.run(write_response()) == b"data: 1\n\ndata: 2\n\n"
