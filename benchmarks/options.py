"""The parsed command-line options."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    rounds: int
    seconds: float
    gateways: list[str]
    wrap: list[str]
    peers: Path | None
