"""CoPE: GRPO, plus a loss for forecasting the next actions of successful episodes.

Yu et al., "Co-Evolving Acting and Forecasting for Language Agents", arXiv 2610.20597.

GRPO learns one number from an episode: whether it succeeded. A successful episode also shows how.
At each of its turns, CoPE asks the same model to write down the next K + 1 actions, without the
observations in between, and trains it on the actions that really followed. So each action is
taught where it was taken and from the K turns before. The question is asked only in training:
the agent still acts one step at a time.

For one task, with G rollouts, their outcomes Y_i in {0, 1}, and the successful ones S:

    A_i    = (Y_i - mean Y) / std Y                                      group_advantages
    L_GRPO = -1/G sum_i 1/T_i sum_j min(rho A_i, clip(rho) A_i)  Eq. 1   policy_targets, token_loss
    L_AF   = -1/max(1, |S|) sum_{i in S} sum_t log p(a_t..a_{t+K} | h_t, instruction)
                                                                 Eq. 5   forecast_targets
    L      = L_GRPO + lambda L_AF + c_kl KL - c_ent entropy      Alg. 1  token_loss

where j runs over the tokens that rollout i sampled in its T_i turns, rho = pi(token) /
pi_old(token), and h_t is the history before turn t. KL and entropy are weighted like L_GRPO, and an
optimiser step takes the mean over its tasks. The balance of the two losses is the paper's: L_GRPO
is a mean over turns, and L_AF a sum over turns and tokens. `build_targets` has two others.

Where we depart from the paper (docs/cope.md has more):
  - Eq. 1 has one ratio for a turn, and we have one for each token, as GRPO does. At rho = 1 the
    gradient is the same. A turn's ratio is a product of many, and would nearly always be clipped.
  - A group with no advantage and no auxiliary target is skipped, so it adds nothing to KL and
    entropy either. If all groups are skipped, there is no optimiser step.
  - A small model first clones an imperfect demonstrator, and is taught the forecast's format with
    it. Untaught, L_AF is mostly a formatting loss, and its gradient drowns the policy's.
  - If an environment has returns and no successes, Y is the return, and S is the episodes
    above their group's mean.
  - The tiny preset leaves refused actions out of forecasts, as the authors' code does.

    python cope.py --env webshop                # SmolLM2-135M on a laptop, Qwen on a GPU
    python cope.py --env webshop --model tiny   # a few minutes, offline
    python cope.py --env webshop --aux none     # the GRPO baseline, from the same start
    python cope.py --env webshop --data DIR     # the real benchmark, from its files
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import (
    Chat, Count, Environments, Episode, Fraction, Mark, Network, Output, Policy, Positive, Run,
    Sample, Sampler, WarmStart, evaluation_metrics, gather, group_metrics, load_chat, load_sampler,
    outcomes, parse_args, plain_errors, remedy, result_of, share, stable_seed, succeeded, usable,
    use_compiler,
)  # fmt: skip

__all__ = [
    "Args", "Target", "action_chunk", "aux_weights", "build_targets", "echo_targets",
    "forecast_targets", "group_advantages", "has_signal", "main", "policy_targets", "sft_targets",
    "succeeded", "token_columns", "token_loss",
]  # fmt: skip

# ---- Settings ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Args:
    # The method. Defaults follow the paper's WebShop runs, and a preset replaces some of them.

    aux: Literal["forecast", "none", "sft", "echo"] = "forecast"  # CoPE, GRPO, or a rival loss
    horizon: int = 2  # K: a forecast holds the present action and K more
    aux_coef: float = 0.01  # lambda, the weight of the auxiliary loss
    reduction: Literal["paper", "token_mean", "mixed"] = "paper"  # how both losses average
    success_filter: bool = True  # forecast only successful episodes
    group_norm: bool = True  # divide by the number of a group's episodes that are forecast
    invalid_filter: bool = False  # leave refused actions out of forecasts
    teach_forecast: bool = True  # put forecasts into the warm start, whatever --aux is
    grad_ratio_every: int = 10  # updates between measurements of aux_grad_ratio; 0: never

    # GRPO.

    updates: int = 200  # batches to sample and learn from
    tasks_per_update: Count = 16  # groups in a batch
    group_size: Count = 8  # G: rollouts of each task
    minibatches: Count = 2  # optimiser steps that a batch's groups are shared out over
    clip: Positive = 0.2  # epsilon: rho is clipped to 1 - epsilon .. 1 + epsilon
    kl_coef: float = 0.001  # weight of the KL to the starting policy; 0 saves that model's pass
    entropy_coef: float = 0.001  # weight of the entropy bonus
    lr: float = 1e-6  # AdamW's, on float32 weights
    weight_decay: float = 0.01  # AdamW's
    max_grad_norm: Positive = 1.0  # the gradient is clipped to this norm

    # Episodes.

    env: str = "webshop"  # a known environment, or path/to/file.py:Class
    env_args: str = "{}"  # its keyword arguments, as JSON
    data: str | None = None  # the benchmark's own files; without them, built-in tasks
    env_timeout: Positive = 60.0  # seconds after which a reset or a step counts as hung
    temperature: Positive = 1.0  # of rollouts, the policy loss and evaluation
    max_turns: Count = 15  # replies in an episode
    max_reply_tokens: Count = 512  # tokens in a reply
    max_context: Count = 16384  # tokens in an episode, or in a forecast and its history
    eval_tasks: Count = 200  # held-out tasks, the same before and after
    eval_split: Literal["test", "dev"] = "test"  # tune on dev
    dev_tasks: int = 32  # played now and then, to keep the best weights; 0 keeps the last

    # The model.

    model: str = "Qwen/Qwen2.5-7B-Instruct"  # a Hugging Face name, a folder, or "tiny"
    lora_rank: int = 0  # 0 trains all weights
    warm_start: int = 0  # steps of cloning the environment's demonstrator first
    warm_batch: Count = 4  # demonstrations in each of those steps
    warm_lr: Positive = 2e-4  # their learning rate
    warm_skill: Fraction = 0.4  # the demonstrator's: 1 is an expert

    # The run.

    preset: Literal["auto", "tiny", "laptop", "gpu", "paper"] = "auto"  # a flag beats a preset
    seed: int = 0  # of the warm start, the order of tasks and every sample
    device: str = "auto"  # cuda if there is one, else cpu
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # of matrix products, not of weights
    sampler: Literal["auto", "torch", "vllm"] = "auto"  # vllm on a GPU, if it is installed
    max_logprob_gap: float = 0  # more between sampler and trainer stops the run; 0: by --dtype
    compile: bool = True  # fuse the loss and the model's layers with torch.compile
    prefix_tree: bool = True  # compute shared prefixes once; the result is the same without
    micro_batch_tokens: Count = 16384  # tokens in a forward pass: lower it to save memory
    activation_checkpointing: bool = False  # a second forward pass, for far less memory
    out: str = ""  # the run folder; by default a new one under runs/
    save_every: Count = 10  # updates between checkpoints
    resume: bool = False  # continue the run in --out, with the settings that it had
    eval_only: bool = False  # evaluate the starting model and stop
    track: bool = False  # also log to Weights & Biases


SMALL = {"minibatches": 1, "max_turns": 8, "max_reply_tokens": 48, "max_context": 4096}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {
        "model": "tiny", "updates": 40, "tasks_per_update": 8, "lr": 1e-4,
        "warm_start": 600, "warm_batch": 32, "warm_lr": 3e-3,
        "invalid_filter": True,  # steadier at this size, though no cure for a collapse
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "updates": 12, "tasks_per_update": 4,
        "lr": 5e-5, "warm_start": 120, "micro_batch_tokens": 1024, "save_every": 4,
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "updates": 100, "tasks_per_update": 8,
        "lora_rank": 32, "lr": 2e-5, "max_reply_tokens": 128, "max_context": 4096,
        "micro_batch_tokens": 4096, "warm_start": 100,
    },
    "paper": {"model": "Qwen/Qwen2.5-7B-Instruct", "activation_checkpointing": True},
    # These go on top of a preset, when the command has all that their name lists.
    "alfworld": {"max_turns": 20},
    "searchqa": {"max_turns": 4},
    "webshop --data": {"warm_skill": 0.85},
    "laptop webshop --data": {
        "warm_start": 60, "warm_lr": 3e-4, "max_context": 1280, "micro_batch_tokens": 1536,
        "updates": 14, "max_turns": 6,  # with turns to spare, a weak policy learns to stall
        "kl_coef": 0.0,  # saves a model and its pass: so short a run stays near its start anyway
    },
}  # fmt: skip

FORECAST_PROMPT = "Forecast your next {n} actions, one per line."

# ---- The method ----------------------------------------------------------------------------------


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """Tokens to train on (`ids`, after `prompt_ids`), and how.

    A weight already holds every denominator, so the loss is a plain sum over tokens, and it cannot
    matter how they are cut into micro-batches.
    """

    kind: str  # "policy", or the name of an auxiliary loss
    episode: int = 0  # its place in its group
    turn: int
    weight: float  # of each token
    advantage: float = 0.0
    old_logprobs: Sequence[float] = ()  # log pi_old: what the sampler gave the tokens


def group_advantages(rewards: Sequence[float]) -> np.ndarray:
    """A_i = (R_i - mean R) / std R over one task's rollouts. [1, 0, 0, 1] gives [1, -1, -1, 1]."""
    centred = np.asarray(rewards, dtype=np.float64) - np.mean(rewards, dtype=np.float64)
    spread = centred.std()
    if spread < 1e-8:  # a tied group says nothing, and dividing would amplify rounding error
        return np.zeros_like(centred)
    return centred / spread


