"""Storing a method's intermediate results in the run folder, so that a resume skips them."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import is_dataclass
from typing import Any, TypeVar

from .files import json_records
from .model import ranks
from .run.folder import to_json, write_json
from .run.run import Run
from .text import reading
from .typed import validated

T = TypeVar("T")
KEPT, DAMAGED = "checkpoint/kept.jsonl", "The run folder is damaged."


def as_json(value: Any) -> Any:
    return vars(value) if is_dataclass(value) else repr(value)


def file_name(title: str, *inputs: object) -> str:
    return f"{title}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.json"


def is_done(run: Run, title: str, *inputs: object) -> bool:
    return file_name(title, *inputs) in run.state.setdefault("done", [])


def once(run: Run, kind: Any, make: Callable[[], T], title: str, *inputs: object) -> T:
    """Return `make()`, of type `kind`. A resume reads it back if `title` and `inputs` match."""
    path = run.folder.checkpoint / file_name(title, *inputs)
    if is_done(run, title, *inputs):
        with reading(path, DAMAGED, "--resume"):
            return validated(kind, json.loads(path.read_bytes()))
    value = json.loads(json.dumps(make(), default=as_json), parse_constant=lambda _: None)
    write_json(path, value, indent=None)
    run.state["done"].append(path.name)
    run.folder.commit()
    return validated(kind, value)  # exactly what a resume would read


@ranks.first_only
def write(run: Run, name: str, rows: Iterable[Any]) -> None:
    """Write JSON Lines, all or nothing: `rows` may fail while they are made."""
    folder = run.folder
    new, draft = not folder.path.exists(), (folder.path / name).with_suffix(".tmp")
    folder.claim()
    draft.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.writelines(to_json(row) + "\n" for row in rows)
        draft.replace(folder.path / name)
    except BaseException:
        draft.unlink(missing_ok=True)
        if new:
            shutil.rmtree(folder.path)
        raise


def keep(run: Run, rows: Iterable[Any]) -> None:
    """Store JSON data that is made once, before the first update."""
    write(run, KEPT, rows)
    run.state["kept"] = True
    run.folder.commit()


def kept(run: Run) -> list[Any]:
    """Return what `keep` stored. The list is empty unless this is a resume."""
    if not run.state.get("kept"):
        return []
    return [row for _, row in json_records(run.folder.path / KEPT, "--resume", DAMAGED)]
