"""The commands of docs/lessons.md and the figures to expect, both taken from stored runs."""

from statistics import fmean

from .experiments import EXPERIMENTS
from .figures import Seed, markdown, outcome, rows

LESSONS = {  # an experiment, and the two of its arms that a student runs
    "lesson-trca": ("trca-rare", ["TRCA", "GRPO"]),
}


def spread(values: list[float]) -> str:
    return f"{fmean(values):.0f} ({min(values):.0f} to {max(values):.0f})"


def block(name: str, arms: list[str], seeds: dict[int, Seed]) -> str:
    if not seeds:
        return "Not run.\n"
    experiment, first = EXPERIMENTS[name], next(iter(seeds.values()))
    commands = "".join(f"python {first[arm]['command']}  # {arm}\n" for arm in arms)
    shown = [rows(experiment, seed) for seed in seeds.values()]
    main, *others = experiment.numbers
    numbers = [main, f"greedy_{main}", *others]
    lines = [[f"{len(seeds)} seeds", *(f"`{number}`" for number in numbers)]]
    for label in shown[0]:
        if label in arms or label not in experiment.arms:  # The start and stages are no arms.
            own = [seed[label] for seed in shown]
            cells = [
                spread([outcome(phase, number) for phase in own]) if number in own[0] else ""
                for number in numbers
            ]
            lines.append([label, *cells])
    timed = [seed for seed in seeds.values() if all("minutes" in seed[arm] for arm in arms)]
    longest = max(sum(seed[arm]["minutes"] for arm in arms) for seed in timed)
    took = f"In these seeds, the two commands took up to {longest:.1f} minutes in all, on one core."
    return f"```sh\n{commands}```\n\n{markdown(lines)}\n{took}\n"