def policy_targets(episode: Episode, advantage: float, weight: float) -> list[Target]:
    """Eq. 1's mean over turns. A turn's log-prob is the sum of its tokens', so each gets 1 / T."""
    return [
        Target(
            kind="policy",
            turn=t,
            prompt_ids=turn.prompt_ids,
            ids=turn.reply.ids,
            weight=weight / len(episode.turns),
            advantage=advantage,
            old_logprobs=turn.reply.logprobs,
        )
        for t, turn in enumerate(episode.turns)
    ]


def aux_weights(outcomes: Sequence[bool], *, success_filter: bool, group_norm: bool) -> list[float]:
    """Eq. 5's Y / max(1, |S|). [1, 0, 0, 1] gives [0.5, 0, 0, 0.5]."""
    kept = [outcome or not success_filter for outcome in outcomes]
    return [keep / (max(1, sum(kept)) if group_norm else 1) for keep in kept]


def action_chunk(episode: Episode, t: int, horizon: int, invalid_filter: bool) -> list[str]:
    """a_t .. a_{t+K}: bare actions, exactly as written, and fewer where the episode ends.

    A reply that held no action, or with the filter one that was refused, gives way to a later one.
    """
    actions = [
        turn.text[slice(*turn.action.span)]
        for turn in episode.turns[t:]
        if turn.action and (turn.step.valid or not invalid_filter)
    ]
    return actions[: horizon + 1]


