"""TRCA: GRPO, plus credit for each step from a rubric, so that failed episodes teach too.

Zhang et al., "TRCA: Transition-wise Rubric Credit Assignment for Long-horizon LLM Agents",
arXiv 2608.16156.

Early in training most groups hold no success, and GRPO learns nothing from them. Yet a failed
episode has good steps and bad ones. TRCA judges each transition with fixed yes/no operators: did it
bring Evidence, did it Execute a part of the task, was it Invalid? These give a reward for each
step, and steps taken in the same situation are compared by their returns. No judge model is needed.

Operator j has the weight w_j = b / (operators of its kind), negated for Invalidity. At step t:

    O_tj = operator j's verdict on (s_t, a_t, s_t+1)                     transitions, judge
    rF_t = sum_j w_j O_tj                              Foundational      foundational
    rB_t = sum_j w_j [j's first hit, w_j > 0]          Breakthrough      breakthrough
    r_t  = (1 - lambda) rF_t + lambda rB_t + [t is last] Y               episode_credit
    G_t  = r_t + gamma G_t+1                                             returns
    A_t  = z(Y over the task's rollouts) + z(G over its steps with t's context)
         = A_E + A_S                                                     assign_credit
    L    = mean over action tokens of -min(rho A, clip(rho) A) + c_kl KL - c_ent entropy
                                                                         build_targets, token_loss

where Y in {0, 1} is the outcome, z is a z-score, and rho = pi(token) / pi_old(token). A step's
context is a few facts of s_t, and the set of positive operators that have hit before it.

Where we depart from the paper (docs/trca.md has more):
  - The operators are ours, on the paper's themes: the authors' code does not include theirs.
  - The tags of <search> and <answer> count as action tokens, or when to answer is never trained.
  - A group in which no step has an advantage is skipped, so it adds nothing to KL and entropy
    either. If all groups are skipped, there is no optimiser step.
  - If an environment has returns and no successes, Y is the return, scaled to 0..1 in its group.
  - A small model first clones a poor demonstrator, so that it can act but rarely succeeds.

    python trca.py --env webshop                   # SmolLM2-135M on a laptop, Qwen on a GPU
    python trca.py --env webshop --model tiny      # a few minutes, offline
    python trca.py --env webshop --advantage grpo  # a baseline, from the same start
"""

import math
import re
import runpy
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from pprint import pformat
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import (
    Chat, Count, Environments, Episode, Fraction, KeyCheck, Mark, Network, Output, Policy, Positive,
    Run, Sample, Sampler, Step, Turn, UserError, WarmStart, evaluation_metrics, gather,
    group_metrics, load_chat, load_sampler, outcomes, parse_args, plain_errors, probe, remedy,
    result_of, share, stable_seed, succeeded, usable, use_compiler,
)  # fmt: skip

__all__ = [
    "GENERIC", "RUBRICS", "Args", "Credit", "Facts", "Rubric", "Target", "Transition",
    "assign_credit", "breakthrough", "build_targets", "foundational", "group_advantages", "judge",
    "main", "returns", "rises", "step_advantages", "succeeded", "token_columns", "token_loss",
    "transitions",
]  # fmt: skip

