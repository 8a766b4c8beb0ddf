"""The order in which queued requests start: interactive before batch, apps in turn, and each app's oldest first."""

import heapq
import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from finish_guard.models.errors import ErrorDetail

_sequence_numbers = itertools.count()


@dataclass(slots=True, eq=False)
class QueueTicket:
    """One per request. All its attempts use it, so that a further attempt keeps the request's position."""

    app: str | None
    is_batch: bool
    sequence_number: int = field(default_factory=_sequence_numbers.__next__, init=False)
    has_started: bool = field(default=False, init=False)
    solo_rejection_count: int = field(default=0, init=False)  # 429s that no concurrency limit explains.
    last_rejection: ErrorDetail | None = field(default=None, init=False)  # The latest 429 that this request got.

    def move_to_back(self) -> None:
        self.sequence_number = next(_sequence_numbers)
        self.has_started = False


class _AppQueue[T]:
    """A heap by sequence number, with lazy deletion."""

    def __init__(self) -> None:
        self.items: dict[int, T] = {}
        self._heap: list[int] = []

    def push(self, sequence_number: int, item: T) -> None:
        self.items[sequence_number] = item
        heapq.heappush(self._heap, sequence_number)

    def pop(self) -> T:
        while self._heap[0] not in self.items:
            heapq.heappop(self._heap)
        return self.items.pop(heapq.heappop(self._heap))

    def remove(self, sequence_number: int) -> None:
        del self.items[sequence_number]
        if len(self._heap) > 2 * len(self.items):
            self._heap = sorted(self.items)


class FairQueue[T]:
    """Holds at most one item per ticket. Each operation takes amortized O(log n) time."""

    def __init__(self) -> None:
        self._interactive_apps: OrderedDict[str | None, _AppQueue[T]] = OrderedDict()
        self._batch_apps: OrderedDict[str | None, _AppQueue[T]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def push(self, ticket: QueueTicket, item: T) -> None:
        apps = self._get_apps(ticket)
        if ticket.app not in apps:
            apps[ticket.app] = _AppQueue()
        apps[ticket.app].push(ticket.sequence_number, item)
        self._length += 1
        if ticket.has_started:  # The request has already waited for its app's turn.
            apps.move_to_end(ticket.app, last=False)

    def pop(self) -> T:
        apps = self._interactive_apps or self._batch_apps
        app, app_queue = apps.popitem(last=False)
        item = app_queue.pop()
        self._length -= 1
        if app_queue.items:
            apps[app] = app_queue
        return item

    def discard(self, ticket: QueueTicket) -> None:
        apps = self._get_apps(ticket)
        app_queue = apps.get(ticket.app)
        if app_queue is None or ticket.sequence_number not in app_queue.items:
            return
        app_queue.remove(ticket.sequence_number)
        self._length -= 1
        if not app_queue.items:
            del apps[ticket.app]

    def _get_apps(self, ticket: QueueTicket) -> OrderedDict[str | None, _AppQueue[T]]:
        return self._batch_apps if ticket.is_batch else self._interactive_apps
