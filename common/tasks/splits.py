"""Which split a user's task is in. Nothing that is named as held out is ever trained on."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..seeds import stable_seed

SPLITS = ("train", "dev", "test")  # If two names disagree, the later split wins.
SHARES = ["train"] * 8 + ["dev", "test"]
# The tasks of an environment that deals its own from a seed.
SEEDS = {"test": range(1_000), "dev": range(1_000, 2_000), "train": range(2_000, 100_000)}
# A whole word, which ends at anything but a letter or at a capital, as in "nqTest" or "testA".
WORD = re.compile(
    r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?:(?P<test>(?:dev)?test(?:s|ing)?|eval(?:s|uation)?|h[eo]ld[-_ ]?out|unseen)"
    r"|(?P<dev>dev(?:el(?:opment)?)?|(?:train)?(?:dev|val(?:id(?:ation)?)?))"
    r"|(?P<train>train(?:ing)?))(?:[-_ ]?(?:set|split|data(?:set)?))?)"
    r"(?:(?![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
)
COLUMN = re.compile(r"(?:\w+_)?split|split_name|set|subset|partition")
NESTED = ("metadata", "extra_info")  # where FlashRAG and verl keep their other columns


def strictest(splits: Iterable[str | None]) -> str | None:
    return max(filter(None, splits), key=SPLITS.index, default=None)


def named_split(name: str) -> str | None:
    """Return the split that a name speaks of, as "hotpot_dev_v1" does and "latest" does not."""
    return strictest(word.lastgroup for word in WORD.finditer(name))


def file_split(path: Path, data: Path) -> str:
    """Return the split that is named by a file of --data, or by its folders up to --data.

    A folder called "test" always counts. One like "my_eval" may be a whole project, so it counts
    only if it is a part of --data and nothing inside it names a split.
    """
    root = data if data.is_dir() else data.parent
    folders = [Path(os.path.abspath(root)).name, *path.relative_to(root).parts[:-1]]
    split = named_split(path.name)
    for folder in reversed(folders):
        if WORD.fullmatch(folder) or (data.is_dir() and not split):
            split = strictest([split, named_split(folder)])
    return split or "train"


def row_split(row: Mapping[str, Any], of_file: str) -> str:
    """Return a row's split, which a column such as `split` or `is_test` may make stricter."""
    found: list[str | None] = [of_file]
    for key, value in row.items():
        column = key.lower().removeprefix("is_")
        if isinstance(value, str) and COLUMN.fullmatch(column):
            found.append(named_split(value))
        elif isinstance(value, dict) and column in NESTED:
            found.append(row_split(value, of_file))
        elif WORD.fullmatch(column) and column != "valid":  # "valid" means sound.
            split, flag = named_split(column), str(value).strip().lower()
            if flag in ("true", "yes", "1", "1.0"):
                found.append(split)
            elif flag in ("false", "no", "0", "0.0") and split == "train":
                found.append("test")
    return strictest(found) or of_file


def divided(
    named: Iterable[tuple[str, str]],
    key: Callable[[str], str] = str,
    shares: Sequence[str] = SHARES,
) -> dict[str, list[str]]:
    """Turn (task, named split) pairs into each split's tasks, in a fixed shuffled order.

    Dev tasks are the test split if nothing else is. A split that is still empty then takes its
    share of the training tasks. Tasks with the same `key` stay together.
    """
    homes: dict[str, str] = {}
    for task, split in named:
        homes[task] = strictest([split, homes.get(task)]) or split
    if "test" not in homes.values():
        homes = {task: "test" if split == "dev" else split for task, split in homes.items()}
    given = set(homes.values())
    splits: dict[str, list[str]] = {split: [] for split in SPLITS}
    for task in sorted(homes, key=stable_seed):
        share = shares[stable_seed(key(task)) % len(shares)]
        splits[share if homes[task] == "train" and share not in given else homes[task]].append(task)
    return splits


def held_out_note(named: Iterable[tuple[str, str]]) -> str:
    """For a description: why there is nothing to train on, if the names are the reason."""
    if any(split == "train" for _, split in named):
        return ""
    return ", all held out by the name of a file, folder or column"
