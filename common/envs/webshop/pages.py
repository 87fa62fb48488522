"""Where a shopper is, and two ways to write that down."""

import math
from dataclasses import dataclass, field

from .shop import Product

PAGE_SIZE = 10
TABS = ("description", "features", "reviews")


@dataclass(frozen=True, kw_only=True)
class Page:
    kind: str = "start"  # or "results", "item", one of TABS, or "done"
    query: str = ""
    results: list[Product] = field(default_factory=list)
    number: int = 1
    product: Product | None = None
    chosen: dict[str, str] = field(default_factory=dict)  # option name -> value

    @property
    def listed(self) -> list[Product]:
        return self.results[(self.number - 1) * PAGE_SIZE : self.number * PAGE_SIZE]

    @property
    def item(self) -> Product:
        assert self.product is not None, f"the {self.kind} page shows no single product"
        return self.product

    @property
    def tab_text(self) -> list[str]:
        tabs = {"description": [self.item.description], "features": self.item.bullets}
        return [text.strip() for text in tabs.get(self.kind, []) if text]  # there are no reviews


def compact(page: Page, instruction: str) -> str:
    """For a chat: no repeated instruction or buttons, and a chosen option shows."""
    if page.kind == "start":
        return instruction
    if page.kind == "results":
        rows = [f"{p.price_tag} {p.title} {p.asin}" for p in page.listed] or ["No results."]
        last = math.ceil(len(page.results) / PAGE_SIZE)
        return "\n".join([f"Page {page.number} of {last}", *rows] if last > 1 else rows)
    if page.kind == "item":
        lines = [f"{page.item.price_tag} {page.item.title}"]
        for name, values in page.item.options.items():
            offer = " ".join(f"[{value}]" for value in values)
            lines.append(
                f"{name}: {f'{page.chosen[name]} chosen' if name in page.chosen else offer}"
            )
        return "\n".join(lines)
    if page.kind == "done":
        return "Thank you for shopping with us!"
    return "\n".join(page.tab_text) or f"No {page.kind}."


def original(page: Page, instruction: str) -> str:
    """The benchmark's `text` mode, except that the last page does not tell the score."""
    if page.kind == "done":
        return compact(page, instruction)
    parts = ["Instruction:", instruction, "Back to Search"]
    if page.kind == "start":
        parts = ["WebShop", "Instruction:", instruction, "Search"]
    elif page.kind == "results":
        parts.append(f"Page {page.number} (Total results: {len(page.results)})")
        parts += ["< Prev", "Next >"] if page.number > 1 else ["Next >"]
        parts += [text for p in page.listed for text in (p.asin, p.title, p.price_tag)]
    elif page.kind == "item":
        parts.append("< Prev")
        parts += [text for name, values in page.item.options.items() for text in (name, *values)]
        parts += [page.item.title, f"Price: {page.item.price_tag}", "Rating: N.A."]
        parts += ["Description", "Features", "Reviews", "Buy Now"]
    else:
        parts += ["< Prev", *page.tab_text]
    return " [SEP] ".join(part.strip() for part in parts)
