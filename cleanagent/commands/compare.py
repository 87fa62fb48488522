"""`cleanagent compare`: runs side by side, with seeds grouped and differences paired by seed."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro
from rich.console import Console
from rich.table import Table
from rich.text import Text

from common import UserError, plain_errors
from common.errors import printable
from common.metrics import ABOUT_SUCCESS
from common.settings import RESUMABLE, flag, migrated, script_of
from common.text import reading

from . import plots
from .results import interval, record

IGNORED = RESUMABLE - {"updates"} | {"seed", "start_from"}  # they do not define a method
OF_THE_START = re.compile(r"model|demos|warm_\w+|preset")
GRPO = [("aux", "none"), ("advantage", "grpo")]  # a group with such a setting is the baseline


@dataclass(frozen=True)
class Result:
    folder: Path
    script: str
    seed: int
    settings: dict[str, Any]
    start: Any  # a fingerprint of the starting model's weights
    tasks: Any  # those that it was evaluated on
    record: dict[str, Any]

    def value(self, phase: str, metric: str) -> float:
        phases = self.record["eval"]
        return phases.get(phase, phases["before"])[metric]  # --eval-only has no "after"


Group = dict[int, Result]  # by seed


def load(folder: Path) -> Result | None:
    """Return None for a folder that has no finished training run."""
    if not folder.is_dir():
        raise UserError(f"there is no folder {folder}")
    if not (folder / "eval.json").exists():
        return None
    with reading(folder, "Give run folders.", "compare"):
        names = ("args.json", "eval.json", "checkpoint/state.json")
        files: list[Any] = [
            json.loads(p.read_bytes()) for p in map(folder.joinpath, names) if p.exists()
        ]
        run, evaluations, *state = files  # the checkpoint may have been deleted to save space
        args = migrated(run["args"], run["format"])
        if "after" not in evaluations and not args["eval_only"]:
            return None
        # Each seed has its own warm start, so its path is no difference between methods.
        args["model"] = re.sub(r".*(warm-[0-9a-f]{16}|/start)/?$", "a warm start", args["model"])
        return Result(
            folder=folder,
            script=script_of(run),
            seed=args["seed"],
            settings={k: v for k, v in args.items() if k not in IGNORED and (v or k != "demos")},
            start=state[0].get("fingerprint") if state else str(folder),
            tasks=(
                evaluations["data"],
                evaluations["split"],
                evaluations["before"].get("task_ids"),
            ),
            record=record(folder),
        )


def grouped(results: list[Result]) -> list[Group]:
    """Group the runs that differ only in seed. The baseline comes first."""
    groups: dict[str, Group] = {}
    for result in results:
        group = groups.setdefault(json.dumps([result.script, result.settings], sort_keys=True), {})
        if (twin := group.setdefault(result.seed, result)) is not result:
            raise UserError(f"{twin.folder} and {result.folder} have the same settings and seed")

    def is_grpo(group: Group) -> bool:
        return any(first(group).settings.get(name) == value for name, value in GRPO)

    ordered = [dict(sorted(group.items())) for group in groups.values()]
    return sorted(ordered, key=lambda group: not is_grpo(group))


def first(group: Group) -> Result:
    return next(iter(group.values()))


def differing_seeds(group: Group, baseline: Group, what: str) -> list[int]:
    shared = sorted(group.keys() & baseline.keys())
    return [s for s in shared if getattr(group[s], what) != getattr(baseline[s], what)]


def names_of(groups: list[Group]) -> list[str]:
    """Name each group by its script, and by the settings in which the groups differ."""
    runs, names = [first(group) for group in groups], []
    one_start = all(
        group.keys() & groups[0].keys() and not differing_seeds(group, groups[0], "start")
        for group in groups
    )
    for run in runs:
        words = [f"{run.script}.py"]
        for name, value in run.settings.items():
            rivals = [r for r in runs if name in r.settings or name == "demos"]
            if one_start and OF_THE_START.fullmatch(name) and len({r.script for r in runs}) > 1:
                continue  # --start-from has made them equal
            if any(rival.settings.get(name) != value for rival in rivals):
                shown = " ".join(value) if isinstance(value, list) else value
                words.append(
                    flag(name if value else f"no_{name}")
                    if type(value) is bool
                    else f"{flag(name)} {shown}"
                )
        names.append(printable(" ".join(words)))
    return [f"{n} ({i + 1})" if names.count(n) > 1 else n for i, n in enumerate(names)]


def caveats(groups: list[Group], names: list[str]) -> Iterator[str]:
    for group, name in zip(groups, names, strict=True):
        if any(result.tasks != first(groups[0]).tasks for result in group.values()):
            yield f"{name} was not evaluated on the same tasks as {first(groups[0]).folder}."
        if seeds := differing_seeds(group, groups[0], "start"):
            yield (
                f"{name} does not share the baseline's start (seeds {', '.join(map(str, seeds))}), "
                "so the difference is not the method's alone. --start-from RUN shares a start."
            )
        if seeds := sorted(group.keys() ^ groups[0].keys()):
            yield f"Only one of {name} and the baseline has seeds {seeds}, so they are not paired."
        for result in group.values():
            if "last" in result.record["eval"]:
                yield f"{result.folder} collapsed, and its result is that of its best weights."


def table(groups: list[Group], names: list[str], metric: str) -> list[list[str]]:
    rate = ABOUT_SUCCESS.fullmatch(metric) or re.search("rate|prefers|accuracy", metric)
    scale, form = (100, ".1f") if rate else (1, ".3g")

    def difference(gaps: list[float]) -> str:
        if len(gaps) < 2:
            return f"{gaps[0]:+{form}} (one seed)" if gaps else "no shared seed"
        mean, half = interval(gaps)
        return f"{mean:+{form}} ± {half:{form}}"

    def values(group: Group, phase: str) -> dict[int, float]:
        return {seed: scale * result.value(phase, metric) for seed, result in group.items()}

    title = metric + ", %" * bool(rate)
    rows = [
        [title, "seeds", "before", "after", "after, by seed", "after - before", "after - baseline"]
    ]
    baseline = values(groups[0], "after")
    for group, name in zip(groups, names, strict=True):
        before, after = values(group, "before"), values(group, "after")
        against = difference([after[seed] - baseline[seed] for seed in group if seed in baseline])
        row = [name, ", ".join(map(str, group))]
        row += [f"{fmean(phase.values()):{form}}" for phase in (before, after)]
        row.append(", ".join(f"{value:{form}}" for value in after.values()))
        row.append(difference([after[seed] - before[seed] for seed in group]))
        rows.append([*row, "the baseline" if group is groups[0] else against])
    return rows


def choose(wanted: tuple[str, ...], defaults: list[str], known: set[str], name: str) -> list[str]:
    chosen = [*wanted] or [default for default in defaults if default in known][:1]
    if not chosen or not known.issuperset(chosen):
        raise UserError(
            f"{name} takes what these runs have: {', '.join(sorted(known)) or 'nothing'}"
        )
    return chosen


def compare(
    runs: tuple[Path, ...],
    /,
    metric: str = "",
    curves: tuple[str, ...] = (),
    out: Path = Path("compare.png"),
) -> None:
    """Compare finished runs. The baseline is GRPO if there is such a run, and else the first.

    Args:
        runs: run folders, of any of the scripts
        metric: a number of eval.json; by default success, or else score
        curves: numbers of metrics.jsonl to draw; by default the same
        out: the picture
    """
    folders = {folder.resolve(): folder for folder in runs if not folder.is_file()}  # as in runs/*
    loaded = {folder: load(folder) for folder in folders.values()}
    for folder in (folder for folder, result in loaded.items() if not result):
        print(printable(f"Left out {folder}, which has no finished training run."))
    if not (results := [result for result in loaded.values() if result]):
        raise UserError("give the folders of one or more finished runs")
    phases = [
        r.record["eval"].get(p, r.record["eval"]["before"])
        for r in results
        for p in ("before", "after")
    ]
    known = set.intersection(
        *({k for k, v in p.items() if type(v) in (int, float)} for p in phases)
    )
    (metric,) = choose(
        (metric,) * bool(metric), ["success", "score", "prefers_chosen"], known, "--metric"
    )
    logged = {name for result in results for name in result.record["curves"]}
    drawn = choose(curves, [metric, "success", "loss"], logged, "--curves") if logged else []
    groups = grouped(results)
    names = names_of(groups)
    header, *rows = table(groups, names, metric)
    shown = Table(*header, caption="± is a 95% interval over seeds, with runs paired by seed")
    shown.columns[0].overflow = "fold"
    for row in rows:
        shown.add_row(*map(Text, row))
    Console().print(shown)
    for line in caveats(groups, names):
        print(printable(f"warning: {line}"))
    if drawn:
        records = {n: [r.record for r in g.values()] for n, g in zip(names, groups, strict=True)}
        plots.draw(records, drawn, "", out)
        print(f"Curves: {out}")


@plain_errors()
def main(words: list[str]) -> None:
    tyro.cli(compare, prog="cleanagent compare", args=words)
