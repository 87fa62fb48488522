"""CoPE: GRPO, plus a loss for forecasting the next actions of successful episodes.

Yu et al., "Co-Evolving Acting and Forecasting for Language Agents", arXiv 2610.20597.

GRPO uses only whether an episode succeeded. CoPE also uses how: at every turn of a successful
episode, the same model is asked to list its next K + 1 actions, and is trained on the actions that
followed. The question is asked in training only. The agent still acts one step at a time.

For one task with G rollouts, outcomes Y_i in {0, 1} and successful rollouts S:

    A_i    = (Y_i - mean Y) / std Y                                      group_advantages
    L_GRPO = -1/G sum_i 1/T_i sum_j min(rho A_i, clip(rho) A_i)  Eq. 1   policy_targets
    L_AF   = -1/max(1, |S|) sum_{i in S} sum_t log p(a_t..a_{t+K} | h_t, instruction)
                                                                 Eq. 5   forecast_targets
    L      = L_GRPO + lambda L_AF + c_kl KL - c_ent entropy      Alg. 1  token_loss, train

Rollout i has T_i turns, j runs over all the tokens that it sampled, rho = pi(token) / pi_old(token)
and h_t is the history at turn t. So L_GRPO sums over tokens and divides by turns, while L_AF
divides by neither. KL and entropy are weighted like L_GRPO. L is averaged over tasks.

Differences from the paper (docs/cope.md has the full list):
  - rho is per token, as in GRPO, and not per turn. At rho = 1 the gradient is the same.
  - A group with no advantage and no forecast is skipped, so it adds no KL or entropy either.
  - A forecast passes over turns with no action, and is dropped if it exceeds --max-context.
  - With no pass or fail, Y is the return, and S is the rollouts above their group's mean.
  - Small models get an SFT warm start, which also teaches the forecast format. A start that
    cannot write a forecast learns that first, from its own episodes (teach_format).

    python cope.py --env webshop                # SmolLM2-135M on a CPU, Qwen on a GPU
    python cope.py --env webshop --model tiny   # a few minutes, offline
    python cope.py --env webshop --aux none     # the GRPO baseline, from the same start

Read down to the end of `train` to know the method. The section "The equations" needs only torch
and numpy, so it can be pasted into any training loop.

Shapes: N trained tokens in a micro-batch, n in a chunk, d hidden size, V vocabulary size.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import common  # noqa: F401  Before torch, so that its idle threads sleep and do not spin.

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import Chat, Environments, Episode, Move, Sample, draw_batch, evaluation_metrics
from common import group_metrics, outcomes, plain_errors, result_of, stable_seed, succeeded
from common import usable_groups, with_retries
from common.model import Agent, Output, gather, load_agent, share, sum_metrics
from common.run import About, Checkpoints, Count, Mark, Positive, Run, RunArgs, check_loss
from common.run import episode_trial, parse_args, warm_start


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """The paper's WebShop settings. PRESETS, at the end, scales them down to a machine."""

    # CoPE
    aux: Literal["forecast", "none", "sft", "echo"] = "forecast"  # CoPE, GRPO, or a baseline
    horizon: int = 2  # K: a forecast lists the current action and K more
    aux_coef: float = 0.01  # lambda, the weight of the auxiliary loss
    success_filter: bool = True  # forecast only successful episodes
    group_norm: bool = True  # divide by the number of forecast episodes in the group
    invalid_filter: bool = False  # leave actions that the environment rejected out of forecasts
    forecast_per: Literal["line", "turn"] = "line"  # each action gets a line, or its own turn
    reduction: Literal["paper", "token_mean", "mixed"] = "paper"  # ablations: see token_mean
    own_step: bool = False  # an ablation: L_AF gets Adam steps of its own, as in the authors' code
    teach_forecast: bool = True  # teach the format before RL; the warm start does for every --aux
    format_steps: int = 0  # SFT steps that teach it to a start that cannot write a forecast
    grad_ratio_every: int = 10  # log aux_grad_ratio every this many updates; 0 disables it

    # GRPO
    updates: int = 200  # iterations of rollout and training
    tasks_per_update: Count = 16  # groups per iteration
    group_size: Count = 8  # G: rollouts per task
    minibatches: Count = 2  # optimizer steps per iteration, at most
    episodes_at_once: int = 0  # parallel episodes in evaluation; 0 takes as many as in training
    clip: Positive = 0.2  # rho is clipped to 1 - clip .. 1 + clip
    kl_coef: float = 0.001  # c_kl, for the KL to the starting policy; 0 skips that model
    entropy_coef: float = 0.001  # c_ent, for the entropy bonus
    lr: float = 1e-6  # AdamW learning rate
    weight_decay: float = 0.01  # AdamW weight decay
    max_grad_norm: Positive = 1.0  # gradient clipping threshold

    # Other defaults for flags that all scripts have, which --help describes
    model: str = "Qwen/Qwen2.5-7B-Instruct"


# ---- The equations: plain numbers and tensors ----------------------------------------------------

