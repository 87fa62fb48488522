"""The best weights so far, by short checks on dev tasks, so that a collapse loses nothing."""

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..metrics import mean
from ..records import Episode, flattened
from ..rewards import by_return, score, succeeded
from ..seeds import stable_seed
from . import tensors as checkpoint

if TYPE_CHECKING:
    from .run import Run

Rows = list[list[float]]  # for each task, its outcome and its share of valid actions
Trial = Callable[[int], Rows]  # tests the present policy. Each round has new tasks, or no rows
# In standard errors. One check is noisy, and the best of several is biased upwards. So a drop
# is only suspected at first, and is then confirmed by testing both weights on fresh rounds.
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


def episode_trial(run: "Run", play: Any) -> Trial:
    """Take tasks from the end of the list, since --eval-split dev reports on its start."""
    assert run.envs
    tasks, count = run.envs.splits["dev"] or run.envs.tasks("train"), run.args.dev_tasks

    def row(episode: Episode) -> list[float]:
        outcome = score(episode) if by_return(episode) else float(succeeded(episode))
        return [outcome, mean([turn.step.valid for turn in episode.turns] or [0])]

    def trial(number: int) -> Rows:
        run.sync()
        places = range(number * count, (number + 1) * count)
        some = [tasks[-1 - place % len(tasks)] for place in places]
        seeds = [stable_seed(run.args.seed, "dev", place) for place in places]
        return [row(episode) for episode in flattened(play(some, seeds))]

    return trial


class BestWeights:
    """Its numbers are in the checkpoint's state, and the weights in checkpoint/best-N."""

    def __init__(self, run: "Run", trial: Trial) -> None:
        self.run, self.folder, self.policy, self.trial = run, run.folder, run.agent.policy, trial
        self.state = run.state.setdefault("dev", {"checks": []})
        self.is_new = not self.state["checks"]
        if self.is_new:
            self.check()
            self.folder.commit()

    @property
    def at(self) -> str:
        """When the best weights were checked, such as "update 8"."""
        return self.state["checks"][self.state["best"]]["at"]

    def check(self) -> None:
        """After the method has reported a collapse, weights must be clearly better to be kept."""
        checks, collapsed = self.state["checks"], self.run.state.get("collapsed")
        if checks and checks[-1]["at"] == self.run.position:
            return
        began, rows = time.perf_counter(), self.trial(0)
        best = checks[self.state["best"]]["rows"] if checks else None
        if not best or (is_worse(best, rows, CLEAR) if collapsed else means(rows) >= means(best)):
            checkpoint.save(self.folder.best(len(checks)), self.policy, None)
            self.state["best"] = len(checks)
        checks.append({"at": self.run.position, "rows": rows})
        self.state["seconds"] = self.state.get("seconds", 0) + time.perf_counter() - began

    def beats_last(self) -> bool:
        """The policy has the last weights, before and after this call."""
        state, checks = self.run.state, self.state["checks"]
        best, final, collapsed = checks[self.state["best"]], checks[-1], state.get("collapsed")
        if best is final or not (collapsed or is_worse(final["rows"], best["rows"], SUSPECT)):
            return False
        if collapsed:
            return True
        of_last = [row for number in FRESH_ROUNDS for row in self.trial(number)]
        self.restore()
        of_best = [row for number in FRESH_ROUNDS for row in self.trial(number)]
        update, step = state["update"], state.get("step", 0)
        last = self.folder.tensors(update) if update else self.folder.step(step)
        checkpoint.load(last, self.policy, None)
        return is_worse(of_last, of_best, CLEAR)

    def restore(self) -> None:
        checkpoint.load(self.folder.best(self.state["best"]), self.policy, None)

    def roll_back(self) -> None:
        self.restore()
        self.run.state["eval"]["rolled_back_to"] = self.at
        self.run.warn(
            f"Training collapsed, so model/ holds the best weights on dev tasks, from {self.at}, "
            f'and "after" describes them. "last weights" are those of {self.run.position}, which '
            "stay in checkpoint/. Try a lower learning rate."
        )
