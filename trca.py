"""TRCA: GRPO, plus credit for each step from a rubric, so that failed episodes teach too.

Zhang et al., "TRCA: Transition-wise Rubric Credit Assignment for Long-horizon LLM Agents",
arXiv 2608.16156.

Early in training most groups have no success, and GRPO learns nothing from them. Yet a failed
episode has good steps and bad ones. TRCA judges each transition with fixed yes/no operators: did it
bring Evidence, did it Execute a part of the task, was it Invalid? These give each step a reward,
and steps taken in the same situation are compared by their returns. No judge model is needed.

An operator is a rule, and it "hits" if its answer is yes. Each kind shares a budget b = 1, so
operator j has the weight w_j = b / (operators of its kind), negated for Invalidity. At step t:

    O_tj = operator j's verdict on (s_t, a_t, s_t+1), 0 or 1             transitions, judge
    rF_t = sum_j w_j O_tj                              Foundational      foundational
    rB_t = sum_j w_j [j's first hit, w_j > 0]          Breakthrough      breakthrough
    r_t  = (1 - lambda) rF_t + lambda rB_t + [t is last] Y               rollout_credit
    G_t  = r_t + gamma G_t+1                                             returns
    A_t  = z(Y over the task's rollouts) + z(G over its steps with t's context)
         = A_E + A_S                                                     with_advantages
    L    = mean over action tokens of -min(rho A, clip(rho) A) + c_kl KL - c_ent entropy
                                                                         build_targets, token_loss

Y in {0, 1} is the outcome, z is a z-score, and rho = pi(token) / pi_old(token). A step's context is
a few facts of s_t, and the set of positive operators that have hit before it.

Differences from the paper (docs/trca.md has the full list):
  - The operators are ours, on the paper's themes: the authors' code does not include theirs.
  - The tags of <search> and <answer> count as action tokens, so that when to answer is trained too.
  - A group in which no step has an advantage adds no KL or entropy, but counts in the mean.
  - An episode that crashes the environment gets no higher return than the others of its group.
  - If an environment has no pass or fail, Y is the return, scaled to 0..1 within its group.
  - --step-scale, which is off by default, leaves the division out of A_S.
  - Small models get an SFT warm start on a poor demonstrator, so they can act but rarely succeed.

    python trca.py --env webshop                   # SmolLM2-135M on a CPU, Qwen on a GPU
    python trca.py --env webshop --model tiny      # a few minutes, offline
    python trca.py --env webshop --advantage grpo  # the GRPO baseline, from the same start
    cleanagent rubric --env webshop                # does the rubric prefer the expert's actions?

Read down to the end of `train` to know the method. The section "The equations" needs only torch
and numpy, so it can be pasted into any training loop.

Shapes: N trained tokens in a micro-batch, n in a chunk, d hidden size, V vocabulary size.
"""

import math
import re
import runpy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from pprint import pformat
from statistics import fmean
from typing import Any, Literal

import common  # noqa: F401  Before torch, so that its idle threads sleep and do not spin.

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import Chat, Environments, Episode, Message, Move, Sample, Step, Turn, UserError
from common import draw_batch, evaluation_metrics, group_metrics, outcomes, plain_errors, probe
from common import result_of, score, stable_seed, succeeded, usable_groups, with_retries
from common.model import Agent, Output, gather, load_agent, share, sum_metrics
from common.run import About, Checkpoints, Count, Fraction, Mark, Positive, Run, RunArgs
from common.run import check_loss, episode_trial, parse_args, warm_start


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """The paper's settings. PRESETS, at the end, scales them down to a machine."""

    # TRCA
    advantage: Literal["trca", "gigpo", "grpo"] = "trca"  # A_S: from rubrics, from Y alone, or none
    rubric_lambda: Fraction = 0.8  # lambda: 0 is Foundational alone, and 1 Breakthrough alone
    step_scale: float = 0.0  # above 0, A_S = this times (G - mean G); 0 takes the paper's z-score
    graded: bool = False  # for a baseline: Y is the score, with any partial credit
    gamma: Fraction = 0.95  # discount per step
    rubrics: str | None = None  # a Python file with your own operators: see docs/trca.md
    train_on: Literal["action", "reply"] = "action"  # an action's tokens, or its whole reply
    history_turns: int = 0  # a prompt shows only this many earlier steps; 0 shows the whole chat

    # GRPO
    updates: int = 300  # iterations of rollout and training
    tasks_per_update: Count = 32  # groups per iteration
    group_size: Count = 8  # rollouts per task
    minibatches: Count = 8  # optimizer steps per iteration, at most
    episodes_at_once: int = 0  # parallel episodes in evaluation; 0 takes as many as in training
    clip: Positive = 0.2  # rho is clipped from below at 1 - clip
    clip_high: Positive = 0.28  # and from above at 1 + clip_high
    kl_coef: float = 0.012  # c_kl, for the KL to the starting policy; 0 skips that model
    entropy_coef: float = 0.001  # c_ent, for the entropy bonus
    lr: float = 8e-7  # AdamW learning rate
    weight_decay: float = 0.01  # AdamW weight decay
    max_grad_norm: Positive = 1.0  # gradient clipping threshold

    # Other defaults for flags that all scripts have, which --help describes
    model: str = "Qwen/Qwen2.5-7B-Instruct"
    warm_skill: Fraction = 0.2


# ---- The equations: plain numbers and tensors ----------------------------------------------------

Columns = dict[str, Tensor]  # by name: a loss's inputs, one value per token, or its terms
Hits = Sequence[list[str]]  # for each step of a rollout, the names of the operators with O_tj = 1
Weights = dict[str, float]  # w_j, by the operator's name


def foundational(hits: Hits, weights: Weights) -> np.ndarray:
    """rF_t for each step: how good is it in itself? Every hit counts, every time."""
    return np.array([math.fsum(weights[name] for name in step) for step in hits])


def coverage(hits: Hits, weights: Weights) -> list[frozenset[str]]:
    """C_0 .. C_T: the Evidence and Execution operators that have hit so far. C_0 is empty."""
    covered = [frozenset[str]()]
    for step in hits:
        covered.append(covered[-1] | {name for name in step if weights[name] > 0})
    return covered


def breakthrough(hits: Hits, weights: Weights) -> np.ndarray:
    """rB_t is the growth of the coverage's total weight, so an operator pays once per episode."""
    return np.diff([math.fsum(weights[name] for name in c) for c in coverage(hits, weights)])


def returns(rewards: np.ndarray, outcome: float, gamma: float) -> list[float]:
    """G_t, with Y added to the last reward. [0.2, 0] and Y = 1 give [0.2 + gamma, 1]."""
    discounted = []
    future = float(outcome)
    for reward in reversed(rewards):
        discounted.append(reward + future)
        future = gamma * discounted[-1]
    return discounted[::-1]


