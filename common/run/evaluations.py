"""eval.json: storing a run's evaluations, and correcting those that are stored."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UserError
from ..metrics import wilson_interval, without_success
from ..model import ranks
from ..records import Episode
from ..rewards import READINGS
from . import health
from .folder import Folder, to_json, write_json

if TYPE_CHECKING:
    from .run import Run


def record(run: "Run", name: str, result: dict[str, Any], episodes: Sequence[Episode]) -> None:
    """The first evaluation shows that the run can start, and so creates its folder."""
    if name == "before":
        if episodes:
            check_first(episodes)
            run.show_prompt(next(e for e in episodes if e.turns).turns[0].prompt_ids)
            run.note("Rewards", READINGS[run.reading])
        run.folder.open(run.args, run.data)
    count_crashes(run.state["eval"], result["n"])
    result = run.state["eval"][name] = json.loads(to_json(run.reported(result)))
    run.log_episodes(name, run.state["update"], episodes)
    write_json(run.folder.path / "eval.json", run.state["eval"])
    if name == "before" and "score" in result:
        form = "{success:.1%} success" if "success" in result else "a mean return of {score:.3g}"
        print(f"Before training: {form.format(**result)} on {result['n']} tasks")
    run.warn(*health.limits(result))
    if name not in ("last", "after"):
        run.folder.commit()
    for key, value in result.items() if run.tracker else []:
        if isinstance(value, float):
            run.tracker.summary[f"{name}/{key}"] = value


def check_first(episodes: Sequence[Episode]) -> None:
    if all("error" in episode.extra for episode in episodes):
        raise UserError(f"the environment failed on every task: {episodes[0].extra['error']}")
    if not any(episode.turns for episode in episodes):
        raise UserError("no task's first prompt and --max-reply-tokens fit into --max-context")


def change_reading(run: "Run", was: str) -> None:
    """An episode has shown that the rewards mean something else than the run assumed."""
    if run.reading == "return":
        run.warn(
            "A return was neither 0 nor 1, so this environment has no success rate. Ignore "
            "those that were printed. They are removed from the run folder."
        )
        run.state["eval"] = without_success(run.state["eval"])
        remove_success(run.folder)
    elif was == "return":  # this is the first verdict, so nothing had succeeded so far
        for result in (r for r in run.state["eval"].values() if isinstance(r, dict)):
            result |= {"success": 0.0, "ci95": wilson_interval(0, result["n"])}
        for check in run.state.get("dev", {}).get("checks", []):
            check["rows"] = [[0.0, valid] for _, valid in check["rows"]]
    write_json(run.folder.path / "eval.json", run.state["eval"])
    run.note("Rewards", READINGS[run.reading])


@ranks.first_only
def remove_success(folder: Folder) -> None:
    """Lines are padded to their old length, so the checkpoint's `log_sizes` stay true."""
    for path in filter(Path.exists, map(folder.path.joinpath, ["metrics.jsonl", *folder.own_logs])):
        lines = path.read_text(encoding="utf-8").splitlines()
        rows = (to_json(without_success(json.loads(x))).ljust(len(x)) + "\n" for x in lines)
        (draft := path.with_suffix(".tmp")).write_text("".join(rows), encoding="utf-8")
        draft.replace(path)


def count_crashes(evaluations: dict[str, Any], asked: int) -> None:
    """An evaluation of checkpoint format 1 left crashed episodes out. They count as failures.

    Its other numbers cannot be corrected, and are dropped.
    """
    for name, r in evaluations.items():
        if isinstance(r, dict) and r["n"] < asked and r.get("errors") and "success" in r:
            won = round(r["success"] * r["n"])
            corrected = {"success": won / asked, "ci95": wilson_interval(won, asked), "n": asked}
            evaluations[name] = corrected | {"errors": asked - r["n"]}
