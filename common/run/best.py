"""The best weights so far, by short checks on dev tasks, so that a collapse loses nothing."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..metrics import mean
from ..model.policy import Policy
from ..records import Episode, flattened
from ..rewards import by_return, score, succeeded
from ..seeds import stable_seed
from . import checkpoint
from .folder import Folder

Rows = list[list[float]]  # for each task, its outcome and its share of valid actions
Trial = Callable[
    [int], Rows
]  # of the policy as it is. A round has other tasks or seeds, or no rows
# In standard errors. One check is noisy, and the best of several is flattered. So a drop only
# raises a suspicion, which both sets of weights then have to confirm on fresh rounds.
SUSPECT, CLEAR, FRESH_ROUNDS = 1.5, 2.5, (1, 2, 3)
MAX_INTERVAL = 25  # updates between checks; a shorter run has three after the start's


def is_due(update: int, last: int) -> bool:
    return update == last or update % min(math.ceil(last / 3), MAX_INTERVAL) == 0


def is_worse(rows: Rows, others: Rows, errors: float) -> bool:
    """A paired test. Where outcomes are too low to fall, valid actions still show a collapse."""
    drops = np.asarray(others) - np.asarray(rows)
    drop = drops.mean(axis=0)
    clear = drop > errors * drops.std(axis=0) / math.sqrt(len(drops)) + 1e-9
    clear[0] &= (drops[:, 0] > 0).sum() >= 3  # one or two rows have no spread to go by
    return bool(clear[0] or (drop[0] >= 0 and clear[1] and drop[1] > 0.25))


def means(rows: Rows) -> list[float]:
    return np.mean(rows, axis=0).tolist()


def episode_trial(play: Callable[..., list[Any]], tasks: list[str], count: int, seed: int) -> Trial:
    """Takes tasks from the end of the list, since --eval-split dev reports on its start."""

    def row(episode: Episode) -> list[float]:
        outcome = score(episode) if by_return(episode) else float(succeeded(episode))
        return [outcome, mean([turn.step.valid for turn in episode.turns] or [0])]

    def trial(number: int) -> Rows:
        places = range(number * count, (number + 1) * count)
        some = [tasks[-1 - place % len(tasks)] for place in places]
        seeds = [stable_seed(seed, "dev", place) for place in places]
        return [row(episode) for episode in flattened(play(some, seeds))]

    return trial


class BestWeights:
    """Its numbers are in the checkpoint's state, and the weights in checkpoint/best-N."""

    def __init__(self, folder: Folder, policy: Policy, trial: Trial) -> None:
        self.folder, self.policy, self.trial = folder, policy, trial
        self.state = folder.state.setdefault("dev", {"checks": []})

    @property
    def at(self) -> str:
        """When the best weights were checked, such as "update 8"."""
        return self.state["checks"][self.state["best"]]["at"]

    def check(self, at: str, collapsed: bool = False) -> None:
        """Weights that their method calls `collapsed` are the best only if they are clearly so."""
        checks = self.state["checks"]
        if checks and checks[-1]["at"] == at:
            return
        rows = self.trial(0)
        best = checks[self.state["best"]]["rows"] if checks else None
        if not best or (is_worse(best, rows, CLEAR) if collapsed else means(rows) >= means(best)):
            checkpoint.save(self.folder.best(len(checks)), self.policy, None)
            self.state["best"] = len(checks)
        checks.append({"at": at, "rows": rows})

    def beats_last(self, last: Path, collapsed: bool) -> bool:
        """The policy has the last weights, before and after. `last` is their checkpoint."""
        best, final = self.state["checks"][self.state["best"]], self.state["checks"][-1]
        if best is final or not (collapsed or is_worse(final["rows"], best["rows"], SUSPECT)):
            return False
        if collapsed:
            return True
        of_last = [row for number in FRESH_ROUNDS for row in self.trial(number)]
        self.restore()
        of_best = [row for number in FRESH_ROUNDS for row in self.trial(number)]
        checkpoint.load(last, self.policy, None)
        return is_worse(of_last, of_best, CLEAR)

    def restore(self) -> None:
        checkpoint.load(self.folder.best(self.state["best"]), self.policy, None)
