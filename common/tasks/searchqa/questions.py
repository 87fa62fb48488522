"""Questions, passages, and the check of an answer."""

import re
import string
from dataclasses import dataclass
from typing import NamedTuple

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


class Passage(NamedTuple):
    title: str
    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Question:
    text: str
    answers: list[str]  # any one of them is correct
    hops: list[tuple[str, str]]  # for the demonstrator: (query, intermediate answer) pairs
    set: str  # success is also reported for each set


def normal_form(text: str) -> str:
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split())


def is_correct(claim: str, answers: list[str]) -> bool:
    """Check for an exact match, ignoring case, punctuation, articles and spacing."""
    return normal_form(claim) in map(normal_form, answers)
