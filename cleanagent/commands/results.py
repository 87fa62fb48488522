"""A finished run's numbers, and the interval of a difference between runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from common.metrics import without_success

# The 97.5% quantile of Student's t, by number of seeds. In between, the next smaller one is used.
STUDENT = {
    2: 12.706, 3: 4.303, 4: 3.182, 5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306, 10: 2.262,
    15: 2.145, 20: 2.093, 30: 2.045,
}  # fmt: skip


def record(folder: Path) -> dict[str, Any]:
    """Return a run folder's evaluations and curves, rounded to four significant digits."""

    def read(text: str) -> Any:
        return json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))

    run, result = (read((folder / name).read_text("utf-8")) for name in ("args.json", "eval.json"))
    rows = [read(line) for line in (folder / "metrics.jsonl").read_text("utf-8").splitlines()]
    phases = {name: phase for name, phase in result.items() if isinstance(phase, dict)}
    for phase in phases.values():
        phase.pop("task_ids", None)
    if "success" not in phases["before"]:  # early rows may have taken returns for successes
        rows = [without_success(row) for row in rows]
    names = dict.fromkeys(name for row in rows for name in row)
    return {
        "commit": run["commit"],
        "dtype": run["args"]["dtype"],
        "threads": run["hardware"]["threads"],
        "eval": phases,
        "curves": {name: [row.get(name) for row in rows] for name in names},
    }


def interval(gaps: Sequence[float]) -> tuple[float, float]:
    """Return the mean of two or more per-seed differences, and half of its 95% interval."""
    quantile = STUDENT[max(seeds for seeds in STUDENT if seeds <= len(gaps))]
    return fmean(gaps), quantile * stdev(gaps) / len(gaps) ** 0.5
