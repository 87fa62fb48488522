"""The built-in tasks: a search through records, a scan for a maximum, and a binary search.

Each task has one read-only tool, so repeating a call is useless. The demonstrator knows only the
results of its own calls. When it forgets, it knows only the last result.
"""

import random
import re

from ...records import Action, Message
from ...text import find_action
from ..calls import schema

NAMES = """
    oak elm ash pine fox owl bee cat red blue gold gray north south east west sun moon star rain
""".split()
WORDS = "apple bread cheese egg fish honey lemon milk rice salt soup tea".split()
SPLIT_SIZES = {"train": 30_000, "dev": 1_000, "test": 1_000}
SYSTEM = "Reply with one call."
NATIVE_SYSTEM = (
    "Find the answer with the tools. Make one call, and wait for its result. When you know the "
    "answer, give it by calling the tool answer."
)
CALL = re.compile(r"^[ \t`*]*((read|weigh|guess|answer)[ \t]+(\w+))[ \t\r`*.]*$", re.M | re.I)


class Puzzle:
    """A call is a tool name followed by one of `options`. The `answer` tool ends the task."""

    family: str
    tool: str
    about: str  # what the tool does, for a model that takes tools
    parameter = "name", "string"

    def __init__(self, question: str, options: list[str], solution: str) -> None:
        self.question, self.options, self.solution = question, options, solution
        self.opening = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": f"{question} Calls: {self.tool} X, answer X."},
        ]
        self.tried: list[str] = []
        self.reward: float | None = None

    def native_opening(self) -> list[Message]:
        name, kind = self.parameter
        option = {name: (kind, f"One of {', '.join(self.options)}.")}
        tools = [
            schema(self.tool, self.about, **option),
            schema("answer", "Give the final answer. This ends the task.", **option),
        ]
        system = {"role": "system", "content": NATIVE_SYSTEM, "tools": tools}
        return [system, {"role": "user", "content": self.question}]

    def call(self, key: str) -> str:
        tool, _, option = key.partition(" ")
        if tool not in (self.tool, "answer") or option not in self.options:
            return f"Error: there is no call {key}."
        if tool == "answer":
            self.reward = float(option == self.solution)
            return ""
        self.tried.append(option)
        return self.result(option)

    def result(self, option: str) -> str:
        raise NotImplementedError

    def demonstrate(self, rng: random.Random, forgets: bool) -> str:
        known = self.tried[-1:] if forgets else self.tried
        if found := self.conclusion(known):
            return f"answer {found}"
        return f"{self.tool} {rng.choice(self.candidates(known))}"

    def conclusion(self, known: list[str]) -> str | None:
        """Return the answer if the results of the `known` calls reveal it."""
        return self.solution if self.solution in known else None

    def candidates(self, known: list[str]) -> list[str]:
        return [option for option in self.options if option not in known]


class Records(Puzzle):
    family, tool = "records", "read"
    about = "Show what one record holds."

    def __init__(self, rng: random.Random) -> None:
        self.holds = dict(zip(rng.sample(NAMES, 6), rng.sample(WORDS, 6), strict=True))
        names = list(self.holds)
        wanted = rng.choice(names)
        question = f"Records: {' '.join(names)}. Which one holds {self.holds[wanted]}?"
        super().__init__(question, names, wanted)

    def result(self, option: str) -> str:
        verdict = "a match" if option == self.solution else "no match"
        return f"It holds {self.holds[option]}: {verdict}."


class Heaviest(Puzzle):
    family, tool = "heaviest", "weigh"
    about = "Weigh one box."

    def __init__(self, rng: random.Random) -> None:
        self.weights = dict(zip(rng.sample(NAMES, 4), rng.sample(range(1, 10), 4), strict=True))
        names = list(self.weights)
        question = f"Boxes: {' '.join(names)}. Which one is the heaviest?"
        super().__init__(question, names, max(names, key=self.weights.__getitem__))

    def result(self, option: str) -> str:
        leader = max(self.tried, key=self.weights.__getitem__)
        return f"It weighs {self.weights[option]}. Heaviest so far: {leader}."

    def conclusion(self, known: list[str]) -> str | None:
        return self.solution if set(known) == set(self.options) else None


class Number(Puzzle):
    family, tool = "number", "guess"
    about = "Try a number, and learn whether the hidden one is higher, lower or the same."
    parameter = "number", "integer"

    def __init__(self, rng: random.Random) -> None:
        digits = [str(digit) for digit in range(rng.randint(0, 2), rng.randint(8, 10))]
        question = f"Which number from {digits[0]} to {digits[-1]} is hidden?"
        super().__init__(question, digits, rng.choice(digits))

    def result(self, option: str) -> str:
        if option == self.solution:
            return "That is it."
        return "Go higher." if option < self.solution else "Go lower."

    def candidates(self, known: list[str]) -> list[str]:
        """Return the numbers that no known result has ruled out."""
        low = max((guess for guess in known if guess < self.solution), default="")
        high = min((guess for guess in known if guess > self.solution), default="z")
        return [option for option in self.options if low < option < high]


FAMILIES = [Records, Heaviest, Number]


class Generated:
    description = "built-in CodeGym (generated tasks, not the benchmark)"

    def tasks(self, split: str) -> list[str]:
        return [f"{split}-{i}" for i in range(SPLIT_SIZES[split])]

    def open(self, task: str, seed: int) -> Puzzle:
        family = FAMILIES[int(task.partition("-")[2]) % len(FAMILIES)]
        return family(random.Random(task))

    def parse(self, text: str) -> Action | None:
        """Parse the first call that is on a line of its own."""
        found = find_action(CALL, text)
        return Action(key=f"{found[2]} {found[3]}".lower(), span=found.span(1)) if found else None
