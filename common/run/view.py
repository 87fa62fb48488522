"""What a person sees: one group as the method sees it, the scores, and report.html."""

import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jinja2
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..envs.logs import Pair
from ..errors import printable
from ..records import Episode, Mark
from ..redaction import redact_values
from ..rewards import score
from .legend import legend

RATE, MEAN, COUNT = "{:.1%}", "{:.2f}", "{:,.0f}"
SHOWN = {  # the numbers of eval.json that the table has: a label and a format
    "success": ("success", RATE),
    "prefers_chosen": ("chosen reply is the likelier", RATE),
    "ci95": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
    "greedy_success": ("greedy success", RATE),
    "noisy_success": ("success with faults", RATE),
    "noisy_ci95": ("95% interval", "{0[0]:.1%} to {0[1]:.1%}"),
    "greedy_noisy_success": ("greedy success with faults", RATE),
    "loop_rate": ("loop rate", RATE),
    "greedy_loop_rate": ("greedy loop rate", RATE),
    "reward_accuracy": ("moved towards the chosen", RATE),
    "loss": ("loss", "{:.3f}"),
    "chosen_logp": ("chosen log-prob", MEAN),
    "rejected_logp": ("rejected log-prob", MEAN),
    "score": ("score (mean return)", MEAN),
    "greedy_score": ("greedy score", MEAN),
    "noisy_score": ("score with faults", MEAN),
    "steps": ("steps", MEAN),
    "tokens": ("tokens a task", COUNT),
    "valid_action_rate": ("valid actions", RATE),
    "truncated_rate": ("replies cut at --max-reply-tokens", RATE),
    "context_limit_rate": ("ended at --max-context", RATE),
    "turn_limit_rate": ("ended at --max-turns", RATE),
    "n": ("n", COUNT),
    "errors": ("errors", COUNT),
}
ONLY_IF_ANY = {"truncated_rate", "context_limit_rate", "turn_limit_rate"}
PHASES = {
    "before": "before", "rsd": "shown the cards", "resft": "after ReSFT", "last": "last weights",
    "after": "after",
}  # fmt: skip
STYLES = {"policy": "green", "chosen": "green", "rejected": "red", "context": "dim"}


def describe(group: Sequence[Episode], marks: Sequence[Mark], update: int) -> dict[str, Any]:
    """A marked group as plain data, which a checkpoint can hold."""
    episodes = []
    for i, episode in enumerate(group):
        turns = []
        for t, turn in enumerate(episode.turns):
            own = [asdict(mark) for mark in marks if (mark.episode, mark.turn) == (i, t)]
            for mark in own:
                mark["down"] = bool(mark["numbers"].get("advantage", 0) < 0)
                numbers = ", ".join(f"{k} {v:.3g}" for k, v in mark["numbers"].items())
                mark["numbers"] = f"{mark.pop('note')}\n{numbers}".strip()
            shown = "\n".join(m["content"] for m in turn.shown if m["role"] != "system")
            turns.append({"shown": shown, "marks": own})
        title = f"{episode.task}: score {score(episode):.2f} ({episode.end})"
        episodes.append({"title": title, "score": score(episode), "turns": turns})
    return {"title": f"Update {update}" if update else "Before training", "episodes": episodes}


def describe_pairs(pairs: Sequence[Pair]) -> dict[str, Any]:
    """Pairs in the same form, each after the end of its prompt."""
    episodes = []
    for pair in pairs:
        replies = {"rejected": pair.rejected, "chosen": pair.chosen}
        marks = [{"kind": kind, "text": text, "numbers": ""} for kind, text in replies.items()]
        shown = "\n".join(message["content"] for message in pair.prompt[-2:])[-2000:]
        turn = {"shown": shown, "marks": marks}
        episodes.append({"title": pair.run, "score": 0, "turns": [turn]})
    return {"title": "Some of the pairs", "episodes": episodes}


def cell(name: str, value: Any) -> str:
    return "" if value is None else SHOWN[name][1].format(value)


def phases(evaluations: dict[str, Any]) -> dict[str, Any]:
    return {phase: evaluations[phase] for phase in PHASES if phase in evaluations}


def headline(result: dict[str, Any]) -> str:
    if "success" in result:
        return f"{result['success']:.1%} success"
    return f"a mean return of {result['score']:.3g}"


def score_rows(evaluations: dict[str, Any]) -> list[list[str]]:
    """A row for each number that the script has reported, and a column for each evaluation."""
    done = phases(evaluations)
    rows = [
        [label, *(cell(name, result.get(name)) for result in done.values())]
        for name, (label, _) in SHOWN.items()
        if any(r.get(name) if name in ONLY_IF_ANY else name in r for r in done.values())
    ]
    return [["", *map(PHASES.__getitem__, done)], *rows]


def category_rows(evaluations: dict[str, Any]) -> list[list[str]]:
    """The same by kind of task. Empty if the environment names no kinds."""
    done = {phase: result.get("categories", {}) for phase, result in phases(evaluations).items()}
    rows = [
        [f"{kind}: {SHOWN[n][0]}", *(cell(n, c.get(kind, {}).get(n)) for c in done.values())]
        for kind, result in sorted(done["before"].items())
        for n in result
        if n != "score" or "success" not in result
    ]
    return [["", *map(PHASES.__getitem__, done)], *rows] if rows else []


