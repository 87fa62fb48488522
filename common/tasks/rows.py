"""A user's tasks as rows, in one file or in a folder of files that are named after splits."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..files import RECORD_SUFFIXES, json_records
from ..text import expect, reading
from .splits import divided, file_split, held_out_note, row_split

ADVICE = "Give JSON Lines or Parquet, with one object for each task."
FEW = 10  # With fewer different rows than this, copies of a row are placeholders.


def files_of(data: Path) -> list[Path]:
    if not data.is_dir():
        return [data]
    files = [
        file
        for file in sorted(data.rglob("*"))
        if file.name.lower().removesuffix(".gz").endswith(RECORD_SUFFIXES)
        and not any(part.startswith(".") for part in file.relative_to(data).parts)
    ]
    if not files:
        raise UserError(f"--data: {data} has no files of tasks. {ADVICE}")
    return files


def identity(row: dict[str, Any]) -> str:
    """A row keeps its id, and so its split, when the file is reordered, extended or converted."""
    filled = {key: value for key, value in row.items() if value is not None and key != "split"}
    return hashlib.sha256(json.dumps(filled, sort_keys=True).encode()).hexdigest()[:12]


class Rows:
    """Rows that no name assigns to a split are divided 8:1:1. Equal rows are one task."""

    def __init__(self, data: Path) -> None:
        self.rows: dict[str, dict[str, Any]] = {}
        self.places: dict[str, str] = {}  # for error messages
        named = []
        for file in files_of(data):
            of_file = file_split(file, data)
            for place, row in json_records(file, "--data", ADVICE):
                with reading(place, ADVICE):
                    task = identity(expect(row, dict, "a row"))
                self.rows.setdefault(task, row)
                self.places.setdefault(task, place)
                named.append((task, row_split(row, of_file)))
        self.columns = dict.fromkeys(column for row in self.rows.values() for column in row)
        self.description = f"{len(self.rows):,} rows of {data.name}{held_out_note(named)}"
        if len(self.rows) < FEW <= len(named) / 2:
            self.description += ", whose copies differ only in the environment's seed"
            named = self.with_copies(named)
        self.splits = divided(named)
        if not self.splits["test"] and len(self.splits["train"]) > 1:  # chance, in a small file
            self.splits["test"].append((self.splits["dev"] or self.splits["train"]).pop())

    def with_copies(self, named: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """A game that deals its own tasks has one prompt many times. Each copy is then a task."""
        copies, seen = [], Counter[str]()
        for task, split in named:
            seen[task] += 1
            copies.append((f"{task}-{seen[task]}", split))
        return copies

    def __getitem__(self, task: str) -> dict[str, Any]:
        return self.rows[task.partition("-")[0]]