def forecast_targets(episode: Episode, weight: float, chat: Chat, args: Args) -> list[Target]:
    """Eq. 5's sum over t: h_t (earlier turns and this page) and the instruction, then the chunk.

    It is a sum over turns and tokens, not a mean, so each token has the episode's whole weight.
    The instruction always asks for K + 1, or it would give away when the episode ends. The
    end-of-turn token is the paper's terminal token.
    """
    instruction = {"role": "user", "content": FORECAST_PROMPT.format(n=args.horizon + 1)}
    targets = []
    for t, turn in enumerate(episode.turns):
        if chunk := action_chunk(episode, t, args.horizon, args.invalid_filter):
            # history(t) is the tokens up to the last reply, and `shown` what answered that reply.
            prompt = chat.prompt(episode.history(t), [*turn.shown, instruction])
            ids = chat.encode_reply("\n".join(chunk))
            targets.append(
                Target(kind="forecast", turn=t, prompt_ids=prompt, ids=ids, weight=weight)
            )
    return targets


def sft_targets(episode: Episode, weight: float) -> list[Target]:
    """The paper's control: imitate whole replies, with no instruction and no look ahead."""
    return [
        Target(kind="sft", turn=t, prompt_ids=turn.prompt_ids, ids=turn.reply.ids, weight=weight)
        for t, turn in enumerate(episode.turns)
    ]


