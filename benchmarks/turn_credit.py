"""Did training make right turns more likely more often than wrong ones? After ROFT's Figure 7a.

python benchmarks/turn_credit.py runs/NAME
"""

import random
import sys
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import tyro

from benchmarks.recorded import Recorded, Scored
from common import UserError, plain_errors


def right_turns(env: Any, task: str, seed: int, texts: list[str]) -> list[bool]:
    """Replays an episode. A turn is right if the expert, asked 16 times, makes its call there."""

    def key(text: str) -> str | None:
        action = env.parse(text)
        return action and (action["key"] if isinstance(action, dict) else action.key)

    env.reset(task, seed=seed)
    labels = []
    for text in texts:
        expert = {key(env.demonstrate(random.Random(i), 1.0)) for i in range(16)}
        labels.append(key(text) in expert - {None})
        env.step(env.parse(text))
    return labels


def rose(reply: Scored) -> bool:
    """Eq. 4: the mean log-likelihood of its tokens went up by more than rounding."""
    change = (reply.after - reply.before)[range(len(reply.ids)), reply.ids]
    return float(change.mean()) > 1e-6


def shares(episodes: list[list[tuple[bool, bool]]]) -> dict[str, dict[str, float]]:
    """From each turn's (right, rose). Each episode that has a turn of a kind counts the same."""
    result = {}
    for name, kind in (("right", True), ("wrong", False)):
        own = [[up for right, up in turns if right == kind] for turns in episodes]
        if own := [ups for ups in own if ups]:
            result[name] = {"rose": fmean(map(fmean, own)), "turns": sum(map(len, own))}
    return result


@plain_errors()
def main(run: Path, /, episodes: int = 200, device: str = "auto") -> dict[str, dict[str, float]]:
    """The share of right and of wrong turns whose likelihood a run has raised.

    Args:
        run: a finished run's folder
        episodes: how many of its held-out episodes from before training are scored
        device: cuda if there is one, else cpu
    """
    recorded, labelled = Recorded(run, episodes, device), []
    if not hasattr(recorded.env, "demonstrate"):
        raise UserError("this run's environment has no expert to tell right turns from wrong ones")
    for row, replies in recorded.scored():
        labels = right_turns(recorded.env, row["task"], row["seed"], [r.text for r in replies])
        labelled.append(list(zip(labels, map(rose, replies), strict=True)))
    for name, own in (result := shares(labelled)).items():
        print(f"{name} turns: {own['rose']:.1%} of {own['turns']} became more likely")
    return result


if __name__ == "__main__":
    tyro.cli(main)
