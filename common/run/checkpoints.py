"""A policy's weights over time: resuming, saving, and going back to the best after a collapse."""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from torch.optim import Optimizer

from ..envs.outages import Rollout
from ..envs.pool import Environments
from ..errors import Diverged, Outage
from ..metrics import mean
from ..model import Agent, architecture, ranks
from ..records import Episode
from ..rewards import by_return, score, succeeded
from ..seeds import stable_seed
from ..settings import A
from . import identity, tensors
from .interrupts import Interrupted
from .run import Run

Rows = list[list[float]]  # for each task, its outcome and its share of valid actions
Trial = Callable[[int], Rows]  # tests the present policy. Each round has new tasks, or no rows
# In standard errors. One check is noisy, and the best of several is biased upwards. So a drop
# is only suspected at first, and is then confirmed by testing both weights on fresh rounds.
SUSPECT, CLEAR, FRESH_ROUNDS = 1.5, 2.5, (1, 2, 3)
MAX_INTERVAL = 25  # updates between checks; a shorter run has three after the start's
STOPPED = "This run was stopped early, so it trains no further. To go on, give more --updates."
COLLAPSED = "This run was stopped because its weights collapsed, so it cannot go on. Start another."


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


def episode_trial(rollout: Rollout[A, ...], agent: Agent, envs: Environments, args: A) -> Trial:
    """Take tasks from the end of the list, since --eval-split dev reports on its start."""

    def row(episode: Episode) -> list[float]:
        outcome = score(episode) if by_return(episode) else float(succeeded(episode))
        return [outcome, mean([turn.step.valid for turn in episode.turns] or [0])]

    def trial(number: int) -> Rows:
        tasks = envs.splits["dev"] or envs.tasks("train")
        episodes = [
            Episode(task=tasks[-1 - place % len(tasks)], seed=stable_seed(args.seed, "dev", place))
            for place in range(number * args.dev_tasks, (number + 1) * args.dev_tasks)
        ]
        agent.sampler.sync(agent.policy)
        return [row(episode) for episode in rollout(agent, envs, args, episodes)]

    return trial


