"""ScienceWorld (Wang et al., 2022): school experiments as text games, run by the real package."""

import os
import random
import re
import shutil
import threading
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from ..errors import UserError
from ..records import Action, Step
from ..text import find_action, system_prompt

SYSTEM = (
    "Do the science task. End each reply with one command, as in <action>look around</action>. "
    "Focus only on what the task names: anything else fails it. Commands: {commands}."
)
BLOCK = re.compile(r"<action>\s*+([^<]*[^<\s])\s*+</action>")
REFUSALS = ("No known action", "Unknown action")
JAVA_OPTIONS = "-XX:+UseSerialGC -Xms32m -XX:TieredStopAtLevel=1"  # cuts memory use to a third
LOADING = threading.Semaphore(os.cpu_count() or 1)  # Too many JVMs loading at once would time out.


class ScienceWorld:
    """`names` selects some of the 30 tasks, and `without` leaves out those with these ids."""

    no_replay = "it lists a room's things in an order that changes from one reset to the next"

    def __init__(
        self,
        names: list[str] | None = None,
        without: str = "",  # such as "5-1 5-2"
        simplifications: str = "easy",  # passed to the package
        thought: bool = False,
    ) -> None:
        self.system = system_prompt(SYSTEM, thought)
        if not (find_spec("scienceworld") and shutil.which("java")):
            raise UserError("--env scienceworld needs Java and: pip install scienceworld==1.2.3")
        from scienceworld.constants import ID2TASK

        self.names, self.simplifications = names or list(ID2TASK.values()), simplifications
        if not isinstance(self.names, list) or not {*self.names} <= {*ID2TASK.values()}:
            raise UserError(f"--env-args: names is a list from {', '.join(ID2TASK.values())}")
        if not (ids := set(str(without).split())) <= ID2TASK.keys():
            raise UserError(f"--env-args: without is a string of ids from {' '.join(ID2TASK)}")
        self.names = [name for name in self.names if name not in map(ID2TASK.get, ids)]
        if not isinstance(simplifications, str):
            raise UserError(
                '--env-args: simplifications is a string, such as "easy,openContainers"'
            )
        self.description = (
            f"ScienceWorld ({len(self.names)} tasks; simplifications: {simplifications or 'none'})"
        )

    @cached_property
    def game(self) -> Any:
        """Start a JVM per instance, as game state is global. It ends when our pipe closes."""
        from scienceworld import ScienceWorldEnv

        os.environ.setdefault("JAVA_TOOL_OPTIONS", JAVA_OPTIONS)
        return ScienceWorldEnv()

    def load(self, name: str, variation: int, gold_path: bool = False) -> None:
        """The package takes "easy" only alone. In a list it fails, and says so only in `step`."""
        words = set(self.simplifications.replace(",", " ").split())
        try:
            if "easy" in words and len(words) > 1:
                self.game.load(name, variation, "easy")  # What it stands for depends on the task.
                words = words - {"easy"} | set(self.game.get_simplifications_used().split(", "))
            self.game.load(name, variation, ",".join(sorted(words)), generateGoldPath=gold_path)
        except ValueError as error:
            raise UserError(f"--env-args: {error}") from None

    @cached_property
    def splits(self) -> dict[str, list[str]]:
        """Interleave the tasks' variations, so that the first 200 of a split cover all tasks."""
        ranked: dict[str, list[tuple[int, str]]] = {"train": [], "dev": [], "test": []}
        for name in self.names:
            self.load(name, 0)
            for split, tasks in ranked.items():
                variations = getattr(self.game, f"get_variations_{split}")()
                tasks += [(rank, f"{name}/{number}") for rank, number in enumerate(variations)]
        return {split: [task for _, task in sorted(tasks)] for split, tasks in ranked.items()}

    def tasks(self, split: str) -> list[str]:
        return self.splits[split]

    def reset(self, task: str, *, seed: int) -> Step:
        name, variation = task.split("/")
        self.task, self.score = (name, int(variation)), 0
        self.plan: list[str] | None = None
        with LOADING:
            self.load(*self.task)
            opening = f"{self.game.get_task_description()}\n{self.game.server.step('look around')}"
        system = self.system.format(commands=", ".join(self.game.get_possible_actions()))
        messages = [{"role": "system", "content": system}, {"role": "user", "content": opening}]
        return Step(messages=messages, facts={"category": name})

    def parse(self, text: str) -> Action | None:
        found = find_action(BLOCK, text)
        return found and Action(key=" ".join(found[1].lower().split()), span=found.span(1))

    def step(self, action: Action | None) -> Step:
        if action is None:
            refusal = {"role": "user", "content": "Write a command in <action> tags."}
            return Step(messages=[refusal], valid=False)
        # Bypass the package's `step`, which would also list thousands of valid commands.
        server, before = self.game.server, self.score
        text, score = server.step(action.key), round(100 * server.getScore())
        self.score = max(score, 0)  # Focusing on the wrong object scores -100.
        if self.plan and self.plan[0] == action.key:
            self.plan.pop(0)
        out_of_moves = server.getNumMoves() > self.game.envStepLimit  # `wait` takes several.
        return Step(
            messages=[{"role": "user", "content": text}],
            reward=(self.score - before) / 100,
            done=score < 0 or score == 100 or out_of_moves or server.getCompleted(),
            success=score == 100,
            valid=not text.startswith(REFUSALS),
        )

    def demonstrate(self, rng: random.Random, skill: float) -> str:
        """Follow the gold path, which knows where things are. Lower skill wastes more turns."""
        if self.plan is None:  # Finding the path can take seconds, so do it only on demand.
            with LOADING:
                self.load(*self.task, gold_path=True)
                self.game.server.step("look around")
            self.plan = [command.lower() for command in self.game.get_gold_action_sequence()]
        # A digit answers an open menu, so it must come next.
        on_path = self.plan and (self.plan[0].isdigit() or rng.random() < skill)
        command = self.plan[0] if on_path else rng.choice(["inventory", "task"])
        return f"<action>{command}</action>"

    def close(self) -> None:
        if game := vars(self).pop("game", None):
            game._gateway.java_process.kill()  # The package's `close` does not wait for the JVM.
            game._gateway.java_process.wait()
            game.close()
