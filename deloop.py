"""DeLoop: an agent's own loops, and its own ways out of them, become preference pairs.

Chen et al., "DeLoop: Repeated Actions as Self-Supervision for Long-Horizon Agents",
arXiv 2610.19376.

An agent whose history is compressed repeats calls that it has made, and gets the same results.
Such loops need no judge to find them. The agent often leaves a loop by itself, and then its log
holds a better reply too. DeLoop puts that reply beside the repeated one, after the prompt in which
the loop happened, and trains with DPO. It needs no reward, so it also works on any agent's logs.

For a run with calls a_t, their canonical forms kappa(a_t), and their observations o_t:

    s_t = 1 if (kappa(a_t), o_t) = (kappa(a_i), o_i) for some i < t       loop_flags
    t'  = the first u > t with s_u = 0 and kappa(a_u) != kappa(a_t)       recoveries
    (x, y+, y-) = (the prompt at t, reply t', reply t), where s_t = 1     mine, sampled_pair
    D(y) = log pi(y | x) - log pi_ref(y | x)
    L    = mean over pairs of -log sigmoid(beta (D(y+) - D(y-)))          pair_loss

Loops are found in the whole log, while x is the compressed prompt that the agent really had (see
`compress`). pi_ref is the starting model. The loop rate is the share of runs with some s_t = 1.

Where we depart from the paper (docs/deloop.md has more):
  - The summary's prompt, the LoRA rank, and keeping the last turn whole are our choices.
  - A reply that makes no call is no step: it is neither a loop nor a way out of one.
  - A small model first clones a forgetful demonstrator, and keeps a ledger of its calls in the
    place of a summary, which it could not write.

    python deloop.py                               # SmolLM2-135M on a laptop, Qwen on a GPU
    python deloop.py --logs my_logs/ --mine-only   # how often does your own agent loop?
    python deloop.py --logs my_logs/ --model NAME  # train on those loops
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from common import (
    Action, Call, Chat, Count, Environments, Episode, Fraction, Log, Mark, Network, Output, Pair,
    Policy, Positive, Reply, Run, Sample, Sampler, Step, Turn, UserError, WarmStart, by_category,
    evaluation_metrics, gather, load_chat, load_sampler, parse_args, plain_errors, read_logs,
    read_pairs, result_of, share, stable_seed, succeeded, use_compiler, wilson_interval,
)  # fmt: skip

__all__ = [
    "Args", "Memory", "Survey", "Target", "loop_flags", "main", "mine", "pair_loss", "recoveries",
    "sampled_pair", "token_columns", "token_loss", "written_pair",
]  # fmt: skip

# ---- Settings ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Args:
    # The method. Defaults follow the paper, and a preset replaces some of them.

    loss: Literal["dpo", "ipo", "kto", "sft"] = "dpo"  # the other three are the paper's ablations
    beta: Positive = 0.05  # the smaller, the further the policy may move from the reference
    memory: Literal["summary", "truncate", "ledger", "full"] = "summary"  # for the older turns
    history_tokens: int = 4096  # a longer history is compressed; with 0, all but the last turn
    blocker: bool = False  # a baseline: in evaluation, refuse every call that was made before

    # Pairs. Unless --logs or --pairs is given, they are mined from the model's own episodes.

    logs: tuple[str, ...] = ()  # files or folders of an agent's logs: see docs/logs.md
    pairs: tuple[str, ...] = ()  # files of pairs that were mined before; several are DeLoop-Mix
    ignore_tools: tuple[str, ...] = ()  # their calls make no loop or pair, such as those that poll
    mine_only: bool = False  # stop before training; with --logs, no model is loaded
    mine_pairs: Count = 8000  # episodes are played until there are this many pairs,
    mine_episodes: Count = 32000  # or until this many have been played

    # Training.

    updates: int | None = None  # optimiser steps; by default, one pass over the pairs
    pairs_per_update: Count = 16  # pairs in a batch
    lr: float = 8e-6  # AdamW's, on float32 weights
    weight_decay: float = 0.0  # AdamW's
    max_grad_norm: Positive = 1.0  # the gradient is clipped to this norm

    # Episodes.

    env: str = "codegym"  # a known one, path/to/file.py:Class, or none: evaluate on held-out pairs
    env_args: str = "{}"  # its keyword arguments, as JSON
    data: str | None = None  # the benchmark's own files; without them, built-in tasks
    env_timeout: Positive = 60.0  # seconds after which a reset or a step counts as hung
    temperature: Positive = 1.0  # of mining and evaluation
    episodes_at_once: Count = 256  # episodes that are played side by side
    max_turns: Count = 30  # replies in an episode
    max_reply_tokens: Count = 512  # tokens in a reply, or in a summary
    max_context: Count = 16384  # tokens in a prompt and its reply
    eval_tasks: Count = 300  # held-out tasks, the same before and after
    eval_split: Literal["test", "dev"] = "test"  # tune on dev
    dev_tasks: int = 32  # played now and then, to keep the best weights; 0 keeps the last

    # The model.

    model: str = "Qwen/Qwen3-8B"  # a Hugging Face name, a folder, or "tiny"
    lora_rank: int = 16  # 0 trains all weights
    warm_start: int = 0  # steps of cloning the environment's demonstrator first
    warm_batch: Count = 4  # demonstrations in each of those steps
    warm_lr: Positive = 1e-3  # their learning rate
    warm_skill: Fraction = 0.5  # the demonstrator's: the share of steps at which it remembers

    # The run.

    preset: Literal["auto", "tiny", "laptop", "gpu", "paper"] = "auto"  # a flag beats a preset
    seed: int = 0  # of the warm start, the order of pairs and every sample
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


# The built-in replies have three tokens. The paper's beta asks for margins of tens of nats, which
# such replies give only when both become unlikely, and the model then writes nonsense.
SMALL = {
    "memory": "ledger", "history_tokens": 0, "max_turns": 8, "max_reply_tokens": 48,
    "max_context": 8192, "episodes_at_once": 100, "beta": 5.0,
}  # fmt: skip
REAL_LOGS = {"beta": Args.beta, "lr": Args.lr, "activation_checkpointing": True}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {
        "model": "tiny", "lora_rank": 0, "mine_pairs": 4000, "lr": 1e-4,
        "warm_start": 600, "warm_batch": 32, "warm_lr": 3e-3,
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "mine_pairs": 600, "mine_episodes": 1200,
        "pairs_per_update": 8, "lr": 8e-5, "warm_start": 120, "micro_batch_tokens": 1024,
        "save_every": 25, "eval_tasks": 200,
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "memory": "ledger", "history_tokens": 0,
        "max_turns": 12, "max_reply_tokens": 128, "mine_pairs": 2000, "lr": 5e-5, "beta": 5.0,
        "micro_batch_tokens": 4096, "warm_start": 100, "warm_lr": 2e-4,
    },
    "paper": {"model": "Qwen/Qwen3-8B", "activation_checkpointing": True},
    "alfworld": {"max_turns": 25},  # these go with their --env or flag, on top of any of the above
    "none": REAL_LOGS,
    "--logs": REAL_LOGS | {"env": "none"},
}  # fmt: skip

SUMMARISE = (
    "Your earlier turns are about to be removed. Write a summary to go on from: the calls that you "
    "have made, what each has shown, and what is left to do. Make no call now."
)
SUMMARY = "Summary of your earlier turns: {}"
LEDGER = "Calls so far: {}"
BLOCKED = "Refused: you have made this call before."
MAX_FALL = 1.0  # nats a token: a chosen reply that falls further has been lost

# ---- The method ----------------------------------------------------------------------------------

# A `Log` is a run, played here or read from a file. Each of its `calls` has kappa(a_t) as its
# `key`, o_t as its `observation`, and the `reply` that made it. `log.pair` is (x, y+, y-) as text.


def loop_flags(calls: Sequence[Call]) -> list[bool]:
    """s_t: the same call with the same result, at any distance. A new result is no loop."""
    seen, flags = set(), []
    for call in calls:
        signature = (call.key, call.observation)
        flags.append(call.observation is not None and signature in seen)  # None: not logged
        seen.add(signature)
    return flags


def recoveries(keys: Sequence[str], flags: Sequence[bool]) -> list[tuple[int, int]]:
    """(t, t') for each loop step that the agent recovers from. Several may share one t'.

    The calls A B A A C, with the flags 0 0 1 1 0, give (2, 4) and (3, 4).
    """
    found: list[tuple[int, int]] = []
    stuck: dict[str, list[int]] = {}  # the loop steps that have no t' yet, by call
    for u, (key, flag) in enumerate(zip(keys, flags, strict=True)):
        if flag:
            stuck.setdefault(key, []).append(u)
        else:  # u ends every loop but those of its own call
            found += [(t, u) for other, steps in stuck.items() if other != key for t in steps]
            stuck = {key: stuck[key]} if key in stuck else {}
    return sorted(found)


def calls_of(log: Log, ignore: Sequence[str]) -> list[Call]:
    """A run's steps. A reply with no call is none, and neither is a call of an ignored tool."""
    return [call for call in log.calls if not ignore or call.tool not in ignore]


def mine(calls: Sequence[Call]) -> list[tuple[Call, Call]]:
    """A run's rejected and chosen calls. Each looping call counts, and success plays no part."""
    # Real logs hold two false ways out. A repeat with no logged result may be a loop itself.
    first = {call.key: call for call in reversed(calls)}  # the earliest is written last, and stays
    known = [call for call in calls if call.observation is not None or call is first[call.key]]
    # And a reply's calls are written at once: its loops go last, so a recovery is of a later reply.
    flags = loop_flags(known)
    order = sorted(range(len(known)), key=lambda t: (known[t].turn, flags[t]))
    places = recoveries([known[t].key for t in order], [flags[t] for t in order])
    pairs = [(known[order[t]], known[order[u]]) for t, u in places]
    return [(loop, recovery) for loop, recovery in pairs if loop.reply != recovery.reply]


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """A reply's tokens (`ids`), after those of a prompt."""

    old_logprobs: Sequence[float] = ()  # the sampler's, if it wrote them after this very prompt


Targets = tuple[Target, Target]  # (x, y+) and (x, y-)


def sampled_pair(loop: Turn, recovery: Turn) -> Targets:
    """y+ is scored where the loop happened, though it was written later, and may know more."""
    return (
        Target(prompt_ids=loop.prompt_ids, ids=recovery.reply.ids),
        Target(prompt_ids=loop.prompt_ids, ids=loop.reply.ids, old_logprobs=loop.reply.logprobs),
    )


def written_pair(pair: Pair, chat: Chat) -> Targets:
    """The same for a pair that comes as text."""
    x = chat.encode_chat(pair.prompt, pair.tools)
    chosen, rejected = (chat.encode_reply(y) for y in (pair.chosen, pair.rejected))
    return Target(prompt_ids=x, ids=chosen), Target(prompt_ids=x, ids=rejected)


def pair_loss(
    logp: Tensor,  # [P, 2]: log pi(y+ | x) and log pi(y- | x), summed over a reply's tokens
    ref_logp: Tensor,  # [P, 2]
    lengths: Tensor,  # [P, 2], in tokens
    args: Args,
    z: float = 0.0,  # KTO's reference point: see kto_point
) -> Tensor:
    """[P]. Before the first step D = 0, so DPO's is ln 2."""
    d = logp - ref_logp
    if args.loss == "dpo":
        return -F.logsigmoid(args.beta * (d[:, 0] - d[:, 1]))
    if args.loss == "ipo":
        return (d[:, 0] / lengths[:, 0] - d[:, 1] / lengths[:, 1] - 1 / (2 * args.beta)) ** 2
    if args.loss == "kto":  # each reply on its own: y+ should rise above z, and y- fall below it
        return (F.sigmoid(args.beta * (z - d[:, 0])) + F.sigmoid(args.beta * (d[:, 1] - z))) / 2
    return -logp[:, 0] / lengths[:, 0]  # SFT: imitate the recovery, and ignore the loop


def token_loss(
    logp: Tensor,  # [N], of each target token
    entropy: Tensor,  # [N], unused
    token: dict[str, Tensor],  # [N] each: see token_columns
) -> tuple[Tensor, dict[str, Tensor]]:
    """With weight = dL / d log pi(y | x) on each token of y, this sum has L's gradient."""
    return (token["weight"] * logp).sum(), {}


# ---- Rollout -------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Memory:
    """A prompt holds the task, then a note in the place of the older turns, then the rest."""

    first: int = 0  # the oldest turn that is kept whole
    note: str = ""


def memory_of(episode: Episode) -> Memory:
    """That of its last prompt. `rollout` stores each turn's in `turn.extra`."""
    return Memory(**episode.turns[-1].extra) if episode.turns else Memory()


def calls_made(episode: Episode) -> list[str]:
    return list(dict.fromkeys(turn.action.key for turn in episode.turns if turn.action))


def refuse_repeat(episode: Episode, action: Action) -> Step | None:
    """--blocker's answer, in the environment's place."""
    refusal = Step(messages=[{"role": "user", "content": BLOCKED}], valid=False)
    return refusal if action.key in calls_made(episode) else None


def recall(episode: Episode, memory: Memory, chat: Chat) -> list[int]:
    """The next prompt. The turns that are kept have the tokens that were sampled."""
    if memory == memory_of(episode):
        return chat.prompt(episode.history(), episode.unseen)
    note = [{"role": "user", "content": memory.note}] if memory.note else []
    prompt = chat.prompt([], episode.start.messages + note)
    for turn in episode.turns[memory.first :]:
        prompt = chat.prompt(prompt + turn.reply.ids, turn.step.messages)
    return prompt


def compress(episode: Episode, chat: Chat, args: Args) -> Memory:
    """The next turn's memory. It changes only past the budget, and always keeps the last turn.

    Truncation leaves no note. Otherwise it is a ledger, which `rollout` may swap for a summary.
    """

    def too_long(memory: Memory) -> bool:
        if args.memory == "full" or memory.first >= len(episode.turns) - 1:
            return False
        history = len(recall(episode, memory, chat)) - len(episode.turns[0].prompt_ids)
        return history > args.history_tokens

    memory = memory_of(episode)
    while args.memory == "truncate" and too_long(memory):
        memory = Memory(memory.first + 1)
    if not too_long(memory):
        return memory
    return Memory(len(episode.turns) - 1, LEDGER.format(", ".join(calls_made(episode))))


def summary_prompt(episode: Episode, chat: Chat) -> list[int]:
    """All that the agent would have seen, and then the request."""
    request = {"role": "user", "content": SUMMARISE}
    return chat.prompt(episode.history(), [*episode.unseen, request])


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
    temperature: float,
    blocker: bool = False,
) -> list[Episode]:
    """An episode for each task and its seed, all played at once, turn by turn."""
    episodes = envs.start(share(tasks), share(seeds))

    def write(prompts: dict[int, list[int]], *place: str | int) -> dict[int, Reply]:
        """The policy's replies, by episode. One whose prompt is too long ends."""
        fit = [i for i in prompts if len(prompts[i]) + args.max_reply_tokens <= args.max_context]
        for i in prompts.keys() - fit:
            episodes[i].end = "context_limit"
        replies = sampler.sample(
            [prompts[i] for i in fit],
            seeds=[stable_seed(episodes[i].seed, *place) for i in fit],
            temperature=temperature,
            max_tokens=args.max_reply_tokens,
        )
        for i, reply in zip(fit, replies, strict=True):
            episodes[i].extra.setdefault("tokens", []).append(len(prompts[i]) + len(reply.ids))
        return dict(zip(fit, replies, strict=True))

    for t in range(args.max_turns):
        memories = {i: compress(e, chat, args) for i, e in enumerate(episodes) if e.end is None}
        if args.memory == "summary":  # the policy writes it, but gets no loss for it
            due = [i for i, memory in memories.items() if memory != memory_of(episodes[i])]
            requests = {i: summary_prompt(episodes[i], chat) for i in due}
            for i, reply in write(requests, "summary", t).items():
                memories[i] = replace(memories[i], note=SUMMARY.format(chat.decode(reply.ids)))
        live = [i for i in memories if episodes[i].end is None]
        prompts = {i: recall(episodes[i], memories[i], chat) for i in live}
        replies = write(prompts, "reply", t)
        envs.step(
            [episodes[i] for i in replies],
            [prompts[i] for i in replies],
            list(replies.values()),
            [chat.decode(reply.ids) for reply in replies.values()],
            intercept=refuse_repeat if blocker else None,
        )
        for i in replies:
            if episodes[i].end != "outage":
                episodes[i].turns[t].extra.update(asdict(memories[i]))
    sampler.release()
    for episode in episodes:
        episode.end = episode.end or "turn_limit"
    envs.grade(episodes)
    return gather(episodes)  # under torchrun, each rank has played its share


