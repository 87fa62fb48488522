"""How a method describes its own numbers to a run, so that no other module has to know them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

RATE, MEAN, COUNT, INTERVAL = "{:.1%}", "{:.2f}", "{:,.0f}", "{0[0]:.1%} to {0[1]:.1%}"


@dataclass(frozen=True, kw_only=True)
class Mark:
    """Trained text and the method's numbers for it, to be shown beside a turn."""

    episode: int  # its index in the group
    turn: int
    kind: str  # "policy" is the turn's own reply, and "context" is one that is not trained
    text: str
    numbers: dict[str, float]
    note: str = ""  # shown above the numbers
    tokens: list[tuple[str, float]] = field(default_factory=list)  # `text`, with a 0 to 1 on each


@dataclass(frozen=True, kw_only=True)
class Report:
    legend: Mapping[str, str] = field(default_factory=dict)  # what the words in its Marks mean
    rows: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # result: label and format
    headline: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # a first such row
    captions: Mapping[str, str] = field(default_factory=dict)  # of its curves, by name or pattern
    offline_data: str = "no environment"  # describes the data of a run that has no environment
    columns: Mapping[str, str] = field(default_factory=dict)  # titles of its own evaluations
    table: Callable[[dict[str, Any]], list[list[str]]] | None = None  # from results by title
    advice: Callable[[dict[str, Any], Any], Iterable[str]] | None = None  # from metrics and args
    logs: Collection[str] = ()  # its own JSON Lines files, which a resume cuts back
    departures: Path | None = None  # from its paper: see departures.py


def z_score(value: float, values: Sequence[float], used: float) -> str:
    """Write a z-score out. `used` is the script's own, which an ablation or an edit may change."""
    mean, std = fmean(values), pstdev(map(float, values))
    z = (value - mean) / std if std >= 1e-8 else 0.0
    text = f"({value:.3g} - {mean:.3g}) / {std:.3g} = {z:.3g}" if std >= 1e-8 else "0, as all tie"
    return text if abs(z - used) < 1e-6 else f"{text}, but this run uses {used:.3g}"


def listed(values: Iterable[float]) -> str:
    return ", ".join(f"{value:.3g}" for value in values)
