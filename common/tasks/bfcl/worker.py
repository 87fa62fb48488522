"""Run one BFCL task. A `Sandbox` executes this file."""

import sys
from typing import Any

entry: dict[str, Any] = {}


def start(folders: list[str], task: dict[str, Any]) -> None:
    sys.path += folders
    entry.update(task)


def execute(calls: list[str]) -> list[str]:
    from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_utils import execute_multi_turn_func_call

    task = entry["initial_config"], entry["involved_classes"], "agent", entry["id"]
    return execute_multi_turn_func_call(calls, *task, "long_context" in entry["id"])[0]


def check(made: list[list[list[str]]], gold: list[list[str]]) -> bool:
    from bfcl_eval.eval_checker.multi_turn_eval.multi_turn_checker import multi_turn_checker

    return multi_turn_checker(made, gold, entry, entry["id"], "agent")["valid"]
