"""Where a whole run of each script spends its time, at one size and at ten times that."""

import contextlib
import io
import tempfile
from collections import defaultdict
from types import ModuleType
from typing import Any
from unittest.mock import patch

import agent_reflex
import cope
import deloop
import roft
import trca

from .measure import Figures, clock

# A phase includes all that it calls, so an evaluation's rollouts count as `evaluate`.
PHASES = ("warm_start", "evaluate", "rollout", "retrospect", "accumulate")
# The tiny model leaves the most time to Python, which is where a cost could grow too fast.
FLAGS = "--model tiny --warm-start 200 --sampler torch"
ONLINE = {"--eval-tasks": 20, "--tasks-per-update": 4}
SCRIPTS: dict[ModuleType, tuple[str, dict[str, int]]] = {  # fixed flags, and those that grow
    cope: ("--updates 3", ONLINE),
    trca: ("--updates 3", ONLINE),
    roft: ("--updates 3", ONLINE),
    deloop: ("", {"--eval-tasks": 20, "--mine-pairs": 64}),
    agent_reflex: ("--updates 3 --min-tasks 1 --batches 2 --noise-tasks 4", ONLINE),
}


def timed_run(script: ModuleType, flags: list[str]) -> Figures:
    """The seconds of each phase. `other` has loading, the signal, saving and the report."""
    seconds, running = defaultdict[str, float](float), list[str]()

    def timed(name: str, function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            running.append(name)
            began = clock()
            try:
                return function(*args, **kwargs)
            finally:
                running.pop()
                if not running:
                    seconds[f"{name}_seconds"] += clock() - began

        return call

    wrapped = {name: timed(name, vars(script)[name]) for name in PHASES if name in vars(script)}
    with (
        tempfile.TemporaryDirectory() as out,
        patch.multiple(script, **wrapped),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        began = clock()
        script.main([*flags, "--out", out])
        total = clock() - began
    return seconds | {"other_seconds": total - sum(seconds.values()), "seconds": total}


def phases(script: ModuleType, device: str) -> tuple[Figures, Figures]:
    """Time a small run and a large one, which share a cached warm start."""
    fixed, growing = SCRIPTS[script]

    def run(times: int) -> Figures:
        sizes = [word for flag, size in growing.items() for word in (flag, str(times * size))]
        return timed_run(script, [*f"{FLAGS} {fixed} --device {device}".split(), *sizes])

    run(1)  # compiles, and makes the warm start
    return run(1), run(10)
