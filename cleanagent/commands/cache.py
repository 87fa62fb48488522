"""`cleanagent cache`: list the cached starting models, or delete them."""

import json
import re
import shutil
import time
from pathlib import Path

import tyro
from filelock import FileLock
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.errors import UserError, plain_errors, printable
from common.files import ABOUT, cache_home

OURS = re.compile(r"(warm|tiny|demonstrations)-[0-9a-f]{16}")
DRAFT = re.compile(r"tmp\w{8}")


def is_abandoned(folder: Path) -> bool:
    """Whether it is the draft of a process that was killed. A live one holds its lock."""
    if not (DRAFT.fullmatch(folder.name) and folder.is_dir()):
        return False
    try:
        with FileLock(folder / ".lock", timeout=0):
            return True
    except OSError:  # it is locked, or another user's
        return False


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def cache(clear: bool = False, older_than: float = 0) -> None:
    """List the cached warm starts and demonstrations, or delete them.

    A run folder holds its own starting model, so it needs none of them.

    Args:
        clear: delete those that are listed
        older_than: list only those that no run has used for this many days
    """
    if not older_than >= 0:
        raise UserError(f"--older-than must be 0 or more, got {older_than}")
    drafts = [path for path in cache_home().glob("*") if is_abandoned(path)]
    folders = [path for path in cache_home().glob("*") if OURS.fullmatch(path.name)] + drafts
    days = {folder: max(time.time() - folder.stat().st_mtime, 0) / 86400 for folder in folders}
    unused = [folder for folder in folders if days[folder] >= older_than or folder in drafts]
    listed = sorted(unused, key=days.__getitem__)
    table, total = Table("folder", "MB", "days unused", "what it is"), 0.0
    for folder in listed:
        about = json.loads((folder / ABOUT).read_bytes()) if (folder / ABOUT).exists() else ""
        about = "left by a save that was killed" if folder in drafts else about
        total += (size := megabytes(folder))
        table.add_row(folder.name, f"{size:,.0f}", f"{days[folder]:.0f}", Text(printable(about)))
        if clear:
            shutil.rmtree(folder)
    if listed:
        Console().print(table)
    print(f"{'Deleted ' * clear}{len(listed)} folders, {total:,.0f} MB, in {cache_home()}")


@plain_errors()
def main(words: list[str]) -> None:
    tyro.cli(cache, prog="cleanagent cache", args=words)
