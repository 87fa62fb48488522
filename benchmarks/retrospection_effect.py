"""Does explaining a failure change the next attempt at that task more than at any other?

python benchmarks/retrospection_effect.py --start-from runs/NAME --updates 3

It takes roft.py's flags. For each of --tasks-per-update tasks that the model fails, it trains from
the starting weights on the model's retrospections of that one attempt, for --updates steps. Then it
measures the change in the log-odds of an expert's episode over the failed one: on that task, and on
the next task, for which these are another task's retrospections.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
from tqdm import tqdm

import roft
from benchmarks import probing
from common import Environments, Episode, Sample, UserError, plain_errors, stable_seed, succeeded
from common.model import Agent
from common.run import parse_args
from common.run.warm.demonstrations import demonstrate, with_tokens

MAX_ROUNDS = 8  # of attempts, to find enough failures


@dataclass(frozen=True)
class Case:
    failure: Episode
    expert: Episode
    written: list[roft.Retrospection]


def expert_episode(envs: Environments, failure: Episode, args: roft.Args) -> Episode:
    episodes = envs.start([failure.task], [failure.seed])
    demonstrate(envs, episodes, skill=1.0, max_turns=args.max_turns)
    return envs.finish(episodes)[0]


def collect(agent: Agent, envs: Environments, args: roft.Args) -> list[Case]:
    """Failed attempts that have a retrospection, at tasks that the expert solves."""
    cases: list[Case] = []
    size = args.tasks_per_update
    for start in range(0, MAX_ROUNDS * size, size):
        tasks = envs.tasks("train")[start : start + size]
        planned = [Episode(task=task, seed=stable_seed(args.seed, "probe", task)) for task in tasks]
        attempts = roft.rollout(agent, envs, args, planned)
        failures = [e for e in attempts if e.turns and not succeeded(e)][: size - len(cases)]
        written = roft.retrospect(failures, agent, args, roft.LOOK_BACK)
        for i, failure in enumerate(failures):
            expert = expert_episode(envs, failure, args)
            if (own := [r for r in written if r.attempt == i and r.target]) and succeeded(expert):
                cases.append(Case(failure, with_tokens(expert, agent.chat, args.max_context), own))
        if len(cases) == size:
            return cases
    raise UserError(f"only {len(cases)} failed attempts had a retrospection, and {size} are needed")


@torch.no_grad()
def log_odds(agent: Agent, case: Case) -> float:
    """log p(the expert's replies) - log p(the failed attempt's replies)."""
    turns = case.expert.turns + case.failure.turns
    samples = [Sample(prompt_ids=turn.prompt_ids, ids=turn.reply.ids) for turn in turns]
    ids = [i for sample in samples for i in sample.ids]
    logp = agent.policy(samples).logits().log_softmax(-1)[range(len(ids)), ids]
    split = sum(len(turn.reply.ids) for turn in case.expert.turns)
    return float(logp[:split].sum() - logp[split:].sum())


def shifts(agent: Agent, cases: list[Case], args: roft.Args) -> dict[str, list[float]]:
    """Each case's change in log-odds after its own retrospections, and after another's."""
    weights, count = agent.policy.weights(), len(cases)
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    before = [log_odds(agent, case) for case in cases]
    found = {"own": [0.0] * count, "other": [0.0] * count}
    for i, case in enumerate(tqdm(cases, "tasks", leave=False)):
        optimizer = torch.optim.AdamW(weights.values(), args.lr, (0.9, 0.98), weight_decay=0)
        for _ in range(args.updates):
            roft.accumulate([r.target for r in case.written if r.target], agent, args)
            agent.policy.step(optimizer, max_norm=args.max_grad_norm)
        for name, j in {"own": i, "other": (i + 1) % count}.items():
            found[name][j] = log_odds(agent, cases[j]) - before[j]
        for name, weight in weights.items():
            weight.data.copy_(start[name])
    return found


@plain_errors()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = parse_args(roft.Args, roft.PRESETS, argv)
    probing.check_out(args)
    with Environments.from_args(args) as envs:
        if not envs.demonstrates or args.tasks_per_update < 2:
            raise UserError("this needs an environment with a demonstrator, and two tasks or more")
        agent = probing.starting_agent(args, envs)
        cases = collect(agent, envs, args)
    found = shifts(agent, cases, args)
    for name, own in found.items():
        print(f"After {name} retrospections, the log-odds change by {fmean(own):+.2f} nats")
    print(f"own - other: {probing.difference(found['own'], found['other'])} nats")
    texts = {case.failure.task: [r.text for r in case.written] for case in cases}
    probing.save(args, {"log_odds": found, "retrospections": texts})
    return found


if __name__ == "__main__":
    main()
