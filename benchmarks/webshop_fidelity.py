"""Compare our WebShop with recordings of the original. The results are in docs/webshop.md.

    python -m benchmarks.webshop_fidelity FOLDER

FOLDER holds the small set and three recordings of the original: oracle_traces.jsonl (episodes),
oracle_search.jsonl (Lucene's hits) and oracle_title_nouns.json (spaCy's nouns for each title).
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import tyro

from common.tasks.webshop import WebShop, reward
from common.tasks.webshop.shop import Goal

Check = tuple[str, bool]  # the check's name, and whether it passed


def rows(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def replay(env: WebShop, traces: list[Any], asins: set[str]) -> Iterator[Check]:
    for trace in traces:
        start = env.reset(str(trace["goal_index"]), seed=0)
        yield "same page", start.messages[-1]["content"] == trace["reset_obs"]
        for recorded in trace["steps"]:
            step = env.step(env.parse(recorded["action"]))
            if recorded["done"]:
                yield "same reward", step.done and abs(step.reward - recorded["reward"]) < 1e-9
                yield "same success", step.success == (recorded["reward"] == 1)
                continue
            if listed := [label for label in recorded["clickables"] if label in asins]:
                same_items = listed == [product.asin.lower() for product in env.page.listed]
                yield "results page with the same items in the same order", same_items
                if not same_items:
                    continue
            same_links = list(env.links()) == recorded["clickables"]
            yield "same page", same_links and step.messages[0]["content"] == recorded["obs"]


def original_accepts_exact_options(goal: Goal) -> bool:
    chosen = [reward.plain_colour(value) for _, value in goal.options]
    wanted = [v if v in reward.COLOURS else f"{name} {v}" for name, v in goal.options]
    return all(any(reward.alike(c, w) for c in chosen) for w in wanted)


def checks(folder: Path) -> Iterator[Check]:
    env = WebShop(str(folder), pages="original")
    shop, _ = env.source.open("0")
    goals = [env.source.open(t)[1] for split in ("test", "dev", "train") for t in env.tasks(split)]
    by_asin = {product.asin: product for product in shop.products}
    by_query = {goal.instruction.lower(): goal for goal in goals}
    traces = rows(folder / "oracle_traces.jsonl")
    tagged = json.loads((folder / "oracle_title_nouns.json").read_bytes())
    nouns = {by_asin[asin].title: words for asin, words in tagged.items()}

    for row in rows(folder / "oracle_search.jsonl"):
        query, hits = row["query"], [by_asin[asin] for asin, _ in row["hits"]]
        ours, target = shop.search(query), by_query[query].product
        yield "same top search hit", ours[0] is hits[0]
        for product in hits[:10]:
            yield "hit of the first page is on ours", product in ours[:10]
            by_words = reward.type_match(product, target)
            with patch.object(reward, "words", nouns.get):
                yield "same type factor", by_words == reward.type_match(product, target)
    for goal in goals:
        exact = reward.score(goal.product, [value for _, value in goal.options], goal)
        yield "exact purchase scores 1", exact == 1
        yield "exact purchase scores 1 in the original", original_accepts_exact_options(goal)

    asins = {asin.lower() for asin in by_asin}
    yield from replay(env, traces, asins)
    with patch.object(reward, "words", nouns.get):
        for name, held in replay(env, traces, asins):
            if name == "same reward":
                yield "same reward, given spaCy's nouns", held


def compare(folder: Path) -> dict[str, tuple[int, int]]:
    """Return (times passed, times run) for each check."""
    results = defaultdict(list)
    for name, held in checks(folder):
        results[name].append(held)
    return {name: (sum(held), len(held)) for name, held in results.items()}


def main(folder: Path, /) -> None:
    for name, (held, tried) in compare(folder).items():
        print(f"{name}: {held} of {tried} ({held / tried:.1%})")


if __name__ == "__main__":
    tyro.cli(main)
