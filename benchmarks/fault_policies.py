"""How much do an environment's faults ask of an agent? Success of scripted ways to meet them.

python benchmarks/fault_policies.py

It needs a demonstrator, and no model. Every policy knows the calls that solve its task when nothing
fails.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import tyro

sys.path.insert(0, str(Path(__file__).parent.parent))

from agent_reflex import PRESETS, Args, inject
from common import Environments, Episode, Move, succeeded
from common.run.warm.demonstrations import demonstrate


def give_up(episode: Episode, plan: list[str]) -> str:
    return plan[len(episode.turns)] if all(turn.executed for turn in episode.turns) else plan[-1]


def repeat(episode: Episode, plan: list[str]) -> str:
    """Repeat a call until the service itself answers, and go on whether or not it refuses."""
    return plan[sum(turn.executed for turn in episode.turns)]


POLICIES: dict[str, Callable[[Episode, list[str]], str]] = {"give up": give_up, "repeat": repeat}


def main(
    tasks: int = 1000,
    fault_rate: float = Args.fault_rate,
    max_turns: int = PRESETS["laptop"]["max_turns"],
    env: str = Args.env,
    data: str | None = None,
) -> dict[str, float]:
    faults = partial(inject, rate=fault_rate)
    wins: dict[str, list[bool]] = {name: [] for name in [*POLICIES, "expert"]}
    with Environments(env, data=data) as envs:
        held_out = envs.tasks("test")[:tasks]
        for first in range(0, len(held_out), 50):
            batch = held_out[first : first + 50]
            start = partial(envs.start, batch, range(first, first + len(batch)))
            demonstrate(envs, clean := start(), 1, max_turns)
            plans = [[turn.text for turn in episode.turns] for episode in clean]
            for name, policy in POLICIES.items():
                episodes = start()
                for _ in range(max_turns):
                    live = [pair for pair in zip(episodes, plans, strict=True) if not pair[0].end]
                    envs.step([Move(e, policy(e, plan)) for e, plan in live], faults)
                wins[name] += map(succeeded, envs.finish(episodes))
            demonstrate(envs, episodes := start(), 1, max_turns, faults)
            wins["expert"] += map(succeeded, envs.finish(episodes))
    rates = {name: 100 * fmean(own) for name, own in wins.items()}
    for name, rate in rates.items():
        print(f"{name}: {rate:.1f}% of {len(held_out)} tasks")
    return rates


if __name__ == "__main__":
    tyro.cli(main)