def group_advantages(rewards: Sequence[float]) -> np.ndarray:
    """A_i = (R_i - mean R) / std R over one task's rollouts. [1, 0, 0, 1] gives [1, -1, -1, 1]."""
    centered = np.asarray(rewards, dtype=np.float64) - np.mean(rewards, dtype=np.float64)
    if centered.std() < 1e-8:  # all rewards are equal
        return np.zeros_like(centered)
    return centered / centered.std()


def step_advantages(
    values: Sequence[float], keys: Sequence[Hashable], scale: float = 0.0
) -> np.ndarray:
    """A_S: each value's z-score among those with the same key. One that is alone gets 0.

    A z-score makes a penalty of 0.04 as large as a real gain, so a weak policy stops trying what
    often fails. With a `scale`, A_S is scale * (value - mean), which keeps their sizes apart.
    """
    members = defaultdict(list)
    for i, key in enumerate(keys):
        members[key].append(i)
    advantages = np.zeros(len(values))
    for peers in members.values():
        own = [values[i] for i in peers]
        advantages[peers] = group_advantages(own)
        if scale:  # This undoes the division, and still gives exactly 0 for equal values.
            advantages[peers] *= scale * np.std(own)
    return advantages


@dataclass(frozen=True)
class Credit:
    """The method's numbers for one step."""

    hits: list[str]  # the operators with O_tj = 1
    foundational: float  # rF
    breakthrough: float  # rB
    discounted: float  # G
    context: Hashable  # a task's steps with the same context are compared
    episode_advantage: float = 0.0  # A_E
    step_advantage: float = 0.0  # A_S

    @property
    def advantage(self) -> float:
        return self.episode_advantage + self.step_advantage


def rollout_credit(
    hits: Hits, states: Sequence[Hashable], outcome: float, weights: Weights, args: "Args"
) -> list[Credit]:
    """Each step's rewards, return and context. `states` has what is compared of each s_t."""
    r_f, r_b = foundational(hits, weights), breakthrough(hits, weights)
    if args.advantage == "trca":
        rewards = (1 - args.rubric_lambda) * r_f + args.rubric_lambda * r_b
        # Group steps by state and by coverage: one with less coverage has more rB still to earn.
        contexts: list[Hashable] = list(zip(states, coverage(hits, weights)[:-1], strict=True))
    else:  # the baselines use only the outcome
        rewards = np.zeros(len(hits))
        contexts = list(states)
    discounted = returns(rewards, outcome, args.gamma)
    return [Credit(*row) for row in zip(hits, r_f, r_b, discounted, contexts, strict=True)]


def with_advantages(
    credits: list[list[Credit]], ys: Sequence[float], args: "Args"
) -> list[list[Credit]]:
    """Add A_E and A_S to one task's rollouts. A_S compares across rollouts and turns."""
    steps = [step for rollout in credits for step in rollout]
    a_e = group_advantages(ys)
    scale = getattr(args, "step_scale", 0.0)  # another trainer's `args` need not have it
    a_s = step_advantages([s.discounted for s in steps], [s.context for s in steps], scale)
    if args.advantage == "grpo":
        a_s = np.zeros_like(a_s)
    each_a_s = iter(a_s)  # in the order of `steps`
    return [
        [replace(step, episode_advantage=a_e[i], step_advantage=next(each_a_s)) for step in rollout]
        for i, rollout in enumerate(credits)
    ]


def token_loss(
    logp: Tensor, entropy: Tensor, token: Columns, args: "Args"
) -> tuple[Tensor, Columns]:
    """L and its terms. Inputs are [n] each, and `token_columns` builds `token` from the Targets.

    This runs compiled, chunk by chunk. So write each term as (weight * value).sum(), never as a
    .mean(), and use torch.where instead of an `if` on a tensor.
    """
    # Clamping at 20 keeps exp finite: infinity times a zero advantage would be NaN.
    rho = (logp - token["old_logp"]).clamp(max=20).exp()
    clipped = rho.clamp(1 - args.clip, 1 + args.clip_high)
    surrogate = torch.minimum(rho * token["advantage"], clipped * token["advantage"])
    log_ratio = (token["ref_logp"] - logp).clamp(max=20)
    # This is the k3 estimate of KL(pi || pi_ref). The cap keeps one outlier from dominating.
    kl = (log_ratio.exp() - log_ratio - 1).clamp(max=10)
    terms = {
        "policy_loss": -(token["weight"] * surrogate).sum(),
        "kl": (token["weight"] * kl).sum(),
        "entropy": (token["weight"] * entropy).sum(),
    }
    loss = terms["policy_loss"] + args.kl_coef * terms["kl"] - args.entropy_coef * terms["entropy"]
    return loss, terms


def turn_advantages(
    hits: Sequence[Hits],
    contexts: Sequence[Sequence[Hashable]],  # for each s_t, a text or a number that describes it
    rewards: Sequence[float],  # each rollout's final reward
    weights: Weights,
    args: "Args",
) -> list[list[float]]:
    """For another trainer, in one call: A_t for one task, by rollout and turn."""
    if any(isinstance(state, Tensor) for states in contexts for state in states):
        raise TypeError("equal tensors are not equal keys: give contexts as texts or numbers")
    ys = [float(reward) for reward in rewards]
    if not set(ys) <= {0, 1}:  # with no pass or fail, Y is scaled to 0..1 within the group
        ys = [(y - min(ys)) / (max(ys) - min(ys) or 1) for y in ys]
    rollouts = zip(hits, contexts, ys, strict=True)
    credits = [rollout_credit(own, states, y, weights, args) for own, states, y in rollouts]
    return [[float(step.advantage) for step in own] for own in with_advantages(credits, ys, args)]


# ---- The method ----------------------------------------------------------------------------------


@dataclass(frozen=True)
class Facts:
    """A state s_t, as an observer sees it: `facts.page`, `facts.observation` and so on."""

    given: dict[str, Any]  # `given[name]` returns a fact that is None, where `.name` raises

    def __getattr__(self, name: str) -> Any:
        given = vars(self).get("given", {})
        if name not in given:
            raise AttributeError(f"there is no fact {name!r}, only {', '.join(given)}")
        if given[name] is None:
            raise LookupError(f"this step does not show {name}")  # see `verdict`
        return given[name]


@dataclass(frozen=True, kw_only=True)
class Transition:
    """An operator's input. It has no reward, no outcome and no later step."""

    task: Facts  # the first state, which describes the task
    earlier: tuple["Transition", ...]
    before: Facts  # s_t
    action: str | None  # a_t, in canonical form; None if the reply had no action
    accepted: bool  # by the environment
    after: Facts  # s_t+1


