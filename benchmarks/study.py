"""Reproduce the results in the docs. This takes many hours on two cores, and can be interrupted.

python benchmarks/study.py run                      # run what is missing, then tabulate and plot
python benchmarks/study.py run --results mine       # rerun everything, and keep our results too
python benchmarks/study.py run webshop --data DIR --seeds 0
python benchmarks/study.py plot runs/a runs/b --numbers success loss
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tyro

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.study_parts import claims, figures, headlines, lessons, tuning
from benchmarks.study_parts.experiments import EXPERIMENTS, SAME_START, words_of
from cleanagent.commands import plots
from cleanagent.commands.compare import choose
from cleanagent.commands.results import record
from common import plain_errors

RESULTS = ROOT / "benchmarks" / "results"
# These hold the study's tables.
PAGES = [ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "lessons.md"]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def run_arm(words: list[str], out: Path, threads: int) -> None:
    """Run or resume a command. Record time and memory only if it ran without interruption."""
    done, whole = out / "study.json", "--eval-only" in words or not (out / "args.json").exists()
    if done.exists():
        return
    if not whole:
        words = [words[0], "--resume"]
    else:
        shutil.rmtree(out, ignore_errors=True)
    out.parent.mkdir(parents=True, exist_ok=True)
    command, began = [sys.executable, str(ROOT / words[0]), *words[1:]], time.monotonic()
    with (log := out.with_suffix(".log")).open("w") as file:
        env = os.environ | {"OMP_NUM_THREADS": str(threads)}
        process = subprocess.Popen([*command, "--out", out], stdout=file, stderr=file, env=env)
        _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        raise RuntimeError(f"{shlex.join(words)} failed: see {log}")
    cost = {
        "minutes": round((time.monotonic() - began) / 60, 1),
        "gigabytes": round(usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6), 1),
    }
    done.write_text(json.dumps({"cpu": processor(), **(cost if whole else {})}))
    for tensors in out.glob("checkpoint/*/"):  # These take gigabytes and are no longer needed.
        shutil.rmtree(tensors)


def finished(words: list[str], out: Path, threads: int) -> dict[str, Any]:
    run_arm(words, out, threads)
    return record(out) | json.loads((out / "study.json").read_bytes())


def from_known_start(words: list[str], out: Path, threads: int, before: Any) -> dict[str, Any]:
    """Train, and evaluate only the result: evaluating the same start again would add a third."""
    # Agent-Reflex's noise test takes minutes even on two tasks.
    no_noise = ["--noise-tasks", "0"] if "--noise-tasks" in words else []
    trained = finished([*words, "--eval-tasks", "2", *no_noise], out, threads)
    model = ["--start-from", "", "--model", str(out / "model"), "--eval-only"]
    tested = finished([*words, *model], out.with_name(f"{out.name}-eval"), threads)
    if "minutes" in trained:  # an evaluation is never resumed, so it has its time
        trained["minutes"] = round(trained["minutes"] + tested["minutes"], 1)
    return trained | {"eval": {"before": before, "after": tested["eval"]["before"]}}


def run_seed(name: str, seed: int, runs: Path, results: Path, data: Path, threads: int) -> None:
    """Run a seed's arms. Save all of their results or none, so that they share one warm start."""
    experiment, folder, stored = EXPERIMENTS[name], runs / name / str(seed), results / name
    if experiment.grid and seed in experiment.tuning_seeds:
        experiment, stored = tuning.trials(experiment), stored / tuning.FOLDER
    elif experiment.grid:
        experiment = tuning.tuned(experiment, figures.load(stored / tuning.FOLDER))
    places = {"data": str(data), "setup": str(folder / "setup")}
    seeded = ["--seed", str(seed)]
    if experiment.setup:
        run_arm(words_of(experiment.setup, places) + seeded, folder / "setup", threads)
    records: dict[str, dict[str, Any]] = {}
    for arm, command in experiment.arms.items():
        out, words = folder / re.sub(r"\W+", "-", arm.lower()), words_of(command, places) + seeded
        if SAME_START in command:
            before = next(iter(records.values()))["eval"]["before"]
            numbers = from_known_start(words, out, threads, before)
        else:
            numbers = finished(words, out, threads)
        places.setdefault("first", str(out))
        kept = {experiment.curve, "success"}
        curves = {
            name: values for name, values in sorted(numbers["curves"].items()) if name in kept
        }
        records[arm] = {"command": command, **numbers, "curves": curves}
    lines = [f"{json.dumps(arm)}: {json.dumps(own)}" for arm, own in records.items()]
    stored.mkdir(parents=True, exist_ok=True)
    (draft := stored / f"{seed}.tmp").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(draft.with_suffix(".json"))


