"""CoPE's experiment: the built-in shop, with three purchases to an episode."""

import random
from dataclasses import replace

from common.records import Action, Step
from common.tasks.webshop import WebShop

PURCHASES = 3
BROWSING = 0.25  # how often the demonstrator opens an item's description, which it never needs


class Basket(WebShop):
    """Each request comes after the last purchase. An episode succeeds if all three are perfect."""

    def __init__(self) -> None:
        super().__init__()
        self.description = "built-in WebShop, three purchases (generated tasks, not the benchmark)"

    def reset(self, task: str, *, seed: int) -> Step:
        self.task = task
        self.scores: list[float] = []
        return self.next_request()

    def next_request(self) -> Step:
        return super().reset(f"{self.task}-{len(self.scores)}", seed=0)

    def step(self, action: Action | None) -> Step:
        step = super().step(action)
        if not step.done:
            return step
        self.scores.append(step.reward)
        if len(self.scores) == PURCHASES:
            return replace(step, reward=sum(self.scores) / PURCHASES, success=min(self.scores) == 1)
        opening = self.next_request()
        return replace(opening, messages=opening.messages[1:])  # without the system message

    def demonstrate(self, rng: random.Random, skill: float) -> str:
        if self.page.kind == "item" and rng.random() < BROWSING:
            return "click[description]"
        return super().demonstrate(rng, skill)
