"""Products, goals and the search engine."""

from dataclasses import dataclass

from ..bm25 import Index

MAX_RESULTS = 50


@dataclass(frozen=True, kw_only=True, slots=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    options: dict[str, list[str]]  # "color": ["red", "blue"]
    price: float
    price_tag: str  # the price that pages show, which may be a range
    attributes: list[str]  # Only the reward reads these last three fields; pages hide them.
    query: str
    categories: frozenset[str]


@dataclass(frozen=True, kw_only=True, slots=True)
class Goal:
    instruction: str
    keywords: str  # the demonstrator's good search query, using words from the instruction
    kind: str  # the demonstrator's vague search query, also from the instruction
    product: Product  # the product that the goal was written for; others may satisfy it too
    attributes: list[str]
    options: list[tuple[str, str]]  # (name, value); the name is "" in goals that people wrote
    price_cap: float


def document(product: Product) -> str:
    """Return the text that the original WebShop indexes for a product."""
    options = (f"{name}: {', '.join(values)}" for name, values in product.options.items())
    return " ".join([product.title, product.description, *product.bullets[:1], *options])


class Shop:
    """BM25 over products, with the original's settings."""

    def __init__(self, products: list[Product]) -> None:
        self.products = products
        self.index = Index(map(document, products))

    def search(self, query: str) -> list[Product]:
        return [self.products[i] for i in self.index.search(query, MAX_RESULTS)]
