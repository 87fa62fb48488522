"""What a run that mines loops counts, measures and shows.

`loops` is always what the script found in one run: its `log`, `calls`, `flags` and `pairs`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor

from .errors import printable
from .logs.log import MARKS, Log, Pair
from .metrics import by_category, evaluation_metrics, result_of, wilson_interval
from .model.ranks import gather
from .records import Episode
from .rewards import succeeded
from .run.report import COUNT, MEAN, RATE, Mark, Report
from .run.run import Run

Row = dict[str, float]
SHOWN = 8  # episodes or pairs in the report

REPORT = Report(
    departures=Path(__file__).with_name("deloop_departures.toml"),
    legend={
        "s": "1 if this call has had this result before: a loop. t is its turn",
        "rejected": "a loop's reply, which is made less likely",
        "chosen": "the reply that later ended the loop, which is made more likely in its place",
    },
    captions={
        "loss": "The preference loss. DPO's should start at ln 2 = 0.693, and fall.",
        "margin": "beta (D(y+) - D(y-)): how far the pairs have moved apart. It should rise.",
        "reward_accuracy": "The share of pairs with a positive margin. It should rise from 0.",
        "prefers_chosen": "The share of pairs whose recovery is more likely than the loop, per "
        "token. It should rise.",
        "chosen_logp": "The recovery's log-prob. It should rise or hold. If it falls with the "
        "rejected one, the model is unlearning both.",
        "rejected_logp": "The looping reply's log-prob. It should fall.",
    },
    headline={"prefers_chosen": ("chosen reply is more likely", RATE)},
    offline_data="pairs that were given or mined from logs",
    rows={
        "loop_rate": ("loop rate", RATE),
        "greedy_loop_rate": ("greedy loop rate", RATE),
        "reward_accuracy": ("moved towards the chosen", RATE),
        "loss": ("loss", "{:.3f}"),
        "chosen_logp": ("chosen log-prob", MEAN),
        "rejected_logp": ("rejected log-prob", MEAN),
        "tokens": ("tokens per task", COUNT),
        "compressed": ("episodes with a compressed history", RATE),
    },
)


# ---- Mining


@dataclass
class Counts:
    """The contents of loops.json, counted one run at a time."""

    ignore: Sequence[str] = ()  # tools whose calls are not steps
    counts: Counter[str] = field(default_factory=Counter)
    tools: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    examples: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # files and runs, each with the reason

    def count(self, loops: Any) -> None:
        log, calls, flags, pairs = loops
        self.counts.update(
            runs=1, steps=len(calls), looping_runs=int(any(flags)), loop_steps=sum(flags),
            pairs=len(pairs), pairs_across_user=sum(a.user_turn != b.user_turn for a, b in pairs),
            runs_without_calls=int(not calls), ignored_calls=len(log.calls) - len(calls),
            calls_without_result=sum(call.observation is None for call in calls),
        )  # fmt: skip
        for mark in MARKS:
            self.counts[f"loop_steps_{mark}"] += sum(call.marks.get(mark, 0) for call in calls)
            self.counts[f"pairs_{mark}"] += sum(loop.marks.get(mark, 0) for loop, _ in pairs)
        self.tools["looping_tools"].update(c.tool for c, s in zip(calls, flags, strict=True) if s)
        self.tools["chosen_tools"].update(chosen.tool for _, chosen in pairs)
        if pairs and len(self.examples) < 3:
            loop, recovery = pairs[0]
            example = {"run": log.name, "repeated": loop.key, "observation": loop.observation}
            self.examples.append(example | {"recovery": recovery.key})

    def merge(self, other: "Counts") -> None:
        self.counts.update(other.counts)
        for name, counts in other.tools.items():
            self.tools[name].update(counts)
        self.examples = [*self.examples, *other.examples][:3]

    def summary(self) -> dict[str, Any]:
        tools = {name: dict(counts.most_common()) for name, counts in self.tools.items()}
        rate = self.counts["looping_runs"] / self.counts["runs"]
        lists = {"examples": self.examples, "left_out": self.left_out}
        return {**self.counts, "loop_rate": rate, **tools, **lists}


def print_loops(loops: dict[str, Any], pairs: Path) -> None:
    def some(name: str) -> str:
        return (
            ", ".join(f"{tool} {count:,}" for tool, count in [*loops[name].items()][:8]) or "none"
        )

    def count(name: str) -> str:
        return f"{loops.get(name, 0):,}"

    lines = [
        "Loop rate: {loop_rate:.1%}, or {looping_runs:,} of {runs:,} runs".format(**loops),
        "Loop steps: {loop_steps:,} of {steps:,} tool calls".format(**loops),
        f"  after a file change since the same call: {count('loop_steps_after_file_change')}",
        f"  after a user message since the same call: {count('loop_steps_after_user_message')}",
        f"Files and runs that were left out: {len(loops['left_out']):,}",
        "Runs with no call: {runs_without_calls:,}".format(**loops),
        "Calls with no result: {calls_without_result:,}".format(**loops),
        "Calls that were ignored: {ignored_calls:,}".format(**loops),
        f"Tools that loop most: {some('looping_tools')}",
        f"Tools that end a loop: {some('chosen_tools')}",
        f"Pairs: {loops['pairs']:,}, in {pairs}",
        f"  after a file change, and trained only with --after-changes: "
        f"{count('pairs_after_file_change')}",
        f"  with a user message between the loop and its recovery: {count('pairs_across_user')}",
    ]
    for example in loops["examples"]:
        lines += ["", f"In {example['run']}:"]
        parts = ("repeated", "observation", "recovery")
        lines += [f"  {part}: {' '.join(example[part].split())[:120]}" for part in parts]
    print(printable("\n".join(lines)))


def marks(i: int, loops: Any) -> Iterator[Mark]:
    """Each call with its flag s, and beside a loop the reply that is preferred to it."""
    better = {loop.turn: recovery for loop, recovery in loops.pairs}
    for call, flag in zip(loops.calls, loops.flags, strict=True):
        mark = partial(Mark, episode=i, turn=call.turn)
        kind = "rejected" if call.turn in better else "context"
        yield mark(kind=kind, text=call.reply, numbers={"t": call.turn, "s": flag})
        if chosen := better.get(call.turn):
            yield mark(kind="chosen", text=chosen.reply, numbers={"t'": chosen.turn})


def with_notes(episode: Episode) -> Episode:
    """Show each turn with the note that its prompt held."""
    notes = ({"role": "user", "content": turn.extra["note"]} for turn in episode.turns)
    turns = [replace(turn, shown=[next(notes), *turn.shown]) for turn in episode.turns]
    return replace(episode, turns=turns)


def show_loops(run: Run, episodes: Sequence[Episode], found: Sequence[Any]) -> None:
    looping = [(e, loops) for e, loops in zip(episodes, found, strict=True) if loops.pairs][:SHOWN]
    shown = [mark for i, (_, loops) in enumerate(looping) for mark in marks(i, loops)]
    lines = [line for _, loops in looping[:1] for line in worked(loops, run.args)]
    run.show(0, [with_notes(episode) for episode, _ in looping], shown, lines)


def worked(loops: Any, args: Any) -> Iterator[str]:
    """Follow the first pair of the first episode."""
    loop, recovery = loops.pairs[0]
    flags = ", ".join(str(int(flag)) for flag in loops.flags)
    yield f"No reward is used. The calls of episode 1 have the loop flags s = {flags}."
    yield (
        f"At t = {loop.turn}, {loop.key:.80} repeats with the same result, so it is y-. At t' = "
        f"{recovery.turn}, {recovery.key:.80} is the next other call that is no loop, so it is y+."
    )
    yield from pair_weight(args)


def pair_weight(args: Any) -> Iterator[str]:
    if args.loss == "dpo":
        yield (
            "A pair's weight is beta × sigmoid(-margin). At first the margin is 0, so that is "
            f"{args.beta:g} × 0.5 = {args.beta / 2:g}: the log-prob of y+ is pushed up by this, "
            "and that of y- down. It shrinks as the margin grows, and is divided by the batch size."
        )


def show_pairs(run: Run, pairs: Sequence[Pair]) -> None:
    """Show pairs in the form of a marked group, each after the end of its prompt."""
    episodes = []
    for pair in pairs[:SHOWN]:
        replies = {"rejected": pair.rejected, "chosen": pair.chosen}
        both = [{"kind": kind, "text": text, "numbers": ""} for kind, text in replies.items()]
        shown = "\n".join(message["content"] for message in pair.prompt[-2:])[-2000:]
        episodes.append({"title": pair.run, "score": 0, "turns": [{"shown": shown, "marks": both}]})
    lines = [*pair_weight(run.args)]
    run.state["group"] = {"title": "Some of the pairs", "episodes": episodes, "worked": lines}


# ---- Evaluation on episodes


def loop_metrics(
    episodes: Sequence[Episode], find: Callable[[Log], Any], refusal: str
) -> dict[str, Any]:
    """`refusal` is the observation of a call that was blocked."""
    samples: dict[str, list[Any]] = defaultdict(list)
    for episode in episodes:
        _, calls, flags, _ = find(Log.of(episode))
        first = {call.key: call for call in reversed(calls)}
        repeats = [  # for each repeated call: did it bring a new result?
            not flag and call.observation != refusal
            for call, flag in zip(calls, flags, strict=True)
            if call is not first[call.key]
        ]
        samples["tokens"].append(sum(episode.extra.get("tokens", [])))
        samples["compressed"].append(any(turn.extra.get("first") for turn in episode.turns))
        samples["loop_rate"].append(any(flags))
        samples["loop_steps"].append(sum(flags))
        samples["duplicate_proposals"].append(bool(repeats))
        samples["informative_repeats"] += repeats
        samples["failure_rate_looping"] += [not succeeded(episode)] * any(flags)
        samples["failure_rate_loop_free"] += [not succeeded(episode)] * (not any(flags))
    return {name: fmean(values) if values else None for name, values in samples.items()}


def evaluation(
    sampled: list[Episode], greedy: list[Episode], find: Callable[[Log], Any], refusal: str
) -> dict[str, Any]:
    """Giving up early also ends loops, so success and valid actions stand beside their rate."""
    measure = partial(loop_metrics, find=find, refusal=refusal)
    result = evaluation_metrics(sampled) | measure(sampled) | result_of(greedy, "greedy_")
    result["greedy_loop_rate"] = measure(greedy)["loop_rate"]
    for name, own in by_category(sampled).items():
        result["categories"][name]["loop_rate"] = measure(own)["loop_rate"]
    return result


# ---- Metrics of pairs


def sampler_gaps(targets: Sequence[Any], ref_logp: Tensor, temperature: float) -> list[float]:
    """Return how far the sampler's log-probs are from those of the model that it sampled from."""
    if temperature != 1:  # the sampler's are at its temperature, and the trainer's at 1
        return []
    replies = zip(ref_logp.cpu().split([len(t.ids) for t in targets]), targets, strict=True)
    return [
        abs(ours - old)
        for logp, target in replies
        for ours, old in zip(logp.tolist(), target.old_logprobs, strict=False)
    ]


def pair_rows(scores: Any, losses: Tensor, args: Any) -> list[Row]:
    d, per_token = scores.logp - scores.ref_logp, scores.logp / scores.lengths
    columns = {
        "loss": losses.detach(),
        "margin": args.beta * (d[:, 0] - d[:, 1]),
        "reward_accuracy": d[:, 0] - d[:, 1] > 1e-3,  # rounding must not break the first tie
        "prefers_chosen": per_token[:, 0] > per_token[:, 1],
        "chosen_logp": scores.logp[:, 0],
        "rejected_logp": scores.logp[:, 1],
    }
    return [{name: float(c[i]) for name, c in columns.items()} for i in range(len(d))]


def means(rows: list[Row]) -> Row:
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def pair_metrics(rows: list[Row], gaps: list[float]) -> Row:
    """Average over all ranks."""
    metrics, gaps = means(gather(rows)), gather(gaps)
    return metrics | ({"logprob_gap": fmean(gaps)} if gaps else {})


def pair_evaluation(rows: list[Row]) -> dict[str, Any]:
    rows = gather(rows)
    ci95 = wilson_interval(sum(row["prefers_chosen"] == 1 for row in rows), len(rows))
    return means(rows) | {"ci95": ci95, "n": len(rows)}
