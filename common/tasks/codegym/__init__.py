"""The agent runs a small algorithm through tool calls, as in CodeGym (Du et al., 2025)."""

import random
from functools import cache
from pathlib import Path

from ...records import Action, Message, Step
from .. import calls
from .generated import Generated, Puzzle
from .official import Official, Program

load_official = cache(Official)  # All instances share one copy.


class CodeGym:
    """`data` is a folder with CodeGym's tasks and environments. See docs/codegym.md."""

    any_call_form = True  # see `calls`
    native_tools = False

    def __init__(self, data: str | None = None) -> None:
        self.source = Generated() if data is None else load_official(Path(data).expanduser())
        self.description, self.has_native_form = self.source.description, data is None
        self.game: Puzzle | Program | None = None

    def tasks(self, split: str) -> list[str]:
        return self.source.tasks(split)

    def reset(self, task: str, *, seed: int) -> Step:
        self.close()
        self.game = self.source.open(task, seed)
        opening: list[Message] = self.game.opening
        if self.native_tools and isinstance(self.game, Puzzle):
            opening = self.game.native_opening()
            self.schemas = {t["function"]["name"]: t["function"] for t in opening[0]["tools"]}
        return Step(messages=opening, facts={"category": self.game.family})

    def parse(self, text: str) -> Action | None:
        return calls.parse(text, self.schemas) if self.native_tools else self.source.parse(text)

    def result(self, action: Action) -> str:
        assert self.game
        if not self.native_tools:
            return self.game.call(action.key)
        ((name, arguments),) = calls.split(action)
        if problem := calls.mistake(name, arguments, self.schemas):
            return f"Error: {problem}"
        (option,) = arguments.values()
        return self.game.call(f"{name} {option}".lower())

    def step(self, action: Action | None) -> Step:
        assert self.game
        advice = " Go on with a tool, or call the tool answer." if self.native_tools else ""
        text = self.result(action) if action else f"Error: the reply holds no call.{advice}"
        if self.game.reward is not None:  # Hide CodeGym's last message: it reveals the answer.
            reward = self.game.reward
            return Step(messages=[], reward=reward, done=True, success=reward >= 1)
        valid = not text.startswith("Error")
        role = "tool" if self.native_tools and action else "user"
        return Step(messages=[{"role": role, "content": text}], valid=valid)

    def demonstrate(self, rng: random.Random, skill: float) -> str:
        """Reply as an expert or, with probability 1 - skill, forget the earlier calls."""
        assert self.game
        return self.game.demonstrate(rng, forgets=rng.random() >= skill)

    def close(self) -> None:
        if isinstance(self.game, Program):
            self.game.sandbox.close()