Operator = Callable[[Transition], Any]  # it "hits" if the result is truthy


@dataclass(frozen=True, kw_only=True)
class Rubric:
    """An environment's operators, such as {"opens_item": lambda t: t.after.page == "item"}."""

    evidence: dict[str, Operator]
    execution: dict[str, Operator]
    invalidity: dict[str, Operator]
    context: Sequence[str]  # steps are compared if these facts are equal
    budget: float = 1.0  # b, which the operators of each kind share
    facts: Sequence[str] = ()  # the names of all facts: a step that lacks one gets None for it

    def operators(self) -> dict[str, Operator]:
        return self.evidence | self.execution | self.invalidity

    def weights(self) -> Weights:
        weights: Weights = {}
        for operators, sign in [(self.evidence, 1), (self.execution, 1), (self.invalidity, -1)]:
            weights |= {name: sign * self.budget / len(operators) for name in operators}
        return weights


def observe(step: Step, names: Sequence[str] = ()) -> Facts:
    """A step's facts, with None for those of `names` that it lacks.

    The last observation may announce the outcome, so it is None too, and no operator hits on it.
    """
    text = None if step.done else "\n".join(message["content"] for message in step.messages)
    return Facts(dict.fromkeys(names) | step.facts | {"observation": text})


def transitions(episode: Episode, facts: Sequence[str] = ()) -> list[Transition]:
    task = observe(episode.start, facts)
    steps: list[Transition] = []
    for turn in episode.turns:
        transition = Transition(
            task=task,
            earlier=tuple(steps),
            before=steps[-1].after if steps else task,
            action=turn.action.key if turn.action else None,
            accepted=turn.step.valid and turn.action is not None,
            after=observe(turn.step, facts),
        )
        steps.append(transition)
    return steps


def verdict(operator: Operator, t: Transition) -> Any:
    """Reading a fact that is None, or a missing key or index, makes the whole operator give 0."""
    try:
        return operator(t) or 0
    except LookupError:
        return 0


def judge(rubric: Rubric, t: Transition) -> list[str]:
    """The names of the operators that hit: those with O_tj = 1."""
    return [name for name, operator in rubric.operators().items() if verdict(operator, t)]


def episode_credit(episode: Episode, outcome: float, rubric: Rubric, args: Args) -> list[Credit]:
    """Judge each step of an episode, and compute its rewards, return and context."""
    steps = transitions(episode, rubric.facts)
    hits = [judge(rubric, t) for t in steps]
    if args.advantage == "trca":  # pformat makes one text of any facts, also of dicts and lists
        states = [pformat([t.before.given.get(name) for name in rubric.context]) for t in steps]
    else:  # the GiGPO baseline groups steps by their observation
        states = [t.before.observation for t in steps]
    return rollout_credit(hits, states, outcome, rubric.weights(), args)


def assign_credit(group: list[Episode], rubric: Rubric, args: Args) -> list[list[Credit]]:
    """The credit of one task's steps, by episode and turn."""
    ys = [*map(score, group)] if args.graded else outcomes(group)  # by default, Y is 1 or 0
    credits = [episode_credit(e, y, rubric, args) for e, y in zip(group, ys, strict=True)]
    # An episode that crashes the environment escapes later penalties. So that this does not pay,
    # its returns are capped at the lowest of the other episodes.
    crashed = [i for i, episode in enumerate(group) if episode.end == "error"]
    proper = [steps for i, steps in enumerate(credits) if i not in crashed]
    cap = min((step.discounted for step in chain(*proper)), default=math.inf)
    for i in crashed:
        credits[i] = [replace(step, discounted=min(step.discounted, cap)) for step in credits[i]]
    return with_advantages(credits, ys, args)


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """One training example: the loss covers `ids`, conditioned on `prompt_ids`."""

    weight: float = 1.0  # per token. It includes every normalizer, so the loss is a plain sum
    advantage: float
    old_logprobs: Sequence[float]  # log pi_old, from the sampler


def trained_span(turn: Turn, chat: Chat, train_on: str) -> tuple[int, int]:
    """By default the action, as the environment delimits it. Other text then gets no loss."""
    if train_on == "reply":
        return 0, len(turn.reply.ids)
    if turn.action is None or turn.action.span[0] == turn.action.span[1]:
        return 0, 0
    return chat.token_span(turn.reply.ids, turn.action.span)


def build_targets(steps: list[tuple[Turn, Credit]], chat: Chat, train_on: str) -> list[Target]:
    """Give each step's action tokens its advantage, and a weight for training on these alone."""
    spans = [trained_span(turn, chat, train_on) for turn, _ in steps]
    tokens = sum(stop - start for start, stop in spans)
    return [
        Target(
            prompt_ids=turn.prompt_ids + turn.reply.ids[:start],
            ids=turn.reply.ids[start:stop],
            weight=1 / tokens,
            advantage=credit.advantage,
            old_logprobs=turn.reply.logprobs[start:stop],
        )
        for (turn, credit), (start, stop) in zip(steps, spans, strict=True)
        if stop > start
    ]


def minibatch_targets(groups: list[list[Target]]) -> list[Target]:
    """Reweight by 1 / (tokens of all groups), and then skip the groups that have no advantage.

    They would add only KL and entropy, and Adam rescales even a tiny gradient to a full step.
    """
    tokens = sum(len(target.ids) for group in groups for target in group)
    kept = [group for group in groups if any(target.advantage for target in group)]
    return [replace(target, weight=1 / tokens) for group in kept for target in group]


def train(
    agent: Agent, envs: Environments, saver: Checkpoints, run: Run, args: Args, rubric: Rubric
) -> None:
    """The training loop."""
    weights = agent.policy.weights().values()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    for update in saver.updates(args.updates, optimizer):  # restores and saves checkpoints
        # 1. Sample a group of rollouts of each task with the current policy.
        agent.sampler.sync(agent.policy)
        episodes = rollout(agent, envs, args, new_batch(envs, update, args))
        groups = usable_groups(episodes)  # one for each task
        run.lap("rollout")

        # 2. Judge every transition, and compute its reward, return and advantage.
        credits = [assign_credit(group, rubric, args) for group in groups]

        # 3. Attach each step's advantage to its action tokens.
        by_group = []
        for group, group_credits in zip(groups, credits, strict=True):
            turns = [turn for episode in group for turn in episode.turns]
            credited = list(zip(turns, chain(*group_credits), strict=True))
            by_group.append(build_targets(credited, agent.chat, args.train_on))

        # 4. Take one optimizer step on L for each minibatch of groups.
        steps = []  # the metrics of each optimizer step
        for i in range(args.minibatches):
            if targets := minibatch_targets(by_group[i :: args.minibatches]):
                step = accumulate(targets, agent, args)  # runs pi and pi_ref; backpropagates L
                step["grad_norm"] = agent.policy.step(optimizer, max_norm=args.max_grad_norm)
                steps.append(step)

        metrics = group_metrics(episodes) | {"policy_tokens": 0}  # 0 if no step was taken
        metrics |= update_metrics(steps) | credit_metrics(groups, credits, rubric)
        run.log(update, metrics, episodes)
        advise(run, metrics, args)  # only prints warnings
        show_credit(run, update, groups, credits, agent.chat, args)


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
            prompt = next_prompt(episode, agent.chat, args.history_turns)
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


