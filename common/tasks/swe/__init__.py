"""Fixing a bug in a repository, graded as in SWE-bench (Jimenez et al., 2024)."""

import hashlib
import os
import random
import shutil
import sys
from collections.abc import Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from ...errors import UserError
from ...records import Action, Message, Step
from .. import calls, isolation
from . import generated, native, tools
from .grading import diff, grade, without_tests
from .official import Official
from .trees import Refused

load_official = cache(Official)  # All instances share one copy.


def check_machine() -> None:
    if missing := [program for program in ("git", "bash") if not shutil.which(program)]:
        raise UserError(f"--env swe needs {' and '.join(missing)}")
    isolation.method()


class SWE:
    """`data` is a file of task rows or a folder of such files. See docs/swe.md."""

    any_call_form = True  # see `calls`
    native_tools = False

    def __init__(
        self,
        data: str | None = None,
        checkouts: str | None = None,
        python: str = sys.executable,
        test_seconds: float = 900,
        memory_gb: float = 4,
        docker_args: Sequence[str] = ("--network=none", "--pids-limit=2048"),
    ) -> None:
        self.source: generated.Generated | Official
        if data is None:
            if checkouts:
                raise UserError("--env-args: checkouts needs --data")
            self.source = generated.Generated()
            self.demonstrate = self.demonstration  # real tasks have no demonstrator
        else:
            if not (found := shutil.which(os.path.expanduser(python))):
                raise UserError(f"--env-args: there is no python at {python}")
            if not (test_seconds > 0 and memory_gb > 0):
                raise UserError("--env-args: test_seconds and memory_gb must be above 0")
            options = os.path.abspath(found), test_seconds, memory_gb, tuple(docker_args)
            self.source = load_official(Path(data).expanduser(), checkouts, *options)
        if data is None or checkouts:
            check_machine()
        self.description, self.has_native_form = self.source.description, data is None
        self.tools: tools.Tools | None = None

    @property
    def demonstration_key(self) -> str | None:
        """Built-in tasks follow from our code. Each demonstration runs tests, so they are kept."""
        if not isinstance(self.source, generated.Generated):
            return None
        code = sorted(Path(__file__).parents[2].rglob("*.py"))
        return hashlib.sha256(b"".join(file.read_bytes() for file in code)).hexdigest()

    def tasks(self, split: str) -> list[str]:
        return self.source.tasks(split)

    def reset(self, task: str, *, seed: int) -> Step:
        self.close()
        self.name, self.task = task, self.source.task(task)
        self.tools = tools.Tools(self.task, self.source.open(task, grading=False))
        self.calls: list[str] = []
        system: Message = {"role": "system", "content": self.source.system}
        if self.native_tools:
            system |= {"content": native.SYSTEM, "tools": native.TOOLS}
        messages = [system, {"role": "user", "content": self.task.issue}]
        return Step(messages=messages, facts={"category": self.task.category})

    def parse(self, text: str) -> Action | None:
        return calls.parse(text, native.SCHEMAS) if self.native_tools else tools.parse(text)

    def step(self, action: Action | None) -> Step:
        assert self.tools
        if action and action.tool == "submit":
            return self.grade()
        try:
            if action is None:
                raise Refused("the reply holds no call")
            call = native.as_text(*calls.split(action)[0]) if self.native_tools else action.key
            text, valid = self.tools.call(call), True
            self.calls.append(call)
        except Refused as refusal:
            text, valid = f"Error: {refusal}.", False
        except (FileExistsError, NotADirectoryError, PermissionError) as error:  # a bad path
            text, valid = f"Error: {error.strerror}.", False
        role = "tool" if self.native_tools and action else "user"
        return Step(messages=[{"role": role, "content": text}], valid=valid)

    def grade(self) -> Step:
        assert self.tools
        changes = self.tools.changes
        self.close()
        with closing(self.source.open(self.name, grading=True)) as fresh:
            success, log = grade(self.task, diff(without_tests(changes, self.task)), fresh)
        feedback = {"patch": diff(changes).decode(errors="replace"), "tests": tools.shortened(log)}
        return Step(
            messages=[], reward=float(success), done=True, success=success, feedback=feedback
        )

    def demonstration(self, rng: random.Random, skill: float) -> str:
        assert self.tools
        edited = {path: new for path, (_, new) in self.tools.changes.items()}
        reply = generated.demonstrate(self.name, self.calls, edited, rng, skill)
        return native.as_call(reply) if self.native_tools else reply

    def close(self) -> None:
        if self.tools:
            self.tools.tree.close()
        self.tools = None
