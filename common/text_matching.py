"""Plain word matching, for rules that judge what an agent has seen."""

import re
from functools import lru_cache

FILLER = set("a an and by did does for in is it me of on or the to was what which who with".split())


@lru_cache(maxsize=4096)
def words(text: str) -> frozenset[str]:
    """The text's words, without filler words and plural endings."""
    found = re.findall(r"\w\w+", text.lower())
    return frozenset(word.removesuffix("s") for word in found if word not in FILLER)


def mentions(text: str, phrase: str) -> bool:
    """Whether `text` has `phrase` as whole words, in any case."""
    pattern = rf"(?<![\w-]){re.escape(phrase.lower())}(?![\w-])"
    return bool(phrase and re.search(pattern, text.lower()))
