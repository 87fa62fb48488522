"""Plot curves: a thin line for each run, and a thick line for the mean of each label's runs."""

from pathlib import Path
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Runs = dict[str, list[dict[str, Any]]]  # records, by label


def draw(runs: Runs, numbers: list[str], title: str, path: Path) -> None:
    figure = Figure(figsize=(6 * len(numbers), 3.2), layout="constrained")
    for axes, number in zip(
        figure.subplots(1, len(numbers), squeeze=False)[0], numbers, strict=True
    ):
        for i, (label, own) in enumerate(runs.items()):
            curves = [np.array(r["curves"][number], float) for r in own if number in r["curves"]]
            if not curves:
                continue
            for curve in curves if len(curves) > 1 else []:
                axes.plot(np.arange(1, len(curve) + 1), curve, f"C{i}", alpha=0.2, linewidth=0.7)
            mean = np.mean([curve[: min(map(len, curves))] for curve in curves], axis=0)
            logged = np.flatnonzero(~np.isnan(mean))  # some numbers are not logged at every update
            axes.plot(logged + 1, mean[logged], f"C{i}", linewidth=2, label=fill(label, 60))
        axes.set(xlabel="update", ylabel=number, title=title)
        axes.locator_params(axis="x", integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)  # a label may hold dollar signs
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)