class Checkpoints:
    """As a context manager, it saves what it can after an outage, a signal or a divergence."""

    def __init__(self, run: Run, agent: Agent) -> None:
        self.run, self.folder, self.state = run, run.folder, run.state
        self.policy, self.chat = agent.policy, agent.chat
        self.position, self.finished = "the start", 0  # of the policy, and its last whole update
        self.trial: Trial | None = None

    def __enter__(self) -> Self:
        run, args, policy = self.run, self.run.args, self.policy
        identity.check_start(self.folder, policy.fingerprint, self.chat)
        positions = architecture.positions(policy.model.config) or args.max_context
        if positions < args.max_context:
            run.warn(f"--max-context {args.max_context} is past the model's {positions}")
        if not args.eval_only:
            run.warn(*policy.plan.shortfall(args.micro_batch_tokens, args.max_context))
        if run.has_evaluation("before"):  # a resume, which has got as far as loading its model
            run.open()
            run.commit()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        can_save = isinstance(error, Outage) or (isinstance(error, Interrupted) and error.can_save)
        if can_save and self.finished > self.state["update"]:
            self.policy.zero_grad()  # of an update that had only begun
            self.save()
            ranks.barrier()  # torchrun would stop the first rank as soon as another exits
        if isinstance(error, Diverged) and self.trial:
            at = self.load_best()
            self.save_model("model")
            ranks.barrier()
            error.add_note(f"model/ holds the best weights on dev tasks, from {at}.")

    def steps(self, last: int, optimizer: Optimizer) -> Iterator[int]:
        """Like `updates`, for a stage before them. Its last weights stay in the folder."""
        done, self.position = self.run.steps_done, "the end of fine-tuning"
        if done:
            tensors.load(self.folder.step(done), self.policy, optimizer if done < last else None)
        interrupts = self.run.interrupts
        for step in self.run.counted("fine-tuning", done, last):
            interrupts.hold()
            yield step
            if step % self.run.args.save_every == 0 or step == last or interrupts.pending():
                kept = optimizer if step < last else None
                tensors.save(self.folder.step(step), self.policy, kept)
                self.state["step"] = step
                self.run.commit()
                interrupts.check()
        interrupts.release(for_good=True)

    def updates(self, last: int, optimizer: Optimizer) -> Iterator[int]:
        """Restore the checkpoint, and yield the updates still to do, counted from 1."""
        self.optimizer = optimizer
        if done := self.run.updates_done:
            tensors.load(self.folder.tensors(done), self.policy, optimizer)
            self.position = f"update {done}"
            print(f"Resuming after {self.position}.")
        if self.state.get("stopped") and done < last:
            last = done
            print(COLLAPSED if self.state.get("collapsed") else STOPPED)
        if self.trial and self.dev.get("stale"):
            self.check_best_again(self.trial)
        # An earlier stage may have trained, or an outage may have come before a check.
        if self.trial and (not done or is_due(done, last) or self.is_new):
            self.check(self.trial)
        # Until its first step or lap, an update has changed nothing, so a signal need not wait.
        interrupts = self.run.interrupts
        optimizer.register_step_pre_hook(interrupts.hold)
        for update in self.run.counted("training", done, last):
            interrupts.release()
            yield update
            self.position, self.finished = f"update {update}", update
            stopped = self.state.get("stopped")
            if self.trial and (stopped or is_due(update, last)):
                interrupts.release()
                self.check(self.trial)
            if update % self.run.args.save_every == 0 or update == last or stopped:
                self.save()
            if stopped:
                break
        interrupts.release(for_good=True)

    def save(self) -> None:
        self.run.interrupts.hold()
        tensors.save(self.folder.tensors(self.finished), self.policy, self.optimizer)
        self.state["update"] = self.finished
        self.run.commit()

    def save_model(self, name: str) -> None:
        self.policy.save(draft := self.folder.path / "model.tmp", self.chat)
        identity.point_adapter_at_start(self.folder, draft)
        self.folder.replace_model(draft, name)

    # ---- The best weights

    def keep_best(self, trial: Trial) -> None:
        """From now on, test the policy now and then, unless --dev-tasks is 0."""
        if self.run.args.dev_tasks:
            self.trial, self.dev = trial, self.state.setdefault("dev", {"checks": []})
            self.is_new = not self.dev["checks"]
            if self.is_new:
                self.check(trial)
                self.run.commit()

    def check(self, trial: Trial) -> None:
        """After the method has reported a collapse, weights must be clearly better to be kept."""
        checks, collapsed = self.dev["checks"], self.state.get("collapsed")
        if checks and checks[-1]["at"] == self.position:
            return
        began = time.perf_counter()
        rows = trial(0)
        self.run.interrupts.check()  # a signal may have killed the environment's processes too
        self.run.follow_rewards()  # these episodes may change what the earlier rows mean
        best = checks[self.dev["best"]]["rows"] if checks else None
        check: dict[str, Any] = {"checks": [*checks, {"at": self.position, "rows": rows}]}
        if not best or (is_worse(best, rows, CLEAR) if collapsed else means(rows) >= means(best)):
            tensors.save(self.folder.best(len(checks)), self.policy, None)
            check["best"] = len(checks)
        self.dev.update(check)  # in one step, which a signal cannot split
        self.dev["seconds"] = self.dev.get("seconds", 0) + time.perf_counter() - began

    def check_best_again(self, trial: Trial) -> None:
        """The tasks have changed, so later checks cannot be compared with the stored ones."""
        del self.dev["checks"][self.dev["best"] + 1 :], self.dev["stale"]
        self.load_best()
        self.dev["checks"][-1]["rows"] = trial(0)
        self.load_last()
        self.check(trial)
        self.run.commit()

    def has_collapsed(self) -> bool:
        """Whether the best weights clearly beat the last. The policy keeps the last."""
        if not self.trial:
            return False
        best, final = self.dev["checks"][self.dev["best"]], self.dev["checks"][-1]
        if best is final:
            return False
        if self.state.get("collapsed"):
            return True
        if not is_worse(final["rows"], best["rows"], SUSPECT):
            return False
        of_last = [row for number in FRESH_ROUNDS for row in self.trial(number)]
        self.load_best()
        of_best = [row for number in FRESH_ROUNDS for row in self.trial(number)]
        self.load_last()
        return is_worse(of_last, of_best, CLEAR)

    def load_last(self) -> None:
        update, step = self.run.updates_done, self.run.steps_done
        last = self.folder.tensors(update) if update else self.folder.step(step)
        tensors.load(last, self.policy, None)

    def load_best(self) -> str:
        """Return when those weights were checked, such as "update 8"."""
        tensors.load(self.folder.best(self.dev["best"]), self.policy, None)
        return self.dev["checks"][self.dev["best"]]["at"]

    def roll_back(self) -> None:
        at = self.state["eval"]["rolled_back_to"] = self.load_best()
        self.run.warn(
            f"Training collapsed, so model/ holds the best weights on dev tasks, from {at}, "
            f'and "after" describes them. "last weights" are those of {self.position}, which '
            "stay in checkpoint/. Try a lower learning rate."
        )