Columns = dict[str, Tensor]  # by name: a loss's inputs, one value per token, or its terms


def group_advantages(rewards: Sequence[float]) -> np.ndarray:
    """A_i = (R_i - mean R) / std R over one task's rollouts. [1, 0, 0, 1] gives [1, -1, -1, 1]."""
    centered = np.asarray(rewards, dtype=np.float64) - np.mean(rewards, dtype=np.float64)
    if centered.std() < 1e-8:  # all rewards are equal
        return np.zeros_like(centered)
    return centered / centered.std()


def aux_weights(outcomes: Sequence[bool], *, success_filter: bool, group_norm: bool) -> list[float]:
    """Eq. 5's Y_i / max(1, |S|). [1, 0, 0, 1] gives [0.5, 0, 0, 0.5]."""
    kept = [outcome or not success_filter for outcome in outcomes]
    normalizer = max(1, sum(kept)) if group_norm else 1
    return [keep / normalizer for keep in kept]


def token_loss(
    logp: Tensor, entropy: Tensor, token: Columns, args: "Args"
) -> tuple[Tensor, Columns]:
    """L and its terms. Inputs are [n] each, and `token_columns` builds `token` from the Targets.

    A token has a policy weight or an auxiliary weight, and the other is 0.

    This runs compiled, chunk by chunk. So write each term as (weight * value).sum(), never as a
    .mean(), and use torch.where instead of an `if` on a tensor.
    """
    # Clamping at 20 keeps exp finite: infinity times a zero weight would be NaN.
    rho = (logp - token["old_logp"]).clamp(max=20).exp()
    clipped = rho.clamp(1 - args.clip, 1 + args.clip)
    surrogate = torch.minimum(rho * token["advantage"], clipped * token["advantage"])
    log_ratio = (token["ref_logp"] - logp).clamp(max=20)
    # This is the k3 estimate of KL(pi || pi_ref). The cap keeps one outlier from dominating.
    kl = (log_ratio.exp() - log_ratio - 1).clamp(max=10)
    terms = {
        "policy_loss": -(token["policy_weight"] * surrogate).sum(),
        "aux_loss": -(token["aux_weight"] * logp).sum(),
        "kl": (token["policy_weight"] * kl).sum(),
        "entropy": (token["policy_weight"] * entropy).sum(),
    }
    grpo = terms["policy_loss"] + args.kl_coef * terms["kl"] - args.entropy_coef * terms["entropy"]
    return grpo + args.aux_coef * terms["aux_loss"], terms


# ---- The method ----------------------------------------------------------------------------------

FORECAST_PROMPT = "Forecast your next {n} actions, one per {per}."


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """One training example: the loss covers `ids`, conditioned on `prompt_ids`."""

    kind: str  # "policy", or the name of an auxiliary loss
    episode: int = 0  # index in its group
    turn: int
    weight: float  # per token. It includes every normalizer, so the loss is a plain sum
    advantage: float = 0.0
    old_logprobs: Sequence[float] = ()  # log pi_old, from the sampler


def policy_targets(episode: Episode, advantage: float, weight: float) -> list[Target]:
    """Eq. 1: every sampled token gets the episode's advantage, and 1/T_i of its weight."""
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


def action_chunk(episode: Episode, t: int, horizon: int, invalid_filter: bool) -> list[str]:
    """a_t .. a_{t+K} as the model wrote them, and fewer near the end. Other text is left out."""
    actions = [
        turn.text[slice(*turn.action.span)]
        for turn in episode.turns[t:]
        if turn.action and (turn.step.valid or not invalid_filter)
    ]
    return actions[: horizon + 1]


def forecast_targets(episode: Episode, weight: float, chat: Chat, args: Args) -> list[Target]:
    """Eq. 5: at each turn, predict the action chunk. It is a sum, so each token has `weight`."""
    # Always ask for K + 1 actions: asking for fewer would leak when the episode ends.
    instruction = FORECAST_PROMPT.format(n=args.horizon + 1, per=args.forecast_per)
    targets = []
    for t, turn in enumerate(episode.turns):
        chunk = action_chunk(episode, t, args.horizon, args.invalid_filter)
        if not chunk or is_only_talk(chunk, episode, args):  # the second is for tau2-bench alone
            continue
        # h_t is the earlier turns, and then the observation that turn t was shown.
        history_ids = episode.history(t)
        messages = [*turn.shown, {"role": "user", "content": instruction}]
        replies = chunk if args.forecast_per == "turn" else ["\n".join(chunk)]
        for reply in replies:
            prompt = chat.prompt(history_ids, messages)
            ids = chat.encode_reply(reply)  # with the token that ends a reply
            target = Target(kind="forecast", turn=t, prompt_ids=prompt, ids=ids, weight=weight)
            targets.append(target)
            # With --forecast-per turn, the chunk's next action is a further reply.
            history_ids = prompt + ids
            messages = [{"role": "user", "content": "Next."}]
    return targets


