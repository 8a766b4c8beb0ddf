import asyncio

from finish_guard.forwarding import resource_limiter


def test_cpu_bound_and_other_tasks_share_busy_event_loop_equally(monkeypatch):
    clock = [1.0]
    order = []
    monkeypatch.setattr(resource_limiter, "monotonic", lambda: clock[0])
    limiter = resource_limiter.ResourceLimiter(1, 1)

    async def run_task(name, seconds, repeat_count, yield_control):
        for _ in range(repeat_count):
            await yield_control()
            clock[0] += seconds
            order.append(name)

    async def run_concurrently():
        cpu_bound_tasks = [run_task("b", 0.001, 10, limiter.yield_to_event_loop) for _ in range(20)]
        await asyncio.gather(*cpu_bound_tasks, run_task(" ", 0.02, 20, lambda: asyncio.sleep(0)))

    asyncio.run(run_concurrently())
    blocks_per_iteration = [len(group) for group in "".join(order).split()]

    assert sum(blocks_per_iteration) == 200
    assert all(20 <= block_count <= 21 for block_count in blocks_per_iteration[1:-1])
