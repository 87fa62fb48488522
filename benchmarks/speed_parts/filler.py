"""An environment that only makes work: pages of a fixed size, and a coin toss at the end."""

import random
from typing import Any

# One token each, in the usual vocabularies.
WORDS = (
    "red blue green black white small large light heavy soft hard new old cheap long short cup "
    "chair table lamp book shirt shoe bag box door wood glass steel paper price size item page"
).split()


class Filler:
    """With SmolLM2's template, the opening has by default 150 tokens and each later page 75."""

    def __init__(self, turns: int, opening: int = 120, later: int = 64) -> None:
        self.turns, self.opening, self.later = turns, opening, later  # the pages' words

    def tasks(self, split: str) -> list[str]:
        return [f"{split}-{i}" for i in range(1000)]

    def page(self, words: int) -> list[dict[str, str]]:
        return [{"role": "user", "content": " ".join(self.rng.choices(WORDS, k=words))}]

    def reset(self, task: str, *, seed: int) -> dict[str, Any]:
        self.rng, self.left = random.Random(task), self.turns
        return {"messages": self.page(self.opening)}

    def parse(self, text: str) -> dict[str, Any]:
        return {"key": text, "span": (max(len(text) - 24, 0), len(text))}  # about six tokens

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        self.rng, self.left = random.Random(f"{self.rng.random()}{action['key']}"), self.left - 1
        won = not self.left and self.rng.random() < 0.5
        return {"messages": self.page(self.later), "done": not self.left, "reward": float(won)}