def noise_rows(evaluations: dict[str, Any]) -> list[list[str]]:
    """The result under each kind of noise, if the script tried any."""
    done = {phase: r["noise"] for phase, r in phases(evaluations).items() if r.get("noise")}
    name = "success" if "success" in evaluations["before"] else "score"
    rows = [
        [kind, *(f"{cell(name, d[kind].get(name))} of {d[kind]['n']}" for d in done.values())]
        for kind in done.get("before", {})
    ]
    return [[f"{name} under noise", *map(PHASES.__getitem__, done)], *rows] if rows else []


def plain(text: str, style: str = "") -> Text:
    text = printable(text)
    return Text(text if len(text) <= 300 else text[:300] + " ...", style)


def valued(tokens: list[tuple[str, float]]) -> Text:
    """The first tokens, each with its number after it."""
    text = Text()
    for token, value in tokens[:40]:
        text.append(printable(token), "green").append(f"({value:.2f})", "dim")
    return text.append(" ..." * (len(tokens) > 40))


def print_group(group: dict[str, Any]) -> None:
    """The best episode and the worst."""
    ranked = sorted(group["episodes"], key=lambda episode: -episode["score"])
    print(f"\n{group['title']}, as the method sees it:")
    for episode in ranked[:1] + ranked[1:][-1:]:
        title = plain(episode["title"])
        table = Table("shown", "term", "trained tokens", "", title=title, title_justify="left")
        for turn in episode["turns"]:
            for i, mark in enumerate(turn["marks"]):
                shown = plain("" if i else turn["shown"], "dim")
                style = "red" if mark.get("down") else STYLES.get(mark["kind"], "magenta")
                text = plain(mark["text"], style)
                if mark.get("tokens"):
                    text = valued(mark["tokens"])
                table.add_row(shown, mark["kind"], text, plain(mark["numbers"]))
            table.add_section()
        Console().print(table)


def print_scores(evaluations: dict[str, Any]) -> None:
    header, *rows = score_rows(evaluations)
    table = Table(*header, caption=Text(f"{evaluations['split']} split of {evaluations['data']}"))
    for row in rows:
        table.add_row(*row)
    Console().print(table)
    for rows in filter(None, [category_rows(evaluations), noise_rows(evaluations)]):
        table = Table(*rows[0])
        for row in rows[1:]:
            table.add_row(*map(plain, row))
        Console().print(table)


def print_loops(loops: dict[str, Any], pairs: Path) -> None:
    def some(name: str) -> str:
        return (
            ", ".join(f"{tool} {count:,}" for tool, count in [*loops[name].items()][:8]) or "none"
        )

    lines = [
        "Loop rate: {loop_rate:.1%}, or {looping_runs:,} of {runs:,} runs".format(**loops),
        "Loop steps: {loop_steps:,} of {steps:,} tool calls".format(**loops),
        "Runs with no call: {runs_without_calls:,}".format(**loops),
        "Calls with no result: {calls_without_result:,}".format(**loops),
        "Calls that were ignored: {ignored_calls:,}".format(**loops),
        f"Tools that loop most: {some('looping_tools')}",
        f"Tools that end a loop: {some('chosen_tools')}",
        f"Pairs: {loops['pairs']:,}, in {pairs}",
        "  of which the user speaks between the two calls: {pairs_across_user:,}".format(**loops),
    ]
    for example in loops["examples"]:
        lines += ["", f"In {example['run']}:"]
        parts = ("repeated", "observation", "recovery")
        lines += [f"  {part}: {' '.join(example[part].split())[:120]}" for part in parts]
    print(printable("\n".join(lines)))


def curves(metrics: list[dict[str, Any]]) -> str:
    """A small plot of every logged number, as SVG."""
    from matplotlib.figure import Figure  # slow to import

    names = [name for name in dict.fromkeys(k for row in metrics for k in row) if name != "update"]
    height = -(-len(names) // 4)
    figure = Figure(figsize=(11, 1.8 * height))
    figure.subplots_adjust(left=0.06, right=0.99, top=0.96, bottom=0.04, hspace=0.55, wspace=0.3)
    for i, name in enumerate(names, 1):
        axes = figure.add_subplot(height, 4, i)
        rows = [row for row in metrics if row.get(name) is not None]
        axes.plot([row["update"] for row in rows], [row[name] for row in rows], marker=".")
        axes.set_title(name, fontsize=10)
        axes.tick_params(labelsize=8)
        axes.locator_params(axis="x", integer=True, nbins=5)
        axes.spines[["top", "right"]].set_visible(False)
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def report(header: list[str], state: dict[str, Any], metrics: list[dict[str, Any]]) -> str:
    header, state = redact_values(header), redact_values(state)
    evaluations, group = state["eval"], state.get("group")
    source = Path(__file__).with_name("report.html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True).render(
        header=header,
        tables=[score_rows(evaluations), category_rows(evaluations), noise_rows(evaluations)],
        split=evaluations["split"],
        curves=curves(metrics) if metrics else "",
        group=group,
        prompt=state.get("prompt"),
        legend=legend(group) if group else {},
    )