# ---- Settings ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Args:
    # The method. Defaults follow the paper, and a preset replaces some of them.

    advantage: Literal["trca", "gigpo", "grpo"] = "trca"  # A_S: from rubrics, from Y alone, or none
    rubric_lambda: Fraction = 0.8  # lambda: 0 is Foundational alone, and 1 Breakthrough alone
    gamma: Fraction = 0.95  # the discount of a step
    rubrics: str | None = None  # a Python file with your own operators: see docs/trca.md
    train_on: Literal["action", "reply"] = "action"  # an action's tokens, or its whole reply

    # GRPO.

    updates: int = 150  # batches to sample and learn from
    tasks_per_update: Count = 32  # groups in a batch
    group_size: Count = 8  # rollouts of each task
    minibatches: Count = 8  # optimiser steps that a batch's groups are shared out over
    clip: Positive = 0.2  # rho is clipped to 1 - clip ..
    clip_high: Positive = 0.28  # .. 1 + clip_high
    kl_coef: float = 0.012  # weight of the KL to the starting policy; 0 saves that model's pass
    entropy_coef: float = 0.001  # weight of the entropy bonus
    lr: float = 8e-7  # AdamW's, on float32 weights
    weight_decay: float = 0.01  # AdamW's
    max_grad_norm: Positive = 1.0  # the gradient is clipped to this norm

    # Episodes.

    env: str = "webshop"  # a known environment, or path/to/file.py:Class
    env_args: str = "{}"  # its keyword arguments, as JSON
    data: str | None = None  # the benchmark's own files; without them, built-in tasks
    env_timeout: Positive = 60.0  # seconds after which a reset or a step counts as hung
    temperature: Positive = 1.0  # of rollouts, the loss and evaluation
    max_turns: Count = 15  # replies in an episode
    max_reply_tokens: Count = 512  # tokens in a reply
    max_context: Count = 16384  # tokens in an episode
    eval_tasks: Count = 200  # held-out tasks, the same before and after
    eval_split: Literal["test", "dev"] = "test"  # tune on dev
    dev_tasks: int = 32  # played now and then, to keep the best weights; 0 keeps the last

    # The model.

    model: str = "Qwen/Qwen2.5-7B-Instruct"  # a Hugging Face name, a folder, or "tiny"
    lora_rank: int = 0  # 0 trains all weights
    warm_start: int = 0  # steps of cloning the environment's demonstrator first
    warm_batch: Count = 4  # demonstrations in each of those steps
    warm_lr: Positive = 2e-4  # their learning rate
    warm_skill: Fraction = 0.2  # the demonstrator's: 1 is an expert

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
        "model": "tiny", "updates": 40, "tasks_per_update": 8, "lr": 3e-4,
        "warm_start": 600, "warm_batch": 32, "warm_lr": 3e-3,
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "updates": 12, "tasks_per_update": 4,
        "lr": 5e-5, "warm_start": 120, "micro_batch_tokens": 1024, "save_every": 4,
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "updates": 100, "tasks_per_update": 8,
        "minibatches": 2, "lora_rank": 32, "lr": 2e-5, "max_reply_tokens": 128,
        "max_context": 4096, "micro_batch_tokens": 4096, "warm_start": 100,
    },
    "paper": {"model": "Qwen/Qwen2.5-7B-Instruct", "activation_checkpointing": True},
    # These go on top of a preset, when the command has all that their name lists.
    "alfworld": {"max_turns": 25},
    "searchqa": {"max_turns": 4},
    "webshop --data": {"warm_skill": 0.85},
    "laptop webshop --data": {
        "warm_start": 60, "warm_lr": 3e-4, "max_context": 1280, "micro_batch_tokens": 1536,
        "max_turns": 6,
    },
}  # fmt: skip

# ---- The method ----------------------------------------------------------------------------------


@dataclass(frozen=True)
class Facts:
    """What an observer sees after a step: `facts.page`, `facts.observation` and so on."""

    given: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        given = vars(self).get("given", {})
        if name not in given:
            raise AttributeError(f"there is no fact {name!r}, only {', '.join(given)}")
        if given[name] is None:
            raise LookupError(f"this step does not show {name}")
        return given[name]


@dataclass(frozen=True, kw_only=True)
class Transition:
    """All that an operator gets. It holds no reward, no outcome and no later step."""

    task: Facts  # those of the reset, which bind an operator to this task
    earlier: tuple["Transition", ...]
    before: Facts  # s_t
    action: str | None  # a_t, in canonical form; None if the reply held none
    accepted: bool
    after: Facts  # s_t+1


Operator = Callable[[Transition], Any]  # true or false


@dataclass(frozen=True, kw_only=True)
class Rubric:
    evidence: dict[str, Operator]
    execution: dict[str, Operator]
    invalidity: dict[str, Operator]
    context: Sequence[str]  # the facts that make two decisions comparable
    budget: float = 1.0  # b, which the operators of a kind share
    facts: Sequence[str] = ()  # the names of all facts: a step that lacks one gets None for it

    def operators(self) -> dict[str, Operator]:
        return self.evidence | self.execution | self.invalidity

    def weights(self) -> dict[str, float]:
        signed = (self.evidence, 1), (self.execution, 1), (self.invalidity, -1)
        return {name: sign * self.budget / len(kind) for kind, sign in signed for name in kind}


