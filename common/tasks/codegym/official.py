"""CodeGym's own tasks. Their environments are Python files, which run in a sandbox."""

import json
import random
import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ...files import json_records, record_files
from ...records import Action, Message
from ...seeds import stable_seed
from ...text import call_key, expect, find_action, reading
from .. import isolation
from ..sandbox import Sandbox
from ..splits import divided, file_split, held_out_note, row_split

BEGIN, END = "<|FunctionCallBegin|>", "<|FunctionCallEnd|>"
CALL = re.compile(r"{0}((?:(?!{0}).)*?){1}".format(*map(re.escape, (BEGIN, END))), re.DOTALL)
ABILITY = re.compile(r"[^@]*@(.*?__(\w+))@(.*)", re.DOTALL)  # version@file_stem@configuration
LAYOUT = 'It needs tasks with "prompt" and "ability", and their .py files. See docs/codegym.md.'


@dataclass(frozen=True)
class Task:
    opening: list[Message]
    file: Path
    class_name: str
    configuration: str


def parse(text: str) -> Action | None:
    """Parse the first call: a JSON object with a name and parameters, or a list of one such."""
    found = find_action(CALL, text)
    try:
        value = json.loads(found[1]) if found else None
    except (ValueError, RecursionError):
        return None
    match value[0] if isinstance(value, list) and len(value) == 1 else value:
        case {"name": str(name), "parameters": dict(parameters)} if found and name.isidentifier():
            return Action(key=call_key(name, parameters), span=found.span())
    return None


class Program:
    """One episode, which runs in its own process."""

    family = "CodeGym"

    def __init__(self, task: Task, seed: int) -> None:
        self.opening = task.opening
        self.reward: float | None = None
        self.made: list[str] = []  # the calls so far, as JSON
        self.plan: list[str] | None = None  # the remaining calls of the reference solution
        self.sandbox = Sandbox(Path(__file__).with_name("worker.py"))
        source = task.file.read_text(encoding="utf-8-sig")
        self.sandbox.ask("start", source, task.class_name, task.configuration, seed)

    def call(self, key: str) -> str:
        name, _, parameters = key.partition(" ")
        call = json.dumps({"name": name, "parameters": json.loads(parameters)}, sort_keys=True)
        text, self.reward = self.sandbox.ask("step", call)
        self.made.append(call)
        if self.plan and self.plan[0] == call:
            del self.plan[0]
        return str(text)

    def demonstrate(self, rng: random.Random, forgets: bool) -> str:
        if self.plan is None:
            calls = self.sandbox.ask("solve")
            self.plan = [json.dumps(json.loads(call), sort_keys=True) for call in calls]
        call = rng.choice(self.made) if self.made and (forgets or not self.plan) else self.plan[0]
        return f"{BEGIN}[{call}]{END}"


class Official:
    """CodeGym's tasks, split by environment so that held-out tasks have unseen tools."""

    parse = staticmethod(parse)

    def __init__(self, data: Path) -> None:
        if not data.is_dir():
            raise UserError(f"--data {data} is not a folder. {LAYOUT}")
        programs = {path.stem: path for path in data.rglob("*.py")}
        self.by_id: dict[str, Task] = {}
        named = []
        for path in record_files(data):
            split = file_split(path, data)
            for number, (place, row) in enumerate(json_records(path, "--data", LAYOUT)):
                with reading(place, LAYOUT):
                    if number == 0 and "ability" not in expect(row, dict, "it"):
                        break  # Not a task file: e.g. the environments' source coding problems.
                    named.append((self.add(row, programs), row_split(row, split)))
        if not self.by_id:
            raise UserError(f"--data {data} holds no CodeGym task. {LAYOUT}")
        isolation.method()  # Without isolation, fail now rather than at the first episode.
        self.splits = divided(named, key=lambda task: self.by_id[task].file.stem)
        self.description = f"CodeGym ({len(self.by_id):,} tasks){held_out_note(named)}"

    def add(self, row: dict[str, object], programs: dict[str, Path]) -> str:
        """Add a row's task, and return its id."""
        if not (found := ABILITY.fullmatch(expect(row["ability"], str, "ability"))):
            raise ValueError("ability should be version@id__Class@configuration")
        stem, class_name, configuration = found.groups()
        if stem not in programs:
            raise ValueError(f"there is no {stem}.py")
        opening = [
            {key: expect(message[key], str, key) for key in ("role", "content")}
            for message in expect(row["prompt"], list, "prompt")
        ]
        task = f"{stem}/{stable_seed(configuration):x}"
        self.by_id.setdefault(task, Task(opening, programs[stem], class_name, configuration))
        return task

    def tasks(self, split: str) -> list[str]:
        return self.splits[split]

    def open(self, task: str, seed: int) -> Program:
        return Program(self.by_id[task], seed)
