"""What a resume must find again: the model that a run began with, and its tasks."""

import hashlib
import inspect
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..chat import Chat
from ..envs import keywords_of
from ..envs.pool import Environments
from ..errors import UserError
from ..model import ranks
from ..model.cache import origin
from ..model.loading import load_chat
from ..settings import RunArgs
from ..text import reading
from .folder import DAMAGED, Folder, write_json


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


# ---- The starting model


class AnotherStart(UserError):
    def __init__(self, folder: Folder) -> None:
        advice = "Restore that model, or undo the edit that changes its warm start."
        if (model := folder.path / "model").exists():
            advice += f" To train on from this run's result, start a new run with --model {model}."
        super().__init__(
            "cannot resume: the starting model is not the one that this run began with, so the "
            f"checkpoint does not fit it. Nothing was changed. {advice}"
        )


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)  # takes no space
    except OSError:  # such as from another disk
        shutil.copy2(source, target)


@ranks.first_only
def keep_start(folder: Folder) -> None:
    """A start that we made may go, with the cache or with another run. So a run holds its own."""
    if origin(source := folder.state["start"]) and not folder.start.exists():
        draft = folder.start.with_suffix(".tmp")
        shutil.copytree(source, draft, copy_function=link_or_copy)
        draft.rename(folder.start)


@ranks.first_only
def point_adapter_at_start(folder: Folder, model: Path) -> None:
    """An adapter names the folder that its base was loaded from, which may be in the cache."""
    for file in model.glob("*/adapter_config.json"):
        config = json.loads(file.read_bytes())
        if config["base_model_name_or_path"] == folder.state["start"] and folder.start.exists():
            write_json(file, config | {"base_model_name_or_path": str(folder.start)})


def vocabulary(chat: Chat) -> str:
    return digest(sorted(chat.tokenizer.get_vocab().items()))


def check_start(folder: Folder, fingerprint: str, chat: Chat) -> None:
    """The checkpoint means nothing under another tokenizer, and an adapter on other weights."""
    if "vocabulary" not in folder.state and (model := folder.path / "model").exists():
        folder.state["vocabulary"] = vocabulary(load_chat(str(model)))  # of an earlier release
    now = {"fingerprint": fingerprint, "vocabulary": vocabulary(chat)}
    if any(folder.state.setdefault(name, value) != value for name, value in now.items()):
        raise AnotherStart(folder)


# ---- The tasks


def sources(folder: Path) -> Iterator[Path]:
    """The Python files that a module in this folder can import from beside it."""
    yield from sorted(folder.glob("*.py"))
    for package in sorted(folder.glob("*/__init__.py")):
        yield from sources(package.parent)


def tasks_digest(envs: Environments | None, args: RunArgs) -> str:
    """It changes with all that may change an evaluation: the tasks, their data and the code."""
    script = Path(inspect.getfile(type(args))).read_bytes()
    if not envs:
        return digest(script)
    given = [*keywords_of(args.env_args).values(), args.data]
    texts = [value for value in given if isinstance(value, str)]
    named = [os.path.expanduser(re.sub(r"(?<=\.py):\w+$", "", text)) for text in texts]
    files = [Path(name) for name in named if os.path.isfile(name)]
    files += sorted(Path(args.data).expanduser().rglob("*")) if args.data else []
    data = [(f.name, f.stat().st_size, f.stat().st_mtime) for f in files if f.is_file()]
    own = args.env.rpartition(":")[0] or inspect.getfile(envs.make.func)
    code = [file.read_bytes() for file in sources(Path(own).parent) if file.is_file()]
    return digest(script, envs.description, envs.splits, data, code)


def trained_on(folder: Folder) -> set[str]:
    """The tasks of the logged episodes that belong to no evaluation."""
    evaluations = {"last", "after", *folder.state["eval"]}
    if not (path := folder.path / "episodes.jsonl").exists():
        return set()
    with reading(path, DAMAGED, "--resume"), path.open("rb") as file:
        rows = (json.loads(line) for line in file if line.endswith(b"\n"))  # a kill may cut one
        return {row["task"] for row in rows if row["phase"] not in evaluations}
