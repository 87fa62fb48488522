"""skills.json: skill cards, in a file that a person may edit."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .errors import UserError
from .files import read_whole
from .text import reading
from .typed import validated

VERSION = 1
MAX_BYTES = 50_000_000
ADVICE = "Fix it and run again: nothing is lost. docs/agent_reflex.md shows the format."


@dataclass(frozen=True, kw_only=True)
class Skill:
    trigger: str  # what the agent sees
    diagnosis: str  # what that means, or what goes wrong there
    recovery: str  # what to do


@dataclass(frozen=True, kw_only=True)
class Card:
    """What is known about failing, and recovering, in one environment."""

    environment: str
    description: str = ""
    tools: list[str] = field(default_factory=list)
    bad_patterns: list[str]
    skills: list[Skill]


@dataclass(frozen=True, kw_only=True)
class CardFile:
    version: int
    analyser: str = ""  # who wrote the cards
    cards: list[Card]


def card_file(cards: Sequence[Card], analyser: str) -> dict[str, object]:
    return asdict(CardFile(version=VERSION, analyser=analyser, cards=list(cards)))


def read_cards(path: Path, environments: Sequence[str]) -> CardFile:
    with reading(path, ADVICE, "skill cards"):
        content = read_whole(path, MAX_BYTES)
        if isinstance(content, dict) and content.get("version", VERSION) != VERSION:
            raise ValueError(f"it has version {content['version']!r}, and this reads {VERSION}")
        file = validated(CardFile, content, extra="forbid")
    names = [card.environment for card in file.cards]
    for name in names:
        if name not in environments:
            known = ", ".join(environments[:8]) + ", ..." * (len(environments) > 8)
            raise UserError(f"{path}: a card is for {name!r}, and --env has {known}. {ADVICE}")
        if names.count(name) > 1:
            raise UserError(f"{path}: two cards are for {name!r}. {ADVICE}")
    return file
