"""The README's table and picture: each method beside its start and its fairest baseline."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from cleanagent.commands.results import interval

from .claims import difference
from .experiments import EXPERIMENTS
from .figures import Seed, markdown, outcome, rows

Results = dict[str, dict[int, Seed]]  # by experiment


@dataclass(frozen=True)
class Headline:
    problem: str
    method: str
    baseline: str
    experiment: str
    condition: str
    measure: str

    def values(self, results: Results, prefix: str = "") -> dict[str, list[float]]:
        """Return each seed's figure for the start, the baseline and the method."""
        experiment = EXPERIMENTS[self.experiment]
        seeds = [rows(experiment, seed) for seed in results[self.experiment].values()]
        return {
            label: [outcome(seed[label], prefix + experiment.numbers[0]) for seed in seeds]
            for label in ("start", self.baseline, self.method)
        }


HEADLINES = [
    Headline(
        "It gives up when a tool fails", "Agent-Reflex", "GRPO", "agent_reflex-mcp",
        "unseen MCP tools", "success under faults",
    ),
    Headline(
        "It rarely succeeds, but progress shows", "TRCA", "GRPO", "trca-rare",
        "a toy shop", "success",
    ),
    Headline(
        "It repeats its calls", "DeLoop", "SFT", "deloop-smol",
        "taught loops", "episodes that loop",
    ),
    Headline(
        "It often succeeds, with detours", "CoPE", "GRPO", "webshop",
        "WebShop in six turns", "success",
    ),
    Headline(
        "Attempts are expensive", "ROFT", "GRPO", "roft-smol",
        "toy bugs, no reasoning", "success",
    ),
]  # fmt: skip


def measured(results: Results) -> list[Headline]:
    return [line for line in HEADLINES if results.get(line.experiment)]


def table(results: Results) -> str:
    header = "Your agent's problem|Method|Our test|Seeds|Start|Baseline|Method|Difference"
    lines = [header.split("|")]
    for line in measured(results):
        sampled, greedy = line.values(results), line.values(results, "greedy_")
        start, baseline, method = (
            f"{fmean(sampled[k]):.0f} ({fmean(greedy[k]):.0f})" for k in sampled
        )
        gaps = [a - b for a, b in zip(sampled[line.method], sampled[line.baseline], strict=True)]
        test = f"[{line.measure}](docs/results.md#{line.experiment}): {line.condition}"
        figures = [start, f"{baseline}, {line.baseline}", method, difference(gaps)]
        lines.append([line.problem, line.method, test, str(len(gaps)), *figures])
    return markdown(lines)


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 2.8), layout="constrained")
    lines = measured(results)
    for axes, line in zip(figure.subplots(1, len(lines), sharey=True), lines, strict=True):
        for (label, seeds), color in zip(
            line.values(results).items(), ("0.8", "C1", "C0"), strict=True
        ):
            half = interval(seeds)[1] if len(seeds) > 1 else None
            tick = label.replace("-", "-\n")  # or a long name would overlap its neighbour
            axes.bar(tick, fmean(seeds), yerr=half, color=color, alpha=0.7, capsize=4)
            axes.plot([tick] * len(seeds), seeds, "k.", markersize=4)
        axes.set(ylim=(0, 102), ylabel=f"{line.measure}, %")
        axes.set_title(f"{line.method}\n{line.condition}", fontsize=10)
        axes.tick_params(axis="x", labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
