"""`--resume`: reading a run's settings and state, but no secrets and no code to run."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import UserError, summary
from ..redaction import MASK, masked_json, public_settings
from ..settings import A, RunArgs, flag, migrated
from .folder import FORMATS, Folder
from .migrations import kept_as_key

KNOWN_MAKERS = ("gymnasium:make", "gem:make")


def read_json(path: Path, *keys: str) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        found, newest = content["format"], FORMATS[path.name]
        if found not in range(1, newest + 1):
            raise UserError(f"{path} has format {found}; this version reads up to {newest}")
        return content | {key: content[key] for key in keys}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"cannot resume: {path} is damaged ({summary(error)})") from error


def load_state(folder: Folder, updates: int | None) -> None:
    folder.claim()  # first, or another process could change the state after it is read
    if (path := folder.checkpoint / "state.json").exists():
        folder.state.update(read_json(path, *folder.state), format=FORMATS["state.json"])
    if updates is not None and updates < (done := folder.state["update"]):
        raise UserError(f"--updates {updates}: this run has done {done}")
    if folder.state.pop("kept", False):
        kept_as_key(folder)
    state, planned = folder.state, saved_settings(str(folder.path)).get("updates") or 0
    if state.get("stopped") and not state.get("collapsed") and (updates or 0) > planned:
        why = state.pop("stopped")
        state["warnings"] = [warning for warning in state.get("warnings", []) if warning != why]
        state["streaks"] = {}


def start_of(args: RunArgs) -> str:
    """`--start-from RUN`: return the model that RUN had after its warm start."""
    run = Path(args.start_from).expanduser().absolute()
    if (run / "start").is_dir() and (run / "args.json").is_file():
        return str(run / "start")
    path = run / "checkpoint" / "state.json"
    try:
        start = str(json.loads(path.read_bytes())["start"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"--start-from {args.start_from} is not a run folder ({summary(error)})"
        ) from error
    if os.path.isabs(start) and not os.path.isdir(start):
        raise UserError(
            f"--start-from: that run's starting model, {start}, is gone. To rebuild a warm start, "
            f"run its script with --resume --out {args.start_from}."
        )
    return start


def saved_settings(out: str) -> dict[str, Any]:
    if not out:
        raise UserError("--resume needs --out DIR, the folder of the run to resume")
    if not (Path(out) / "args.json").is_file():
        raise UserError(f"--resume: there is no run in {out}. Check --out, or leave out --resume.")
    stored = read_json(Path(out) / "args.json", "args")
    saved = migrated(stored["args"], stored["format"])
    return {name: tuple(v) if isinstance(v, list) else v for name, v in saved.items()}


def resumed_args(args: A, parse: Callable[..., A], may_change: set[str], code: set[str]) -> A:
    """Return the run's saved settings. `parse(defaults)` lays the command line over them."""
    if args.eval_only:
        raise UserError("--eval-only takes a model, not --resume: give --model RUN/model")
    saved = saved_settings(args.out)
    refuse_stored_code(saved, parse({"model": "", "env": ""}), code)
    args = parse(saved)
    auto = {name: saved[name] for name in ("preset", "dtype") if getattr(args, name) == "auto"}
    args = replace(args, **auto, env_args=resumed_env_args(args.env_args, saved["env_args"]))
    was, now = public_settings(replace(args, **saved)), public_settings(args)
    for name in saved:
        if name not in may_change and now[name] != was[name]:
            raise UserError(
                f"--resume keeps a run's settings, and this one has {flag(name)} {was[name]}, "
                f"not {now[name]}. Leave the flag out, or start a run with a new --out."
            )
        if name != "env_args" and MASK in str(getattr(args, name)):
            raise UserError(f"--resume: {flag(name)} held a secret, so give it again")
    return args


def resumed_env_args(given: str, saved: str) -> str:
    """Merge the saved `--env-args`, those given again, and secrets from environment variables."""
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


def refuse_stored_code(saved: dict[str, Any], given: RunArgs, code: set[str]) -> None:
    """A folder from someone else could name a file of its own, any function or a command to run.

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
    if saved["env"] == "mcp":  # A variable, a template or a task's files can be code too.
        suspect |= keywords.keys()
        code = code | {"data"}
    unconfirmed = {
        name: is_inside(saved.get(name) or "") and not getattr(given, name) for name in sorted(code)
    } | {"env_args": bool(suspect - repeated.keys())}
    for name in filter(unconfirmed.get, unconfirmed):
        shown = masked_json(saved[name]) if name == "env_args" else saved[name]
        raise UserError(
            f"--resume does not run code that only the run folder names, and args.json asks for "
            f"{flag(name)} {shown}. If you trust that, repeat the flag."
        )
