"""What a resume does not take from the run folder: secrets, and code to run."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..redaction import MASK, masked_json

KNOWN_MAKERS = ("gymnasium:make", "gem:make")


def resumed_env_args(given: str, saved: str) -> str:
    """The saved `--env-args`, under those that are given again and secrets from the environment."""
    try:
        stored = json.loads(saved)
        merged = stored | json.loads(given)
    except (ValueError, TypeError, RecursionError):
        return given  # which then differs from the saved ones
    for name, value in merged.items():
        if MASK in json.dumps(value):
            variable = "CLEANAGENT_" + re.sub(r"\W", "_", name).upper()
            if not (text := os.environ.get(variable)):
                raise UserError(
                    f"--resume: {name} of --env-args holds a secret, which was not stored. Give it "
                    f"again in --env-args, or in the environment variable {variable}."
                )
            try:
                merged[name] = text if isinstance(value, str) else json.loads(text)
            except ValueError:
                raise UserError(f"{variable} must be JSON, like {json.dumps(value)}") from None
    return saved if merged == stored else json.dumps(merged)


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from strings(entry)


def refuse_stored_code(saved: dict[str, Any], given: Any) -> None:
    """A folder from someone else could name a file of its own, or any function, as code to run.

    `given` are the settings on the command line. Repeating one there says that it is trusted.
    """
    folder = Path(given.out)

    def is_inside(text: str) -> bool:
        file = re.sub(r":\w+$", "", os.path.expanduser(text))
        places = Path(os.path.abspath(file)), Path(os.path.realpath(file))  # a link may lead out
        roots = Path(os.path.abspath(folder)), folder.resolve()
        return os.path.lexists(file) and any(p.is_relative_to(r) for p in places for r in roots)

    try:
        keywords = dict(json.loads(saved["env_args"]))
    except (ValueError, TypeError):
        raise UserError(f"cannot resume: {folder / 'args.json'} is damaged") from None
    try:
        repeated = dict(json.loads(given.env_args))
    except (ValueError, TypeError, RecursionError):
        repeated = {}
    suspect = {name for name, value in keywords.items() if any(map(is_inside, strings(value)))}
    suspect |= {"docker_args"} & keywords.keys()
    if saved["env"] == "gym":
        make = str(keywords.get("make", KNOWN_MAKERS[0]))
        suspect |= set() if ".py:" in make or make in KNOWN_MAKERS else {"make"}
        if make == KNOWN_MAKERS[0] and ":" in str(keywords.get("id")):  # as in "module:Name-v0"
            suspect.add("id")
    unconfirmed = {
        name: is_inside(saved.get(name) or "") and not getattr(given, name)
        for name in ("env", "rubrics")
    } | {"env_args": bool(suspect - repeated.keys())}
    for name in filter(unconfirmed.get, unconfirmed):
        shown = masked_json(saved[name]) if name == "env_args" else saved[name]
        raise UserError(
            f"--resume runs no code on a folder's word, and this one's args.json asks for "
            f"--{name.replace('_', '-')} {shown}. If you trust that, repeat the flag."
        )
