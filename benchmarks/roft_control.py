"""ROFT's positive control: the same training, on explanations that are known to be true.

python benchmarks/roft_control.py --start-from runs/NAME --explain this

It takes roft.py's flags, on the built-in software tasks. A rule writes each retrospection from the
attempt and its task's real fix. If those help, and the model's own do not, the model cannot
explain. If they do not help either, explanations do not transfer to its actions.
"""

import random
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parent.parent))

import roft
from common import Episode, Reply, stable_seed, succeeded
from common.model import Agent
from common.tasks.swe.generated import repository

PRESETS = roft.PRESETS


@dataclass(frozen=True, kw_only=True)
class Args(roft.Args):
    explain: Literal["this", "another"] = "this"  # the attempt in the record, or the batch's next


def sentences(episode: Episode) -> Iterator[list[str]]:
    """Yield each statement in two wordings. Neither is a wording of the agent's own reasoning."""
    repo, last = repository(episode.task), episode.turns[-1].step
    bug = repo.broken
    goal, right, does, was = (
        text.format_map(bug.variables)
        for text in (bug.job.words, bug.job.code, repo.wrong.words, repo.wrong.code)
    )
    yield [
        f"The issue asks {bug.name} for {goal}, and in Python that is `{right}`.",
        f"According to the issue, {bug.name} has to give {goal}, which is written `{right}`.",
    ]
    yield [
        f"The code in {repo.file} was `{was}`, which gives {does} instead.",
        f"But {repo.file} computed {does}, with `{was}`, and that was the bug.",
    ]
    added = re.findall(r"^\+(?!\+\+)[ \t]*(\S.*)", last.feedback.get("patch", ""), re.MULTILINE)
    wrote = f"`{' '.join(added)}`" if added else "no new line"
    if succeeded(episode):
        yield [
            f"My patch has {wrote}, which is what the issue describes, so the tests passed.",
            f"I wrote {wrote}. That follows the words of the issue, and it passed every test.",
        ]
    else:
        yield [
            f"My patch has {wrote}, and the tests failed. Line {repo.line} needed `{right}`.",
            f"I wrote {wrote}, which failed. The fix was `return {right}` on line {repo.line}.",
        ]
    tools = [turn.action.tool for turn in episode.turns if turn.action and turn.step.valid]
    if "test" in tools:
        yield ["Running the tests was a good check.", "I was right to run the tests."]
    else:
        yield ["I never ran the tests, so I was guessing.", "I should have run the tests."]
    yield [
        "Next time I will take the operation from the issue's words, and test before I submit.",
        "In such a case, the issue names the operation, and a test shows whether I have it.",
    ]


def retrospect(
    attempts: list[Episode], agent: Agent, args: Args, instruction: str
) -> list[roft.Retrospection]:
    chat, written = agent.chat, []
    for i, episode in enumerate(attempts):
        h = roft.context(episode, args, instruction)
        subject = episode if args.explain == "this" else attempts[(i + 1) % len(attempts)]
        for k in range(args.retrospections):
            rng = random.Random(stable_seed(episode.seed, "retrospection", k))
            text = " ".join(map(rng.choice, sentences(subject)))
            reply = Reply(ids=chat.encode(text), logprobs=[], finish="stop")
            target = roft.build_target(chat.prompt([], h), reply, chat)
            written.append(roft.Retrospection(i, h, text, target))
    return written


if __name__ == "__main__":
    with patch.multiple(roft, Args=Args, retrospect=retrospect):
        roft.main()