def next_prompt(episode: Episode, chat: Chat, turns: int) -> list[int]:
    """The opening, the last `turns` observations with their actions, and the new observation.

    Thoughts are left out. With `turns` 0, it is the whole chat, extended in place.
    """

    def text(messages: list[Message]) -> str:
        return "\n".join(message["content"] for message in messages)

    if not (turns and episode.turns):
        return chat.prompt(episode.history(), episode.unseen)
    lines = []
    for number, turn in [*enumerate(episode.turns, 1)][-turns:]:
        if number > 1:  # the first observation is in the opening
            lines.append(f"Observation {number}: {text(turn.shown)}")
        action = turn.text[slice(*turn.action.span)] if turn.action else "none"
        lines.append(f"Your action {number} was: {action}")
    lines.append(f"Observation {len(episode.turns) + 1}: {text(episode.unseen)}")
    recent = {"role": "user", "content": "\n".join(lines)}
    return chat.prompt([], [*episode.start.messages, recent])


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
    ids = torch.tensor([i for target in targets for i in target.ids], dtype=torch.long)
    columns = {
        "weight": [target.weight for target in targets for _ in target.ids],
        "advantage": [target.advantage for target in targets for _ in target.ids],
        "old_logp": [logp for target in targets for logp in target.old_logprobs],
        "ref_logp": [0.0] * len(ids),
        "temperature": [temperature] * len(ids),  # tokens are scored as they were sampled
    }
    floats = {name: torch.tensor(column, dtype=torch.float32) for name, column in columns.items()}
    return {name: column.to(device) for name, column in ({"id": ids} | floats).items()}


def accumulate(targets: list[Target], agent: Agent, args: Args) -> dict[str, float]:
    """Add the gradient of L to the policy's, over micro-batches, and return the metrics."""
    rows = []
    for batch in agent.policy.batches(targets, max_tokens=args.micro_batch_tokens):
        token = token_columns(batch, args.temperature, agent.policy.device)
        if agent.reference and batch:
            token["ref_logp"] = logprobs(agent.reference(batch), token)
        logp, terms = fused_backward(partial(token_loss, args=args), agent.policy(batch), token)
        gap = (logp - token["old_logp"]).abs()  # between the trainer and the sampler
        terms |= {"logprob_gap": float(gap.sum()), "policy_tokens": len(gap)}
        rows.append(terms | {"weight": float(token["weight"].sum())})
    metrics = sum_metrics(rows)  # over micro-batches and ranks
    weight = metrics.pop("weight", 0) or 1  # under 1 if groups were skipped
    metrics["kl"] /= weight
    metrics["entropy"] /= weight
    metrics["logprob_gap"] /= max(1, metrics["policy_tokens"])
    if not agent.reference:
        del metrics["kl"]
    return metrics


# ---- Appendix: what the rubrics share ------------------------------------------------------------

# A policy learns any detour that its rubric pays for. So most of our operators hit only `once`, and
# only on what the direct way also does: a detour then delays the reward, and cannot add to it.
# `cleanagent rubric` measures that. Each environment's page in docs/ lists its facts.


def rises(measure: Callable[[Transition], Any]) -> Operator:
    """Make an operator that hits if the measure is above 0 and higher than at all earlier steps.

    Each rise pays, so several small steps earn more than one large one. `once` has no such flaw.
    """

    def operator(t: Transition) -> bool:
        now = verdict(measure, t)
        return now > 0 and all(now > verdict(measure, earlier) for earlier in reversed(t.earlier))

    return operator


def once(test: Operator) -> Operator:
    """Make an operator that hits only at the first step that passes the test."""
    return rises(lambda t: bool(test(t)))


# A malformed reply has no action to train. Its penalty acts through the returns of earlier steps.
# A reply with no call is also how a tool-using agent ends its episode, and that has no observation.
INVALID: dict[str, Operator] = {
    "malformed": lambda t: t.action is None and t.after.observation is not None,
    "refused": lambda t: t.action is not None and not t.accepted,
    "repeated": lambda t: t.action is not None and t.earlier and t.earlier[-1].action == t.action,
}


def circles(t: Transition) -> bool:
    """The same action has led to the same state before."""
    return t.accepted and any((e.action, e.after) == (t.action, t.after) for e in t.earlier)


def first_search(t: Transition) -> bool:
    return bool(t.after.query) and not any(e.after.given["query"] for e in t.earlier)


FILLER = set("a an and by did does for in is it me of on or the to was what which who with".split())


@lru_cache(maxsize=4096)
def words(text: str) -> frozenset[str]:
    """The text's words, without filler words and plural endings."""
    found = re.findall(r"\w\w+", text.lower())
    return frozenset(word.removesuffix("s") for word in found if word not in FILLER)


def share_of(terms: frozenset[str], text: str) -> float:
    """The share of the terms that the text has."""
    return len(terms & words(text)) / max(len(terms), 1)


def mentions(text: str, phrase: str) -> bool:
    """Whether `text` has `phrase` as whole words, in any case."""
    pattern = rf"(?<![\w-]){re.escape(phrase.lower())}(?![\w-])"
    return bool(phrase and re.search(pattern, text.lower()))


# ---- Appendix: WebShop's rubric ------------------------------------------------------------------

# A built-in request is "Find a wool hat, color red, under $30". One of the benchmark's is "Find me
# ... with color: red, and size: 9, and price lower than 30.00 dollars", or a person's free text.
KIND = re.compile(r"^Find a (\w+ \w+),")
WISH = re.compile(r"(?:\w: |, (?:color|size) )(.+?)(?=, (?:and|size|under) |$)")
CAP = re.compile(r"(?:under \$|and price lower than )([\d.]*\d).*")


def title_words(t: Transition) -> frozenset[str]:
    """What a title must say. Real titles often omit all that was asked for, so they need none."""
    return words(" ".join(KIND.findall(t.task.instruction)))


def terms_named(t: Transition) -> float:
    """The query's share of the words that single out the product. Options are the rarest."""
    options = words(" ".join(WISH.findall(t.task.instruction)))
    terms = title_words(t) or options or words(CAP.sub("", t.task.instruction))
    return share_of(terms, t.after.query)


