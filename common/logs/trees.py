"""Sessions whose lines name their parent, so that a rewind starts another branch."""

from collections import defaultdict
from typing import Any


def last_branch(lines: list[dict[str, Any]], own: str, parent: str) -> list[dict[str, Any]]:
    """The path to the line that was written last. Lines with one id are parts of one entry."""
    if not lines or parent not in lines[-1]:  # The first version of a format may be a list.
        return lines
    by_id = defaultdict(list)
    for line in lines:
        by_id[line.get(own)].append(line)
    branch = [by_id.pop(lines[-1].get(own))]
    while (above := branch[-1][0].get(parent)) and above in by_id:
        branch.append(by_id.pop(above))
    return [line for entry in reversed(branch) for line in entry]