def run(
    names: tuple[str, ...] = (),
    /,
    seeds: tuple[int, ...] = (),
    jobs: int = 2,
    threads: int = 1,
    data: Path | None = None,
    runs: Path = Path("runs/study"),
    results: Path = RESULTS,
) -> None:
    """Runs each seed that has no figures yet, and then reports.

    Args:
        names: experiments; by default all
        seeds: by default, all that an experiment has. For one with a grid, 100 only tunes
        jobs: seeds that run at the same time
        threads: of each
        data: a folder that holds the real benchmarks' files, as docs/results.md lists them
        runs: where the run folders go
        results: where each seed's figures go
    """
    if unknown := set(names) - EXPERIMENTS.keys():
        sys.exit(f"error: there is no {min(unknown)}, only {', '.join(EXPERIMENTS)}")
    if min(jobs, threads) < 1:
        sys.exit("error: --jobs and --threads must be at least 1")
    trials, tests = [], []
    for name in names or EXPERIMENTS:
        wanted = seeds or range(EXPERIMENTS[name].seeds)
        missing = [(name, seed) for seed in wanted if seed not in figures.load(results / name)]
        if missing and not data and "{data}" in str(EXPERIMENTS[name].arms):
            print(f"{name} is left out: it needs --data")
            continue
        if missing and EXPERIMENTS[name].grid:
            tried, own = (
                figures.load(results / name / tuning.FOLDER),
                EXPERIMENTS[name].tuning_seeds,
            )
            trials += [(name, seed) for seed in own if seed not in tried]
            missing = [job for job in missing if job[1] not in own]
        tests += missing

    def attempt(job: tuple[str, int]) -> bool:
        try:
            run_seed(*job, runs, results, data or Path(), threads)
        except RuntimeError as error:  # The other jobs continue.
            print(f"error: {error}", file=sys.stderr)
            return False
        print(f"{job[0]}, seed {job[1]}: done", flush=True)
        return True

    with ThreadPoolExecutor(jobs) as workers:
        completed = [*workers.map(attempt, trials), *workers.map(attempt, tests)]
    report(results)
    if not all(completed):
        sys.exit(1)


def tables(results: Path) -> dict[str, str]:
    """Return a table for each experiment and lesson, one of the claims, and the README's."""
    seeds = {name: figures.load(results / name) for name in EXPERIMENTS}
    made = {name: figures.table(EXPERIMENTS[name], own) for name, own in seeds.items()}
    for name in filter(seeds.get, seeds):
        if EXPERIMENTS[name].grid:
            tried = figures.load(results / name / tuning.FOLDER)
            made[name] += tuning.summary(EXPERIMENTS[name], tried)
        made[name] += f"{figures.cost(seeds[name])}\n![Training curves](plots/{name}.png)\n"
    for lesson, (name, arms) in lessons.LESSONS.items():
        made[lesson] = lessons.block(name, arms, seeds.get(name, {}))
    return made | {
        "claims": claims.table(claims.CLAIMS, seeds),
        "headlines": headlines.table(seeds),
    }


def report(results: Path = RESULTS) -> None:
    """Prints the tables and draws the curves. Our own figures also go into the docs."""
    made, ours = tables(results), results.resolve() == RESULTS
    print("\n".join(f"{name}\n{table}" for name, table in made.items()))
    for name, experiment in EXPERIMENTS.items():
        if seeds := figures.load(results / name):
            arms = {arm: [seed[arm] for seed in seeds.values()] for arm in experiment.arms}
            folder = ROOT / "docs" / "plots" if ours else results
            plots.draw(arms, [experiment.curve], name, folder / f"{name}.png")
    if ours:
        stored = {name: figures.load(results / name) for name in EXPERIMENTS}
        headlines.draw(stored, ROOT / "docs" / "plots" / "methods.png")
        for page in PAGES:
            page.write_text(figures.fill(page.read_text("utf-8"), made), "utf-8")


@plain_errors()
def plot(
    folders: tuple[Path, ...],
    /,
    numbers: tuple[str, ...] = ("success",),
    out: Path = Path("plot.png"),
) -> None:
    """Draws any run folders against each other.

    Args:
        folders: of runs, by any of the scripts
        numbers: from their metrics.jsonl
        out: the picture
    """
    try:
        records = {str(folder): [record(folder)] for folder in folders}
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"error: the run folder is incomplete ({error})")
    logged = {name for (own,) in records.values() for name in own["curves"]}
    plots.draw(records, choose(numbers, [], logged, "--numbers"), "", out)
    print(f"Drew {out}")


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"run": run, "report": report, "plot": plot})
