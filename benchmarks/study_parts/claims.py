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
    effect: str  # their difference in points, if the paper gives one
    experiment: str
    above: str
    below: str
    number: str = ""  # the metric to compare; by default, the experiment's first


with Path(__file__).with_suffix(".csv").open(encoding="utf-8", newline="") as file:
    CLAIMS = [Claim(**row) for row in csv.DictReader(file)]


def difference(gaps: list[float]) -> str:
    return "{:+.1f} ± {:.1f}".format(*interval(gaps)) if len(gaps) > 1 else f"{gaps[0]:+.1f}"


def judge(gaps: list[float], effect: float | None) -> list[str]:
    """Return the mean per-seed difference with its 95% interval, and whether that interval
    excludes 0 and the paper's effect."""
    if len(gaps) < 2:
        return [difference(gaps), "one seed only"] if gaps else ["", "not run"]
    mean, half = interval(gaps)
    verdict = "**held**" if mean > half else "**reversed**" if mean < -half else "no clear gain"
    if effect is None:
        size = ""
    elif mean + half < effect:
        size = f", and **below the paper's {effect:g}**"
    elif mean - half > effect:
        size = f", and above the paper's {effect:g}"
    else:
        size = f", and the paper's {effect:g} is possible"
    return [difference(gaps), verdict + size]


def table(claims: list[Claim], results: dict[str, dict[int, Seed]]) -> str:
    lines = [["Claim", "In the paper", "Experiment", "Seeds", "Difference", "Verdict"]]
    for claim in claims:
        name, experiment = claim.experiment, EXPERIMENTS[claim.experiment]
        number = claim.number or experiment.numbers[0]
        seeds = [rows(experiment, seed) for seed in results[name].values()]
        gaps = [outcome(s[claim.above], number) - outcome(s[claim.below], number) for s in seeds]
        verdict = judge(gaps, float(claim.effect) if claim.effect else None)
        lines.append([claim.text, claim.paper, f"[{name}](#{name})", str(len(gaps)), *verdict])
    return markdown(lines)