def related(t: Transition, title: str) -> bool:
    return title_words(t) <= words(title) and bool(words(title) & words(t.task.instruction))


def affordable(t: Transition, price: str) -> bool:
    cap = CAP.search(t.task.instruction)
    return not cap or float(price.split()[0].lstrip("$")) <= float(cap[1])


def wishes(t: Transition, item: Facts) -> set[str]:
    """The option values to choose. In free text, they are those of the item that it mentions."""
    if stated := WISH.findall(t.task.instruction.lower()):
        return set(stated)
    asks = partial(mentions, t.task.instruction)
    return {max(filter(asks, own), key=len, default="") for own in item.options.values()} - {""}


def offered(t: Transition, item: Facts) -> set[str]:
    return wishes(t, item).intersection(chain(*item.options.values()))


def suits(t: Transition, item: Facts) -> bool:
    """As far as its page shows, this is the product that was asked for."""
    if offered(t, item) != wishes(t, item) or not affordable(t, item.price):
        return False
    return related(t, item.title) or (bool(wishes(t, item)) and not title_words(t))


def chosen(t: Transition) -> set[str]:
    return set(t.after.chosen.values())


def ready(t: Transition) -> bool:
    return suits(t, t.after) and wishes(t, t.after) <= chosen(t)


def leaves_misfit(t: Transition) -> bool:
    return t.after.page in ("start", "results") and not suits(t, t.before)


# A suitable item hits every operator that another item can, so a look at another earns nothing.
# Only the first query is paid for its words, so a vague search cannot be made up for by a second.
WEBSHOP = Rubric(
    evidence={
        "relevant_result": once(lambda t: any(related(t, title) for title, _ in t.after.listed)),
        "targeted_results": lambda t: first_search(t) and t.after.listed and terms_named(t) >= 0.5,
        "relevant_item": once(lambda t: suits(t, t.after) or related(t, t.after.title)),
        "option_offered": once(lambda t: suits(t, t.after) or offered(t, t.after)),
        "suitable_item": once(lambda t: suits(t, t.after)),
    },
    execution={
        "full_search": lambda t: first_search(t) and terms_named(t) == 1,
        "misfit_avoided": once(lambda t: leaves_misfit(t) or suits(t, t.after)),
        "option_chosen": once(lambda t: ready(t) or wishes(t, t.after) & chosen(t)),
        "all_chosen": once(ready),
        "ready_purchase": lambda t: t.after.page == "done" and ready(t),
    },
    invalidity=INVALID | {
        "circles": circles,
        "hasty_purchase": lambda t: t.after.page == "done" and not ready(t),
    },
    context=["page", "product", "chosen"],
)  # fmt: skip


# ---- Appendix: ALFWorld's rubric -----------------------------------------------------------------

# The task names a target, how many of it, a treatment, the appliance for that, and a destination.


def is_a(name: str, kind: str) -> bool:
    return name.partition(" ")[0] == kind  # "mug 2" is a "mug"


def targets_seen(t: Transition, facts: Facts) -> int:
    return min(t.task.count, sum(is_a(thing, t.task.target) for thing in facts.seen))


def prepared(t: Transition, thing: str) -> bool:
    needed = t.task.given["treatment"]
    return is_a(thing, t.task.target) and needed in (None, *t.after.treated.get(thing, []))


def placed(t: Transition) -> int:
    places = [place for thing, place in t.after.placed.items() if prepared(t, thing)]
    return sum(is_a(place, t.task.destination) for place in places)


def carried(t: Transition) -> int:
    """1 while it holds a first target, 2 for a second, else 0. So `rises` can hit twice."""
    return is_a(t.after.holding, t.task.target) * (1 + placed(t))


def all_seen(t: Transition, facts: Facts) -> bool:
    """The search is over: the targets have been seen, and the lamp if one is needed."""
    no_lamp = "lamp" in t.task.destination and not any("lamp" in x for x in facts.seen)
    return targets_seen(t, facts) == t.task.count and not no_lamp


def explores(t: Transition) -> bool:
    return not all_seen(t, t.before) and len(t.after.searched) > len(t.before.searched)


def here(t: Transition) -> list[str]:
    return [thing for thing, place in t.after.seen.items() if place == t.after.location]


def at_hand(t: Transition) -> int:
    """Like `carried`, for a target that lies here and can be taken now."""
    if t.after.given["holding"]:
        return 0
    free = any(is_a(thing, t.task.target) and thing not in t.after.placed for thing in here(t))
    return free * min(1 + placed(t), t.task.count)


def arrived(t: Transition) -> bool:
    return any(is_a(name, t.task.destination) for name in (t.after.location, *here(t)))


def brought(t: Transition) -> int:
    return arrived(t) * prepared(t, t.after.holding) * carried(t)


def at_appliance(t: Transition) -> int:
    return is_a(t.after.location, t.task.appliance) * carried(t)


def does(t: Transition, *verbs: str) -> bool:
    return t.accepted and str(t.action).startswith(verbs)


def idles(t: Transition) -> bool:
    """The step only looks around, or returns to a place where there is nothing to do."""
    if does(t, "go") and t.after.location in t.before.searched:
        return not any(verdict(errand, t) for errand in (at_hand, at_appliance, brought))
    return does(t, "look", "examine", "inventory", "help", "close")


# `rises` counts targets here, so it pays twice only if the task has two.
ALFWORLD = Rubric(
    evidence={
        "new_place": explores,
        "target_seen": rises(lambda t: targets_seen(t, t.after)),
        "target_at_hand": rises(at_hand),
        "all_seen": once(lambda t: all_seen(t, t.after)),
        "destination_open": rises(lambda t: brought(t) * (not t.after.closed)),
    },
    execution={
        "target_taken": rises(carried),
        "to_appliance": rises(at_appliance),
        "treated": rises(lambda t: does(t, t.task.treatment) * carried(t)),
        "to_destination": rises(brought),
        "delivered": rises(lambda t: placed(t) or (t.after.lamp and arrived(t) * carried(t))),
    },
    invalidity=INVALID | {
        "no_effect": idles,
        "wrong_object": lambda t: does(t, "take") and not carried(t),
    },
    context=["searched", "closed", "holding", "treated", "placed", "lamp"],
)  # fmt: skip

# ---- Appendix: search QA's rubric ----------------------------------------------------------------

# It reads the question's words. The answer is not among the facts: a `claim` is the agent's own.
# Words cannot tell a needed second search from a detour, so one is paid only in multi-hop sets.
NUMBER = re.compile(r"\d|\b(?:one|two|three|four|five|six|seven|eight|nine|ten)\b", re.IGNORECASE)


