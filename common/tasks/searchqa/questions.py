"""Questions, passages, and the check of an answer."""

import re
import string
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

DASHES = str.maketrans(dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"))
PUNCTUATION = string.punctuation + "\u00b4\u02bb\u02bc"  # and three look-alikes of an apostrophe
THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
BETWEEN_NUMBERS = re.compile(r"(?<=\d) ?[-/:,] ?(?=\d)")
# A decimal point, a minus sign, and the end of "C++" or "F#" change the meaning, and so are kept.
KEPT = r"(?<![^\W\d])\.(?=\d)|(?<![^ ($])-(?=\.?\d)|(?<=[a-z])[+#]+(?!\w)"
MARK = re.compile(rf"({KEPT})|[^a-z0-9 ]")
ARTICLE = re.compile(r"\b(?:an?|the) ")  # A last word is no article, as in "vitamin A".


class Passage(NamedTuple):
    title: str
    text: str


@dataclass(frozen=True, kw_only=True, slots=True)
class Question:
    text: str
    answers: list[str]  # any one of them is correct
    hops: list[tuple[str, str]]  # for the demonstrator: (query, intermediate answer) pairs
    set: str  # success is also reported for each set


def without_punctuation(mark: re.Match[str]) -> str:
    if mark[1]:
        return mark[1]
    kind = unicodedata.category(mark[0])  # Cf is invisible, like a soft hyphen.
    return "" if kind.startswith(("P", "Cf")) or mark[0] in PUNCTUATION else mark[0]


def normal_form(text: str) -> str:
    """SQuAD's normal form, in any script, except where that would make two answers one."""
    text = " ".join(unicodedata.normalize("NFC", text).casefold().translate(DASHES).split())
    words = MARK.sub(without_punctuation, BETWEEN_NUMBERS.sub(" ", THOUSANDS.sub("", text)))
    return ARTICLE.sub("", " ".join(words.split())) or text  # An answer may be only a symbol.


def is_correct(claim: str, answers: list[str]) -> bool:
    """Check for an exact match, ignoring case, punctuation, articles and spacing."""
    return normal_form(claim) in map(normal_form, answers)