def echo_targets(episode: Episode, weight: float, chat: Chat) -> list[Target]:
    """ECHO, the paper's rival: the mean loss on what the environment answers to valid actions."""
    spans = []
    for t, turn in enumerate(episode.turns):
        if turn.step.valid and turn.step.messages:
            history, page = episode.history(t + 1), turn.step.messages[-1]["content"].strip()
            prompt = chat.prompt(history, turn.step.messages)
            history, added = prompt[: len(history)], prompt[len(history) :]
            if page and (at := chat.decode(added).find(page)) >= 0:
                start, stop = chat.token_span(added, (at, at + len(page)))
                spans.append((t, history + added[:start], added[start:stop]))
    tokens = sum(len(ids) for _, _, ids in spans)
    return [
        Target(kind="echo", turn=t, prompt_ids=prompt, ids=ids, weight=weight / tokens)
        for t, prompt, ids in spans
    ]


def token_mean(targets: list[Target], weight: float) -> list[Target]:
    """The same targets, with `weight` shared equally among all their tokens."""
    tokens = sum(len(target.ids) for target in targets)
    return [replace(target, weight=weight / tokens) for target in targets]


def build_targets(group: list[Episode], task_weight: float, chat: Chat, args: Args) -> list[Target]:
    """Algorithm 1, lines 4 to 8, for one task. `task_weight` is 1 / the step's tasks.

    --reduction token_mean makes both losses means over an episode's tokens, like the authors'
    code. --reduction mixed does that to L_GRPO alone, which weakens it against L_AF.
    """
    advantages = group_advantages(outcomes(group))  # Y: 1 for a success, 0 for a failure or a crash
    wins = [succeeded(episode) for episode in group]  # S
    weights = aux_weights(wins, success_filter=args.success_filter, group_norm=args.group_norm)
    targets = []
    for i, (episode, advantage, weight) in enumerate(zip(group, advantages, weights, strict=True)):
        policy_weight, aux_weight = task_weight / len(group), task_weight * weight
        policy, aux = policy_targets(episode, float(advantage), policy_weight), []
        if args.aux == "forecast" and weight:
            aux = forecast_targets(episode, aux_weight, chat, args)
        elif args.aux == "sft" and weight:
            aux = sft_targets(episode, aux_weight)
        elif args.aux == "echo":
            aux = echo_targets(episode, policy_weight, chat)
        if args.reduction != "paper":
            policy = token_mean(policy, policy_weight)
        if args.reduction == "token_mean" and args.aux != "echo":  # ECHO's is a mean already
            aux = token_mean(aux, aux_weight)
        targets += [replace(target, episode=i) for target in policy + aux]
    return targets


def has_signal(targets: list[Target], args: Args) -> bool:
    """Whether a group has an advantage or an auxiliary target.

    Without one, only the KL and entropy terms are left, and Adam takes a full step on a gradient
    however small. So such a group is skipped, though it still counts in the denominators.
    """
    return any(t.advantage or (t.kind != "policy" and args.aux_coef) for t in targets)


