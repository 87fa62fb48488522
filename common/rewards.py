"""Interpret an episode's rewards: as a success or failure, or only as a return."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from .records import Episode

READINGS = {
    "binary": "an episode succeeds if it ends with `success`, or with a return of 1.",
    "verdict": "an episode succeeds if the environment's `success` says so.",
    "return": "the environment gives no `success`, and returns other than 0 and 1. So advantages "
    "come from the return, and the result is the mean return (`score`), with no success rate. "
    "Where a method needs successes, it takes the episodes above their group's mean return.",
}


def score(episode: Episode) -> float:
    """Return the sum of the rewards, or the return that `Rewards.read` assigned to a crash."""
    return float(episode.extra.get("return", sum(turn.step.reward for turn in episode.turns)))


def by_return(episode: Episode) -> bool:
    """Return whether `Rewards.read` found that the environment gives returns but no successes."""
    return "baseline" in episode.extra


def is_over(episode: Episode) -> bool:
    """Return whether its return is final: it ended by itself, or was graded at a limit."""
    return episode.end == "done" or "graded" in episode.extra


def succeeded(episode: Episode) -> bool:
    """Return Y: the environment's `success` or, without one, whether it finished with return 1.

    If the environment gives only returns, success is a return above the group's mean.
    """
    if not episode.turns or "error" in episode.extra:
        return False
    if by_return(episode):
        return score(episode) > episode.extra["baseline"] + 1e-9
    verdict = episode.turns[-1].step.success
    return (is_over(episode) and score(episode) > 1 - 1e-9) if verdict is None else bool(verdict)


def is_graded(episode: Episode) -> bool:
    """Return whether it finished with no `success`, and with a return other than 0 and 1."""
    finished = is_over(episode) and bool(episode.turns) and "error" not in episode.extra
    no_verdict = finished and episode.turns[-1].step.success is None
    return no_verdict and round(score(episode), 9) not in (0, 1)


def outcomes(group: Sequence[Episode]) -> list[float]:
    """Return outcomes in [0, 1] for advantages: successes, or returns scaled within the group."""
    # In someone else's training loop, `Rewards.read` may not have seen these episodes.
    has_verdicts = any(turn.step.success is not None for e in group for turn in e.turns[-1:])
    graded = any(map(by_return, group)) or (any(map(is_graded, group)) and not has_verdicts)
    if not graded:
        wins = [float(succeeded(episode)) for episode in group]
        if any(wins) or all(episode.end != "error" for episode in group):
            return wins
        # Without a `success` flag, a return of 0 may be the best, so rank it above a crash.
        return [0.01 * (is_over(e) and e.turns[-1].step.success is None) for e in group]
    returns = [round(score(episode), 9) for episode in group]  # Float error must not break a tie.
    low, high = min(returns), max(returns)
    return [(value - low) / ((high - low) or 1) for value in returns]


def grouped(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """A group is the episodes with the same task and the same environment seed."""
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.task, episode.seed].append(episode)
    return [*groups.values()]


def usable_groups(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """Group the episodes, without those whose environment failed to reset."""
    return grouped([episode for episode in episodes if episode.end != "outage"])


@dataclass
class Rewards:
    """How a run interprets rewards. `reading` changes only when an episode contradicts it."""

    reading: Literal["binary", "verdict", "return"] = "binary"
    has_verdicts: bool = False
    lowest: float | None = None  # the first batch's lowest return; fixed to keep evals comparable

    def read(self, episodes: Sequence[Episode]) -> None:
        """Mark finished episodes for `score`, `succeeded` and `outcomes` to follow `reading`."""
        self.decide(proper := without_errors(episodes))
        if self.lowest is None:
            self.lowest = min(map(score, proper), default=None)
        for episode in proper if self.reading == "verdict" else []:
            episode.extra.pop("baseline", None)
            if is_over(episode):  # an environment may give `success` only for a win
                last = episode.turns[-1]
                step = replace(last.step, success=bool(last.step.success))
                episode.turns[-1] = replace(last, step=step)
        for group in grouped(episodes):
            # Crashing must not be a way to avoid later penalties. With only returns, a crash
            # loses no success, so it must rank strictly below the other episodes.
            floor = min([self.lowest or 0, *map(score, without_errors(group))])
            floor -= self.reading == "return"
            for episode in (episode for episode in group if "error" in episode.extra):
                episode.extra["return"] = min(score(episode), floor, 0.0)
            mean = fmean(map(score, group))
            for episode in group if self.reading == "return" else []:
                episode.extra.setdefault("baseline", mean)  # A retry keeps its original baseline.

    def decide(self, episodes: Sequence[Episode]) -> None:
        verdicts = [episode.turns[-1].step.success for episode in episodes]
        self.has_verdicts |= any(verdict is not None for verdict in verdicts)
        allowed = ((round(score(e), 9), (0, 1) if is_over(e) else (0,)) for e in episodes)
        graded = self.reading != "binary" or any(value not in values for value, values in allowed)
        if any(verdicts) or (graded and self.has_verdicts):
            self.reading = "verdict"
        elif graded:
            self.reading = "return"


def without_errors(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.turns and "error" not in episode.extra]
