"""Run one CodeGym environment. A `Sandbox` executes this file."""

import random
import sys
from types import SimpleNamespace
from typing import Any

state = SimpleNamespace()


def start(source: str, class_name: str, configuration: str, seed: int) -> None:
    # The environments import gymnasium only for a base class that they never use, so stub it.
    sys.modules["gymnasium"] = SimpleNamespace(Env=object)  # type: ignore[assignment]
    names: dict[str, Any] = {"__name__": "environment"}
    exec(source, names)

    def make() -> Any:
        random.seed(seed)
        return names[class_name].from_env_str(f"{class_name}@{configuration}")

    state.make, state.env = make, make()


def step(call: str) -> tuple[str, float | None]:
    """Return the call's result, and the reward if the episode is over."""
    _, text = state.env.step(call)
    return str(text), float(state.env.reward) if state.env.finished else None


def solve() -> list[str]:
    """Run the environment's reference solution on a copy, and return its calls."""
    twin, calls = state.make(), []
    plain_step = twin.step

    def recording_step(call: str) -> Any:
        calls.append(call)
        return plain_step(call)

    twin.step = recording_step
    twin.solve()
    return calls