def token_loss(
    logp: Tensor,  # [N], of each target token
    entropy: Tensor,  # [N], of the distribution that it is scored under
    token: dict[str, Tensor],  # [N] each: see token_columns
    args: Args,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Algorithm 1, line 9: the loss and its terms. A token has a policy or an auxiliary weight."""
    # The clamps at 20 keep exp finite: infinity times a weight of 0 would be NaN.
    rho = (logp - token["old_logp"]).clamp(max=20).exp()
    clipped, advantage = rho.clamp(1 - args.clip, 1 + args.clip), token["advantage"]
    surrogate = torch.minimum(rho * advantage, clipped * advantage)
    d = (token["ref_logp"] - logp).clamp(max=20)
    kl = (d.exp() - d - 1).clamp(max=10)  # k3 of KL(pi || pi_start), capped against outliers
    terms = {
        "policy_loss": -(token["policy_weight"] * surrogate).sum(),
        "aux_loss": -(token["aux_weight"] * logp).sum(),
        "kl": (token["policy_weight"] * kl).sum(),
        "entropy": (token["policy_weight"] * entropy).sum(),
    }
    grpo = terms["policy_loss"] + args.kl_coef * terms["kl"] - args.entropy_coef * terms["entropy"]
    return grpo + args.aux_coef * terms["aux_loss"], terms


# ---- Rollout -------------------------------------------------------------------------------------


def draw_tasks(tasks: list[Any], *, update: int, count: int, seed: int) -> list[Any]:
    """An update's share of an endless stream of shuffled epochs."""
    drawn = []
    for position in range((update - 1) * count, update * count):
        epoch, place = divmod(position, len(tasks))
        order = np.random.default_rng(stable_seed(seed, "epoch", epoch)).permutation(len(tasks))
        drawn.append(tasks[order[place]])
    return drawn


def rollout(
    envs: Environments,
    sampler: Sampler,
    chat: Chat,
    args: Args,
    tasks: list[str],
    seeds: list[int],
    group_size: int,
    temperature: float,
) -> list[list[Episode]]:
    """A group of episodes for each task and its seed, all played at once, turn by turn."""
    # A group shares its environment's seed, so its episodes differ only in what is sampled.
    slots = share([(i, member) for i in range(len(tasks)) for member in range(group_size)])
    episodes = envs.start([tasks[i] for i, _ in slots], [seeds[i] for i, _ in slots])
    for t in range(args.max_turns):
        live, prompts, reply_seeds = [], [], []
        for episode, (_, member) in zip(episodes, slots, strict=True):
            if episode.end is None:
                prompt = chat.prompt(episode.history(), episode.unseen)
                if len(prompt) + args.max_reply_tokens > args.max_context:
                    episode.end = "context_limit"
                    continue
                live.append(episode)
                prompts.append(prompt)
                reply_seeds.append(stable_seed(episode.seed, member, t))
        replies = sampler.sample(
            prompts, seeds=reply_seeds, temperature=temperature, max_tokens=args.max_reply_tokens
        )
        envs.step(live, prompts, replies, [chat.decode(reply.ids) for reply in replies])
    sampler.release()
    for episode in episodes:
        episode.end = episode.end or "turn_limit"
    envs.grade(episodes)
    episodes = gather(episodes)  # under torchrun, each rank has played its share
    return [episodes[i : i + group_size] for i in range(0, len(episodes), group_size)]


# ---- Fused loss and update -----------------------------------------------------------------------

# `fused_backward` equals token_loss(...).backward(), but never holds the logits of all N scored
# tokens over the vocabulary V. For n tokens at a time, it goes from hidden states [n, d] to logits,
# to two numbers a token, through the loss, and back. Then the backbone gets one backward pass.

TokenLoss = Callable[[Tensor, Tensor, dict[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]
CHUNK = 1024  # n


def token_columns(targets: list[Target], temperature: float, device: Any) -> dict[str, Tensor]:
    """What the loss needs to know about each of the targets' N tokens, [N] each."""
    lengths = torch.tensor([len(target.ids) for target in targets], dtype=torch.long)

    def spread(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat_interleave(lengths)

    is_policy = spread([target.kind == "policy" for target in targets])
    weight = spread([target.weight for target in targets])
    old = [p for target in targets for p in target.old_logprobs or [0.0] * len(target.ids)]
    columns = {
        "id": torch.tensor([i for target in targets for i in target.ids], dtype=torch.long),
        "policy_weight": weight * is_policy,
        "aux_weight": weight * (1 - is_policy),
        "advantage": spread([target.advantage for target in targets]),
        "old_logp": torch.tensor(old, dtype=torch.float32),
        "ref_logp": torch.zeros_like(weight),
        # Replies are scored as they were sampled. Auxiliary losses are plain cross-entropies.
        "temperature": torch.where(is_policy > 0, temperature, 1.0),
    }
    return {name: column.to(device) for name, column in columns.items()}


def to_logits(product: Tensor, temperature: Tensor, softcap: float | None) -> tuple[Tensor, Tensor]:
    """The logits [n, V] from `product` = hidden @ head.T, and their derivative by it."""
    logits, slope = product.float(), 1 / temperature[:, None]
    if softcap:  # Gemma's
        squashed = torch.tanh(logits / softcap)
        return softcap * squashed * slope, (1 - squashed**2) * slope
    return logits * slope, slope


@torch.compile(fullgraph=True)
def softmax_summary(product: Tensor, token: dict[str, Tensor], softcap: float | None) -> Tensor:
    """[3, n]: each token's log-prob, and its distribution's entropy and log-normaliser."""
    logits, _ = to_logits(product, token["temperature"], softcap)
    log_z = logits.logsumexp(dim=-1)
    all_logp = logits - log_z[:, None]  # compiled, no [n, V] tensor is ever made
    logp = all_logp.gather(1, token["id"][:, None])[:, 0]
    return torch.stack([logp, -(all_logp.exp() * all_logp).sum(dim=-1), log_z])


@torch.compile(fullgraph=True)
def into_gradient(
    loss_fn: TokenLoss,
    product: Tensor,
    summary: Tensor,
    token: dict[str, Tensor],
    softcap: float | None,
) -> dict[str, Tensor]:
    """Overwrites `product` [n, V] with the loss's gradient for it, and returns the loss's terms."""
    # Autograd differentiates `loss_fn`, which sees just two numbers a token.
    logp, entropy, log_z = summary
    differentiate = torch.func.grad_and_value(loss_fn, argnums=(0, 1), has_aux=True)
    (d_logp, d_entropy), (loss, terms) = differentiate(logp, entropy, token)

    # The rest by hand: d logp / d logits = onehot - p, and d entropy / d logits = -p (log p + H).
    logits, slope = to_logits(product, token["temperature"], softcap)
    all_logp = logits - log_z[:, None]
    onehot = torch.arange(product.size(1), device=product.device) == token["id"][:, None]
    by_p = d_logp[:, None] + d_entropy[:, None] * (all_logp + entropy[:, None])
    product.copy_((d_logp[:, None] * onehot - all_logp.exp() * by_p) * slope)
    return {"loss": loss, **terms}


def chunks(hidden: Tensor, head: Tensor, token: dict[str, Tensor]) -> Iterator[tuple[Any, ...]]:
    """Up to CHUNK tokens at a time: their rows, their hidden @ head.T [n, V], and their columns."""
    buffer = hidden.new_empty(min(len(hidden), CHUNK), len(head))  # each chunk overwrites the last
    for start in range(0, len(hidden), CHUNK):
        rows = slice(start, start + CHUNK)
        piece = {name: column[rows].clone() for name, column in token.items()}
        product = torch.mm(hidden[rows], head.T, out=buffer.resize_(len(piece["id"]), len(head)))
        for tensor in (product, *piece.values()):  # so that one graph serves all lengths
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        yield rows, product, piece


@torch.no_grad()
def logprobs(output: Output, token: dict[str, Tensor]) -> Tensor:
    """[N], of the scored tokens."""
    hidden, head, softcap = output
    logp = torch.empty_like(token["temperature"])
    for rows, product, piece in chunks(hidden, head.to(hidden.dtype), token):
        logp[rows] = softmax_summary(product, piece, softcap)[0]
    return logp


def fused_backward(
    loss_fn: TokenLoss, output: Output, token: dict[str, Tensor]
) -> tuple[Tensor, dict[str, float]]:
    """Backpropagates the loss of the scored tokens. Returns their log-probs [N] and its terms."""
    hidden, head, softcap = output  # [N, d] and [V, d]
    hidden_grad, logp = torch.empty_like(hidden), torch.empty_like(token["temperature"])
    # The head's gradient is added straight to head.grad. Under LoRA there is none.
    if head.requires_grad and (not head.is_leaf or head.grad is None):
        head.grad = torch.zeros_like(head)
    totals: Counter[str] = Counter()
    with torch.no_grad():
        rounded = head.to(hidden.dtype)
        for rows, product, piece in chunks(hidden, rounded, token):
            summary = softmax_summary(product, piece, softcap)
            torch._dynamo.maybe_mark_dynamic(summary, 1)
            totals.update(into_gradient(loss_fn, product, summary, piece, softcap))
            logp[rows], d_product = summary[0], product
            hidden_grad[rows] = d_product @ rounded
            if head.grad is not None:  # in slices of the vocabulary, to spare a second [V, d]
                for grad, part in zip(head.grad.split(4096), d_product.T.split(4096), strict=True):
                    grad += part @ hidden[rows]
    if head.is_leaf:
        hidden.backward(hidden_grad)
    else:  # it was put together from a weight and a bias, which get their parts
        torch.autograd.backward([hidden, head], [hidden_grad, head.grad])
    return logp, {name: float(total) for name, total in totals.items()}


def accumulate(
    targets: list[Target], policy: Policy, reference: Network | None, args: Args
) -> dict[str, float]:
    """Adds the gradient of the targets' loss to the policy's, and returns its terms."""
    results = []
    for batch in policy.batches(targets, max_tokens=args.micro_batch_tokens):  # this rank's
        token = token_columns(batch, args.temperature, policy.device)
        is_policy = token["policy_weight"] > 0
        if reference and is_policy.any():
            replies = [target for target in batch if target.kind == "policy"]
            columns = {name: column[is_policy] for name, column in token.items()}
            token["ref_logp"][is_policy] = logprobs(reference(replies), columns)
        logp, terms = fused_backward(partial(token_loss, args=args), policy(batch), token)
        terms["logprob_gap"] = float((logp - token["old_logp"])[is_policy].abs().sum())
        terms["aux_nll"] = -float(logp[~is_policy].sum())
        results.append(
            terms | {"policy_tokens": int(is_policy.sum()), "aux_tokens": int((~is_policy).sum())}
        )
    metrics: dict[str, float] = defaultdict(float)
    for terms in gather(results):
        for name, value in terms.items():
            metrics[name] += value
    metrics["logprob_gap"] /= max(1, metrics["policy_tokens"])
    metrics["aux_nll"] /= max(1, metrics["aux_tokens"])
    weight = sum(t.weight * len(t.ids) for t in targets if t.kind == "policy")
    for name in ("kl", "entropy"):  # log means, which do not depend on how many groups were skipped
        metrics[name] /= weight or 1
    if not reference:
        metrics.pop("kl", None)  # not measured
    return metrics


def aux_grad_ratio(
    targets: list[Target], policy: Policy, reference: Network | None, args: Args
) -> float:
    """|grad lambda L_aux| over |grad of the rest|. Far above 1, the reward no longer steers."""
    norms = []
    for aux in (True, False):
        accumulate([t for t in targets if (t.kind != "policy") == aux], policy, reference, args)
        norms.append(policy.gradient_norm())
        policy.zero_grad()
    return norms[0] / norms[1] if norms[1] else math.inf


def learn(
    groups: list[list[Episode]],
    policy: Policy,
    reference: Network | None,
    optimizer: torch.optim.Optimizer,
    chat: Chat,
    args: Args,
    update: int,
) -> dict[str, float]:
    """An optimiser step on each minibatch of groups that has a signal, and their mean metrics."""
    every = args.grad_ratio_every
    measure_ratio = args.aux != "none" and every > 0 and (update - 1) % every == 0
    steps: list[dict[str, float]] = []
    totals: dict[str, float] = {"dropped_targets": 0}
    for i in range(min(args.minibatches, len(groups))):
        part, targets = groups[i :: args.minibatches], []
        for group in part:
            built = build_targets(group, 1 / len(part), chat, args)
            fitting = [t for t in built if len(t.prompt_ids) + len(t.ids) <= args.max_context]
            totals["dropped_targets"] += len(built) - len(fitting)
            targets += fitting if has_signal(fitting, args) else []
        if not targets:
            continue
        if not steps and measure_ratio and any(target.advantage for target in targets):
            totals["aux_grad_ratio"] = aux_grad_ratio(targets, policy, reference, args)
        metrics = accumulate(targets, policy, reference, args)
        metrics["grad_norm"] = policy.step(optimizer, max_norm=args.max_grad_norm)
        totals.setdefault("logprob_gap", metrics["logprob_gap"])  # later steps are off-policy
        steps.append(metrics)
    if not steps:
        return totals | {"loss": 0.0, "grad_norm": 0.0, "optimizer_steps": 0}
    means = {name: fmean(step[name] for step in steps) for name in steps[0]}
    return means | totals | {"optimizer_steps": len(steps)}


def diagnose(metrics: dict[str, float]) -> Iterator[str]:
    """What is wrong with a batch, and what to try."""
    if metrics.get("groups_without_success") == 1:
        yield (
            "No signal: no episode of a batch succeeded, so there is no advantage and no success "
            f"to forecast. {remedy(metrics)}"
        )
    elif metrics["tied_groups"] == 1:
        yield (
            "No policy gradient: in every group of a batch, all episodes had the same outcome. "
            "If the tasks are not solved yet, try a larger --group-size or --temperature."
        )
    if metrics.get("aux_grad_ratio", 0) > 5:
        yield (
            "The auxiliary gradient is over 5 times GRPO's (aux_grad_ratio). If aux_nll is high, "
            "the model does not know the format: give it a --warm-start, or lower --aux-coef."
        )
    if metrics["truncated_rate"] > 0.2 and metrics.get("aux_tokens"):
        yield "If the cut replies hold several actions, forecasts are leaking: lower --aux-coef."


# ---- Evaluation ----------------------------------------------------------------------------------


def evaluate(
    play: Callable[..., list[list[Episode]]], tasks: list[str], args: Args
) -> tuple[dict[str, Any], list[Episode]]:
    """One sampled and one greedy episode of each task. A gain in both is more than sharpening."""
    sampled, greedy, at_once = [], [], args.tasks_per_update * args.group_size
    for start in tqdm(range(0, len(tasks), at_once), "evaluation", leave=False):
        some = tasks[start : start + at_once]
        seeds = [stable_seed(args.seed, "evaluation", task) for task in some]
        sampled += play(some, seeds, group_size=1, temperature=args.temperature)
        greedy += play(some, seeds, group_size=1, temperature=0.0)
    episodes = [episode for (episode,) in sampled]
    return evaluation_metrics(episodes) | result_of([e for (e,) in greedy], "greedy_"), episodes


# ---- Main ----------------------------------------------------------------------------------------


def starting_model(envs: Environments, args: Args) -> str:
    """The model that training starts from: the same for every --aux, K, lambda and filter."""
    horizons = [2, 0, 2, 1, 2, 4]  # the paper's K most often, and those of its ablation
    warm = WarmStart(args, envs, vocabulary=[FORECAST_PROMPT.format(n=k + 1) for k in horizons])
    # One forecast a demonstration, successful or not: it is there to teach the format.
    lessons: list[list[Target]] = []
    for i, episode in enumerate(warm.episodes):
        taught = Args(horizon=horizons[i % len(horizons)])
        forecasts = forecast_targets(episode, 1, warm.chat, taught)
        t = stable_seed(episode.seed) % len(episode.turns)
        lessons.append(forecasts[t : t + 1] if args.teach_forecast else [])
    return warm.train(lessons)


def mark(target: Target, chat: Chat) -> Mark:
    """A target as people are shown it."""
    name = "advantage" if target.kind == "policy" else "weight"
    text, numbers = chat.decode(target.ids), {name: getattr(target, name)}
    return Mark(
        episode=target.episode, turn=target.turn, kind=target.kind, text=text, numbers=numbers
    )


def train(args: Args, envs: Environments, run: Run) -> None:
    pool = [] if args.eval_only else envs.tasks("train")
    held_out = envs.tasks(args.eval_split)[: args.eval_tasks]
    use_compiler(args.compile, args.device)
    start = run.saved_start() or starting_model(envs, args)
    chat, policy = load_chat(start, envs.any_call_form), Policy.from_args(start, args)
    reference = policy.reference() if args.kl_coef else None  # before a checkpoint is restored
    weights = policy.weights().values()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    sampler = load_sampler(policy, chat.stop_ids, args)  # while Adam's state is still empty
    run.begin(start, policy, chat, optimizer)  # restores a checkpoint
    sampler.sync(policy)
    play = run.guarded(partial(rollout, envs, sampler, chat, args))  # retries outages

    if not run.has_evaluated("before"):
        run.evaluated("before", *evaluate(play, held_out, args))
    if args.eval_only:
        return
    # Now and then, the run plays some dev tasks, and keeps the weights that do best.
    run.watch(envs, sampler, partial(play, group_size=1, temperature=args.temperature))
    for update in run.updates(args.updates):
        tasks = draw_tasks(pool, update=update, count=args.tasks_per_update, seed=args.seed)
        seeds = [stable_seed(args.seed, "train", update, i) for i in range(len(tasks))]
        with run.timing("rollout"):
            played = play(tasks, seeds, args.group_size, args.temperature)
        groups, metrics = usable(played), group_metrics(played)
        with run.timing("update"):
            metrics |= learn(groups, policy, reference, optimizer, chat, args, update)
            sampler.sync(policy)

        run.log(update, metrics, [episode for group in played for episode in group])
        run.warn(*diagnose(metrics))
        for group in groups:
            if run.wants_group():
                run.show(
                    update, group, [mark(t, chat) for t in build_targets(group, 1, chat, args)]
                )
    run.conclude(partial(evaluate, play, held_out, args))  # saves model/, and evaluates it


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    with Run(args, f"CoPE, --aux {args.aux}") as run, Environments.from_args(args) as envs:
        run.announce(envs.description)
        train(args, envs, run)
        run.finish()


if __name__ == "__main__":
    main()
