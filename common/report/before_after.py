"""For the report: one held-out task, as it was played before and after training."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def rows(path: Path, phase: str) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Stream one phase of episodes.jsonl, without parsing the others."""
    prefix = json.dumps({"phase": phase})[:-1].encode()
    with path.open("rb") as file:
        whole = (line for line in file if line.endswith(b"\n"))  # a kill may leave half a line
        for row in (json.loads(line) for line in whole if line.startswith(prefix)):
            row["return"] = round(row.get("return", sum(r or 0 for r in row["rewards"])), 9)
            yield (row["task"], row["seed"], row.get("kind")), row


def before_after(path: Path, last: str) -> dict[str, Any] | None:
    """Take the first task whose return changed, up or down, so that it is not cherry-picked."""
    before, after = ({key: row["return"] for key, row in rows(path, p)} for p in ("before", last))
    changes = {key: after[key] - before[key] for key in before if key in after}
    if last == "before" or not changes:
        return None
    chosen = next((key for key, change in changes.items() if change), next(iter(changes)))
    sides = {}
    for title, phase in (("Before", "before"), ("After", last)):
        *_, row = (row for key, row in rows(path, phase) if key == chosen)  # the latest
        sides[f"{title}: return {row['return']:.3g} ({row['end']})"] = row["messages"]
    better, worse = (sum(sign * change > 0 for change in changes.values()) for sign in (1, -1))
    return {"task": chosen[0], "n": len(changes), "better": better, "worse": worse, "sides": sides}