@dataclass(frozen=True)
class Credit:
    """The method's numbers for one step."""

    hits: list[str]  # the operators with O_tj = 1
    foundational: float
    breakthrough: float
    discounted: float  # G
    context: Hashable  # a task's steps with the same one form a step group
    episode_advantage: float = 0.0  # A_E
    step_advantage: float = 0.0  # A_S

    @property
    def advantage(self) -> float:
        return self.episode_advantage + self.step_advantage


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """Tokens to train on (`ids`, after `prompt_ids`), and how.

    A weight already holds every denominator, so the loss is a plain sum over tokens, and it cannot
    matter how they are cut into micro-batches.
    """

    weight: float = 1.0  # of each token
    advantage: float
    old_logprobs: Sequence[float]  # log pi_old: what the sampler gave the tokens


def group_advantages(rewards: Sequence[float]) -> np.ndarray:
    """A_i = (R_i - mean R) / std R over one task's rollouts. [1, 0, 0, 1] gives [1, -1, -1, 1]."""
    centred = np.asarray(rewards, dtype=np.float64) - np.mean(rewards, dtype=np.float64)
    spread = centred.std()
    if spread < 1e-8:  # a tied group says nothing, and dividing would amplify rounding error
        return np.zeros_like(centred)
    return centred / spread


def observe(step: Step, names: Sequence[str] = ()) -> Facts:
    """The last observation is withheld, because it may announce the outcome or the answer."""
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
    """Without evidence (a hidden fact, a missing key or index) even a "not" operator gives 0."""
    try:
        return operator(t) or 0
    except LookupError:
        return 0


def judge(rubric: Rubric, t: Transition) -> list[str]:
    """The operators with O_tj = 1."""
    return [name for name, operator in rubric.operators().items() if verdict(operator, t)]


def foundational(hits: Sequence[list[str]], weights: dict[str, float]) -> np.ndarray:
    """rF_t: how good is the step in itself? Every hit counts, every time."""
    return np.array([math.fsum(weights[name] for name in step) for step in hits])


def coverage(hits: Sequence[list[str]], weights: dict[str, float]) -> list[frozenset[str]]:
    """C_0 .. C_T: the Evidence and Execution operators that have hit so far. C_0 is empty."""
    covered = [frozenset[str]()]
    for step in hits:
        covered.append(covered[-1] | {name for name in step if weights[name] > 0})
    return covered


def breakthrough(hits: Sequence[list[str]], weights: dict[str, float]) -> np.ndarray:
    """rB_t = Phi_t - Phi_t-1, where Phi weighs the coverage: an operator pays once an episode."""
    return np.diff([math.fsum(weights[name] for name in c) for c in coverage(hits, weights)])


def returns(rewards: np.ndarray, outcome: float, gamma: float) -> list[float]:
    """G_t, with the outcome added to the last reward. [0.2, 0] and a success: [0.2 + gamma, 1]."""
    discounted, ahead = [], float(outcome)  # what follows the step: at the last, the outcome
    for reward in reversed(rewards):
        discounted.append(reward + ahead)
        ahead = gamma * discounted[-1]
    return discounted[::-1]


def step_advantages(values: Sequence[float], keys: Sequence[Hashable]) -> np.ndarray:
    """A_S: each value's z-score among those with its key. A step with no peer gets 0."""
    members, advantages = defaultdict(list), np.zeros(len(values))
    for i, key in enumerate(keys):
        members[key].append(i)
    for peers in members.values():
        advantages[peers] = group_advantages([values[i] for i in peers])
    return advantages


def episode_credit(episode: Episode, outcome: float, rubric: Rubric, args: Args) -> list[Credit]:
    """Each step's rewards, its return, and the context in which it was decided."""
    steps, weights = transitions(episode, rubric.facts), rubric.weights()
    hits = [judge(rubric, t) for t in steps]
    r_f, r_b = foundational(hits, weights), breakthrough(hits, weights)
    if args.advantage == "trca":
        rewards = (1 - args.rubric_lambda) * r_f + args.rubric_lambda * r_b
        # The coverage is the key's stage: where there is less of it, more reward is still to come.
        states = [pformat([t.before.given.get(name) for name in rubric.context]) for t in steps]
        contexts: list[Hashable] = list(zip(states, coverage(hits, weights)[:-1], strict=True))
    else:  # GiGPO has the outcome alone, and compares the steps that saw the same text
        rewards, contexts = np.zeros(len(steps)), [t.before.observation for t in steps]
    discounted = returns(rewards, outcome, args.gamma)
    return [Credit(*row) for row in zip(hits, r_f, r_b, discounted, contexts, strict=True)]


