"""One training step through cope.py's own rollout and update, and the least that it could cost."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import cope
import deloop
import roft
from common import Environments, Episode, UserError, outcomes, usable_groups
from common.model import Agent, Policy, load_chat
from common.model.sampler import load_sampler
from common.model.tree import merge
from common.run import RunArgs

from .measure import Figures, Work, clock

Groups = list[list[Episode]]
Args = cope.Args | deloop.Args | roft.Args


def play(agent: Agent, args: cope.Args) -> Groups:
    env = f"{Path(__file__).with_name('filler.py')}:Filler"
    pages = json.loads(args.env_args or "{}")
    with Environments(env, env_args=json.dumps(pages | {"turns": args.max_turns})) as envs:
        planned = [
            Episode(task=task, seed=seed, extra={"member": member})
            for seed, task in enumerate(envs.tasks("train")[: args.tasks_per_update])
            for member in range(args.group_size)
        ]
        return usable_groups(cope.rollout(agent, envs, args, planned))


def running_adamw(weights: Iterable[nn.Parameter], args: Args) -> torch.optim.Optimizer:
    """With its state in place, as in every step of a run but the first."""
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=0, fused=True)
    for weight in optimizer.param_groups[0]["params"]:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def offline_step(accumulate: Any, data: Any, agent: Agent, args: Args) -> Work:
    """One update on given data, with a script's `accumulate`."""
    optimizer = running_adamw(agent.policy.weights().values(), args)

    def step() -> Figures:
        metrics = accumulate(data, agent, args)
        return metrics | {"grad_norm": agent.policy.step(optimizer, max_norm=args.max_grad_norm)}

    return step


def offline_agent(args: RunArgs) -> Agent:
    no_sampler: Any = None  # one would hold a copy of the weights
    return Agent(Policy.from_args(args.model, args), load_chat(args.model), no_sampler)


def our_step(args: cope.Args, played: Groups) -> Work:
    """Leaves its episodes in `played`."""
    chat, policy = load_chat(args.model), Policy.from_args(args.model, args)
    optimizer = running_adamw(policy.weights().values(), args)
    sampler = load_sampler(policy, frozenset(), args)  # no stop token: all replies are as long
    agent = Agent(policy, chat, sampler)

    def step() -> Figures:
        began = clock()
        played[:] = play(agent, args)
        rollout = clock() - began
        if any(len(set(outcomes(group))) == 1 for group in played):
            raise UserError("a group is tied, and skipping it would be less work than TRL's")
        targets = [t for g in played for t in cope.build_targets(g, 1 / len(played), chat, args)]
        cope.accumulate(targets, agent, args)
        grad_norm = policy.step(optimizer, max_norm=args.max_grad_norm)
        sampler.sync(policy)
        return {"rollout_seconds": rollout, "grad_norm": grad_norm}

    return step


def count_work(groups: Groups) -> Figures:
    """Distinct tokens, the pairs of them that attention relates, and sampled tokens."""
    episodes = [episode for group in groups for episode in group]
    tree = merge([episode.history()[:-1] for episode in episodes])
    return {
        "tokens": len(tree.tokens),
        "pairs": sum(tree.positions) + len(tree.tokens),
        "sampled": sum(len(turn.reply.ids) for episode in episodes for turn in episode.turns),
        "episode_tokens": sum(len(episode.history()) for episode in episodes) / len(episodes),
    }


def bare_products(matrices: list[Tensor], rows: int) -> float:
    """Seconds a token in a step's four products with each matrix: sample, forward, two backward."""
    total = 0.0
    for matrix in matrices:
        x, y = (matrix.new_ones(rows, size) for size in reversed(matrix.shape))
        x_grad, matrix_grad = torch.ones_like(x), torch.ones_like(matrix)
        began = clock()
        for _ in range(2):
            torch.mm(x, matrix.T, out=y)
        torch.mm(y, matrix, out=x_grad)
        torch.mm(y.T, x, out=matrix_grad)
        total += clock() - began
    return total / rows


def matmul_floor(args: cope.Args, work: Figures) -> Work:
    """The linear layers alone, on distinct tokens, timed on one micro-batch and scaled up."""
    policy = Policy.from_args(args.model, args)
    head, *layers = (m.detach().to(policy.dtype) for m in (policy.head(), *policy.matrices()))
    rows = args.micro_batch_tokens or policy.plan.micro_batch_tokens

    def floor() -> Figures:
        seconds = work["tokens"] * bare_products(layers, rows)
        return {"seconds": seconds + work["sampled"] * bare_products([head], int(work["sampled"]))}

    return floor