# ---- Mining --------------------------------------------------------------------------------------


@dataclass
class Survey:
    """Mines runs one at a time, and counts what it finds."""

    ignore: Sequence[str] = ()
    counts: Counter[str] = field(default_factory=Counter)
    tools: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    examples: list[dict[str, Any]] = field(default_factory=list)

    def add(self, log: Log) -> list[tuple[Call, Call]]:
        """Counts a run, and returns its rejected and chosen calls."""
        calls = calls_of(log, self.ignore)
        loops = [call for call, flag in zip(calls, loop_flags(calls), strict=True) if flag]
        pairs = mine(calls) if loops else []
        self.counts.update(
            runs=1, steps=len(calls), looping_runs=int(bool(loops)), loop_steps=len(loops),
            pairs=len(pairs), pairs_across_user=sum(a.user_turn != b.user_turn for a, b in pairs),
            runs_without_calls=int(not calls), ignored_calls=len(log.calls) - len(calls),
            calls_without_result=sum(call.observation is None for call in calls),
        )  # fmt: skip
        self.tools["looping_tools"].update(call.tool for call in loops)
        self.tools["chosen_tools"].update(chosen.tool for _, chosen in pairs)
        if pairs and len(self.examples) < 3:
            loop, recovery = pairs[0]
            example = {"run": log.name, "repeated": loop.key, "observation": loop.observation}
            self.examples.append(example | {"recovery": recovery.key})
        return pairs

    def merge(self, other: "Survey") -> None:
        self.counts.update(other.counts)
        for name, counts in other.tools.items():
            self.tools[name].update(counts)
        self.examples = [*self.examples, *other.examples][:3]

    def pairs_of(self, logs: Iterable[Log]) -> Iterator[Pair]:
        return (log.pair(*calls) for log in logs for calls in self.add(log))

    def summary(self) -> dict[str, Any]:
        tools = {name: dict(counts.most_common()) for name, counts in self.tools.items()}
        rate = self.counts["looping_runs"] / self.counts["runs"]
        return {**self.counts, "loop_rate": rate, **tools, "examples": self.examples}