def build_targets(group: list[Episode], task_weight: float, chat: Chat, args: Args) -> list[Target]:
    """All training examples for one task. `task_weight` is 1 / (tasks in the minibatch)."""
    advantages = group_advantages(outcomes(group))  # Y is 1 for a success, and otherwise 0
    wins = [succeeded(episode) for episode in group]
    weights = aux_weights(wins, success_filter=args.success_filter, group_norm=args.group_norm)
    targets = []
    for i, episode in enumerate(group):
        policy_weight = task_weight / len(group)
        policy = policy_targets(episode, float(advantages[i]), policy_weight)
        aux_weight = task_weight * weights[i]
        aux = []
        if args.aux == "forecast" and aux_weight:
            aux = forecast_targets(episode, aux_weight, chat, args)
        elif args.aux == "sft" and aux_weight:  # a baseline: imitate the successes' replies
            aux = sft_targets(episode, aux_weight)
        elif args.aux == "echo":  # a baseline: predict observations, always as a token mean
            aux = echo_targets(episode, policy_weight, chat)
        if args.reduction != "paper":  # ablations: L_GRPO, and maybe L_AF, as a mean over tokens
            policy = token_mean(policy, policy_weight)
        if args.reduction == "token_mean" and args.aux != "echo":
            aux = token_mean(aux, aux_weight)
        targets += [replace(target, episode=i) for target in policy + aux]
    return targets


def has_signal(targets: list[Target], args: Args) -> bool:
    """Whether to train on a group. Adam would rescale tiny KL and entropy terms to a full step."""
    has_advantage = any(target.advantage != 0 for target in targets)
    has_aux = args.aux_coef > 0 and any(target.kind != "policy" for target in targets)
    return has_advantage or has_aux


def train(agent: Agent, envs: Environments, saver: Checkpoints, run: Run, args: Args) -> None:
    """Algorithm 1."""
    weights = agent.policy.weights().values()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    for update in saver.updates(args.updates, optimizer):  # restores and saves checkpoints
        # 1. Sample G rollouts of each task with the current policy.
        agent.sampler.sync(agent.policy)
        episodes = rollout(agent, envs, args, new_batch(envs, update, args))
        groups = usable_groups(episodes)  # one for each task
        metrics = group_metrics(episodes) | {"dropped_targets": 0}
        run.lap("rollout")

        steps: list[dict[str, float]] = []  # the metrics of each optimizer step
        later: list[Target] = []  # only for --own-step
        for i in range(min(args.minibatches, len(groups))):
            # 2. Compute advantages, and build forecast targets from the successes.
            minibatch = groups[i :: args.minibatches]
            targets = []
            for group in minibatch:
                built = build_targets(group, 1 / len(minibatch), agent.chat, args)
                # A forecast can be too long. A sampled reply always fits.
                fitting = [t for t in built if len(t.prompt_ids) + len(t.ids) <= args.max_context]
                metrics["dropped_targets"] += len(built) - len(fitting)
                if args.own_step:
                    later += [target for target in fitting if target.kind != "policy"]
                    fitting = [target for target in fitting if target.kind == "policy"]
                if has_signal(fitting, args):
                    targets += fitting
            if not targets:
                continue
            if not steps:  # only logged: how large the auxiliary gradient is
                metrics |= grad_ratio(targets, agent, update, args)

            # 3. Take one optimizer step on L.
            step = accumulate(targets, agent, args)  # runs pi and pi_ref, and backpropagates L
            step["grad_norm"] = agent.policy.step(optimizer, max_norm=args.max_grad_norm)
            steps.append(step)

        metrics |= update_metrics(steps)
        if later and args.aux_coef > 0:
            metrics |= own_steps(later, agent, optimizer, len(steps), args)
        run.log(update, metrics, episodes)
        advise(run, metrics)  # only prints warnings
        show_targets(run, update, groups, agent.chat, args)


# ---- Rollout and evaluation ----------------------------------------------------------------------


@with_retries  # plays an episode again if the environment was down
def rollout(agent: Agent, envs: Environments, args: Args, planned: list[Episode]) -> list[Episode]:
    """Play the episodes in parallel, one turn at a time."""
    episodes = envs.reset(share(planned))
    for t in range(args.max_turns):
        active, prompts, seeds, temperatures = [], [], [], []
        for episode in episodes:
            if episode.end is not None:
                continue
            prompt = agent.chat.prompt(episode.history(), episode.unseen)  # + the new observation
            if len(prompt) + args.max_reply_tokens > args.max_context:
                episode.end = "context_limit"
                continue
            active.append(episode)
            prompts.append(prompt)
            seeds.append(stable_seed(episode.seed, episode.extra.get("member", 0), t))
            temperatures.append(0 if episode.extra.get("greedy") else args.temperature)
        replies = agent.sampler.sample(
            prompts, seeds=seeds, temperature=temperatures, max_tokens=args.max_reply_tokens
        )
        turns = zip(active, prompts, replies, strict=True)
        envs.step([Move(e, agent.chat.reply_text(r.ids), prompt, r) for e, prompt, r in turns])
    agent.sampler.release()
    return gather(envs.finish(episodes))  # under torchrun, each rank has played its share