def assign_credit(group: list[Episode], rubric: Rubric, args: Args) -> list[list[Credit]]:
    """A_E and A_S for one task's rollouts. A step's peers may be of any rollout and any turn."""
    ys = outcomes(group)  # Y: 1 for a success, 0 for a failure or a crash
    credits = [episode_credit(e, y, rubric, args) for e, y in zip(group, ys, strict=True)]
    # A crash escapes the penalties of later steps, so it gets no more than the worst of the rest.
    crashed = [episode.end == "error" for episode in group]
    proper = [
        s.discounted for own, bad in zip(credits, crashed, strict=True) if not bad for s in own
    ]
    for i in np.flatnonzero(crashed):
        credits[i] = [replace(s, discounted=min([s.discounted, *proper])) for s in credits[i]]
    steps = [step for own in credits for step in own]
    a_e = group_advantages(ys)
    a_s = step_advantages([step.discounted for step in steps], [step.context for step in steps])
    in_turn = iter(np.zeros_like(a_s) if args.advantage == "grpo" else a_s)
    return [
        [replace(step, episode_advantage=a_e[i], step_advantage=next(in_turn)) for step in own]
        for i, own in enumerate(credits)
    ]


def trained_span(turn: Turn, chat: Chat, train_on: str) -> tuple[int, int]:
    """By default the action's tokens. Reasoning, and a reply with no action, then get no loss."""
    if train_on == "reply":
        return 0, len(turn.reply.ids)
    if turn.action is None or turn.action.span[0] == turn.action.span[1]:
        return 0, 0
    return chat.token_span(turn.reply.ids, turn.action.span)


def build_targets(steps: list[tuple[Turn, Credit]], chat: Chat, train_on: str) -> list[Target]:
    """The steps' tokens, each with its step's advantage. They weigh the same: a token mean."""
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
    """A token mean over all the groups' targets, less the groups that have no advantage.

    Those would add only KL and entropy, and Adam takes a full step on a gradient however small.
    """
    tokens = sum(len(target.ids) for group in groups for target in group)
    kept = [group for group in groups if any(target.advantage for target in group)]
    return [replace(target, weight=1 / tokens) for group in kept for target in group]


