"""Build tables from the stored records of runs."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import Any

from .experiments import Experiment

Seed = dict[str, dict[str, Any]]  # a record for each arm
STAGES = {"before": "start", "rsd": "start, shown the cards", "resft": "after ReSFT"}
BLOCK = re.compile(r"(<!-- study: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def load(folder: Path) -> dict[int, Seed]:
    """Load an experiment's finished seeds."""
    return {int(path.stem): json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))}


def rows(experiment: Experiment, seed: Seed) -> dict[str, dict[str, Any]]:
    """Return a seed's evaluations, keyed by their row labels in the table."""
    shown: dict[str, dict[str, Any]] = {}
    for i, arm in enumerate(experiment.arms):
        phases = seed[arm]["eval"]
        if i == 0:
            shown |= {label: phases[phase] for phase, label in STAGES.items() if phase in phases}
        last = phases.get("after", phases["before"])  # An eval-only run has no "after".
        shown[arm] = last | training(seed[arm]["curves"])
    return {
        label: phase | unseen(phase) | loop_free(phase) | lengths(phase, shown["start"])
        for label, phase in shown.items()
    }


def unseen(phase: dict[str, Any]) -> dict[str, float]:
    """Agent-Reflex's success after an error in new words, and its mean over all kinds of noise."""
    kinds = {kind: result["success"] for kind, result in phase.get("noise", {}).items()}
    if not kinds:
        return {}
    return {"unseen_fault": kinds["tool: fault"], "unseen_noise": fmean(kinds.values())}


def loop_free(phase: dict[str, Any]) -> dict[str, float]:
    """The share of episodes that succeed with no loop. A collapsed agent has few loops too."""
    if "loop_rate" not in phase:
        return {}
    failures = phase["failure_rate_loop_free"] or 0  # None if every episode loops
    return {"loop_free_success": (1 - phase["loop_rate"]) * (1 - failures)}


def lengths(phase: dict[str, Any], start: dict[str, Any]) -> dict[str, float]:
    """An episode's turns and reply tokens, relative to the start's."""
    names = {"relative_turns": "steps", "relative_tokens": "reply_tokens"}
    return {new: phase[name] / start[name] for new, name in names.items() if name in phase}


def training(curves: dict[str, list[float | None]]) -> dict[str, float]:
    """Return each curve's mean, skipping updates at which it was not measured."""
    measured = {name: [v for v in curve if v is not None] for name, curve in curves.items()}
    return {f"mean_{name}": fmean(values) for name, values in measured.items() if values}


def outcome(phase: dict[str, Any], number: str) -> float:
    return 100 * phase[number]


def markdown(lines: list[list[str]]) -> str:
    header, *body = lines
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *body])


def table(experiment: Experiment, seeds: dict[int, Seed]) -> str:
    if not seeds:
        return "Not run.\n"
    (number, *others), shown = experiment.numbers, [rows(experiment, s) for s in seeds.values()]
    header = ["", f"`{number}`, seed {', '.join(map(str, seeds))}", "Mean", "Greedy"]
    lines = [[*header, *(f"`{name}`" for name in others)]]
    for label in shown[0]:
        own = [seed[label] for seed in shown]
        means = [
            f"{fmean(outcome(phase, name) for phase in own):.1f}" if name in own[0] else ""
            for name in (number, f"greedy_{number}", *others)
        ]
        each = ", ".join(f"{outcome(phase, number):.1f}" for phase in own)
        lines.append([label, each, *means])
    if len(seeds) == 1:  # The mean would repeat the only seed.
        lines = [line[:2] + line[3:] for line in lines]
    return markdown(lines)


def cost(seeds: dict[int, Seed]) -> str:
    """Report a seed's core-minutes and memory, from the seeds that ran uninterrupted."""
    timed = [[*s.values()] for s in seeds.values() if all("minutes" in arm for arm in s.values())]
    if not timed:
        return ""
    minutes = fmean(sum(arm["minutes"] * arm["threads"] for arm in seed) for seed in timed)
    gigabytes = max(arm["gigabytes"] for seed in timed for arm in seed)
    return f"\nOne seed of all rows takes {minutes:.0f} core-minutes and {gigabytes} GB.\n"


def fill(page: str, tables: dict[str, str]) -> str:
    """Return the page with each marked block replaced by the table of that name."""
    return BLOCK.sub(lambda block: block[1] + tables[block[2]] + block[3], page)
