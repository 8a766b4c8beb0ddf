"""Seeded extraction tasks: one sentence each, with the value that it states."""

import random
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

_NAMES = ("Mei", "Omar", "Ana", "Tom", "Priya", "Ivan", "Sara", "Ken")
_NUMBER_WORDS = {2: "two", 3: "three", 5: "five", 12: "a dozen", 40: "40"}
_ITEMS = ("chairs", "lamps", "mugs", "cables", "desks")
_STATUS_PHRASES = {
    "pending": ("They are waiting to be packed.", "The order is pending."),
    "shipped": ("They were sent out today.", "They are in transit."),
    "cancelled": ("The order was called off.", "The order was canceled."),
}
_WEEKDAYS = {"mon": "Monday", "tue": "Tuesday", "wed": "Wednesday", "thu": "Thursday", "fri": "Friday"}
_DURATIONS = {15: "15 minutes", 30: "half an hour", 45: "45 minutes", 60: "an hour"}


class Order(BaseModel):
    customer: str
    quantity: int
    status: Literal["pending", "shipped", "cancelled"]


class Meeting(BaseModel):
    people: list[str]
    day: Literal["mon", "tue", "wed", "thu", "fri"]
    minutes: int


@dataclass(frozen=True)
class Extraction:
    text: str
    expected: BaseModel


def generate_extractions(count_per_schema):
    generator = random.Random(0)
    return [generate(generator) for generate in (_generate_order, _generate_meeting) for _ in range(count_per_schema)]


def _generate_order(generator):
    order = Order(
        customer=generator.choice(_NAMES),
        quantity=generator.choice(list(_NUMBER_WORDS)),
        status=generator.choice(list(_STATUS_PHRASES)),
    )
    purchase = f"{order.customer} ordered {_NUMBER_WORDS[order.quantity]} {generator.choice(_ITEMS)}."
    return Extraction(f"{purchase} {generator.choice(_STATUS_PHRASES[order.status])}", order)


def _generate_meeting(generator):
    meeting = Meeting(
        people=generator.sample(_NAMES, 2),
        day=generator.choice(list(_WEEKDAYS)),
        minutes=generator.choice(list(_DURATIONS)),
    )
    people = " and ".join(meeting.people)
    return Extraction(f"{people} meet on {_WEEKDAYS[meeting.day]} for {_DURATIONS[meeting.minutes]}.", meeting)