def multi_hop(t: Transition) -> bool:
    return bool(t.task.given.get("multi_hop"))


def retrieved(steps: Sequence[Transition]) -> list[tuple[str, str]]:
    return [passage for step in steps for passage in step.after.passages]  # (title, text)


def text_of(passages: Sequence[tuple[str, str]]) -> str:
    return "\n".join(map(" ".join, passages))


def fresh(t: Transition) -> list[tuple[str, str]]:
    return [passage for passage in t.after.passages if passage not in retrieved(t.earlier)]


def asks_it_all(t: Transition) -> bool:
    return share_of(words(t.task.question), t.after.query) > 0.75


def aimed(t: Transition) -> bool:
    """The query asks the whole question or, if that has several hops, a part of it."""
    if multi_hop(t):
        return not asks_it_all(t) and len(words(t.after.query) & words(t.task.question)) >= 2
    return asks_it_all(t)


def searched(steps: Sequence[Transition]) -> frozenset[str]:
    """The words of the queries, except of those that paste the question and so settle no hop."""
    hops = [step for step in steps if step.after.given["query"] and not asks_it_all(step)]
    return words(" ".join(step.after.query for step in hops))


def leads(t: Transition) -> frozenset[str]:
    """The query's new words that come from earlier passages, and not from the question."""
    new = words(t.after.query) - searched(t.earlier) - words(t.task.question)
    return new & words(text_of(retrieved(t.earlier))) if multi_hop(t) else frozenset()


def next_hop(t: Transition) -> bool:
    """A lead, joined with a part of the question that is still open, finds a new passage."""
    still_open = words(t.task.question) - searched(t.earlier)
    return bool(leads(t) and words(t.after.query) & still_open and fresh(t))


def is_due(t: Transition) -> bool:
    """It follows a lead, or no earlier search was aimed. Others cost, or stalling would pay."""
    return bool(leads(t)) or not any(verdict(aimed, step) for step in t.earlier)


def grounded(t: Transition, passages: Sequence[tuple[str, str]]) -> bool:
    return bool(words(t.after.claim)) and mentions(text_of(passages), t.after.claim)


def read_off(t: Transition, passages: Sequence[tuple[str, str]]) -> bool:
    """The claim is in the passages, is not just their topic, and does not skip the later hops."""
    topics = [words(title) for step in t.earlier for title, _ in step.after.passages[:1]]
    if words(t.after.claim) <= words(t.task.question) or words(t.after.claim) in topics:
        return False
    return grounded(t, passages) and (not multi_hop(t) or any(verdict(leads, e) for e in t.earlier))


def of_asked_kind(t: Transition) -> bool:
    """A number for "when" or "how many", and none for "who" or "where"."""
    if re.search(r"^when|how m(?:any|uch)|wh(?:at|ich) year", t.task.question.lower()):
        return bool(NUMBER.search(t.after.claim))
    return not (re.match("who|where", t.task.question.lower()) and re.search(r"\d", t.after.claim))


first_aimed = once(aimed)
SEARCHQA = Rubric(
    evidence={
        "new_passage": once(lambda t: words(t.after.query) & words(t.task.question) and fresh(t)),
        "named_entity": lambda t: first_aimed(t)
        and any(mentions(t.task.question, title) for title, _ in t.after.passages),
        "on_topic": lambda t: first_aimed(t)
        and share_of(words(t.after.query), text_of(t.after.passages[:1])) >= 0.5,
        "bridge_entity": once(leads),
        "next_hop": next_hop,
    },
    execution={
        "aimed_search": first_aimed,
        "aimed_at_once": lambda t: first_search(t) and aimed(t),
        "grounded_claim": lambda t: read_off(t, retrieved(t.earlier)),
        "claim_from_last_find": lambda t: read_off(t, t.before.passages),
        "claim_of_asked_kind": lambda t: read_off(t, retrieved(t.earlier)) and of_asked_kind(t),
    },
    invalidity=INVALID | {
        "idle_search": lambda t: t.after.query and not (fresh(t) and is_due(t)),
        "unfounded_claim": lambda t: words(t.after.claim) not in (words("yes"), words("no"))
        and not grounded(t, retrieved(t.earlier)),
    },
    context=["passages"],
)  # fmt: skip

# ---- Appendix: the rubric for any other environment ----------------------------------------------

# Both positive operators can hit at every step, so the budget is small. At the default lambda, an
# extra step earns 0.04, and costs a successful episode 0.05 in discount.
GENERIC = Rubric(
    evidence={
        "new_observation": lambda t: t.accepted
        and all(e.before.observation != t.after.observation for e in (*t.earlier, t)),
    },
    execution={"accepted": lambda t: t.accepted and not circles(t)},
    invalidity={"invalid_or_repeated": lambda t: any(test(t) for test in INVALID.values())},
    context=["observation"],
    budget=0.1,
)  # fmt: skip
RUBRICS = {"webshop": WEBSHOP, "alfworld": ALFWORLD, "searchqa": SEARCHQA}


# ---- Appendix: --rubrics, a file with your own operators -----------------------------------------


def read_rubric(path: str) -> Rubric:
    """Run a file that sets EVIDENCE, EXECUTION and INVALIDITY, and maybe CONTEXT and BUDGET."""

    def guarded(name: str, operator: Operator, t: Transition) -> bool:
        try:
            return bool(verdict(operator, t))
        except Exception as error:
            raise UserError(f"--rubrics {path}: operator {name} failed: {error!r}") from error

    def operators(kind: str) -> dict[str, Operator]:
        own = given.get(kind)
        if not isinstance(own, dict) or not all(type(k) is str and callable(own[k]) for k in own):
            raise ValueError(f"{kind} must be a dict of names and functions")
        return {name: partial(guarded, name, operator) for name, operator in own.items()}

    try:
        given = runpy.run_path(path)
        rubric = Rubric(
            evidence=operators("EVIDENCE"),
            execution=operators("EXECUTION"),
            invalidity=operators("INVALIDITY"),
            context=given.get("CONTEXT", ["observation"]),
            budget=float(given.get("BUDGET", 1)),
        )
        names = [*rubric.evidence, *rubric.execution, *rubric.invalidity]
        if not names or len(set(names)) < len(names):
            raise ValueError("it needs operators, each with a name of its own")
        if not isinstance(rubric.context, list | tuple) or not 0 < rubric.budget < math.inf:
            raise ValueError("CONTEXT must be a list of facts' names, and BUDGET above 0")
    except Exception as error:
        raise UserError(f"cannot load --rubrics {path}: {type(error).__name__}: {error}") from error
    return rubric


