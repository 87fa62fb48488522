"""Run one EnvScaler environment. A `Sandbox` executes this file."""

import random
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

state = SimpleNamespace()


def start(source: str, class_name: str, configuration: dict[str, Any], seed: int) -> None:
    random.seed(seed)
    names: dict[str, Any] = {"__name__": "environment"}
    exec(source, names)
    try:
        state.env = names[class_name](configuration)
    except TypeError:  # Most classes take no argument.
        state.env = names[class_name]()
    for name, value in configuration.items():
        setattr(state.env, name, value)
    state.initial = deepcopy(vars(state.env))


def call(name: str, arguments: dict[str, Any]) -> str:
    return str(getattr(state.env, name)(**arguments))


def check(source: str) -> bool:
    """Run a check. As in EnvScaler, it fails if it raises or returns anything but a bool."""
    names = {"initial_state": deepcopy(state.initial)}
    try:
        exec(source, names)
        return names["check_func"](deepcopy(vars(state.env))) is True
    except Exception:
        return False
