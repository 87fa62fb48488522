"""What a run that trains on retrospections saves, measures and advises."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from .agent import Output
from .records import Episode
from .rewards import score, succeeded
from .run.report import Mark, Report
from .run.run import Run

FILE = "retrospections.jsonl"
COLLAPSE = (
    "Stopped after update {}: in two batches in a row, retrospections were too short for "
    "--collapse-tokens {}, or none was kept."
)
CHECKED_TOKENS = 8  # of each target


def is_prose(text: str) -> bool:
    """A rough test, only logged: five words or more, mostly plain ones, and a sentence's end."""
    words = text.split()
    plain = [bool(re.fullmatch(r"\W{0,2}[^\W\d_]+(['-][^\W\d_]+)*\W{0,3}", w)) for w in words]
    return len(words) >= 5 and fmean(plain) >= 0.75 and bool(re.search(r"[.!?](\s|$)", text))


def marks(i: int, attempt: Episode, written: Sequence[Any]) -> Iterator[Mark]:
    for t, turn in enumerate(attempt.turns):
        yield Mark(episode=i, turn=t, kind="context", text=turn.text, numbers={})
    for r in written:
        mark = partial(Mark, episode=i, turn=len(attempt.turns) - 1, text=r.text)
        if r.target:
            numbers = {"tokens": len(r.target.ids), "mean weight": fmean(r.target.weights)}
            yield mark(kind="retrospection", numbers=numbers)
        else:
            yield mark(kind="context", numbers={}, note="rejected: cut off or empty")


def worked(attempts: list[Episode], written: Sequence[Any]) -> Iterator[str]:
    """Follow the first retrospection that was kept."""
    kept = [r for r in written if r.target]
    for r in kept[:1]:
        yield (
            f"Episode {r.attempt + 1} has the return {score(attempts[r.attempt]):.3g}. There is no "
            "advantage: a reward is at most a line in the record that the writer reads."
        )
        tokens, total = (sum(f(k.target.weights) for k in kept) for f in (len, sum))
        yield f"The batch keeps {len(kept)} of {len(written)} retrospections, of {tokens} tokens."
        yield (
            f"This episode's first one has {len(r.target.ids)} tokens, with a mean weight of "
            f"{fmean(r.target.weights):.3g}. Divided by the batch's total of {total:.0f}, that "
            f"pushes each token's log-prob up by {fmean(r.target.weights) / total:.3g}, whether "
            "the attempt passed or failed."
        )


def save(
    run: Run, update: int, attempts: list[Episode], records: list[str], written: Sequence[Any]
) -> dict[str, float]:
    """Save and show an update's retrospections, and return their metrics."""
    rows, shown = [], list[Mark]()
    for i, (episode, record) in enumerate(zip(attempts, records, strict=True)):
        own = [r for r in written if r.attempt == i]
        texts = [{"text": r.text, "kept": r.target is not None} for r in own]
        row = {"update": update, "task": episode.task, "success": succeeded(episode)}
        rows.append(run.reported(row | {"record": record, "retrospections": texts}))
        shown += marks(i, episode, own)
    run.folder.append(FILE, rows)
    run.show(update, attempts[:8], shown, worked(attempts, written))
    lengths = [len(r.target.ids) for r in written if r.target]
    metrics = {
        "target_tokens": sum(lengths),
        "median_tokens": median(lengths or [0]),
        "rejected_rate": 1 - len(lengths) / max(len(attempts) * run.args.retrospections, 1),
        "prose_rate": fmean([is_prose(r.text) for r in written] or [0]),
    }
    run.warn(*advice(metrics) if attempts else [])  # with none, the environment is at fault
    return metrics


@torch.no_grad()
def sampler_gaps(targets: Sequence[Any], output: Output, temperature: float) -> list[float]:
    """Return how far the sampler's log-probs are from the trainer's, on each target's start."""
    rows: list[int] = []
    old: list[float] = []
    ids = [i for target in targets for i in target.ids]
    first = 0
    for target in targets:
        old += target.old_logprobs[:CHECKED_TOKENS]
        rows += range(first, first + len(target.old_logprobs[:CHECKED_TOKENS]))
        first += len(target.ids)
    ours = []
    for start in range(0, len(rows), 128):  # so that few logits exist at once
        some = rows[start : start + 128]
        logits = output._replace(hidden=output.hidden[some]).logits() / temperature
        ours += logits.log_softmax(dim=-1)[range(len(some)), [ids[row] for row in some]].tolist()
    return [abs(a - b) for a, b in zip(ours, old, strict=True)]


def advice(metrics: dict[str, float]) -> Iterator[str]:
    if metrics["rejected_rate"] > 0.5:
        yield (
            "Over half of a batch's retrospections were rejected (rejected_rate). Raise "
            "--max-retrospection-tokens, and --max-context if it has no room for them."
        )
    if metrics["prose_rate"] < 0.5:
        yield (
            f"Under half of a batch's retrospections are prose (prose_rate): read them in {FILE}. "
            "If they are actions, try less --warm-start or a larger --model."
        )


REPORT = Report(
    departures=Path(__file__).with_name("roft_departures.toml"),
    legend={"retrospection": "the model's own explanation of the attempt, and all that is trained"},
    captions={
        "loss": "The negative log-prob of the model's own retrospections, per token. It should "
        "fall slowly. A fall towards 0 means that they have become repetitive.",
        "median_tokens": "A retrospection's median length. It should hold. A fall is a collapse.",
        "prose_rate": "The share of retrospections that look like sentences. It should stay high.",
        "rejected_rate": "The share that were cut off or empty. It should stay low.",
        "target_tokens": "Trained tokens in the batch. It should be steady.",
    },
    logs=[FILE],
)