def token_loss(
    logp: Tensor,  # [N], of each target token
    entropy: Tensor,  # [N], of the distribution that it is scored under
    token: dict[str, Tensor],  # [N] each: see token_columns
    args: Args,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss and its terms."""
    # The clamps at 20 keep exp finite: infinity times an advantage of 0 would be NaN.
    rho = (logp - token["old_logp"]).clamp(max=20).exp()
    clipped, advantage = rho.clamp(1 - args.clip, 1 + args.clip_high), token["advantage"]
    surrogate = torch.minimum(rho * advantage, clipped * advantage)
    d = (token["ref_logp"] - logp).clamp(max=20)
    kl = (d.exp() - d - 1).clamp(max=10)  # k3 of KL(pi || pi_start), capped against outliers
    terms = {
        "policy_loss": -(token["weight"] * surrogate).sum(),
        "kl": (token["weight"] * kl).sum(),
        "entropy": (token["weight"] * entropy).sum(),
    }
    loss = terms["policy_loss"] + args.kl_coef * terms["kl"] - args.entropy_coef * terms["entropy"]
    return loss, terms


# ---- The rubrics ---------------------------------------------------------------------------------

# rF pays for every hit, so an operator that can be hit again and again would reward stalling. Ours
# mostly ask for a record, with `rises`. Each environment's page in docs/ lists its facts.


def rises(measure: Callable[[Transition], Any]) -> Operator:
    """An operator: is the measure above 0, and higher than at every earlier step?"""

    def operator(t: Transition) -> bool:
        now = verdict(measure, t)
        return now > 0 and all(now > verdict(measure, earlier) for earlier in reversed(t.earlier))

    return operator


FILLER = set("a an and by did does for in is it me of on or the to was what which who with".split())


@lru_cache(maxsize=4096)
def words(text: str) -> frozenset[str]:
    """Roughly in the singular."""
    found = re.findall(r"\w\w+", text.lower())
    return frozenset(word.removesuffix("s") for word in found if word not in FILLER)


def mentions(text: str, phrase: str) -> bool:
    pattern = rf"(?<![\w-]){re.escape(phrase.lower())}(?![\w-])"
    return bool(phrase and re.search(pattern, text.lower()))


# A malformed reply has no action to train. Its penalty reaches the steps before it, and its peers.
INVALID: dict[str, Operator] = {
    "malformed": lambda t: t.action is None,
    "refused": lambda t: t.action is not None and not t.accepted,
    "repeated": lambda t: t.action is not None and t.earlier and t.earlier[-1].action == t.action,
}


def circles(t: Transition) -> bool:
    return t.accepted and any((e.action, e.after) == (t.action, t.after) for e in t.earlier)


# Any environment. Both positive operators can hit at every step, so their budget is small: at the
# default lambda they pay 0.04 for each further step, which costs a success 0.05 in discount.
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

# WebShop: the instruction's words, its price cap, and the option values that it names.


def relevance(t: Transition, text: str) -> int:
    shared = len(words(text) & words(t.task.instruction))
    return shared if shared >= 2 else 0  # one word is often just the kind of thing


def affordable(t: Transition, price: str) -> bool:
    cap = re.search(r"(?:under \$|price lower than )([\d.]*\d)", t.task.instruction)
    return not cap or float(price.split()[0].lstrip("$")) <= float(cap[1])


def fit(t: Transition, title: str, price: str) -> int:
    return relevance(t, title) * affordable(t, price)


def offered(t: Transition) -> dict[str, list[str]]:
    """The item's options that the instruction speaks of, with the values that it asks for."""
    asks = partial(mentions, t.task.instruction)
    wished = {name: list(filter(asks, values)) for name, values in t.after.options.items()}
    return {name: values for name, values in wished.items() if values or asks(name)}


def chosen(t: Transition) -> list[bool]:
    return [t.after.chosen.get(name) in values for name, values in offered(t).items()]


def ready(t: Transition) -> bool:
    """It asks little of the title: the benchmark's often omit what the instruction describes."""
    related = words(t.after.title) & words(t.task.instruction)
    return bool(related) and affordable(t, t.after.price) and all(chosen(t))


def best_opened(t: Transition) -> int:
    own = fit(t, t.after.title, t.after.price)  # its page may show more of the title than its row
    return own if own >= max(fit(t, *row) for row in t.before.listed) else 0


WEBSHOP = Rubric(
    evidence={
        "relevant_result": rises(lambda t: max([0, *(relevance(t, r[0]) for r in t.after.listed)])),
        "affordable_result": rises(lambda t: max([0, *(fit(t, *row) for row in t.after.listed)])),
        "relevant_item": rises(lambda t: relevance(t, t.after.title)),
        "option_offered": rises(lambda t: sum(map(bool, offered(t).values()))),
        "telling_details": rises(
            lambda t: len(words(t.after.details) & words(t.task.instruction) - words(t.after.title))
        ),
    },
    execution={
        "faithful_search": rises(lambda t: relevance(t, t.after.query)),
        "best_opened": rises(best_opened),
        "option_chosen": rises(lambda t: sum(chosen(t))),
        "all_chosen": rises(lambda t: any(chosen(t)) and ready(t)),
        "ready_purchase": lambda t: t.after.page == "done" and ready(t),
    },
    invalidity=INVALID | {
        "circles": circles,
        "hasty_purchase": lambda t: t.after.page == "done" and not ready(t),
    },
    context=["page", "product", "chosen"],
)  # fmt: skip

# ALFWorld: the goal's target, how many, its treatment, the appliance for that, and its destination.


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
    """Which target is in hand: the first, the second, or none (0)?"""
    return is_a(t.after.holding, t.task.target) * (1 + placed(t))


def explores(t: Transition) -> bool:
    """Sees into a new place, while a target or the lamp has yet to be found."""
    no_lamp = "lamp" in t.task.destination and not any("lamp" in x for x in t.before.seen)
    lacking = targets_seen(t, t.before) < t.task.count or no_lamp
    return lacking and len(t.after.searched) > len(t.before.searched)


def arrived(t: Transition) -> bool:
    here = [thing for thing, place in t.after.seen.items() if place == t.after.location]
    return any(is_a(name, t.task.destination) for name in (t.after.location, *here))


def does(t: Transition, *verbs: str) -> bool:
    return t.accepted and str(t.action).startswith(verbs)


ALFWORLD = Rubric(
    evidence={
        "new_place": explores,
        "target_seen": rises(lambda t: targets_seen(t, t.after)),
        "target_uncovered": rises(
            lambda t: does(t, "open") and targets_seen(t, t.after) > targets_seen(t, t.before)
        ),
        "appliance_found": rises(lambda t: is_a(t.after.location, t.task.appliance)),
        "destination_found": rises(arrived),
    },
    execution={
        "target_taken": rises(carried),
        "to_appliance": rises(lambda t: is_a(t.after.location, t.task.appliance) * carried(t)),
        "treated": rises(lambda t: does(t, t.task.treatment) * carried(t)),
        "to_destination": rises(lambda t: arrived(t) * prepared(t, t.after.holding) * carried(t)),
        "delivered": rises(lambda t: placed(t) or (t.after.lamp and arrived(t) * carried(t))),
    },
    invalidity=INVALID | {
        "no_effect": lambda t: does(t, "look", "examine", "inventory", "help"),
        "wrong_object": lambda t: does(t, "take") and not carried(t),
    },
    context=["location", "closed", "holding", "treated", "placed", "lamp"],
)  # fmt: skip

# Search QA: the question's words. The answer is not among the facts; a `claim` is the agent's own.


def searched(steps: Sequence[Transition]) -> frozenset[str]:
    return words(" ".join(step.after.given["query"] or "" for step in steps))


def retrieved(steps: Sequence[Transition]) -> list[tuple[str, str]]:
    return [passage for step in steps for passage in step.after.passages]  # (title, text)


def text_of(passages: Sequence[tuple[str, str]]) -> str:
    return "\n".join(map(" ".join, passages))


def fresh(t: Transition) -> list[tuple[str, str]]:
    return [passage for passage in t.after.passages if passage not in retrieved(t.earlier)]


def advances(t: Transition) -> bool:
    """Searches for one more of the question's words."""
    return bool(words(t.after.query) & words(t.task.question) - searched(t.earlier))


def leads(t: Transition) -> frozenset[str]:
    """The query's new words that passages have brought up, and the question has not."""
    new = words(t.after.query) - searched(t.earlier) - words(t.task.question)
    return new & words(text_of(retrieved(t.earlier)))


def holds_half(text: str, of: str) -> bool:
    return 2 * len(words(text) & words(of)) >= len(words(of)) > 0


def grounded(t: Transition, passages: Sequence[tuple[str, str]]) -> bool:
    return bool(words(t.after.claim)) and mentions(text_of(passages), t.after.claim)


SEARCHQA = Rubric(
    evidence={
        "new_passage": lambda t: advances(t) and fresh(t),
        "named_entity": rises(lambda t: any(mentions(t.task.question, p[0]) for p in fresh(t))),
        "bridge_entity": rises(lambda t: bool(leads(t) & words(text_of(fresh(t))))),
        "on_topic": rises(lambda t: holds_half(text_of(t.after.passages[:1]), of=t.after.query)),
        "question_echoed": rises(lambda t: holds_half(text_of(fresh(t)), of=t.task.question)),
    },
    execution={
        "faithful_search": rises(lambda t: holds_half(t.task.question, of=t.after.query)),
        "lead_followed": rises(lambda t: bool(leads(t))),
        "further_search": rises(lambda t: advances(t) and bool(searched(t.earlier))),
        "grounded_claim": lambda t: grounded(t, retrieved(t.earlier)),
        "claim_from_last_find": lambda t: grounded(t, fresh(t.earlier[-1])),
    },
    invalidity=INVALID | {
        "nothing_new": lambda t: t.after.query and not fresh(t),
        "unfounded_claim": lambda t: words(t.after.claim) not in (words("yes"), words("no"))
        and not grounded(t, retrieved(t.earlier)),
    },
    context=["passages"],
)  # fmt: skip

RUBRICS = {"webshop": WEBSHOP, "alfworld": ALFWORLD, "searchqa": SEARCHQA}


def read_rubric(path: str) -> Rubric:
    """From a Python file with EVIDENCE, EXECUTION and INVALIDITY, and maybe CONTEXT and BUDGET."""

    def guarded(name: str, operator: Operator, t: Transition) -> bool:
        try:
            return bool(verdict(operator, t))
        except Exception as error:
            raise UserError(f"--rubrics {path}: operator {name} failed: {error!r}") from error

    try:
        given, kinds, names = runpy.run_path(path), {}, []
        for kind in ("EVIDENCE", "EXECUTION", "INVALIDITY"):
            pairs: Any = given[kind].items() if isinstance(given.get(kind), dict) else [(0, 0)]
            if not all(isinstance(name, str) and callable(op) for name, op in pairs):
                raise ValueError(f"{kind} must be a dict of names and functions")
            kinds[kind.lower()] = {name: partial(guarded, name, op) for name, op in pairs}
            names += given[kind]
        context, budget = given.get("CONTEXT", ["observation"]), float(given.get("BUDGET", 1))
        if not names or len(set(names)) < len(names):
            raise ValueError("it needs operators, each with a name of its own")
        if not isinstance(context, list | tuple) or not 0 < budget < math.inf:
            raise ValueError("CONTEXT must be a list of facts' names, and BUDGET above 0")
    except Exception as error:
        raise UserError(f"cannot load --rubrics {path}: {type(error).__name__}: {error}") from error
    return Rubric(**kinds, context=context, budget=budget)  # type: ignore[arg-type]


def pick_rubric(envs: Environments, args: Args) -> tuple[Rubric, KeyCheck]:
    """A user's is tried before any model loads. The check goes on with the model's episodes."""
    if args.rubrics is None:
        if args.env not in RUBRICS and args.advantage == "trca":
            print(f"{args.env} gets the generic rubric, which knows no task. Try --rubrics FILE.")
        return RUBRICS.get(args.env, GENERIC), KeyCheck({}, "")
    rubric = read_rubric(args.rubrics)
    tasks = (envs.splits["train"] or envs.tasks(args.eval_split))[:4]
    trials = [episode for episode in probe(envs, tasks, args.max_turns) if episode.turns]
    steps = [step for e in trials for step in (e.start, *(turn.step for turn in e.turns))]
    facts = sorted({name for step in steps for name in observe(step).given})
    if trials and (unknown := [name for name in rubric.context if name not in facts]):
        raise UserError(f"--rubrics: CONTEXT has {unknown}, and the facts {facts}")

    def apply(operator: Operator, episode: Episode) -> list[Any]:
        return [operator(t) for t in transitions(episode, facts)]

    readers = {f"--rubrics: {name}": partial(apply, op) for name, op in rubric.operators().items()}
    keys = KeyCheck(readers, Path(args.rubrics).read_text("utf-8", "replace"))
    keys.add(trials, conclusive=False)
    return replace(rubric, facts=facts), keys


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
        if reference and batch:
            token["ref_logp"] = logprobs(reference(batch), token)
        logp, terms = fused_backward(partial(token_loss, args=args), policy(batch), token)
        gap = float((logp - token["old_logp"]).abs().sum())
        results.append(terms | {"logprob_gap": gap, "policy_tokens": len(logp)})
    metrics: dict[str, float] = defaultdict(float)
    for terms in gather(results):
        for name, value in terms.items():
            metrics[name] += value
    metrics["logprob_gap"] /= max(1, metrics["policy_tokens"])
    weight = sum(target.weight * len(target.ids) for target in targets)
    for name in ("kl", "entropy"):  # log means, which do not depend on how many groups were skipped
        metrics[name] /= weight or 1
    if not reference:
        metrics.pop("kl", None)  # not measured
    return metrics


def learn(
    groups: list[list[Episode]],
    credits: list[list[list[Credit]]],  # by group, episode and turn
    policy: Policy,
    reference: Network | None,
    optimizer: torch.optim.Optimizer,
    chat: Chat,
    args: Args,
) -> dict[str, float]:
    """An optimiser step on each minibatch of groups that has a signal, and their mean metrics."""
    built = []
    for group, own in zip(groups, credits, strict=True):
        turns, flat = [t for e in group for t in e.turns], [step for e in own for step in e]
        built.append(build_targets(list(zip(turns, flat, strict=True)), chat, args.train_on))
    steps = []
    for i in range(args.minibatches):
        if targets := minibatch_targets(built[i :: args.minibatches]):
            metrics = accumulate(targets, policy, reference, args)
            metrics["grad_norm"] = policy.step(optimizer, max_norm=args.max_grad_norm)
            steps.append(metrics)
    if not steps:
        return {"loss": 0.0, "grad_norm": 0.0, "policy_tokens": 0, "optimizer_steps": 0}
    means = {name: fmean(step[name] for step in steps) for name in steps[0]}
    gap = steps[0]["logprob_gap"]  # later steps are off-policy
    return means | {"logprob_gap": gap, "optimizer_steps": len(steps)}


def credit_metrics(
    groups: list[list[Episode]], credits: list[list[list[Credit]]], rubric: Rubric
) -> dict[str, float]:
    """The paper's diagnostics: how much fails, and how much of that still says something."""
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


def diagnose(metrics: dict[str, float], args: Args) -> Iterator[str]:
    """What is wrong with a batch, and what to try."""
    if "steps_with_advantage" not in metrics:  # the environment failed before any step
        return
    if metrics["valid_action_rate"] and not metrics["steps_with_advantage"]:
        yield (
            "No policy gradient: no step of a batch did better or worse than its peers. That is "
            f"fine if the tasks are solved. {remedy(metrics)}"
        )
    elif not metrics["policy_tokens"]:
        yield (
            "Nothing to train on: a batch's replies held no action with an advantage, and only "
            f"--train-on reply trains the others. {remedy(metrics)}"
        )
    if args.advantage == "trca" and metrics["singleton_steps"] > 0.8:
        yield (
            "Over four fifths of a batch's steps had no peer (singleton_steps), and so no A_S. "
            "Try a larger --group-size, or fewer facts in the CONTEXT of --rubrics."
        )
    if metrics["truncated_rate"] > 0.2 and args.train_on == "action":
        yield "If replies run on, try --train-on reply: an action's loss never trains the stop."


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
    """The model that training starts from: the same for every --advantage, lambda and rubric."""
    warm = WarmStart(args, envs)
    return warm.train([[] for _ in warm.episodes])  # no lessons beside the demonstrations


def marks(group: list[Episode], credits: list[list[Credit]], chat: Chat, args: Args) -> list[Mark]:
    """A group's steps as people are shown them."""
    shown = []
    for i, (episode, own) in enumerate(zip(group, credits, strict=True)):
        for t, (turn, step) in enumerate(zip(episode.turns, own, strict=True)):
            text = chat.decode(turn.reply.ids[slice(*trained_span(turn, chat, args.train_on))])
            numbers = {"rF": step.foundational, "rB": step.breakthrough, "G": step.discounted}
            numbers |= {"A_E": step.episode_advantage, "A_S": step.step_advantage}
            numbers, note = numbers | {"advantage": step.advantage}, ", ".join(step.hits)
            shown += [Mark(episode=i, turn=t, kind="policy", text=text, numbers=numbers, note=note)]
    return shown


def train(args: Args, envs: Environments, run: Run) -> None:
    pool = [] if args.eval_only else envs.tasks("train")
    held_out = envs.tasks(args.eval_split)[: args.eval_tasks]
    rubric, keys = pick_rubric(envs, args)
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
        result, episodes = evaluate(play, held_out, args)
        keys.add(episodes, conclusive=True)
        run.evaluated("before", result, episodes)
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
            credits = [assign_credit(group, rubric, args) for group in groups]
            metrics |= learn(groups, credits, policy, reference, optimizer, chat, args)
            sampler.sync(policy)

        metrics |= credit_metrics(groups, credits, rubric)
        run.log(update, metrics, [episode for group in played for episode in group])
        run.warn(*diagnose(metrics, args))
        for group, own in zip(groups, credits, strict=True):
            if run.wants_group():
                run.show(update, group, marks(group, own, chat, args))
    run.conclude(partial(evaluate, play, held_out, args))  # saves model/, and evaluates it


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    title = f"TRCA, --advantage {args.advantage}"
    with Run(args, title) as run, Environments.from_args(args) as envs:
        run.announce(envs.description)
        train(args, envs, run)
        run.finish()


if __name__ == "__main__":
    main()