def choose_rubric(envs: Environments, args: Args) -> tuple[Rubric, list[Episode]]:
    """Return the rubric and, for a user's file, the episodes that tried it before a model loads."""
    if not args.rubrics:
        if args.env not in RUBRICS and args.advantage == "trca":
            print(f"{args.env} gets the generic rubric, which knows no task. Try --rubrics FILE.")
        return RUBRICS.get(args.env, GENERIC), []
    rubric = read_rubric(args.rubrics)
    tasks = (envs.splits["train"] or envs.tasks(args.eval_split))[:4]
    trials = [episode for episode in probe(envs, tasks, args.max_turns) if episode.turns]
    steps = [step for e in trials for step in (e.start, *(turn.step for turn in e.turns))]
    facts = sorted({"observation", *(name for step in steps for name in step.facts)})
    if trials and (unknown := [name for name in rubric.context if name not in facts]):
        raise UserError(f"--rubrics: CONTEXT has {unknown}, and the facts {facts}")
    rubric = replace(rubric, facts=facts)
    check_keys(args.rubrics, rubric, trials, only_typos=True)
    return rubric, trials


class Watched(dict[Any, Any]):
    """A dict among the facts that notes each key that it is asked for and lacks."""

    missed: dict[Any, set[str]]  # with the keys of the dicts that lacked it

    def __missing__(self, key: Any) -> Any:
        self.missed.setdefault(key, set()).update(map(str, self))
        raise KeyError(key)


def check_keys(path: str, rubric: Rubric, episodes: list[Episode], only_typos: bool) -> None:
    """Refuse a key that the file spells out and no fact has: its operator would never hit.

    A few episodes may lack a key that is right, so `only_typos` refuses only a near miss.
    """
    known: set[str] = set()
    missed: dict[Any, set[str]] = {}

    def watched(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(watched, value))
        if type(value) is not dict:
            return value
        known.update(map(str, value))
        copy = Watched({key: watched(entry) for key, entry in value.items()})
        copy.missed = missed
        return copy

    for episode in episodes:
        start = replace(episode.start, facts=watched(episode.start.facts))
        steps = [replace(turn.step, facts=watched(turn.step.facts)) for turn in episode.turns]
        turns = [replace(turn, step=step) for turn, step in zip(episode.turns, steps, strict=True)]
        for t in transitions(replace(episode, start=start, turns=turns), rubric.facts):
            judge(rubric, t)
    source = Path(path).read_text("utf-8", "replace")
    for key in sorted(key for key in missed.keys() - known if isinstance(key, str)):
        near = get_close_matches(key, missed[key], cutoff=0.75)
        if (f'"{key}"' in source or f"'{key}'" in source) and (near or not only_typos):
            raise UserError(
                f"--rubrics reads the key {key!r}, which no fact of {len(episodes)} episodes has. "
                f"That dict has: {', '.join(sorted(missed[key])[:20])}. If it is rare, use .get()."
            )


# ---- Appendix: what a run logs -------------------------------------------------------------------


def update_metrics(steps: Sequence[dict[str, float]]) -> dict[str, float]:
    """Average over optimizer steps. Only the first is on-policy, so it gives `logprob_gap`."""
    if not steps:
        return {"loss": 0.0, "grad_norm": 0.0, "optimizer_steps": 0}
    means = {name: fmean(step[name] for step in steps if name in step) for name in steps[0]}
    return means | {"logprob_gap": steps[0]["logprob_gap"], "optimizer_steps": len(steps)}


def credit_metrics(
    groups: list[list[Episode]], credits: list[list[list[Credit]]], rubric: Rubric
) -> dict[str, float]:
    """Return how many episodes fail, and how many of their steps still give a signal."""
    samples: dict[str, list[Any]] = defaultdict(list)
    for group, own in zip(groups, credits, strict=True):
        sizes = Counter(step.context for steps in own for step in steps)
        for episode, steps in zip(group, own, strict=True):
            samples["failed_rollouts"].append(not succeeded(episode))
            for step in steps:
                if not succeeded(episode):
                    samples["failed_steps_with_signal"].append(bool(step.hits))
                samples["steps_with_advantage"].append(step.advantage != 0)
                samples["step_group_size"].append(sizes[step.context])
                samples["singleton_steps"].append(sizes[step.context] == 1)
                for name in rubric.operators():
                    samples[f"hits/{name}"].append(name in step.hits)
    return {name: fmean(values) for name, values in samples.items()}


def advise(run: Run, metrics: dict[str, float], args: Args) -> None:
    if "steps_with_advantage" not in metrics:  # the environment failed before any step
        return
    if metrics["valid_action_rate"] and not metrics["steps_with_advantage"]:
        run.warn(
            "No policy gradient: no step of a batch did better or worse than its peers. That is "
            f"fine if the tasks are solved. {run.remedy()}"
        )
    elif not metrics["policy_tokens"]:
        run.warn(
            "Nothing to train on: a batch's replies held no action with an advantage, and only "
            f"--train-on reply trains the others. {run.remedy()}"
        )
    if args.advantage == "trca" and metrics["singleton_steps"] > 0.8:
        run.warn(
            "Over four fifths of a batch's steps had no peer (singleton_steps), and so no A_S. "
            "Try a larger --group-size, or fewer facts in the CONTEXT of --rubrics."
        )
    if metrics["truncated_rate"] > 0.2 and args.train_on == "action":
        run.warn("If replies run on, try --train-on reply: an action's loss never trains the stop.")


def show_credit(
    run: Run,
    update: int,
    groups: list[list[Episode]],
    credits: list[list[list[Credit]]],
    chat: Chat,
    args: Args,
) -> None:
    """For the report: a group's trained tokens, with each step's hits and numbers."""
    for group, own in zip(groups, credits, strict=True):
        # GRPO learns nothing from such a group, so it shows what TRCA adds.
        ideal = not any(map(succeeded, group)) and any(step.advantage for step in chain(*own))
        if not run.wants_group(ideal):
            continue
        marks = []
        for i, episode in enumerate(group):
            for t, (turn, step) in enumerate(zip(episode.turns, own[i], strict=True)):
                start, stop = trained_span(turn, chat, args.train_on)
                numbers = {
                    "rF": step.foundational, "rB": step.breakthrough, "G": step.discounted,
                    "A_E": step.episode_advantage, "A_S": step.step_advantage,
                    "advantage": step.advantage,
                }  # fmt: skip
                mark = partial(Mark, episode=i, turn=t, kind="policy", numbers=numbers)
                text = chat.decode(turn.reply.ids[start:stop])
                marks.append(mark(text=text, note=", ".join(step.hits)))
        run.show(update, group, marks, ideal)


