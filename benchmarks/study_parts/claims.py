"""The papers' claims in claims.csv: each says that one row of a table is above another."""

import csv
from dataclasses import dataclass
from pathlib import Path

from cleanagent.commands.results import interval

from .experiments import EXPERIMENTS
from .figures import Seed, markdown, outcome, rows


@dataclass(frozen=True)
class Claim:
    text: str
    paper: str  # the numbers that the paper reports
    experiments: str
    above: str
    below: str
    number: str = ""  # the metric to compare; by default, the experiment's first


with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
    CLAIMS = [Claim(**row) for row in csv.DictReader(file)]


def judge(gaps: list[float]) -> list[str]:
    """Return the mean per-seed difference with its 95% interval, and the verdict on the claim."""
    if len(gaps) < 2:
        return [f"{gaps[0]:+.1f}", "one seed only"] if gaps else ["", "not run"]
    mean, half = interval(gaps)
    verdict = "**held**" if mean > half else "**reversed**" if mean < -half else "inconclusive"
    return [f"{mean:+.1f} ± {half:.1f}", verdict]


def table(claims: list[Claim], results: dict[str, dict[int, Seed]]) -> str:
    lines = [["Claim", "In the paper", "Experiment", "Seeds", "Difference", "Verdict"]]
    for claim in claims:
        for i, name in enumerate(claim.experiments.split()):
            gaps, number = [], claim.number or EXPERIMENTS[name].numbers[0]
            for seed in results[name].values():
                phases = rows(EXPERIMENTS[name], seed)
                gaps += [
                    outcome(phases[claim.above], number) - outcome(phases[claim.below], number)
                ]
            said = ["", ""] if i else [claim.text, claim.paper]
            lines.append([*said, f"[{name}](#{name})", str(len(gaps)), *judge(gaps)])
    return markdown(lines)
