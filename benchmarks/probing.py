"""What the two mechanism probes share: an agent with no run folder, and a paired comparison."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cleanagent.commands.results import interval
from common import Environments, UserError
from common.model import Agent, load_agent
from common.model.loading import use_compiler
from common.model.memory import keep_freed_memory
from common.run import RunArgs
from common.run.provenance import provenance


def starting_agent(args: RunArgs, envs: Environments) -> Agent:
    """Load --model, or the starting model of --start-from. There is no warm start."""
    use_compiler(args.compile, args.device)
    keep_freed_memory(args.device)
    return load_agent(args.model, args, envs)


def difference(first: Sequence[float], second: Sequence[float]) -> str:
    """The mean of the differences on each task, and its 95% t interval."""
    mean, half = interval([a - b for a, b in zip(first, second, strict=True)])
    return f"{mean:+.2f} ± {half:.2f}"


def save(args: RunArgs, result: dict[str, Any]) -> None:
    folder = Path(args.out)
    folder.mkdir(parents=True, exist_ok=True)
    record = {"commit": provenance()["commit"], "dtype": args.dtype, "seed": args.seed, **result}
    with (folder / "probe.json").open("x", encoding="utf-8") as file:
        json.dump(record, file)
    print(f"Each task's numbers are in {folder / 'probe.json'}")


def check_out(args: RunArgs) -> None:
    if Path(args.out).exists():
        raise UserError(f"--out {args.out} exists already")