# The run folder stores this text, and the report is drawn from that folder alone.
ABOUT = About(
    title="TRCA",
    benchmarks=["webshop", "alfworld", "searchqa"],
    not_in_paper="episodes_at_once max_context minibatches corpus retriever sets train_sets",
    departures={  # Each key is a condition, as in PRESETS.
        "": "Prompts and the rubric's operators are ours, and every prompt keeps the first "
        "observation. A minibatch is a share of the groups, not 256 turns. A group with no "
        "advantage is skipped.",
        "webshop built-in": "The tasks are generated, and are not the benchmark's.",
        "webshop": "Pages come with no list of the allowed actions.",
        "webshop --data": "Search is our BM25.",
        "alfworld": "Observations list no `go to` commands, and on short pages no commands at all.",
        "searchqa built-in": "The questions are generated, and are not the benchmarks'.",
        "searchqa": "The tags of an action are trained too. Training takes --updates, not one pass "
        "over the questions. The paper trains on NQ and HotpotQA, and searches Wikipedia with a "
        "dense retriever.",
    },
    group_rule="We show the first group in which every episode failed and yet a step has an "
    "advantage. Failing that, we show the first with a success and a failure, or else the last.",
    legend={
        "rF": "the step's reward from the rubric's operators, which are named above it",
        "rB": "the reward from those operators that hit for the first time in the episode",
        "G": "the discounted sum of this step's reward, the later ones and the outcome",
        "A_E": "the z-score of the outcome among the task's rollouts",
        "A_S": "the z-score of G among steps in the same situation, or --step-scale times its "
        "distance from their mean. The advantage is A_E + A_S",
    },
    captions={
        "failed_rollouts": "The share of episodes that failed. It should fall.",
        "steps_with_advantage": "The share of steps that give a gradient. It should be well above "
        "0 even while every episode fails: that is the point of the rubric.",
        "failed_steps_with_signal": "The share of failed episodes' steps at which an operator hit. "
        "It should be high, or the rubric does not describe this task.",
        "step_group_size": "How many steps a step is compared with, itself included. It should be "
        "well above 1.",
        "singleton_steps": "The share of steps with no peer, and so no A_S. It should be low.",
        "hits/*": "The share of steps at which this operator hit. Good ones should rise and "
        "invalid ones fall. One that stays at 0 teaches nothing.",
    },
)


# ---- Presets, warm start and main ----------------------------------------------------------------

SMALL = {"minibatches": 1, "max_turns": 8, "max_reply_tokens": 48, "max_context": 4096}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {
        "model": "tiny", "updates": 40, "tasks_per_update": 8, "lr": 3e-4,
        "warm_start": 600, "warm_batch": 32, "warm_lr": 3e-3,
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "updates": 12, "tasks_per_update": 4,
        "lr": 5e-5, "warm_start": 120, "micro_batch_tokens": 1024, "save_every": 4,
    },
    "zero": SMALL | {  # with no demonstrator: a model that calls tools as it is
        "model": "ibm-granite/granite-4.0-350m", "lora_rank": 8, "max_reply_tokens": 128,
        "updates": 10, "tasks_per_update": 8, "group_size": 4, "minibatches": 2, "lr": 5e-5,
        "kl_coef": 0.0, "eval_tasks": 100, "dev_tasks": 16, "episodes_at_once": 64,
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "updates": 100, "tasks_per_update": 8,
        "minibatches": 2, "lora_rank": 32, "lr": 2e-5, "max_reply_tokens": 128,
        "max_context": 4096, "warm_start": 100,
    },
    "paper": {
        "model": "Qwen/Qwen2.5-7B-Instruct", "history_turns": 2, "eval_temperature": 0.4,
        "eval_tasks": 128, "activation_checkpointing": True,
    },
    # Overrides of the preset. Each applies if the run has all presets, envs and flags in its key.
    "alfworld": {"max_turns": 25},
    "searchqa": {"max_turns": 4},
    "paper webshop": {"env_args": '{"thought": true, "pages": "original"}'},
    "paper alfworld": {"env_args": '{"thought": true}'},
    "paper searchqa": {
        "model": "Qwen/Qwen2.5-3B-Instruct", "history_turns": 4, "eval_temperature": 0.0,
        "eval_tasks": 100_000, "env_args": '{"thought": true}',
    },
    "laptop alfworld": {"updates": 15, "group_size": 6, "kl_coef": 0.0, "episodes_at_once": 70},
    "laptop searchqa --data:nq": {  # A reader needs many questions more than many tries at each.
        "tasks_per_update": 8, "group_size": 4, "kl_coef": 0.0, "eval_tasks": 100, "dev_tasks": 16,
    },
    "webshop --data": {"warm_skill": 0.85},
    "laptop webshop --data": {
        "warm_start": 60, "warm_lr": 3e-4, "max_context": 1280, "micro_batch_tokens": 1536,
        "updates": 14, "kl_coef": 0.0, "max_turns": 6,  # the same budget as cope.py's
    },
}  # fmt: skip


def demonstration_prompt(episode: Episode, turn: Turn, chat: Chat, turns: int) -> Turn:
    """Give the warm start the same prompts."""
    return replace(turn, prompt_ids=next_prompt(episode, chat, turns))


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv, code=["rubrics"])
    check_loss(partial(token_loss, args=args), token_columns([], 1, "cpu"), args.compile)
    about = replace(ABOUT, title=f"{ABOUT.title}, --advantage {args.advantage}")
    with Run(args, about, PRESETS) as run, Environments.from_args(args) as envs:
        rubric, trials = choose_rubric(envs, args)
        args = run.begin(envs)
        prompter = partial(demonstration_prompt, turns=args.history_turns)
        start = warm_start(run, envs, prompter=prompter)
        agent = load_agent(start, args, envs, reference=args.kl_coef > 0)
        with Checkpoints(run, agent) as saver:
            if not run.has_evaluation("before"):
                result, episodes = evaluate(agent, envs, args)
                if args.rubrics:
                    check_keys(args.rubrics, rubric, trials + episodes, only_typos=False)
                run.log_evaluation("before", result, episodes)
            if not args.eval_only:
                saver.keep_best(episode_trial(rollout, agent, envs, args))
                train(agent, envs, saver, run, args, rubric)
                if saver.has_collapsed():
                    run.log_evaluation("last", *evaluate(agent, envs, args))
                    saver.roll_back()
                saver.save_model("model")
                run.log_evaluation("after", *evaluate(agent, envs, args))
        run.finish()


# What other code may import.
__all__ = [
    "GENERIC", "RUBRICS", "Args", "Credit", "Facts", "Rubric", "Target", "Transition",
    "assign_credit", "breakthrough", "build_targets", "foundational", "group_advantages", "judge",
    "main", "once", "returns", "rises", "step_advantages", "succeeded", "token_columns",
    "token_loss", "transitions", "turn_advantages",
]  # fmt: skip

if __name__ == "__main__":
    main()
