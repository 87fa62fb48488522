"""What a run with an auxiliary loss shows and advises."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .agent import Agent
from .records import Episode
from .rewards import outcomes, score
from .run.report import Mark, Report, listed, z_score
from .run.run import Run


def show(run: Run, update: int, group: Sequence[Episode], targets: Sequence[Any]) -> None:
    marks = []
    for t in targets:
        numbers = {"advantage": t.advantage} if t.kind == "policy" else {"weight": t.weight}
        text = run.chat.decode(t.ids)
        marks.append(Mark(episode=t.episode, turn=t.turn, kind=t.kind, text=text, numbers=numbers))
    run.show(update, group, marks, worked(group, targets, run.args))


def worked(group: Sequence[Episode], targets: Sequence[Any], args: Any) -> Iterator[str]:
    ys = outcomes(group)
    yield f"The returns are {listed(map(score, group))}, which give the outcomes Y = {listed(ys)}."
    own = {t.kind: t for t in targets if t.episode == ys.index(max(ys))}
    if t := own.pop("policy", None):
        a = z_score(max(ys), ys, t.advantage)
        yield f"Episode {t.episode + 1} has the advantage A = (Y - mean) / std = {a}."
        lengths = [len(turn.reply.ids) for turn in group[t.episode].turns]
        size = f"{len(lengths)} turns" if args.reduction == "paper" else f"{sum(lengths)} tokens"
        yield (
            f"Each of its tokens has the weight 1 / ({len(group)} rollouts × {size}) = "
            f"{t.weight:.3g}. So its log-prob is pushed up by weight × A = "
            f"{t.weight * t.advantage:.3g}, and down where an advantage is negative."
        )
    for kind, t in own.items():
        sharing = len({other.episode for other in targets if other.kind == kind})
        yield (
            f"{sharing} of the episodes have {kind} targets, and this one's tokens have the weight "
            f"{t.weight:.3g}. With lambda = {args.aux_coef:g}, each is pushed up by "
            f"{args.aux_coef * t.weight:.3g}."
        )
    yield "All weights are then divided by the number of tasks in the minibatch."


def grad_ratio(
    accumulate: Callable[..., Any], targets: Sequence[Any], agent: Agent, update: int, args: Any
) -> dict[str, float]:
    """|grad lambda L_aux| / |grad of the rest|. Far above 1, the auxiliary loss dominates."""
    due = args.grad_ratio_every > 0 and (update - 1) % args.grad_ratio_every == 0
    if not due or args.aux == "none" or not any(target.advantage for target in targets):
        return {}
    norms = []
    for aux in (True, False):
        accumulate([t for t in targets if (t.kind != "policy") == aux], agent, args)
        norms.append(agent.policy.gradient_norm())
        agent.policy.zero_grad()
    return {"aux_grad_ratio": norms[0] / norms[1] if norms[1] else math.inf}


def advice(metrics: dict[str, float], args: Any) -> Iterator[str]:
    from .run.health import remedy

    if metrics.get("groups_without_success") == 1:
        yield (
            "No signal: no episode of a batch succeeded, so there is no advantage and no success "
            f"to forecast. {remedy(metrics)}"
        )
    elif metrics["tied_groups"] == 1:
        yield (
            "No policy gradient: in every group of a batch, all episodes had the same outcome. "
            "If the tasks are not solved yet, try a larger --group-size or --temperature."
        )
    if metrics.get("aux_grad_ratio", 0) > 5:
        yield (
            "The auxiliary gradient is over 5 times GRPO's (aux_grad_ratio). If aux_nll is high, "
            "the model does not know the format: give it a --warm-start, or lower --aux-coef."
        )
    if metrics["truncated_rate"] > 0.2 and metrics.get("aux_tokens"):
        yield "If the cut replies hold several actions, forecasts are leaking: lower --aux-coef."


REPORT = Report(
    departures=Path(__file__).with_name("cope_departures.toml"),
    legend={
        "forecast": "this turn's action and the next ones, from a success; only used in training",
        "sft": "a successful episode's reply, imitated whole",
        "echo": "the environment's answer, which the model learns to predict",
        "weight": "each token's weight in the auxiliary loss, before lambda",
    },
    captions={
        "aux_nll": "The auxiliary loss per token. It should fall, as the model learns to predict.",
        "aux_loss": "The auxiliary term before lambda. It rises with the number of successes, so "
        "judge aux_nll instead.",
        "aux_grad_ratio": "The auxiliary gradient's norm over GRPO's. It should stay under 5.",
        "aux_tokens": "Auxiliary tokens per step. It should rise with success.",
        "dropped_targets": "Auxiliary targets too long for --max-context. It should be 0.",
    },
    advice=advice,
)
