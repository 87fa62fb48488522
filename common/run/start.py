"""Starting a run: its header, the starting model, and the agent."""

import os
from typing import TYPE_CHECKING, Any

from ..agent import Agent
from ..chat import Chat
from ..envs.pool import Environments
from ..errors import UserError, printable
from ..model import ranks
from ..model.loading import load_chat, use_compiler
from ..model.memory import keep_freed_memory
from ..model.policy import Policy
from ..model.sampler import load_sampler
from ..redaction import public_settings, redact
from . import tracking
from . import warm as warm_start
from .departures import departures
from .folder import write_json

if TYPE_CHECKING:
    from .run import Run


def announce(run: "Run", envs: Environments | None) -> str:
    """Print the header, and return the description of the data."""
    args = run.args
    data = envs.description if envs else run.report.offline_data
    if (was := redact(run.state.get("eval", {}).get("data", data))) != data:
        raise UserError(f"--resume: this run was on {was}, not {data}")
    place = args.device + (f" x {ranks.count()}" if ranks.count() > 1 else "")
    run.header += [
        f"Data: {data}",
        f"Model: {args.model}, on {place} in {args.dtype}, sampled with {args.sampler}, "
        f"preset {args.preset}",
        *departures(args, envs, run.report),
    ]
    print(printable("\n".join(run.header)))
    if (args.device, args.dtype) == ("cpu", "float32") and args.preset != "tiny":
        print("In float32 a CPU is slow: watch the estimate, or try --model tiny.")
    return data


def prepare(run: "Run", envs: Environments | None, plays: bool, options: dict[str, Any]) -> Chat:
    """A resumed run keeps its starting model, if that folder is still there."""
    args = run.args
    if envs:
        for split in ["train"] * (plays and not args.eval_only) + [args.eval_split]:
            envs.tasks(split)  # refuses an empty split before a model loads
    if args.track and ranks.rank() == 0:
        run.tracker = tracking.start(run.folder.path.name, public_settings(args), run.state)
    use_compiler(args.compile, args.device)
    keep_freed_memory(args.device)
    if not os.path.isdir(run.state.get("start", "")):
        run.state["start"] = warm_start.starting_model(args, envs, note=run.note, **options)
    return load_chat(run.state["start"], bool(envs and envs.any_call_form), args.thinking)


def load_agent(run: "Run", reference: bool) -> Agent:
    args, state, start = run.args, run.state, run.state["start"]
    policy = Policy.from_args(start, args)
    if state.setdefault("fingerprint", policy.fingerprint) != policy.fingerprint:
        run.warn(f"{start} differs from the model that this run started from: not an exact resume")
    positions = getattr(policy.model.config, "max_position_embeddings", args.max_context)
    if positions < args.max_context:
        run.warn(f"--max-context {args.max_context} is past the model's {positions}")
    print(f"Memory: {policy.plan.describe(args.micro_batch_tokens, args.max_context)}")
    if not args.eval_only:
        run.warn(*policy.plan.shortfall(args.micro_batch_tokens, args.max_context))
    frozen = policy.reference() if reference else None  # before vLLM takes the free memory
    sampler: Any = None
    if run.envs:
        sampler = load_sampler(policy, run.chat.stop_ids, args)
        run.envs.read_rewards = run.read_rewards
    if "eval" in state:
        run.folder.open(args, run.data)
        write_json(run.folder.path / "eval.json", state["eval"])  # "after" is out of date
        run.folder.commit()  # so that the next resume finds a W&B run that this one has opened
    protocol = {"split": args.eval_split, "temperature": args.for_evaluation().temperature}
    state.setdefault("eval", {"data": run.data, **protocol})
    return Agent(policy, run.chat, sampler, frozen)
