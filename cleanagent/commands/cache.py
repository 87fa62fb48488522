"""`cleanagent cache`: list the cached starting models, or delete them."""

import json
import re
import shutil
import time
from pathlib import Path

import tyro
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common.errors import UserError, plain_errors, printable
from common.files import ABOUT, cache_home

OURS = re.compile(r"(warm|tiny|demonstrations)-[0-9a-f]{16}")


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) / 1e6


def cache(clear: bool = False, older_than: float = 0) -> None:
    """List the cached warm starts and demonstrations, or delete them.

    A run rebuilds its own warm start when it resumes. A run that took one with --model PATH or
    --start-from cannot resume without it.

    Args:
        clear: delete those that are listed
        older_than: list only those that no run has used for this many days
    """
    if not older_than >= 0:
        raise UserError(f"--older-than must be 0 or more, got {older_than}")
    folders = [path for path in cache_home().glob("*") if OURS.fullmatch(path.name)]
    days = {folder: max(time.time() - folder.stat().st_mtime, 0) / 86400 for folder in folders}
    listed = sorted(
        (folder for folder in folders if days[folder] >= older_than), key=days.__getitem__
    )
    table, total = Table("folder", "MB", "days unused", "what it is"), 0.0
    for folder in listed:
        about = json.loads((folder / ABOUT).read_bytes()) if (folder / ABOUT).exists() else ""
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
