"""DeLoop's online baseline: GRPO under a loop penalty, with DeLoop's prompts and evaluation.

python benchmarks/deloop_baseline.py --start-from runs/NAME --lora-rank 16

It takes trca.py's flags. That script would show the whole history, and so train on a problem that
has few loops. Here a ledger replaces all but the last turn, as in deloop.py's small presets.
"""

import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(ROOT := Path(__file__).resolve().parent.parent))

import deloop
import trca
from common import Chat, Environments, Episode
from common.model import Agent
from common.run import RunArgs

PRESETS = trca.PRESETS
LEDGER: dict[str, Any] = {
    name: deloop.SMALL[name] for name in ("memory", "history_tokens", "episodes_at_once")
}


@dataclass(frozen=True, kw_only=True)
class Args(trca.Args):
    env: str = "codegym"
    rubrics: str = str(ROOT / "examples" / "loop_penalty.py")
    rubric_lambda: float = 0.0
    gamma: float = 0.0


def next_prompt(episode: Episode, chat: Chat, turns: int) -> list[int]:
    return deloop.build_prompt(episode, deloop.compress(episode, chat, deloop.Args(**LEDGER)), chat)


def evaluate(agent: Agent, envs: Environments, args: Args) -> tuple[dict[str, Any], list[Episode]]:
    shared = {field.name: getattr(args, field.name) for field in fields(RunArgs)}
    return deloop.evaluate(agent, envs, deloop.Args(**shared | LEDGER))


if __name__ == "__main__":
    with patch.multiple(trca, Args=Args, next_prompt=next_prompt, evaluate=evaluate):
        trca.main()
