"""What a run that trains under tool faults saves, measures, shows and advises."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from . import storage
from .attempts import Attempt, faults
from .errors import UserError
from .metrics import evaluation_metrics, group_metrics, result_of, wilson_interval
from .records import Episode, flattened
from .rewards import score, succeeded
from .run.health import remedy
from .run.report import INTERVAL, MEAN, RATE, Mark, Report, listed, z_score
from .run.run import Run
from .stages import RESFT_METRICS

Pairs = Mapping[str, Sequence[tuple[Episode, Attempt]]]  # by environment


def save_pairs(run: Run, pairs: Pairs) -> None:
    rows = (
        {"success": success.as_row(), "failure": failure.as_row(), "wrong_turn": t, "why": why}
        for own in pairs.values()
        for success, (failure, t, why) in own
    )
    storage.write(run, "contrasts.jsonl", rows)


def note_rsd(run: Run, pool: list[Any], agreed: list[Any], pairs: Pairs, cards: list[Any]) -> None:
    assert run.envs
    run.note(
        "RSD",
        f"{sum(map(len, pool))} attempts by a pool of {len(pool)}, {len(agreed)} agreed on, "
        f"{sum(map(len, pairs.values()))} pairs. The analyser ({run.args.analyser}) wrote cards "
        f"for {len(cards)} of {len(run.envs.services) or 1} environments, in the run's skills.json",
    )


def save_trajectories(run: Run, data: list[Episode], yields: list[str]) -> None:
    run.note("ReSFT", ", ".join(yields))
    if not data:
        advice = remedy(run.state["eval"]["before"])
        raise UserError(f"ReSFT has no success to learn from. {advice} Or raise --batches.")
    storage.write(run, "resft.jsonl", (episode.as_row() for episode in data))


def log(
    run: Run, update: int, played: list[list[Episode]], losses: dict[str, float], distills: bool
) -> None:
    episodes, metrics = flattened(played), group_metrics(played)
    for kind in ("clean", "noisy"):
        metrics |= result_of([e for e in episodes if e.extra["kind"] == kind], f"{kind}_")
    metrics |= {"faults": sum(len(faults(e)) for e in episodes), "opd_share": 0.0} | losses
    run.log(update, metrics, episodes)
    run.warn(*advice(metrics, distills))


def advice(metrics: dict[str, float], distills: bool) -> Iterator[str]:
    if metrics.get("groups_without_success") == 1:
        yield f"No episode of a batch succeeded. {remedy(metrics)}"
    if distills and metrics["steps"] > 0 and metrics["opd_share"] < 0.5:
        yield (
            "Under half of a batch was distilled (opd_share): its environments have no card, or "
            "the card does not fit into --max-context."
        )
    if metrics.get("teacher_abs_gap", 1) < 0.01:
        yield (
            "The cards hardly change a batch's log-probs (teacher_abs_gap), so the gate is near "
            "1/2 and OPD only imitates the policy. It has learned them, or it does not read them."
        )


def show(
    run: Run, update: int, group: list[Episode], targets: list[list[Any]], gates: list[Tensor]
) -> None:
    """`targets` are by episode and turn, and `gates` by episode and token."""
    marks = []
    for i, episode in enumerate(group):
        values = iter(gates[i].tolist())
        for t, target in enumerate(targets[i]):
            ids = target.ids if target.teacher_ids else []
            mark = Mark(
                episode=i,
                turn=t,
                kind="policy",
                text=run.chat.decode(target.ids),
                numbers={"advantage": target.advantage},
                note=episode.extra["kind"] + ", gate by token" * bool(ids),
                tokens=[(run.chat.decode([one]) or "<end>", next(values)) for one in ids],
            )
            marks.append(mark)
    run.show(update, group, marks, worked(group, targets, marks, run.args))


def worked(
    group: list[Episode], targets: list[list[Any]], marks: list[Mark], args: Any
) -> Iterator[str]:
    """Follow the episode with the highest reward."""
    rewards = [score(episode) for episode in group]
    noisy = [i + 1 for i, episode in enumerate(group) if episode.extra["kind"] == "noisy"]
    yield f"The rewards are R = {listed(rewards)}. The noisy episodes: {listed(noisy) or 'none'}."
    for t in targets[i := rewards.index(max(rewards))][:1]:
        a = z_score(rewards[i], rewards, t.advantage)
        yield f"Episode {i + 1} has the advantage A = (R - mean) / std = {a}."
        yield (
            f"Each token has the weight 1 / (tokens of the batch). With this group alone that is "
            f"1 / {1 / t.weight:.0f}, and its log-prob is pushed by weight × A = "
            f"{t.weight * t.advantage:.3g}."
        )
        if tokens := [token for mark in marks if mark.episode == i for token in mark.tokens]:
            text, gate = max(tokens, key=lambda token: token[1])
            yield (
                f"Its highest gate is {gate:.3g}, on the token {text!r}. Distillation pushes that "
                f"up by lambda × gate × weight = {args.opd_coef:g} × {gate:.3g} × "
                f"{t.opd_weight:.3g} = {args.opd_coef * gate * t.opd_weight:.3g}."
            )


def evaluation(clean: list[Episode], noisy: list[Episode]) -> dict[str, Any]:
    result = evaluation_metrics(clean) | result_of(noisy, "noisy_")
    result["noisy_ci95"] = wilson_interval(sum(map(succeeded, noisy)), len(noisy))
    return result | {"errors": sum("error" in episode.extra for episode in clean + noisy)}


def noise_table(results: dict[str, Any]) -> list[list[str]]:
    done = {title: result["noise"] for title, result in results.items() if result.get("noise")}
    name, form = ("success", RATE) if "success" in results["before"] else ("score", MEAN)

    def cell(result: dict[str, Any]) -> str:
        return f"{form.format(result[name]) if name in result else ''} of {result['n']}"

    rows = [[kind, *(cell(d[kind]) for d in done.values())] for kind in done.get("before", {})]
    return [[f"{name} under noise", *done], *rows] if rows else []


REPORT = Report(
    departures=Path(__file__).with_name("agent_reflex_departures.toml"),
    legend={
        "noisy": "a rollout whose calls may fail. It shares its baseline with the clean ones",
        "gate": "above each token, the weight with which it is imitated: over 0.5 if the skill "
        "card makes it more likely",
    },
    captions={
        "clean_*": "Over the episodes with no faults. It should rise, or hold if it is high.",
        "noisy_*": "Over the episodes whose calls can fail. It should rise towards the clean one.",
        "faults": "Injected faults in the batch. It should be steady, and above 0.",
        "teacher_abs_gap": "How much the card changes a token's log-prob. It should start well "
        "above 0 and fall. If it starts near 0, the model does not read the card.",
        "teacher_gap": "The same with its sign. It should be below 0, and rise towards it.",
        "gate": "The mean weight with which tokens are imitated. It should be near 0.5.",
        "opd_loss": "The distillation term before lambda. It should move towards 0.",
        "opd_share": "The share of tokens that were distilled. With cards it should be near 1.",
    },
    rows={
        "noisy_success": ("success with faults", RATE),
        "noisy_ci95": ("95% interval", INTERVAL),
        "greedy_noisy_success": ("greedy success with faults", RATE),
        "noisy_score": ("score with faults", MEAN),
    },
    columns={"rsd": "shown the cards", "resft": "after ReSFT"},
    table=noise_table,
    logs=[RESFT_METRICS],
)
