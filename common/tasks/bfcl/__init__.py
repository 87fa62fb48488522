"""BFCL's multi-turn sets (Patil et al., 2025), run and graded by its package. Evaluation only."""

import json
from dataclasses import replace
from functools import cache, cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...errors import UserError
from ...records import Action, Message, Step
from ...seeds import stable_seed
from .. import calls, isolation
from ..sandbox import Sandbox

CATEGORIES = ("base", "miss_func", "miss_param", "long_context")
MAX_STEPS = 20  # BFCL stops a task if one user message takes more tool-calling replies than this.
SYSTEM = "Carry out each request with the tools. When it is done, or cannot be, reply with no call."
TYPES = {"dict": "object", "float": "number"}  # BFCL's schemas use Python's type names.


def folder_of(package: str) -> Path:
    if not ((spec := find_spec(package)) and spec.origin):
        raise UserError("--env bfcl needs: pip install --no-deps bfcl-eval==2026.3.23 mpmath")
    return Path(spec.origin).parent


def json_types(part: dict[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    return part | {"type": TYPES.get(kind, kind)} if isinstance(kind, str) else part


@cache
def rows(file: str, key: str) -> dict[str, Any]:
    """Read one of the package's JSON Lines files, indexed by `key`."""
    lines = (folder_of("bfcl_eval") / "data" / file).read_bytes().splitlines()
    hook = json_types if key == "name" else None
    return {row[key]: row for row in (json.loads(line, object_hook=hook) for line in lines)}


def tools_of(classes: list[str]) -> calls.Schemas:
    from bfcl_eval.constants.executable_backend_config import MULTI_TURN_FUNC_DOC_FILE_MAPPING

    files = [f"multi_turn_func_doc/{MULTI_TURN_FUNC_DOC_FILE_MAPPING[name]}" for name in classes]
    return {name: row for file in files for name, row in rows(file, "name").items()}


class BFCL:
    any_call_form = True  # see `calls`

    def __init__(self, category: str = "base") -> None:
        if category not in CATEGORIES:
            raise UserError(f"--env-args: category is one of {', '.join(CATEGORIES)}")
        file = f"BFCL_v4_multi_turn_{category}.json"
        self.entries, self.answers = rows(file, "id"), rows(f"possible_answer/{file}", "id")
        isolation.method()  # Without isolation, fail now rather than at the first episode.
        self.description = f"BFCL multi_turn_{category}, which has only test tasks"

    def tasks(self, split: str) -> list[str]:
        return sorted(self.entries, key=stable_seed) if split == "test" else []

    def reset(self, task: str, *, seed: int) -> Step:
        self.close()
        self.entry, self.schemas = (
            self.entries[task],
            tools_of(self.entries[task]["involved_classes"]),
        )
        self.made: list[list[list[str]]] = [[]]  # the calls, by user message and then by reply
        withheld = [n for names in self.entry.get("missed_function", {}).values() for n in names]
        offered = [schema for name, schema in self.schemas.items() if name not in withheld]
        tools = [{"type": "function", "function": schema} for schema in offered]
        return Step(messages=[{"role": "system", "content": SYSTEM, "tools": tools}, *self.asks()])

    def asks(self) -> list[Message]:
        turn = len(self.made) - 1
        if names := self.entry.get("missed_function", {}).get(str(turn)):
            added = json.dumps([self.schemas[name] for name in names if name in self.schemas])
            return [{"role": "user", "content": f"You now also have these tools: {added}"}]
        return self.entry["question"][turn]

    @cached_property
    def sandbox(self) -> Sandbox:
        """Start a sandbox: BFCL evaluates calls as code and keeps episode state in globals."""
        packages = [folder_of(package) for package in ("bfcl_eval", "mpmath")]
        folders = [str(package.parent) for package in packages]
        sandbox = Sandbox(Path(__file__).with_name("worker.py"), visible=folders)
        sandbox.ask("start", folders, self.entry)
        return sandbox

    def parse(self, text: str) -> Action | None:
        return calls.parse_all(text, self.schemas)

    def step(self, action: Action | None) -> Step:
        tried = calls.split(action) if action else []
        readable = [call for call in tried if call[0] != calls.UNREADABLE]
        if not readable:  # As in BFCL, a malformed call ends the turn, like a reply with no call.
            return replace(self.next_request(), valid=not tried)
        written = [self.as_code(name, arguments) for name, arguments in readable]
        self.made[-1].append([code for code in written if code])
        if len(self.made[-1]) > MAX_STEPS:
            return self.grade()
        results = iter(self.sandbox.ask("execute", self.made[-1][-1]))
        texts = [next(results) if code else "Error: no such call." for code in written]
        messages = [{"role": "tool", "content": text} for text in texts]
        return Step(messages=messages, valid=not any(text.startswith("Error") for text in texts))

    def next_request(self) -> Step:
        if len(self.made) == len(self.entry["question"]):
            return self.grade()
        self.made.append([])
        return Step(messages=self.asks())

    def as_code(self, name: str, arguments: dict[str, Any]) -> str | None:
        """Write a call as code. Only a known name, plain keywords and literals get evaluated."""
        if name not in self.schemas or not all(key.isidentifier() for key in arguments):
            return None
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"

    def grade(self) -> Step:
        """Grade the episode. As in BFCL, it fails if it has not reached the last user message."""
        gold = self.answers[self.entry["id"]]["ground_truth"]
        made = [[step for step in turn if step] for turn in self.made]
        won = len(made) == len(gold) and self.sandbox.ask("check", made, gold)
        return Step(messages=[], reward=float(won), done=True, success=won)

    def close(self) -> None:
        if sandbox := vars(self).pop("sandbox", None):
            sandbox.close()
