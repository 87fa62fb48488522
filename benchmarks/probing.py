"""What the two mechanism probes share: an agent with no run folder, and a paired comparison."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cleanagent.commands.results import interval
from common import Agent, Environments, Policy, UserError, load_chat
from common.model.loading import use_compiler
from common.model.memory import keep_freed_memory
from common.model.sampler import load_sampler
from common.run.provenance import provenance


def load_agent(args: Any, envs: Environments) -> Agent:
    """Load --model, or the starting model of --start-from. There is no warm start."""
    use_compiler(args.compile, args.device)
    keep_freed_memory(args.device)
    chat = load_chat(args.model, envs.any_call_form, args.thinking)
    policy = Policy.from_args(args.model, args)
    return Agent(policy, chat, load_sampler(policy, chat.stop_ids, args), None)


def difference(first: Sequence[float], second: Sequence[float]) -> str:
    """The mean of the differences on each task, and its 95% t interval."""
    mean, half = interval([a - b for a, b in zip(first, second, strict=True)])
    return f"{mean:+.2f} ± {half:.2f}"


def save(args: Any, result: dict[str, Any]) -> None:
    folder = Path(args.out)
    folder.mkdir(parents=True, exist_ok=True)
    record = {"commit": provenance()["commit"], "dtype": args.dtype, "seed": args.seed, **result}
    with (folder / "probe.json").open("x", encoding="utf-8") as file:
        json.dump(record, file)
    print(f"Each task's numbers are in {folder / 'probe.json'}")


def check_out(args: Any) -> None:
    if Path(args.out).exists():
        raise UserError(f"--out {args.out} exists already")
