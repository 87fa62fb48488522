"""The same tuning for every arm: each tries a grid on dev tasks, and keeps its own best flags."""

from dataclasses import replace
from statistics import fmean

from .experiments import Experiment
from .figures import Seed, outcome, rows

FOLDER = "dev"  # among an experiment's results


def trained(experiment: Experiment) -> dict[str, str]:
    return {arm: line for arm, line in experiment.arms.items() if "--eval-only" not in line}


def trials(experiment: Experiment) -> Experiment:
    """Return the experiment that has an arm for each trained arm and each entry of the grid."""
    arms = {
        f"{arm}, {flags}": f"{command} {flags} {experiment.on_dev}"
        for arm, command in trained(experiment).items()
        for flags in experiment.grid
    }
    return replace(experiment, arms=arms)


def best(experiment: Experiment, seeds: dict[int, Seed]) -> dict[str, str]:
    """Return the flags that did best for each trained arm. The first wins a tie."""
    number = experiment.tuned_by or experiment.numbers[0]
    tried = [rows(trials(experiment), seed) for seed in seeds.values()]

    def best_of(arm: str) -> str:
        means = [
            fmean(outcome(seed[f"{arm}, {flags}"], number) for seed in tried)
            for flags in experiment.grid
        ]
        return experiment.grid[means.index(max(means))]

    return {arm: best_of(arm) for arm in trained(experiment)}


def tuned(experiment: Experiment, seeds: dict[int, Seed]) -> Experiment:
    if missing := set(experiment.tuning_seeds) - seeds.keys():
        raise RuntimeError(f"the tuning on seed {min(missing)} has not ended")
    chosen = best(experiment, seeds)
    arms = {arm: f"{experiment.arms[arm]} {flags}" for arm, flags in chosen.items()}
    return replace(experiment, arms=experiment.arms | arms)


def summary(experiment: Experiment, seeds: dict[int, Seed]) -> str:
    """Say which arms took each entry of the grid."""
    chosen = best(experiment, seeds)
    takers = {flags: [arm for arm in chosen if chosen[arm] == flags] for flags in experiment.grid}
    parts = [f"`{flags}` ({'; '.join(arms)})" for flags, arms in takers.items() if arms]
    return f"\nTuning chose {' and '.join(parts)}.\n"
