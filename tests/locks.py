"""The Lock of docs/environments.md, with one change in each class."""

import random
import re
import time


def says(text, **rest):
    return {"messages": [{"role": "user", "content": text}], **rest}


class Lock:
    def tasks(self, split):
        codes = [f"{number:03}" for number in random.Random(0).sample(range(1000), 1000)]
        return {"train": codes[:700], "dev": codes[700:800], "test": codes[800:]}[split]

    def reset(self, task, *, seed):
        self.left = list(task)
        return says(f"The code is {' '.join(task)}. Reply with one key at a time, as in: press 5")

    def parse(self, text):
        found = re.search(r"press (\d)", text)
        return {"key": found[1], "span": found.span()} if found else None

    def step(self, action):
        if action is None:
            return says("Press a key.", valid=False)
        right = action["key"] == self.left.pop(0)
        won = right and not self.left
        step = says("Click." if right else "The lock jams.", reward=float(won))
        return step | {"done": won or not right} | self.change(right, won)

    def change(self, right, won):
        return {}

    def demonstrate(self, rng, skill):
        return f"press {self.left[0] if rng.random() < skill else 0}"


class Crash(Lock):
    def change(self, right, won):
        if not right:
            raise ValueError("no such key")
        return {}


class Nan(Lock):
    def change(self, right, won):
        return {} if right else {"reward": float("nan")}


class Hang(Lock):
    def change(self, right, won):
        time.sleep(0 if right else 10**6)
        return {}


class StepCost(Lock):
    def change(self, right, won):
        return {"reward": won - 0.01}


class Graded(Lock):
    def change(self, right, won):
        return {"reward": 0.3 * right}


class Negative(Lock):
    def step(self, action):
        return super().step(action) | ({"reward": -1.0, "done": True} if action is None else {})

    def change(self, right, won):
        return {"reward": -float(not right)}


class Points(Lock):
    def change(self, right, won):
        return {"reward": 10.0 * right}


class CostlyCrash(Crash):
    """Every step costs, so an early crash has the highest sum of rewards."""

    def change(self, right, won):
        return super().change(right, won) | {"reward": -1.0}


class SaysWon(Lock):
    """A point for each key, and `success` only for a win."""

    def change(self, right, won):
        return {"reward": float(right)} | ({"success": True} if won else {})


class Huge(Lock):
    def change(self, right, won):
        return says("Click. " * 150_000) if right and not won else {}


class Stateful(Lock):
    def reset(self, task, *, seed):
        return super().reset(task, seed=seed) | {"facts": {"state": {"left": 3}, "at": (0, 0)}}

    def step(self, action):
        step = super().step(action)
        state = {"left": len(self.left)} | ({"open": True} if step.get("reward") else {})
        return step | {"facts": {"state": state, "at": (0, 0)} | ({"key": 1} if action else {})}
