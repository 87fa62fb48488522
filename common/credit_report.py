"""What a run with credit for each step measures, shows and advises.

`credits` are always the script's, by group, episode and turn.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from .records import Episode
from .rewards import outcomes, succeeded
from .run.health import remedy
from .run.report import Mark, Report, listed, z_score
from .run.run import Run

Groups = list[list[Episode]]


def metrics(groups: Groups, credits: list[Any], rubric: Any) -> dict[str, float]:
    """Return how many episodes fail, and how many of their steps still give a signal."""
    samples: dict[str, list[Any]] = defaultdict(list)
    for group, own in zip(groups, credits, strict=True):
        sizes = Counter(step.context for steps in own for step in steps)
        for episode, steps in zip(group, own, strict=True):
            samples["failed_rollouts"].append(not succeeded(episode))
            for step in steps:
                if not succeeded(episode):
                    samples["failed_steps_with_signal"].append(bool(step.hits))
                samples["steps_with_advantage"].append(step.advantage != 0)
                samples["step_group_size"].append(sizes[step.context])
                samples["singleton_steps"].append(sizes[step.context] == 1)
                for name in rubric.operators():
                    samples[f"hits/{name}"].append(name in step.hits)
    return {name: fmean(values) for name, values in samples.items()}


def show(
    run: Run, update: int, groups: Groups, credits: list[Any], trained_span: Callable[..., Any]
) -> None:
    for group, own in run.groups_to_show(list(zip(groups, credits, strict=True))):
        marks, tokens = [], {}
        for i, (episode, steps) in enumerate(zip(group, own, strict=True)):
            for t, (turn, step) in enumerate(zip(episode.turns, steps, strict=True)):
                start, stop = trained_span(turn, run.chat, run.args.train_on)
                tokens[i, t] = stop - start
                numbers = {
                    "rF": step.foundational, "rB": step.breakthrough, "G": step.discounted,
                    "A_E": step.episode_advantage, "A_S": step.step_advantage,
                    "advantage": step.advantage,
                }  # fmt: skip
                text, note = run.chat.decode(turn.reply.ids[start:stop]), ", ".join(step.hits)
                marks.append(
                    Mark(episode=i, turn=t, kind="policy", text=text, numbers=numbers, note=note)
                )
        run.show(update, group, marks, worked(group, own, tokens, run.args))


def worked(
    group: list[Episode], credits: list[Any], tokens: dict[tuple[int, int], int], args: Any
) -> Iterator[str]:
    """Follow the step with the largest A_S. `tokens` counts each step's trained tokens."""
    trained = [(i, t) for (i, t), count in tokens.items() if count and group[i].end != "error"]
    if not trained:
        return
    i, t = max(trained, key=lambda place: credits[place[0]][place[1]].step_advantage)
    step, ys, mix = credits[i][t], outcomes(group), args.rubric_lambda
    yield (
        f"Take step {t + 1} of episode {i + 1}. The operators that hit are "
        f"{', '.join(step.hits) or 'none'}. Their weights add up to rF = {step.foundational:.3g}, "
        f"and those of first positive hits to rB = {step.breakthrough:.3g}."
    )
    later = [following.discounted for following in credits[i][t + 1 : t + 2]]
    reward = f"{1 - mix:.3g} × {step.foundational:.3g} + {mix:g} × {step.breakthrough:.3g}"
    rest = f"{args.gamma:g} × {later[0]:.3g}" if later else f"{ys[i]:.3g}"
    uses_rubric = args.advantage == "trca"
    yield (
        f"Its return is G = {'(1 - lambda) rF + lambda rB + ' * uses_rubric}"
        f"{'gamma × the next G' if later else 'Y'} = {f'{reward} + ' * uses_rubric}{rest} = "
        f"{step.discounted:.3g}."
    )
    yield f"The outcomes are {listed(ys)}, so A_E = {z_score(ys[i], ys, step.episode_advantage)}."
    peers = [other.discounted for own in credits for other in own if other.context == step.context]
    a_s, more = z_score(step.discounted, peers, step.step_advantage), ", ..." * (len(peers) > 16)
    yield f"The steps in the same situation have G = {listed(peers[:16])}{more}, so A_S = {a_s}."
    total = sum(tokens.values())
    yield (
        f"Its {tokens[i, t]} trained tokens get A = A_E + A_S = {step.advantage:.3g}. Each has the "
        f"weight 1 / (trained tokens of the minibatch). With this group alone that is 1 / {total}, "
        f"and a token's log-prob is pushed by weight × A = {step.advantage / total:.3g}."
    )


def advice(metrics: dict[str, float], args: Any) -> Iterator[str]:
    if "steps_with_advantage" not in metrics:  # the environment failed before any step
        return
    if metrics["valid_action_rate"] and not metrics["steps_with_advantage"]:
        yield (
            "No policy gradient: no step of a batch did better or worse than its peers. That is "
            f"fine if the tasks are solved. {remedy(metrics)}"
        )
    elif not metrics["policy_tokens"]:
        yield (
            "Nothing to train on: a batch's replies held no action with an advantage, and only "
            f"--train-on reply trains the others. {remedy(metrics)}"
        )
    if args.advantage == "trca" and metrics["singleton_steps"] > 0.8:
        yield (
            "Over four fifths of a batch's steps had no peer (singleton_steps), and so no A_S. "
            "Try a larger --group-size, or fewer facts in the CONTEXT of --rubrics."
        )
    if metrics["truncated_rate"] > 0.2 and args.train_on == "action":
        yield "If replies run on, try --train-on reply: an action's loss never trains the stop."


REPORT = Report(
    departures=Path(__file__).with_name("trca_departures.toml"),
    legend={
        "rF": "the step's reward from the rubric's operators, which are named above it",
        "rB": "the reward from those operators that hit for the first time in the episode",
        "G": "the discounted sum of this step's reward, the later ones and the outcome",
        "A_E": "the z-score of the outcome among the task's rollouts",
        "A_S": "the z-score of G among steps in the same situation. The advantage is A_E + A_S",
    },
    captions={
        "failed_rollouts": "The share of episodes that failed. It should fall.",
        "steps_with_advantage": "The share of steps that give a gradient. It should be well above "
        "0 even while every episode fails: that is the point of the rubric.",
        "failed_steps_with_signal": "The share of failed episodes' steps at which an operator hit. "
        "It should be high, or the rubric does not describe this task.",
        "step_group_size": "How many steps a step is compared with, itself included. It should be "
        "well above 1.",
        "singleton_steps": "The share of steps with no peer, and so no A_S. It should be low.",
        "hits/*": "The share of steps at which this operator hit. Good ones should rise and "
        "invalid ones fall. One that stays at 0 teaches nothing.",
    },
    advice=advice,
)
