"""The structured output that every example requests."""

from pydantic import BaseModel

INSTRUCTIONS = "Answer briefly."


class City(BaseModel):
    """A city and its lakes."""

    name: str
    lake_count: int
