"""The page that a shopper is on, and three ways to render it."""

import math
from dataclasses import dataclass, field

from .shop import Product

PAGE_SIZE = 10
ROW_WORDS, ITEM_WORDS = 6, 12  # title words on short pages: in the results, and on the item page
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
    def ranked(self) -> dict[int, Product]:
        """Return the listed products, keyed by their rank among all results."""
        return dict(enumerate(self.listed, (self.number - 1) * PAGE_SIZE + 1))

    @property
    def item(self) -> Product:
        assert self.product is not None, f"the {self.kind} page shows no single product"
        return self.product

    @property
    def tab_text(self) -> list[str]:
        tabs = {"description": [self.item.description], "features": self.item.bullets}
        return [text.strip() for text in tabs.get(self.kind, []) if text]  # there are no reviews


def first_words(title: str, count: int) -> str:
    return " ".join(title.split()[:count])


def short_row(product: Product) -> tuple[str, str]:
    """Return a result's title and lowest price. Omit cents, since price caps are whole dollars."""
    dollars = product.price_tag.split()[0].partition(".")[0]
    return first_words(product.title, ROW_WORDS), dollars


def short(page: Page, before: Page | None, instruction: str) -> str:
    """Like `compact`, but shorten titles, show ranks for item codes, and do not repeat `before`."""
    if before and before.kind == page.kind == "item":  # an option was clicked
        left = ", ".join(name for name in page.item.options if name not in page.chosen)
        return f"Chosen: {'; '.join(page.chosen.values())}" + f". Not chosen: {left}" * bool(left)
    if before and before.kind == page.kind == "results" and before.ranked == page.ranked != {}:
        return "The same results."
    if page.kind == "results":
        rows = {rank: short_row(product) for rank, product in page.ranked.items()}
        lines = [f"{rank}: {price} {title}" for rank, (title, price) in rows.items()]
        return "\n".join(lines) or "No results."
    if page.kind == "item":
        lines = [f"{page.item.price_tag} {first_words(page.item.title, ITEM_WORDS)}"]
        for name, values in page.item.options.items():
            offer = f"{page.chosen[name]} chosen" if name in page.chosen else "; ".join(values)
            lines.append(f"{name}: {offer}")
        return "\n".join(lines)
    return compact(page, instruction)


def compact(page: Page, instruction: str) -> str:
    """Render a page for a chat: omit the repeated instruction and buttons; show chosen options."""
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
    """Render the benchmark's `text` mode, except that the last page does not reveal the score."""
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
