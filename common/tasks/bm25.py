"""BM25 keyword search that follows Lucene, which the benchmarks' own search engines use."""

import re
import sys
from collections.abc import Iterable

import numpy as np
import Stemmer

# Hide JAX: importing bm25s would start it, and it would take three quarters of the GPU's memory.
sys.modules.setdefault("jax", None)  # type: ignore[arg-type]
try:
    import bm25s
    from bm25s.stopwords import STOPWORDS_EN  # Lucene's 33 stop words
finally:
    if sys.modules["jax"] is None:
        del sys.modules["jax"]

# Split words as Lucene does: "3.5", "1,000", "u.s.a" and "women's" are one word each.
WORD = re.compile(r"\w+(?:(?:(?<=\d)[.,;'’](?=\d)|(?<=[^\W\d])[.:'’](?=[^\W\d]))\w+)*")


def words(text: str) -> list[str]:
    found = (word.removesuffix("'s").removesuffix("’s") for word in WORD.findall(text.lower()))
    return [word for word in found if word not in STOPWORDS_EN]


def terms(text: str) -> list[str]:
    stems = Stemmer.Stemmer("porter").stemWords(words(text))  # Stemmers are not thread-safe.
    return [stem for stem in stems if stem]  # bm25s cannot look up an empty stem, as "s" has.


class Index:
    def __init__(self, documents: Iterable[str]) -> None:
        self.bm25 = bm25s.BM25(method="lucene", k1=0.9, b=0.4)
        self.bm25.index([terms(document) for document in documents], show_progress=False)

    def search(self, query: str, count: int) -> list[int]:
        """Return the indices of the top documents that share a term with the query."""
        if not (wanted := terms(query)):
            return []
        scores = self.bm25.get_scores(wanted)
        hits = np.flatnonzero(scores)
        return hits[np.argsort(-scores[hits], kind="stable")][:count].tolist()
