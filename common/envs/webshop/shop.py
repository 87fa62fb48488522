"""Products, goals and the search engine."""

import re
from dataclasses import dataclass

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN  # Lucene's 33

MAX_RESULTS = 50
# Words as Lucene cuts them: "3.5", "1,000", "u.s.a" and "women's" are one word each.
WORD = re.compile(r"\w+(?:(?:(?<=\d)[.,;'’](?=\d)|(?<=[^\W\d])[.:'’](?=[^\W\d]))\w+)*")


@dataclass(frozen=True, kw_only=True, slots=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    options: dict[str, list[str]]  # "color": ["red", "blue"]
    price: float
    price_tag: str  # what pages show: it may be a range
    attributes: list[str]  # hidden: only the reward reads these last three
    query: str
    categories: frozenset[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class Goal:
    instruction: str
    keywords: str  # the part of the instruction that the demonstrator searches for
    product: Product  # the one that it was written for; others may satisfy it too
    attributes: list[str]
    options: list[tuple[str, str]]  # (name, value); the name is "" in goals that people wrote
    price_cap: float


def words(text: str) -> list[str]:
    found = (word.removesuffix("'s").removesuffix("’s") for word in WORD.findall(text.lower()))
    return [word for word in found if word not in STOPWORDS_EN]


def terms(text: str) -> list[str]:
    stems = Stemmer.Stemmer("porter").stemWords(words(text))  # threads cannot share a stemmer
    return [stem for stem in stems if stem]  # the stem of "s" is empty, which bm25s cannot look up


def document(product: Product) -> str:
    """What the original indexes of a product."""
    options = (f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], *options])


class Shop:
    """BM25 over products, with the original's settings."""

    def __init__(self, products: list[Product]) -> None:
        self.products = products
        self.index = bm25s.BM25(method="lucene", k1=0.9, b=0.4)
        self.index.index([terms(document(product)) for product in products], show_progress=False)

    def search(self, query: str) -> list[Product]:
        if not (wanted := terms(query)):
            return []
        scores = self.index.get_scores(wanted)
        hits = np.flatnonzero(scores)
        ranked = hits[np.argsort(-scores[hits], kind="stable")]
        return [self.products[i] for i in ranked[:MAX_RESULTS]]