# A batch's pairs, and its Survey's fields. It is stored, so that a resume mines nothing twice.
Mined = tuple[list[tuple[Pair, Targets]], dict[str, Any]]


def mine_episodes(
    play: Callable[..., list[Episode]], pool: list[str], survey: Survey, run: Run, args: Args
) -> tuple[list[Pair], list[Targets]]:
    """Plays training tasks until there are enough pairs: as text to save, and as tokens."""
    size = args.episodes_at_once

    def mine_batch(played: int) -> Mined:
        tasks = draw_tasks(pool, update=played // size + 1, count=size, seed=args.seed)
        tasks = tasks[: args.mine_episodes - played]
        seeds = [stable_seed(args.seed, "mine", played + i) for i in range(len(tasks))]
        run.log_episodes("mine", 0, episodes := play(tasks, seeds, args.temperature))
        mined, looping, own = [], [], Survey(args.ignore_tools)
        for episode in (episode for episode in episodes if episode.end != "outage"):
            found, turns = own.add(log := Log.of(episode)), episode.turns
            mined += [
                (log.pair(a, b), sampled_pair(turns[a.turn], turns[b.turn])) for a, b in found
            ]
            looping += [episode] * bool(found)
        if not survey.counts["pairs"]:
            run.show(0, [with_notes(e) for e in looping[:8]], marks(looping[:8], args))
        return mined, vars(own)

    mined: list[tuple[Pair, Targets]] = []
    with tqdm(desc="mining pairs", total=args.mine_pairs) as progress:
        for played in range(0, args.mine_episodes, size):
            more, counted = run.once(Mined, partial(mine_batch, played), "mined", played)
            mined += more
            survey.merge(Survey(**counted))
            progress.update(min(len(mined), args.mine_pairs) - progress.n)
            if len(mined) >= args.mine_pairs:
                break
    return [pair for pair, _ in mined], [targets for _, targets in mined]


# ---- Fused loss and update -----------------------------------------------------------------------

# `fused_backward` equals token_loss(...).backward(), but never holds the logits of all N scored
# tokens over the vocabulary V. For n tokens at a time, it goes from hidden states [n, d] to logits,
# to two numbers a token, through the loss, and back. Then the backbone gets one backward pass.
# The kernel is the same in every script. This one has no use for its entropy and its temperature.

TokenLoss = Callable[[Tensor, Tensor, dict[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]
CHUNK = 1024  # n


def token_columns(targets: Sequence[Target], device: Any) -> dict[str, Tensor]:
    """What the kernel needs to know about each of the targets' N tokens, [N] each."""
    ids = torch.tensor([i for t in targets for i in t.ids], dtype=torch.long, device=device)
    ones = torch.ones(len(ids), device=device)
    return {"id": ids, "temperature": ones, "weight": torch.zeros_like(ones)}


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


@dataclass(frozen=True)
class Scores:
    """A micro-batch of P pairs, after one forward pass of each network."""

    output: Output  # the policy's, which a backward pass can start from
    token: dict[str, Tensor]
    lengths: Tensor  # [P, 2]
    logp: Tensor  # [P, 2], with no gradient
    ref_logp: Tensor  # [P, 2]
    gaps: list[float]  # between the reference and the sampler, for tokens that were sampled here


def score_pairs(
    pairs: Sequence[Targets], policy: Policy, reference: Network, args: Args
) -> Iterator[Scores]:
    """This rank's micro-batches. A pair's prompt is computed once for both of its replies."""
    for batch in policy.batches_of(pairs, max_tokens=args.micro_batch_tokens):
        targets = [target for pair in batch for target in pair]
        token, sizes = token_columns(targets, policy.device), [len(t.ids) for t in targets]
        reference_logp = logprobs(reference(targets), token).cpu().split(sizes)  # by reply
        output = policy(targets)
        policy_logp = logprobs(output, token).cpu().split(sizes)
        yield Scores(
            output=output,
            token=token,
            lengths=torch.tensor(sizes, dtype=torch.long).view(-1, 2),
            logp=torch.tensor([y.sum().item() for y in policy_logp]).view(-1, 2),
            ref_logp=torch.tensor([y.sum().item() for y in reference_logp]).view(-1, 2),
            gaps=[
                abs(ref - old)
                for y, target in zip(reference_logp, targets, strict=True)
                for ref, old in zip(y.tolist(), target.old_logprobs, strict=False)
            ],
        )


@torch.no_grad()
def kto_point(pairs: Sequence[Targets], policy: Policy, reference: Network, args: Args) -> float:
    """z, an estimate of KL(pi || pi_ref): the mean D of replies after another pair's prompt."""
    prompts = [chosen.prompt_ids for chosen, _ in [*pairs[1:], pairs[0]]]
    mismatched = [
        (Target(prompt_ids=x, ids=chosen.ids), Target(prompt_ids=x, ids=rejected.ids))
        for x, (chosen, rejected) in zip(prompts, pairs, strict=True)
    ]
    ratios = [s.logp - s.ref_logp for s in score_pairs(mismatched, policy, reference, args)]
    return max(fmean(gather([d for batch in ratios for d in batch.flatten().tolist()])), 0.0)


def pair_rows(scores: Scores, args: Args, z: float) -> list[dict[str, float]]:
    """What is logged of each pair."""
    d, per_token = scores.logp - scores.ref_logp, scores.logp / scores.lengths
    columns = {
        "loss": pair_loss(scores.logp, scores.ref_logp, scores.lengths, args, z),
        "margin": args.beta * (d[:, 0] - d[:, 1]),
        "reward_accuracy": d[:, 0] - d[:, 1] > 1e-3,  # rounding must not break the first tie
        "prefers_chosen": per_token[:, 0] > per_token[:, 1],
        "chosen_logp": scores.logp[:, 0],
        "rejected_logp": scores.logp[:, 1],
    }
    return [{name: float(c[i]) for name, c in columns.items()} for i in range(len(d))]


def means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def accumulate(
    pairs: Sequence[Targets], policy: Policy, reference: Network, args: Args
) -> dict[str, float]:
    """Adds the gradient of the pairs' mean loss to the policy's, and returns its metrics."""
    z = kto_point(pairs, policy, reference, args) if args.loss == "kto" else 0.0
    rows: list[dict[str, float]] = []
    gaps: list[float] = []
    for s in score_pairs(pairs, policy, reference, args):
        # L is no sum over tokens, so it cannot be formed chunk by chunk. But it sees only two
        # numbers a pair, and its derivative by each is the weight of that reply's tokens.
        logp = s.logp.clone().requires_grad_()
        loss = pair_loss(logp, s.ref_logp, s.lengths, args, z).sum() / len(pairs)
        (slopes,) = torch.autograd.grad(loss, logp)
        s.token["weight"].copy_(slopes.flatten().repeat_interleave(s.lengths.flatten()))
        fused_backward(token_loss, s.output, s.token)
        rows += pair_rows(s, args, z)
        gaps += s.gaps
    metrics, gaps = means(gather(rows)), gather(gaps)
    if gaps and args.temperature == 1:  # the sampler's log-probs are at its temperature
        metrics["logprob_gap"] = fmean(gaps)
    return metrics


def learn(
    pairs: Sequence[Targets],
    policy: Policy,
    reference: Network,
    optimizer: torch.optim.Optimizer,
    args: Args,
) -> dict[str, float]:
    metrics = accumulate(pairs, policy, reference, args)
    return metrics | {"grad_norm": policy.step(optimizer, max_norm=args.max_grad_norm)}


# ---- Evaluation ----------------------------------------------------------------------------------


def rollout_metrics(episodes: list[Episode], ignore: Sequence[str]) -> dict[str, Any]:
    """Giving up early also ends loops, so success and valid actions stand beside their rate."""
    samples: dict[str, list[Any]] = defaultdict(list)
    for episode in episodes:
        calls = calls_of(Log.of(episode), ignore)
        flags, first = loop_flags(calls), {call.key: call for call in reversed(calls)}
        repeats = [  # of each: did it bring a new result?
            not flag and call.observation != BLOCKED
            for call, flag in zip(calls, flags, strict=True)
            if call is not first[call.key]
        ]
        samples["tokens"].append(sum(episode.extra.get("tokens", [])))
        samples["loop_rate"].append(any(flags))
        samples["loop_steps"].append(sum(flags))
        samples["duplicate_proposals"].append(bool(repeats))
        samples["informative_repeats"] += repeats
        samples["failure_rate_looping"] += [not succeeded(episode)] * any(flags)
        samples["failure_rate_loop_free"] += [not succeeded(episode)] * (not any(flags))
    loops = {name: fmean(values) if values else None for name, values in samples.items()}
    return evaluation_metrics(episodes) | loops


def evaluate(
    play: Callable[..., list[Episode]], tasks: list[str], args: Args
) -> tuple[dict[str, Any], list[Episode]]:
    """One sampled and one greedy episode of each task. A gain in both is more than sharpening."""
    sampled, greedy = [], []
    for start in tqdm(range(0, len(tasks), args.episodes_at_once), "evaluation", leave=False):
        some = tasks[start : start + args.episodes_at_once]
        seeds = [stable_seed(args.seed, "evaluation", task) for task in some]
        sampled += play(some, seeds, args.temperature, args.blocker)
        greedy += play(some, seeds, 0.0, args.blocker)
    measure = partial(rollout_metrics, ignore=args.ignore_tools)
    result = measure(sampled) | result_of(greedy, "greedy_")
    result["greedy_loop_rate"] = measure(greedy)["loop_rate"]
    for name, own in by_category(sampled).items():  # such as the families of the built-in tasks
        result["categories"][name]["loop_rate"] = measure(own)["loop_rate"]
    return result, sampled


@torch.no_grad()
def evaluate_pairs(
    pairs: Sequence[Targets], policy: Policy, reference: Network, args: Args
) -> tuple[dict[str, Any], list[Episode]]:
    """With no environment, we can only ask which reply of a held-out pair the policy prefers."""
    z = kto_point(pairs, policy, reference, args) if args.loss == "kto" else 0.0
    batches = score_pairs(pairs, policy, reference, args)
    rows = gather([row for scores in batches for row in pair_rows(scores, args, z)])
    ci95 = wilson_interval(sum(row["prefers_chosen"] == 1 for row in rows), len(rows))
    return means(rows) | {"ci95": ci95, "n": len(rows)}, []


@torch.no_grad()
def check_pairs(
    pairs: Sequence[Targets], policy: Policy, reference: Network, args: Args
) -> list[list[float]]:
    """For `run.watch_trial`: is y+ preferred, and can the policy still write it?

    DPO can win its margin by making both replies unlikely, and the model then writes nonsense.
    """
    rows = []
    for s in score_pairs(pairs, policy, reference, args):
        per_token, fall = s.logp / s.lengths, (s.ref_logp - s.logp) / s.lengths
        intact = fall[:, 0] < MAX_FALL
        rows += torch.stack([intact & (per_token[:, 0] > per_token[:, 1]), intact], 1).tolist()
    return gather([[float(value) for value in row] for row in rows])


# ---- Main ----------------------------------------------------------------------------------------


def starting_model(envs: Environments | None, given: list[Pair], args: Args) -> str:
    """The model that training starts from. A demonstrator writes no summary, and gets a ledger."""
    texts = [] if envs else [m["content"] for pair in given for m in pair.prompt]
    warm = WarmStart(args, envs, vocabulary=[LEDGER.format("a, b"), *texts])
    for episode in warm.episodes:
        turns, episode.turns = episode.turns, []
        for turn in turns:
            memory = compress(episode, warm.chat, args)
            prompt = recall(episode, memory, warm.chat)
            episode.turns.append(replace(turn, prompt_ids=prompt, extra=asdict(memory)))
    return warm.train([[] for _ in warm.episodes])


def with_notes(episode: Episode) -> Episode:
    """For display: each turn is shown with the note that its prompt held."""
    notes = ({"role": "user", "content": turn.extra["note"]} for turn in episode.turns)
    turns = [replace(turn, shown=[next(notes), *turn.shown]) for turn in episode.turns]
    return replace(episode, turns=turns)


def marks(episodes: list[Episode], args: Args) -> list[Mark]:
    """Each call with its flag s, and beside a loop the reply that is preferred to it."""
    shown = []
    for i, episode in enumerate(episodes):
        calls = calls_of(Log.of(episode), args.ignore_tools)
        better = {loop.turn: recovery for loop, recovery in mine(calls)}
        for call, flag in zip(calls, loop_flags(calls), strict=True):
            mark = partial(Mark, episode=i, turn=call.turn)
            kind = "rejected" if call.turn in better else "context"
            shown.append(mark(kind=kind, text=call.reply, numbers={"t": call.turn, "s": flag}))
            if chosen := better.get(call.turn):
                shown.append(mark(kind="chosen", text=chosen.reply, numbers={"t'": chosen.turn}))
    return shown


def require_pairs(pairs: Sequence[Pair], survey: Survey) -> None:
    if not pairs:
        raise UserError(
            "there are no pairs to train on. A pair needs a loop that another call ends, and "
            "{looping_runs} of {runs} runs looped. Mine more runs, or an agent that forgets "
            "more.".format_map(survey.counts)
        )


def encode_given(given: list[Pair], chat: Chat, run: Run, args: Args) -> dict[str, list[Targets]]:
    """Pairs to train on and, with no environment, held-out ones: those of a tenth of the runs.

    A third as many runs again give the dev pairs, if there are enough to spare one.
    """
    encoded = [(pair.run, written_pair(pair, chat)) for pair in given]
    fit = [
        (name, targets)
        for name, targets in encoded
        if max(len(target.prompt_ids + target.ids) for target in targets) <= args.max_context
    ]
    if len(fit) < len(given):
        run.warn(f"{len(given) - len(fit)} of {len(given)} pairs exceed --max-context: left out")
    names = sorted({name for name, _ in fit}, key=stable_seed)
    held = set(names[: math.ceil(len(names) / 10)] if args.env == "none" else [])
    if given and len(held) == len(names):
        raise UserError(
            f"only {len(names)} runs have pairs that fit --max-context {args.max_context}, which "
            "leaves none to train on. With --env none, at least one is held out."
        )
    spare = math.ceil(len(held) / 3) if len(names) >= 10 and args.dev_tasks else 0
    dev = set(names[len(held) :][: min(spare, args.dev_tasks)])
    splits: dict[str, list[Targets]] = {"train": [], "dev": [], "held_out": []}
    for name, targets in fit:
        splits["held_out" if name in held else "dev" if name in dev else "train"].append(targets)
    return splits


def train(args: Args, envs: Environments | None, run: Run) -> None:
    """Pairs are `given` in files, or mined after the first evaluation, or `kept` for a resume."""
    survey, kept = Survey(args.ignore_tools), run.recall()
    given = [] if kept else read_pairs(args.pairs)  # all before a model loads
    if args.logs and not kept:
        given += survey.pairs_of(read_logs(args.logs))
        print("The logs hold {runs} runs, which give {pairs} pairs.".format_map(survey.counts))
        require_pairs(given, survey)
    tasks = envs.tasks("train") if envs and not (given or kept or args.eval_only) else []
    held_out = envs.tasks(args.eval_split)[: args.eval_tasks] if envs else []
    use_compiler(args.compile, args.device)
    start = run.saved_start() or starting_model(envs, given, args)
    chat = load_chat(start, bool(envs and envs.any_call_form))
    splits = encode_given(given, chat, run, args)
    for row in kept:
        splits[row["split"]].append((Target(**row["pair"][0]), Target(**row["pair"][1])))
    policy = Policy.from_args(start, args)
    reference = policy.reference()  # before a checkpoint is restored
    weights = policy.weights().values()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    sampler = load_sampler(policy, chat.stop_ids, args) if envs else None
    run.begin(start, policy, chat, optimizer)  # restores a checkpoint
    if envs and sampler:
        play = run.guarded(partial(rollout, envs, sampler, chat, args))
        measure = partial(evaluate, play, held_out, args)
    else:
        measure = partial(evaluate_pairs, splits["held_out"], policy, reference, args)
        run.show_prompt(splits["held_out"][0][0].prompt_ids)

    if not run.has_evaluated("before"):
        run.evaluated("before", *measure())
    if args.eval_only:
        return
    if not kept:
        written = given
        if given:
            run.show_pairs(given[:8])
        else:
            written, splits["train"] = mine_episodes(play, tasks, survey, run, args)
        run.save_pairs(written)
        if survey.counts:
            run.save_loops(survey.summary())
        if args.mine_only:
            return
        require_pairs(written, survey)
        run.keep({"split": s, "pair": [*map(vars, pair)]} for s in splits for pair in splits[s])

    pairs = splits["train"]
    size, one_pass = min(args.pairs_per_update, len(pairs)), -(-len(pairs) // args.pairs_per_update)
    if envs and sampler:
        run.watch(envs, sampler, partial(play, temperature=args.temperature))
    else:  # too few runs have no dev pairs, but a collapse shows on training pairs too
        dev = (splits["dev"] or pairs[:2])[: args.dev_tasks]
        check = partial(check_pairs, dev, policy, reference, args)
        run.watch_trial(lambda number: check() if number < 2 else [])  # a repeat is no evidence
    for update in run.updates(one_pass if args.updates is None else args.updates):
        batch = draw_tasks(pairs, update=update, count=size, seed=args.seed)
        with run.timing("update"):
            metrics = learn(batch, policy, reference, optimizer, args)
        run.log(update, metrics, [])
    run.conclude(measure)


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    if args.env == "none" and not (args.logs or args.pairs):
        raise UserError("--env none leaves nothing to mine: give --logs or --pairs")
    if args.mine_only and (args.pairs or args.eval_only or (args.logs and args.resume)):
        raise UserError("--mine-only does not go with --pairs, --eval-only, or a resume of --logs")
    with Run(args, f"DeLoop, --loss {args.loss}") as run:
        if args.logs and args.mine_only:  # a run at a time, so that logs of any size will do
            survey = Survey(args.ignore_tools)
            run.save_pairs(survey.pairs_of(tqdm(read_logs(args.logs), unit=" runs", leave=False)))
            run.save_loops(survey.summary())
            return
        with nullcontext() if args.env == "none" else Environments.from_args(args) as envs:
            run.announce(envs.description if envs else "pairs that were given or mined from logs")
            train(args, envs, run)
        run.finish()


if __name__ == "__main__":
    main()