def new_batch(envs: Environments, update: int, args: Args) -> list[Episode]:
    """A group shares one environment seed, so its members differ only in the sampled tokens."""
    tasks = draw_batch(envs.tasks("train"), update, args.tasks_per_update, args.seed)
    return [
        Episode(task=task, seed=stable_seed(args.seed, "train", update, i), extra={"member": m})
        for i, task in enumerate(tasks)
        for m in range(args.group_size)
    ]


def evaluate(agent: Agent, envs: Environments, args: Args) -> tuple[dict[str, Any], list[Episode]]:
    """Play each held-out task sampled, and greedily: less randomness alone is no gain there."""
    agent.sampler.sync(agent.policy)
    tasks = envs.tasks(args.eval_split)
    # Played side by side, a task's two episodes share their tokens until their replies differ.
    planned = [
        Episode(task=task, seed=stable_seed(args.seed, "evaluation", task), extra={"greedy": g})
        for task in tasks[: args.eval_tasks]
        for g in (False, True)
    ]
    at_once = args.episodes_at_once or args.tasks_per_update * args.group_size
    size = 2 * max(at_once // 2, 1)
    played = []
    for start in tqdm(range(0, len(planned), size), "evaluation", leave=False):
        played += rollout(agent, envs, args.for_evaluation(), planned[start : start + size])
    sampled, greedy = played[::2], played[1::2]
    return evaluation_metrics(sampled) | result_of(greedy, "greedy_"), sampled


# ---- Fused loss and gradient accumulation --------------------------------------------------------

# The logits of all N tokens, [N, V], would dominate memory. So the loss is backpropagated to the
# hidden states one chunk at a time, and the backbone then gets a single backward pass.
TokenLoss = Callable[[Tensor, Tensor, Columns], tuple[Tensor, Columns]]


def log_softmax(logits: Tensor, softcap: float | None, token: Columns) -> tuple[Tensor, ...]:
    """Return the log-probs of the vocabulary [n, V], that of each token [n], and the entropy [n].

    Written this way, it compiles to two passes over the logits, and stores no float32 copy.
    """
    torch._dynamo.mark_static(logits, 1)  # A known V lets the kernels load whole vectors.
    # Some models, such as Gemma 2, soft-cap their logits.
    z = softcap * torch.tanh(logits.float() / softcap) if softcap else logits.float()
    z = (z - z.amax(dim=-1, keepdim=True)) * (1 / token["temperature"][:, None])
    total = z.exp().sum(dim=-1)
    all_logp = z - total.log()[:, None]
    entropy = total.log() - (z.exp() * z).sum(dim=-1) / total
    return all_logp, all_logp.gather(1, token["id"][:, None])[:, 0], entropy


@torch.compile(fullgraph=True, dynamic=True)
def chunk_logprobs(logits: Tensor, softcap: float | None, token: Columns) -> Tensor:
    return log_softmax(logits, softcap, token)[1]


# Tiled by rows, the GPU kernel computes a token's coefficients once, and not once per logit.
@torch.compile(fullgraph=True, dynamic=True, options={"triton.prefer_nd_tiling": True})
def chunk_gradient(
    loss_fn: TokenLoss, logits: Tensor, softcap: float | None, token: Columns
) -> tuple[Tensor, Tensor, Columns]:
    """Return dL / d logits [n, V], the log-probs [n] and the terms."""
    all_logp, logp, entropy = log_softmax(logits, softcap, token)
    # Autograd gives dL / d logp and dL / d entropy, which are only [n] each.
    differentiate = torch.func.grad_and_value(loss_fn, argnums=(0, 1), has_aux=True)
    grads, (loss, terms) = differentiate(logp, entropy, token)
    # The softmax's backward pass is by hand. With z = logits / temperature and p = softmax(z),
    # d logp / dz = onehot - p, and d entropy / dz = -p (log p + entropy).
    d_logp, d_entropy = ((g / token["temperature"])[:, None] for g in grads)
    onehot = torch.arange(logits.size(1), device=logits.device) == token["id"][:, None]
    p_coef = d_logp + d_entropy * (all_logp + entropy[:, None])
    grad = d_logp * onehot - p_coef * all_logp.exp()
    if softcap:
        grad *= 1 - torch.tanh(logits.float() / softcap) ** 2
    return grad.to(logits.dtype), logp, {"loss": loss} | terms


def chunk_of(token: Columns, rows: slice) -> Columns:
    """Return copies, which unlike views need no recompiling."""
    return {name: column[rows].clone() for name, column in token.items()}


def fused_backward(loss_fn: TokenLoss, output: Output, token: Columns) -> tuple[Tensor, Any]:
    """loss_fn(...).backward(), chunk by chunk. Return the log-probs [N] and the summed terms."""
    head = output.head.detach().to(output.hidden.dtype)
    logps, hidden_grads, totals = list[Tensor](), list[Tensor](), list[Tensor]()
    for hidden, rows in output.chunks():
        logits = hidden @ head.T
        grad, logp, terms = chunk_gradient(loss_fn, logits, output.softcap, chunk_of(token, rows))
        del logits  # Each `del` frees a large tensor before the next one is allocated.
        hidden_grads.append(grad @ head)  # dL / d hidden
        output.add_head_gradient(grad.T, hidden)  # head.grad += grad.T @ hidden
        logps.append(logp)
        totals.append(torch.stack([*terms.values()]))
        del grad
    del head
    output.hidden.backward(torch.cat(hidden_grads))
    return torch.cat(logps), dict(zip(terms, torch.stack(totals).sum(dim=0).tolist(), strict=True))


@torch.no_grad()
def logprobs(output: Output, token: Columns) -> Tensor:
    head, logps = output.head.detach().to(output.hidden.dtype), []
    for hidden, rows in output.chunks():
        logps.append(chunk_logprobs(hidden @ head.T, output.softcap, chunk_of(token, rows)))
    return torch.cat(logps)


def token_columns(targets: list[Target], temperature: float, device: Any) -> Columns:
    """Flatten the targets into one [N] tensor for each input of the loss."""
    lengths = torch.tensor([len(target.ids) for target in targets], dtype=torch.long)

    def per_token(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat_interleave(lengths)

    is_policy = per_token([target.kind == "policy" for target in targets])
    weight = per_token([target.weight for target in targets])
    old = [p for target in targets for p in target.old_logprobs or [0.0] * len(target.ids)]
    columns = {
        "id": torch.tensor([i for target in targets for i in target.ids], dtype=torch.long),
        "policy_weight": weight * is_policy,
        "aux_weight": weight * (1 - is_policy),
        "advantage": per_token([target.advantage for target in targets]),
        "old_logp": torch.tensor(old, dtype=torch.float32),
        "ref_logp": torch.zeros_like(weight),
        # Policy tokens are scored at the sampling temperature, and auxiliary tokens at 1.
        "temperature": torch.where(is_policy > 0, temperature, 1.0),
    }
    return {name: column.to(device) for name, column in columns.items()}


def accumulate(targets: list[Target], agent: Agent, args: Args) -> dict[str, float]:
    """Add the gradient of L to the policy's, over micro-batches, and return the metrics."""
    rows = []
    for batch in agent.policy.batches(targets, max_tokens=args.micro_batch_tokens):
        token = token_columns(batch, args.temperature, agent.policy.device)
        is_policy = token["policy_weight"] > 0
        if agent.reference and is_policy.any():
            replies = [target for target in batch if target.kind == "policy"]
            columns = {name: column[is_policy] for name, column in token.items()}
            token["ref_logp"][is_policy] = logprobs(agent.reference(replies), columns)
        logp, terms = fused_backward(partial(token_loss, args=args), agent.policy(batch), token)
        gap = (logp - token["old_logp"])[is_policy].abs()  # between the trainer and the sampler
        terms |= {"aux_nll": -float(logp[~is_policy].sum()), "aux_tokens": int((~is_policy).sum())}
        terms |= {"logprob_gap": float(gap.sum()), "policy_tokens": len(gap)}
        rows.append(terms | {"weight": float(token["policy_weight"].sum())})
    metrics = sum_metrics(rows)  # over micro-batches and ranks
    weight = metrics.pop("weight", 0) or 1  # under 1 if groups were skipped
    metrics["kl"] /= weight
    metrics["entropy"] /= weight
    metrics["logprob_gap"] /= max(1, metrics["policy_tokens"])
    metrics["aux_nll"] /= max(1, metrics["aux_tokens"])
    if not agent.reference:
        del metrics["kl"]
    return metrics


# ---- Appendix: baselines, ablations and tau2-bench -----------------------------------------------


def sft_targets(episode: Episode, weight: float) -> list[Target]:
    """--aux sft: imitate whole replies, with no instruction and no lookahead."""
    return [
        Target(kind="sft", turn=t, prompt_ids=turn.prompt_ids, ids=turn.reply.ids, weight=weight)
        for t, turn in enumerate(episode.turns)
    ]


def echo_targets(episode: Episode, weight: float, chat: Chat) -> list[Target]:
    """--aux echo: predict the observation that follows each valid action, as a token mean."""
    targets = []
    for t, turn in enumerate(episode.turns):
        if turn.step.valid and turn.step.messages:
            prompt, ids = chat.split_observation(episode.history(t + 1), turn.step.messages)
            targets += [Target(kind="echo", turn=t, prompt_ids=prompt, ids=ids, weight=1)]
    return token_mean([target for target in targets if target.ids], weight)


def token_mean(targets: list[Target], weight: float) -> list[Target]:
    """Share an episode's weight equally among its tokens. --reduction token_mean does that for both
    losses, like the authors' code, and --reduction mixed for L_GRPO alone."""
    tokens = sum(len(target.ids) for target in targets)
    return [replace(target, weight=weight / tokens) for target in targets]


def own_steps(
    targets: list[Target], agent: Agent, optimizer: Any, grpo_steps: int, args: Args
) -> dict[str, float]:
    """--own-step: after GRPO's steps, the same optimizer steps on lambda L_AF alone.

    A step has as many targets as a minibatch has episodes. A success has a target for each turn, so
    there are several steps, and each weighs as much as all of L_AF does in the joint loss.
    """
    size = math.ceil(args.tasks_per_update * args.group_size / args.minibatches)
    count = math.ceil(len(targets) / size)
    scaled = [replace(t, weight=t.weight * count / args.minibatches) for t in targets]
    steps = []
    for i in range(count):
        part = scaled[i * len(scaled) // count : (i + 1) * len(scaled) // count]
        steps.append(accumulate(part, agent, args))
        agent.policy.step(optimizer, max_norm=args.max_grad_norm)
    names = ("aux_loss", "aux_nll", "aux_tokens")
    means = {name: fmean(step[name] for step in steps) for name in names}
    return means | {"optimizer_steps": grpo_steps + count}


def is_only_talk(chunk: list[str], episode: Episode, args: Args) -> bool:
    """On tau2-bench, the paper forecasts only the chunks that hold a tool call (Appendix B.2)."""
    if args.env != "tau2" or args.forecast_per != "turn":
        return False
    calls = [
        turn.text[slice(*turn.action.span)]
        for turn in episode.turns
        if turn.action and any(message["role"] == "tool" for message in turn.step.messages)
    ]
    return set(calls).isdisjoint(chunk)


# ---- Appendix: teaching the format to a start that has never seen a forecast ---------------------

# Such a model takes a forecast's prompt for an ordinary turn, so L_AF rewrites its replies: they
# become lists, or lose the markup that they need. It must first learn to tell the two apart.


def can_forecast(agent: Agent, envs: Environments, args: Args) -> bool:
    """Whether, on most tasks, a request for a forecast adds lines to the model's first reply."""
    request = {"role": "user", "content": FORECAST_PROMPT.format(n=3, per="line")}
    room = 2 * args.max_reply_tokens
    prompts = []
    for episode in envs.reset([Episode(task=task, seed=0) for task in envs.tasks("train")[:8]]):
        asked = agent.chat.prompt([], [*episode.unseen, request])
        if episode.end is None and len(asked) + room <= args.max_context:
            prompts += [agent.chat.prompt([], episode.unseen), asked]
    seeds = [0] * len(prompts)
    replies = agent.sampler.sample(prompts, seeds=seeds, temperature=0, max_tokens=room)
    agent.sampler.release()
    lines = [len(agent.chat.decode(reply.ids).strip().splitlines()) for reply in replies]
    longer = gather([asked > plain for plain, asked in zip(lines[::2], lines[1::2], strict=True)])
    return sum(longer) >= len(longer) / 2


def teach_format(agent: Agent, envs: Environments, run: Run, args: Args) -> None:
    """SFT on the start's own episodes, won or lost, with no reward and no demonstration.

    Their forecasts teach the format, and their replies hold the policy where it is.
    """
    wanted = args.aux == "forecast" and args.forecast_per == "line" and args.teach_forecast
    if not (wanted and args.format_steps):
        return
    agent.sampler.sync(agent.policy)
    if can_forecast(agent, envs, args):
        return
    tasks = draw_batch(envs.tasks("train"), 1, args.format_steps * args.warm_batch, args.seed)
    planned = [
        Episode(task=task, seed=stable_seed(args.seed, "format", i)) for i, task in enumerate(tasks)
    ]
    episodes = []
    at_once = args.episodes_at_once or args.tasks_per_update * args.group_size
    for start in range(0, len(planned), at_once):
        episodes += rollout(agent, envs, args, planned[start : start + at_once])
    run.log_episodes("format", 0, episodes)
    optimizer = torch.optim.AdamW(agent.policy.weights().values(), args.lr, fused=True)
    for start in tqdm(range(0, len(episodes), args.warm_batch), "forecast format", leave=False):
        targets = []
        for episode in episodes[start : start + args.warm_batch]:
            forecasts = forecast_targets(episode, 1, agent.chat, args)
            targets += sft_targets(episode, 1) + forecasts[episode.seed % 2 :: 2]  # half will do
        if targets := [t for t in targets if len(t.prompt_ids) + len(t.ids) <= args.max_context]:
            accumulate(token_mean(targets, 1), agent, replace(args, aux_coef=1))
            agent.policy.step(optimizer, max_norm=args.max_grad_norm)
    run.note("Forecasts", f"the start could not write one, so {args.format_steps} steps taught it.")


# ---- Appendix: what a run logs -------------------------------------------------------------------


def update_metrics(steps: Sequence[dict[str, float]]) -> dict[str, float]:
    """Average over optimizer steps. Only the first is on-policy, so it gives `logprob_gap`."""
    if not steps:
        return {"loss": 0.0, "grad_norm": 0.0, "optimizer_steps": 0}
    means = {name: fmean(step[name] for step in steps if name in step) for name in steps[0]}
    return means | {"logprob_gap": steps[0]["logprob_gap"], "optimizer_steps": len(steps)}


def grad_ratio(targets: list[Target], agent: Agent, update: int, args: Args) -> dict[str, float]:
    """|grad lambda L_aux| / |grad of the rest|. Far above 1, the auxiliary loss dominates."""
    due = args.grad_ratio_every > 0 and (update - 1) % args.grad_ratio_every == 0
    is_joint = args.aux != "none" and not args.own_step
    if not (due and is_joint and any(target.advantage for target in targets)):
        return {}
    norms = []
    for aux in (True, False):
        accumulate([t for t in targets if (t.kind != "policy") == aux], agent, args)
        norms.append(agent.policy.gradient_norm())
        agent.policy.zero_grad()
    return {"aux_grad_ratio": norms[0] / norms[1] if norms[1] else math.inf}


def advise(run: Run, metrics: dict[str, float]) -> None:
    if metrics.get("groups_without_success") == 1:
        run.warn(
            "No signal: no episode of a batch succeeded, so there is no advantage and no success "
            f"to forecast. {run.remedy()}"
        )
    elif metrics["tied_groups"] == 1:
        run.warn(
            "No policy gradient: in every group of a batch, all episodes had the same outcome. "
            "If the tasks are not solved yet, try a larger --group-size or --temperature."
        )
    if metrics.get("aux_grad_ratio", 0) > 5:
        run.warn(
            "The auxiliary gradient is over 5 times GRPO's (aux_grad_ratio). If aux_nll is high, "
            "the model does not know the format: raise --format-steps, or lower --aux-coef."
        )
    if metrics["truncated_rate"] > 0.2 and metrics.get("aux_tokens"):
        run.warn("If cut replies hold several actions, forecasts are leaking: lower --aux-coef.")


def show_targets(
    run: Run, update: int, groups: list[list[Episode]], chat: Chat, args: Args
) -> None:
    """For the report: a group's targets, each beside its turn."""
    for group in groups:
        if not run.wants_group():
            return
        marks = [
            Mark(
                episode=t.episode,
                turn=t.turn,
                kind=t.kind,
                text=chat.decode(t.ids),
                numbers={"advantage": t.advantage} if t.kind == "policy" else {"weight": t.weight},
            )
            for t in build_targets(group, 1, chat, args)
        ]
        run.show(update, group, marks)


# The run folder stores this text, and the report is drawn from that folder alone.
ABOUT = About(
    title="CoPE",
    benchmarks=["webshop", "alfworld", "scienceworld", "tau2"],
    not_in_paper="episodes_at_once grad_ratio_every teach_forecast user url judge",
    departures={  # Each key is a condition, as in PRESETS.
        "": "Prompts are in our own words. The probability ratio is per token, not per turn, and a "
        "group with no signal is skipped.",
        "webshop built-in": "The tasks are generated, and are not the benchmark's.",
        "webshop --data": "Goals are split as in WebShop, not into the paper's 3,930 and 200. "
        "Search is our BM25.",
        "alfworld": "It trains on all solvable games, not on the paper's 2,420. Observations list "
        "no `go to` commands, and on short pages no commands at all.",
        "scienceworld": "Variations are split as in ScienceWorld, not into the paper's 2,120 and "
        "200.",
        "tau2": "The paper's simulated user is GPT-4o-mini. An eighth of the training tasks is "
        "kept for dev. A test task is played once, not four times, and success is a mean over "
        "tasks, not domains.",
    },
    group_rule="We show the first group with a success and a failure, or else the last.",
    legend={
        "forecast": "this turn's action and the next ones, from a success; only used in training",
        "sft": "a successful episode's reply, imitated whole",
        "echo": "the environment's answer, which the model learns to predict",
        "weight": "each token's weight in the auxiliary loss, before lambda",
    },
    captions={
        "aux_nll": "The auxiliary loss per token. It should fall, as the model learns to predict.",
        "aux_loss": "The auxiliary term before lambda. It rises with the number of successes, so "
        "judge aux_nll instead.",
        "aux_grad_ratio": "The auxiliary gradient's norm over GRPO's. It should stay under 5.",
        "aux_tokens": "Auxiliary tokens per step. It should rise with success.",
        "dropped_targets": "Auxiliary targets too long for --max-context. It should be 0.",
    },
)


# ---- Presets, warm start and main ----------------------------------------------------------------

SMALL = {"minibatches": 1, "max_turns": 8, "max_reply_tokens": 48, "max_context": 4096}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {
        "model": "tiny", "updates": 40, "tasks_per_update": 8, "lr": 1e-4, "format_steps": 20,
        "warm_start": 600, "warm_batch": 32, "warm_lr": 3e-3,
        "invalid_filter": True,  # as in the authors' code: it is steadier at this size
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "updates": 12, "tasks_per_update": 4,
        "lr": 5e-5, "warm_start": 120, "micro_batch_tokens": 1024, "save_every": 4,
        "format_steps": 20,
    },
    "zero": SMALL | {  # with no demonstrator: a model that calls tools as it is
        "model": "ibm-granite/granite-4.0-350m", "lora_rank": 8, "max_reply_tokens": 128,
        "updates": 10, "tasks_per_update": 8, "group_size": 4, "minibatches": 2, "lr": 5e-5,
        "kl_coef": 0.0, "eval_tasks": 100, "dev_tasks": 16, "episodes_at_once": 64,
        "forecast_per": "turn",  # To this model, a list of calls means calling them all at once.
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "updates": 100, "tasks_per_update": 8,
        "lora_rank": 32, "lr": 2e-5, "max_reply_tokens": 128, "max_context": 4096,
        "warm_start": 100, "format_steps": 20,
    },
    "paper": {"model": "Qwen/Qwen2.5-7B-Instruct", "activation_checkpointing": True},
    # Overrides of the preset. Each applies if the run has all presets, envs and flags in its key.
    "alfworld": {"max_turns": 20},
    "searchqa": {"max_turns": 4},
    "tau2": {"forecast_per": "turn"},
    "paper webshop": {"env_args": '{"thought": true, "pages": "original"}'},  # Tables 9 to 11
    "paper alfworld": {
        "updates": 100, "minibatches": 8, "eval_max_turns": 30,
        "env_args": '{"thought": true, "test": "valid_train"}',
    },
    "paper scienceworld": {
        "updates": 300, "max_turns": 20, "eval_max_turns": 30, "env_args": '{"thought": true, '
        '"simplifications": "", "without": "5-1 5-2 9-1 9-2 9-3 10-1 10-2"}',
    },
    "paper tau2": {
        "updates": 50, "max_turns": 50, "max_reply_tokens": 1024, "max_context": 24576,
        "env_args": '{"domain": "retail+airline+telecom", "user_temperature": 0.7, "max_calls": 1}',
    },
    "laptop webshop built-in": {  # without --data: a short run, tuned on dev tasks
        "warm_start": 60, "warm_lr": 3e-4, "warm_skill": 0.6, "episodes_at_once": 100,
        "updates": 11, "minibatches": 2, "lr": 3e-5, "grad_ratio_every": 20, "save_every": 6,
        "kl_coef": 0.0,  # saves a model and its pass: so short a run stays near its start anyway
    },
    "laptop alfworld": {"updates": 15, "group_size": 6, "kl_coef": 0.0, "episodes_at_once": 70},
    "webshop --data": {"warm_skill": 0.85},
    "laptop webshop --data": {
        "warm_start": 60, "warm_lr": 3e-4, "max_context": 1280, "micro_batch_tokens": 1536,
        "updates": 14, "kl_coef": 0.0,
        "max_turns": 6,  # with turns to spare, a weak policy learns to stall
    },
}  # fmt: skip
HORIZONS = [2, 0, 2, 1, 2, 4]  # in the warm start, for any --horizon, so ablations share a start


def format_example(i: int, episode: Episode, chat: Chat) -> list[Target]:
    """At most one forecast from demonstration i, successful or not, to teach the format."""
    forecasts = forecast_targets(episode, 1, chat, Args(horizon=HORIZONS[i % len(HORIZONS)]))
    t = stable_seed(episode.seed) % len(episode.turns)
    return forecasts[t : t + 1]


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    check_loss(partial(token_loss, args=args), token_columns([], 1, "cpu"), args.compile)
    about = replace(ABOUT, title=f"{ABOUT.title}, --aux {args.aux}")
    with Run(args, about, PRESETS) as run, Environments.from_args(args) as envs:
        args = run.begin(envs)
        words = [FORECAST_PROMPT.format(n=k + 1, per="line") for k in HORIZONS]
        extra = format_example if args.teach_forecast else None
        start = warm_start(run, envs, vocabulary=words, extra=extra)
        agent = load_agent(start, args, envs, reference=args.kl_coef > 0)
        with Checkpoints(run, agent) as saver:
            if not run.has_evaluation("before"):
                run.log_evaluation("before", *evaluate(agent, envs, args))
            if not args.eval_only:
                saver.keep_best(episode_trial(rollout, agent, envs, args))
                if not run.updates_done:  # a checkpoint includes it
                    teach_format(agent, envs, run, args)
                train(agent, envs, saver, run, args)
                if saver.has_collapsed():
                    run.log_evaluation("last", *evaluate(agent, envs, args))
                    saver.roll_back()
                saver.save_model("model")
                run.log_evaluation("after", *evaluate(agent, envs, args))
        run.finish()


# What other code may import.
__all__ = [
    "Args", "Target", "action_chunk", "aux_weights", "build_targets", "echo_targets",
    "forecast_targets", "group_advantages", "has_signal", "main", "policy_targets", "sft_targets",
    "succeeded", "token_columns", "token_loss",
]  # fmt: skip

if __name__ == "__main__":
    main()
