"""The plain data with which a script describes itself and its training signal."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..logs import Pair
from ..records import Episode
from ..rewards import score


@dataclass(frozen=True, kw_only=True)
class About:
    title: str
    benchmarks: Sequence[str] = ()  # the paper's
    not_in_paper: str = ""  # the names of the settings for which the paper has no value
    departures: Mapping[str, str] = field(default_factory=dict)  # by condition, as in PRESETS
    logs: Sequence[str] = ()  # the files that it appends to, which a resume cuts back
    group_rule: str = ""  # how it chooses the episodes that the report shows
    legend: Mapping[str, str] = field(default_factory=dict)  # what the words in its Marks mean
    captions: Mapping[str, str] = field(default_factory=dict)  # of its curves, by name or pattern
    labels: Mapping[str, str] = field(default_factory=dict)  # of its results and evaluations
    percentages: Sequence[str] = ()  # those of its results that are shares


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


def marked_group(update: int, group: Sequence[Episode], marks: Sequence[Mark]) -> dict[str, Any]:
    """Return episodes with their marks, as report.json holds them."""
    episodes = []
    for i, episode in enumerate(group):
        turns = []
        for t, turn in enumerate(episode.turns):
            own = [asdict(mark) for mark in marks if (mark.episode, mark.turn) == (i, t)]
            for mark in own:
                mark["down"] = bool(mark["numbers"].get("advantage", 0) < 0)
                numbers = ", ".join(f"{k} {v:.3g}" for k, v in mark["numbers"].items())
                mark["numbers"] = f"{mark.pop('note')}\n{numbers}".strip()
            shown = "\n".join(m["content"] for m in turn.shown if m["role"] != "system")
            turns.append({"shown": shown, "marks": own})
        title = f"Episode {i + 1}, {episode.task}: score {score(episode):.2f} ({episode.end})"
        episodes.append({"title": title, "score": score(episode), "turns": turns})
    return {"title": f"Update {update}" if update else "Before training", "episodes": episodes}


def marked_pairs(pairs: Sequence[Pair]) -> dict[str, Any]:
    """Return preference pairs in the same form, each after the end of its prompt."""
    episodes = []
    for pair in pairs:
        replies = {"rejected": pair.rejected, "chosen": pair.chosen}
        both = [{"kind": kind, "text": text, "numbers": ""} for kind, text in replies.items()]
        shown = "\n".join(message["content"] for message in pair.prompt[-2:])[-2000:]
        episodes.append({"title": pair.run, "score": 0, "turns": [{"shown": shown, "marks": both}]})
    return {"title": "Some of the pairs", "episodes": episodes}
