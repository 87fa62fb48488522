"""DeLoop: an agent's own loops, and its own recoveries from them, become preference pairs.

Chen et al., "DeLoop: Repeated Actions as Self-Supervision for Long-Horizon Agents",
arXiv 2610.19376.

An agent whose history is compressed repeats calls that it has made, and gets the same results.
Finding such loops needs no judge. The agent often leaves a loop by itself, and then its log holds
a better reply too. DeLoop pairs that reply with the repeated one, after the prompt in which the
loop happened, and trains with DPO. It needs no reward, so it also works on any agent's logs.

For a run with calls a_t, their normalized names and arguments kappa(a_t), and observations o_t:

    s_t = 1 if (kappa(a_t), o_t) = (kappa(a_i), o_i) for some i < t       repeats
    t'  = the first u > t with s_u = 0 and kappa(a_u) != kappa(a_t)       recoveries
    (x, y+, y-) = (the prompt at t, reply t', reply t), where s_t = 1     loop_pairs, sampled_pair
    D(y) = log pi(y | x) - log pi_ref(y | x)
    L    = mean over pairs of -log sigmoid(beta (D(y+) - D(y-)))          pair_loss

Loops are found in the whole log, while x is the compressed prompt that the agent really had (see
`compress`). pi_ref is the model before DPO. The loop rate is the share of runs with some s_t = 1.

Differences from the paper (docs/deloop.md has the full list):
  - The summary's prompt, the LoRA rank, and keeping the last turn whole are our choices.
  - A reply with no call is not a step, so it is neither a loop nor a recovery.
  - A repeat after a file change, such as a build, is not trained on, except with --preset paper.
  - Small models get SFT on demonstrations with loops, and a list of their calls (a "ledger") in
    place of a summary. The tiny model also gets drills in skipping what a list has had.

    python deloop.py                               # SmolLM2-135M on a CPU, Qwen on a GPU
    python deloop.py --logs my_logs/ --mine-only   # how often does your own agent loop?
    python deloop.py --logs my_logs/ --model NAME  # train on those loops

Read down to the end of `train` to know the method. The section "The equations" needs only torch,
so it can be pasted into any training loop.

Shapes: P pairs and N trained tokens in a micro-batch, n in a chunk, d hidden size, V vocabulary.
"""

import json
import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any, Literal, NamedTuple

import common  # noqa: F401  Before torch, so that its idle threads sleep and do not spin.

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from common import Action, Call, Chat, Environments, Episode, Message, Move, Reply, Sample, Step
from common import Turn, UserError, draw_batch, evaluation_metrics, plain_errors, printable
from common import result_of, stable_seed, succeeded, wilson_interval, with_retries
from common import without_thinking
from common.logs import HeldOut, Log, Masker, Pair, changes_files, encode_pair
from common.logs import read_logs, read_pairs
from common.model import Agent, Output, gather, load_agent, load_chat, share
from common.run import About, Checkpoints, Count, Fraction, Mark, Positive, Run, RunArgs
from common.run import check_loss, episode_trial, parse_args, warm_start


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """The paper's settings. PRESETS, at the end, scales them down to a machine."""

    # DeLoop
    loss: Literal["dpo", "ipo", "kto", "sft"] = "dpo"  # the other three are the paper's ablations
    beta: Positive = 0.05  # a smaller one lets the policy move further from the reference
    memory: Literal["summary", "truncate", "ledger", "full"] = "summary"  # replaces older turns
    history_tokens: int = 4096  # compress a longer history; with 0, all but the last turn
    blocker: bool = False  # a baseline: in evaluation, refuse every call that was made before

    # Pairs
    mine_pairs: Count = 8000  # play episodes until they give this many pairs
    mine_episodes: Count = 32000  # but play no more episodes than this
    logs: tuple[str, ...] = ()  # mine these files or folders of logs instead: see docs/logs.md
    pairs: tuple[str, ...] = ()  # or pool these files of pairs from other runs (DeLoop-Mix)
    ignore_tools: tuple[str, ...] = ()  # tools whose calls make no loop, such as those that poll
    after_changes: bool = True  # also train on repeats after a file change, as the paper does
    mine_only: bool = False  # stop before training; with --logs, no model is loaded

    # Training
    updates: int | None = None  # optimizer steps; by default, one pass over the pairs
    pairs_per_update: Count = 16  # batch size
    episodes_at_once: Count = 256  # parallel episodes in mining and evaluation
    lr: float = 8e-6  # AdamW learning rate
    weight_decay: float = 0.0  # AdamW weight decay
    max_grad_norm: Positive = 1.0  # gradient clipping threshold
    env: str = "codegym"  # a built-in one, path/to/file.py:Class, or none to evaluate on pairs

    # Other defaults for flags that all scripts have, which --help describes
    model: str = "Qwen/Qwen3-8B"
    lora_rank: int = 16
    max_turns: Count = 30
    eval_tasks: Count = 300
    warm_lr: Positive = 1e-3
    warm_skill: Fraction = 0.5


# ---- The equations: plain numbers and tensors ----------------------------------------------------

Columns = dict[str, Tensor]  # by name: a loss's inputs, one value per token, or its terms
Keys = Sequence[Hashable]  # kappa(a_t) for each call of a run, such as its name and arguments
Results = Sequence[Hashable]  # o_t for each call, or None if it was not logged


def repeats(keys: Keys, results: Results) -> list[bool]:
    """s_t: the same call with the same result, at any distance. A new result is not a loop."""
    if any(type(value) is Tensor for value in (*keys, *results)):
        raise TypeError("equal tensors are not equal keys: give calls and results as texts")
    seen = set()
    flags = []
    for key, result in zip(keys, results, strict=True):
        flags.append(result is not None and (key, result) in seen)
        seen.add((key, result))
    return flags


def recoveries(keys: Keys, flags: Sequence[bool]) -> list[tuple[int, int]]:
    """(t, t') for each loop step that the agent recovers from. Several may share one t'.

    The calls A B A A C, with the flags 0 0 1 1 0, give (2, 4) and (3, 4).
    """
    found: list[tuple[int, int]] = []  # in one pass, since a search from each t can be quadratic
    stuck: dict[Hashable, list[int]] = {}  # the loop steps that have no t' yet, by call
    for u, (key, flag) in enumerate(zip(keys, flags, strict=True)):
        if flag:
            stuck.setdefault(key, []).append(u)
        else:  # u ends every loop but those of its own call
            found += [(t, u) for other, steps in stuck.items() if other != key for t in steps]
            stuck = {key: stuck[key]} if key in stuck else {}
    return sorted(found)


def loop_pairs(keys: Keys, results: Results, turns: Sequence[int] = ()) -> list[tuple[int, int]]:
    """A run's pairs (t, t'), as indices of its calls. Success plays no part.

    If a reply can make several calls, `turns` must have the number of each call's reply.
    """
    flags = repeats(keys, results)
    # In real logs, two cases look like recoveries but are not. A call that was made before, and
    # whose result was not logged, may be a loop itself, so it is dropped.
    first: dict[Hashable, int] = {}
    for i, key in enumerate(keys):
        first.setdefault(key, i)
    steps = [i for i, key in enumerate(keys) if results[i] is not None or i == first[key]]
    # And parallel calls are written at once. Loops are sorted last within their reply, so that a
    # recovery always comes from a later reply.
    if len(turns):
        steps.sort(key=lambda i: (turns[i], flags[i]))
    found = recoveries([keys[i] for i in steps], [flags[i] for i in steps])
    return [(steps[t], steps[u]) for t, u in found]


def pair_loss(
    logp: Tensor,  # [P, 2]: log pi(y+ | x) and log pi(y- | x), summed over a reply's tokens
    ref_logp: Tensor,  # [P, 2]
    lengths: Tensor,  # [P, 2], in tokens
    args: "Args",
    z: float = 0.0,  # KTO's reference point: see kto_point
) -> Tensor:
    """Each pair's loss, [P]. Before the first step D = 0, so DPO's is ln 2."""
    d = logp - ref_logp
    if args.loss == "dpo":
        return -F.logsigmoid(args.beta * (d[:, 0] - d[:, 1]))
    if args.loss == "ipo":
        return (d[:, 0] / lengths[:, 0] - d[:, 1] / lengths[:, 1] - 1 / (2 * args.beta)) ** 2
    if args.loss == "kto":  # each reply on its own: y+ should rise above z, and y- fall below it
        return (F.sigmoid(args.beta * (z - d[:, 0])) + F.sigmoid(args.beta * (d[:, 1] - z))) / 2
    return -logp[:, 0] / lengths[:, 0]  # SFT: imitate the recovery, and ignore the loop


def token_loss(logp: Tensor, entropy: Tensor, token: Columns) -> tuple[Tensor, Columns]:
    """With weight = dL / d log pi(y | x) on each token of y, this sum has the gradient of L.

    `accumulate` gets those weights from `pair_loss`. It needs no entropy, and has no terms to log.

    This runs compiled, chunk by chunk. So write each term as (weight * value).sum(), never as a
    .mean(), and use torch.where instead of an `if` on a tensor. To change L, edit `pair_loss`.
    """
    return (token["weight"] * logp).sum(), {}


# ---- The method ----------------------------------------------------------------------------------

# A `Log` is one run of an agent, played here or read from a file. Each of its `calls` has
# kappa(a_t) as its `key`, o_t as its `observation`, and the `reply` that made the call.


def loop_flags(calls: Sequence[Call]) -> list[bool]:
    """s_t for each call."""
    return repeats([call.key for call in calls], [call.observation for call in calls])


def mine(calls: Sequence[Call]) -> list[tuple[Call, Call]]:
    """A run's (loop, recovery) pairs. One loop can give many."""
    keys = [call.key for call in calls]
    results = [call.observation for call in calls]
    turns = [call.turn for call in calls]
    found = loop_pairs(keys, results, () if -1 in turns else turns)  # -1: its reply is unknown
    pairs = [(calls[t], calls[u]) for t, u in found]
    # Leave out y+ = y-, which teaches nothing. Calls from another trainer may have no `reply`.
    return [(loop, end) for loop, end in pairs if not loop.reply or loop.reply != end.reply]


class Loops(NamedTuple):
    """What was found in one run."""

    log: Log
    calls: list[Call]  # without those of ignored tools
    flags: list[bool]  # s_t
    pairs: list[tuple[Call, Call]]
    since: dict[int, dict[str, bool]]  # by id(loop): its after_file_change and after_user_message


def find_loops(log: Log, ignore: Sequence[str]) -> Loops:
    calls = [call for call in log.calls if call.tool not in ignore] if ignore else log.calls
    flags = loop_flags(calls)
    if not any(flags):  # true of most runs, whose calls then need no search for file changes
        return Loops(log, calls, flags, pairs=[], since={})
    # A fork begins with a copy of another run, which has already given the pairs of that part.
    pairs = [(loop, end) for loop, end in mine(calls) if end.turn not in log.inherited]
    return Loops(log, calls, flags, pairs, since_last_time(log.calls))


def text_pair(loops: Loops, loop: Call, recovery: Call) -> Pair:
    """(x, y+, y-). y+ follows the loop's prompt, though it was written later, with more context."""
    return Pair(
        prompt=loops.log.prompt(loop),
        chosen=recovery.reply,
        rejected=loop.reply,
        tools=loops.log.tools,
        run=loops.log.name,
        task=loops.log.task or "",
        **loops.since[id(loop)],
    )


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """A reply y (`ids`) after its prompt x (`prompt_ids`)."""

    old_logprobs: Sequence[float] = ()  # the sampler's, only to check it against the reference


Targets = tuple[Target, Target]  # (x, y+) and (x, y-)


def sampled_pair(loop: Turn, recovery: Turn) -> Targets:
    """The same pair as tokens, exactly as they were sampled."""
    return (
        Target(prompt_ids=loop.prompt_ids, ids=recovery.reply.ids),
        Target(prompt_ids=loop.prompt_ids, ids=loop.reply.ids, old_logprobs=loop.reply.logprobs),
    )


def trains_on(pair: Pair, args: Args) -> bool:
    """Optionally skip a repeat after a file change: rerunning a test after a fix is right."""
    return args.after_changes or not pair.after_file_change


def collect_pairs(agent: Agent, envs: Environments, run: Run, args: Args) -> list[Targets]:
    """Play and mine, once, before any training, until there are --mine-pairs."""
    texts: list[Pair] = []  # all pairs, for pairs.jsonl
    pairs: list[Targets] = []  # those to train on
    survey = Survey(args.ignore_tools)  # the counts of loops.json
    progress = tqdm(range(0, args.mine_episodes, args.episodes_at_once), "mining")
    for played in progress:
        batch_key = ("mined", played)
        if not run.has(batch_key):  # a resume does not play a batch again
            # 1. Play training tasks with the starting model, whose history gets compressed.
            episodes = rollout(agent, envs, args, new_batch(envs, played, args))
            run.log_episodes("mine", 0, episodes)

            # 2. Flag the loops, and pair each one with its recovery.
            episodes = [episode for episode in episodes if episode.end != "outage"]
            found = [find_loops(Log.of(episode), args.ignore_tools) for episode in episodes]
            every = ((loops, *calls) for loops in found for calls in loops.pairs)
            mined = [  # Each repeats its prompt, so long episodes could fill the disk with pairs.
                (text_pair(loops, loop, recovery), sampled_pair(loop.sampled, recovery.sampled))
                for loops, loop, recovery in islice(every, args.mine_pairs)
            ]
            if not texts:  # examples for the report
                show_loops(run, episodes, found)
            counts = Survey.of(found, args.ignore_tools)
            run.put(batch_key, (mined, counts))

        # The batch is always read back, so that a resume gets exactly the same pairs.
        mined, counts = run.get(batch_key, tuple[list[tuple[Pair, Targets]], Survey])
        survey.merge(counts)
        texts += [text for text, _ in mined]
        pairs += [pair for text, pair in mined if trains_on(text, args)]
        progress.set_postfix_str(f"{len(pairs):,} of {args.mine_pairs:,} pairs")
        if len(pairs) >= args.mine_pairs:
            break
    save_pairs(run, texts, survey)
    if spare := survey.counts["pairs"] - len(texts):
        run.note("Mining", f"One batch gave more than --mine-pairs, so {spare:,} were not kept.")
    if not args.mine_only:
        require_pairs(texts, survey, run, args)  # raises an error if there is none to train on
    return pairs


def train(agent: Agent, saver: Checkpoints, run: Run, args: Args, pairs: list[Targets]) -> None:
    # 3. Minimize L, offline, by default in one pass over the pairs.
    weights = agent.policy.weights().values()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    size = min(args.pairs_per_update, len(pairs))
    last = math.ceil(len(pairs) / size) if args.updates is None else args.updates
    for update in saver.updates(last, optimizer):  # restores and saves checkpoints
        batch = draw_batch(pairs, update, size, args.seed)
        metrics = accumulate(batch, agent, args)  # runs pi and pi_ref, and backpropagates pair_loss
        metrics["grad_norm"] = agent.policy.step(optimizer, max_norm=args.max_grad_norm)
        run.log(update, metrics)


# ---- Rollout with a compressed history, and evaluation -------------------------------------------

SUMMARISE = (
    "Your earlier turns are about to be removed. Write a summary to go on from: the calls that you "
    "have made, what each has shown, and what is left to do. Make no call now."
)
SUMMARY = "Summary of your earlier turns: {}"
LEDGER = "Calls so far: {}"
BLOCKED = "Refused: you have made this call before."


@dataclass(frozen=True)
class Memory:
    """A prompt holds the task, then a note in place of the older turns, then the recent turns."""

    first: int = 0  # the oldest turn that is kept whole
    note: str = ""


def memory_of(episode: Episode) -> Memory:
    """The memory of its latest prompt, which `rollout` stores in `turn.extra`."""
    return Memory(**episode.turns[-1].extra) if episode.turns else Memory()


def calls_made(episode: Episode) -> list[str]:
    return list(dict.fromkeys(turn.action.key for turn in episode.turns if turn.action))


def build_prompt(episode: Episode, memory: Memory, chat: Chat) -> list[int]:
    """The next prompt. The turns that it keeps have the tokens that were sampled."""
    if memory == memory_of(episode):
        return chat.prompt(episode.history(), episode.unseen)
    note = [{"role": "user", "content": memory.note}] if memory.note else []
    prompt = chat.prompt([], episode.start.messages + note)
    for turn in episode.turns[memory.first :]:
        prompt = chat.prompt(prompt + turn.reply.ids, turn.step.messages)
    return prompt


def compress(episode: Episode, chat: Chat, args: Args) -> Memory:
    """The next turn's memory. It changes only past the budget, and always keeps the last turn.

    Truncation leaves no note. Otherwise the note is a ledger, or `rollout` swaps in a summary.
    """

    def too_long(memory: Memory) -> bool:
        if args.memory == "full" or memory.first >= len(episode.turns) - 1:
            return False
        history = len(build_prompt(episode, memory, chat)) - len(episode.turns[0].prompt_ids)
        return history > args.history_tokens

    memory = memory_of(episode)
    while args.memory == "truncate" and too_long(memory):
        memory = Memory(memory.first + 1)
    if not too_long(memory):
        return memory
    return Memory(len(episode.turns) - 1, LEDGER.format(", ".join(calls_made(episode))))


def summary_prompt(episode: Episode, chat: Chat) -> list[int]:
    """All that the agent would have seen next, and then the request for a summary."""
    request = {"role": "user", "content": SUMMARISE}
    return chat.prompt(episode.history(), [*episode.unseen, request])


@with_retries  # plays an episode again if the environment was down
def rollout(
    agent: Agent,
    envs: Environments,
    args: Args,
    planned: list[Episode],
    greedy: bool = False,
    blocker: bool = False,
) -> list[Episode]:
    """Play the episodes in parallel, one turn at a time."""
    chat = agent.chat
    episodes = envs.reset(share(planned))

    def sample(prompts: dict[int, list[int]], *place: str | int) -> dict[int, Reply]:
        """The policy's replies, by episode. An episode whose prompt is too long ends."""
        fit = [i for i in prompts if len(prompts[i]) + args.max_reply_tokens <= args.max_context]
        for i in prompts.keys() - fit:
            episodes[i].end = "context_limit"
        replies = agent.sampler.sample(
            [prompts[i] for i in fit],
            seeds=[stable_seed(episodes[i].seed, *place) for i in fit],
            temperature=0.0 if greedy else args.temperature,
            max_tokens=args.max_reply_tokens,
        )
        for i, reply in zip(fit, replies, strict=True):  # for the cost of a task
            episodes[i].extra.setdefault("tokens", []).append(len(prompts[i]) + len(reply.ids))
        return dict(zip(fit, replies, strict=True))

    for t in range(args.max_turns):
        memories = {i: compress(e, chat, args) for i, e in enumerate(episodes) if e.end is None}
        if args.memory == "summary":  # the policy writes it, but is not trained on it
            due = [i for i, memory in memories.items() if memory != memory_of(episodes[i])]
            requests = {i: summary_prompt(episodes[i], chat) for i in due}
            for i, reply in sample(requests, "summary", t).items():
                summary = without_thinking(chat.reply_text(reply.ids))
                memories[i] = replace(memories[i], note=SUMMARY.format(summary))
        active = [i for i in memories if episodes[i].end is None]
        prompts = {i: build_prompt(episodes[i], memories[i], chat) for i in active}
        moves = [
            Move(episodes[i], chat.reply_text(reply.ids), prompts[i], reply, asdict(memories[i]))
            for i, reply in sample(prompts, "reply", t).items()
        ]
        envs.step(moves, intercept=refuse_repeat if blocker else None)
    agent.sampler.release()
    return gather(envs.finish(episodes))  # under torchrun, each rank has played its share


def new_batch(envs: Environments, played: int, args: Args) -> list[Episode]:
    """The episodes to mine next, after `played` others."""
    size = args.episodes_at_once
    tasks = draw_batch(envs.tasks("train"), played // size + 1, size, args.seed)
    return [
        Episode(task=task, seed=stable_seed(args.seed, "mine", played + i))
        for i, task in enumerate(tasks[: args.mine_episodes - played])
    ]


def evaluate(agent: Agent, envs: Environments, args: Args) -> tuple[dict[str, Any], list[Episode]]:
    """Play each held-out task sampled, and greedily: less randomness alone is no gain there.

    Giving up early also ends loops, so success and valid actions stand beside their rate.
    """
    agent.sampler.sync(agent.policy)
    tasks = envs.tasks(args.eval_split)[: args.eval_tasks]
    planned = [Episode(task=t, seed=stable_seed(args.seed, "evaluation", t)) for t in tasks]
    play = partial(rollout, agent, envs, args.for_evaluation(), blocker=args.blocker)
    sampled, greedy = [], []
    for start in tqdm(range(0, len(planned), args.episodes_at_once), "evaluation", leave=False):
        batch = planned[start : start + args.episodes_at_once]
        sampled += play(batch)
        greedy += play(batch, greedy=True)
    measure = partial(loop_metrics, ignore=args.ignore_tools)
    result = evaluation_metrics(sampled) | measure(sampled) | result_of(greedy, "greedy_")
    result["greedy_loop_rate"] = measure(greedy)["loop_rate"]
    for name, numbers in result["categories"].items():
        own = [e for e in sampled if str(e.start.facts.get("category")) == name]
        numbers["loop_rate"] = measure(own)["loop_rate"]
    return result, sampled


def loop_metrics(episodes: Sequence[Episode], ignore: Sequence[str]) -> dict[str, Any]:
    samples: dict[str, list[Any]] = defaultdict(list)
    samples |= {"failure_rate_looping": [], "failure_rate_loop_free": []}
    for episode in episodes:
        _, calls, flags, *_ = find_loops(Log.of(episode), ignore)
        first = {call.key: call for call in reversed(calls)}
        informative = [  # for each repeated call: did it bring a new result?
            not flag and call.observation != BLOCKED
            for call, flag in zip(calls, flags, strict=True)
            if call is not first[call.key]
        ]
        samples["tokens"].append(sum(episode.extra.get("tokens", [])))
        samples["compressed"].append(any(turn.extra.get("first") for turn in episode.turns))
        samples["loop_rate"].append(any(flags))
        samples["loop_steps"].append(sum(flags))
        samples["duplicate_proposals"].append(bool(informative))
        samples["informative_repeats"] += informative
        kind = "looping" if any(flags) else "loop_free"
        samples[f"failure_rate_{kind}"].append(not succeeded(episode))
    return {name: fmean(values) if values else None for name, values in samples.items()}


@torch.no_grad()
def evaluate_pairs(pairs: Sequence[Targets], agent: Agent, args: Args) -> dict[str, Any]:
    """With no environment, we can only ask which reply of a held-out pair the policy prefers."""
    z = kto_point(pairs, agent, args)
    rows = []
    for s in score_pairs(pairs, agent, args):
        rows += pair_rows(s, pair_loss(s.logp, s.ref_logp, s.lengths, args, z), args)
    rows = gather(rows)
    ci95 = wilson_interval(sum(row["prefers_chosen"] == 1 for row in rows), len(rows))
    return means(rows) | {"ci95": ci95, "n": len(rows)}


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


def token_columns(targets: Sequence[Target], device: Any) -> Columns:
    """Flatten the targets into one [N] tensor for each input of the loss."""
    ids = torch.tensor([i for t in targets for i in t.ids], dtype=torch.long, device=device)
    ones = torch.ones(len(ids), device=device)
    return {"id": ids, "temperature": ones, "weight": torch.zeros_like(ones)}


class Scores(NamedTuple):
    """A micro-batch of P pairs, after one forward pass of each model."""

    output: Output  # the policy's, which a backward pass can start from
    token: Columns
    logp: Tensor  # [P, 2], with no gradient
    ref_logp: Tensor  # [P, 2]
    lengths: Tensor  # [P, 2]
    gaps: list[float]  # between the reference and the sampler, for tokens that were sampled here


def score_pairs(pairs: Sequence[Targets], agent: Agent, args: Args) -> Iterator[Scores]:
    """Yield this rank's micro-batches. A pair's prompt is computed once for both replies."""

    def by_reply(logp: Tensor, sizes: list[int]) -> Tensor:
        return torch.tensor([y.sum().item() for y in logp.cpu().split(sizes)]).view(-1, 2)

    assert agent.reference
    for batch in agent.policy.batches_of(pairs, max_tokens=args.micro_batch_tokens):
        targets = [target for pair in batch for target in pair]
        sizes = [len(target.ids) for target in targets]
        token = token_columns(targets, agent.policy.device)
        ref_logp = logprobs(agent.reference(targets), token)
        output = agent.policy(targets)
        yield Scores(
            output=output,
            token=token,
            logp=by_reply(logprobs(output, token), sizes),
            ref_logp=by_reply(ref_logp, sizes),
            lengths=torch.tensor(sizes, dtype=torch.long).view(-1, 2),
            gaps=sampler_gaps(targets, ref_logp, args.temperature),
        )


def accumulate(pairs: Sequence[Targets], agent: Agent, args: Args) -> dict[str, float]:
    """Add the gradient of L to the policy's, over micro-batches, and return the metrics."""
    z = kto_point(pairs, agent, args)
    rows, gaps = [], []
    for s in score_pairs(pairs, agent, args):
        # L is not a sum over tokens, so it cannot be computed chunk by chunk. Use the chain rule:
        # its derivative by a reply's log-prob becomes the weight of that reply's tokens.
        logp = s.logp.clone().requires_grad_()
        losses = pair_loss(logp, s.ref_logp, s.lengths, args, z)
        (slopes,) = torch.autograd.grad(losses.sum() / len(pairs), logp)
        s.token["weight"].copy_(slopes.flatten().repeat_interleave(s.lengths.flatten()))
        fused_backward(token_loss, s.output, s.token)
        rows += pair_rows(s, losses, args)
        gaps += s.gaps
    gaps = gather(gaps)
    return means(gather(rows)) | ({"logprob_gap": fmean(gaps)} if gaps else {})


# ---- Appendix: baselines -------------------------------------------------------------------------


@torch.no_grad()
def kto_point(pairs: Sequence[Targets], agent: Agent, args: Args) -> float:
    """--loss kto: z estimates KL(pi || pi_ref) as max(0, mean D) of replies after other prompts."""
    if args.loss != "kto":
        return 0.0
    prompts = [chosen.prompt_ids for chosen, _ in [*pairs[1:], pairs[0]]]
    mismatched = [
        (Target(prompt_ids=x, ids=chosen.ids), Target(prompt_ids=x, ids=rejected.ids))
        for x, (chosen, rejected) in zip(prompts, pairs, strict=True)
    ]
    ratios = [s.logp - s.ref_logp for s in score_pairs(mismatched, agent, args)]
    return max(fmean(gather([d for batch in ratios for d in batch.flatten().tolist()])), 0.0)


def refuse_repeat(episode: Episode, action: Action) -> Step | None:
    """--blocker: answer a repeated call in the environment's place."""
    refusal = Step(messages=[{"role": "user", "content": BLOCKED}], valid=False)
    return refusal if action.key in calls_made(episode) else None


# ---- Appendix: counting loops --------------------------------------------------------------------

SINCE = ("after_file_change", "after_user_message")
# Each pair repeats its run so far, so without a limit they grow with the square of its length.
MAX_PROMPT = 500_000  # characters: a context of 128k tokens


def since_last_time(calls: Sequence[Call]) -> dict[int, dict[str, bool]]:
    """For each loop step, by id(call): what has happened since that call last had that result."""
    found = {}
    latest: dict[tuple[str, str | None], tuple[int, int]] = {}  # the two counts at that time
    changes = 0  # of files, so far
    for call in calls:
        signature = (call.key, call.observation)
        if call.observation is not None and signature in latest:
            changes_then, user_turn_then = latest[signature]
            found[id(call)] = {
                "after_file_change": changes > changes_then,
                "after_user_message": call.user_turn > user_turn_then,
            }
        changes += changes_files(call.key, call.observation, call.failed)
        latest[signature] = (changes, call.user_turn)
    return found


@dataclass
class Survey:
    """Mines logs one at a time, and counts what it finds, for loops.json."""

    ignore: Sequence[str] = ()  # tools whose calls are not steps
    counts: Counter[str] = field(default_factory=Counter)
    tools: dict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    examples: list[dict[str, Any]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # files and runs, each with the reason

    @classmethod
    def of(cls, found: list[Loops], ignore: Sequence[str]) -> "Survey":
        survey = cls(ignore)
        for loops in found:
            survey.count(loops)
        return survey

    def add(self, log: Log) -> list[tuple[Call, Call]]:
        """Count a run, and return its (loop, recovery) pairs."""
        return self.count(find_loops(log, self.ignore)).pairs

    def pairs_of(
        self, logs: Iterable[Log], masker: Masker | None = None, max_context: int = 0
    ) -> Iterator[Pair]:
        """Count each run, and yield its pairs, with no credentials."""
        masker, limit = masker or Masker(), max(MAX_PROMPT, 4 * max_context)
        for log in logs:
            loops = find_loops(log, self.ignore)
            if any(loops.flags):  # No text of any other run is kept.
                masker.mask(log)
            self.count(loops)
            sizes = log.prompt_sizes() if loops.pairs else {}
            fit = [(loop, end) for loop, end in loops.pairs if sizes[loop.turn] <= limit]
            self.counts["pairs_too_long"] += len(loops.pairs) - len(fit)
            self.counts["masked_credentials"] = len(masker.found)
            yield from (text_pair(loops, loop, end) for loop, end in fit)

    def count(self, loops: Loops) -> Loops:
        log, calls, flags, pairs, since = loops
        own = [call for call in calls if call.turn not in log.inherited]
        steps = [c for c, s in zip(calls, flags, strict=True) if s and c.turn not in log.inherited]
        self.counts.update(
            runs=1,
            steps=len(own),
            inherited_calls=len(calls) - len(own),
            looping_runs=int(bool(steps)),
            loop_steps=len(steps),
            pairs=len(pairs),
            pairs_across_user=sum(a.user_turn != b.user_turn for a, b in pairs),
            runs_without_calls=int(not calls),
            ignored_calls=len(log.calls) - len(calls),
            calls_without_result=sum(call.observation is None for call in own),
        )
        for what in SINCE:
            self.counts[f"loop_steps_{what}"] += sum(since[id(call)][what] for call in steps)
            self.counts[f"pairs_{what}"] += sum(since[id(loop)][what] for loop, _ in pairs)
        self.tools["looping_tools"].update(call.tool for call in steps)
        self.tools["chosen_tools"].update(chosen.tool for _, chosen in pairs)
        if pairs and len(self.examples) < 3:
            loop, recovery = pairs[0]
            example = {"run": log.name, "repeated": loop.key, "observation": loop.observation}
            self.examples.append(example | {"recovery": recovery.key})
        return loops

    def merge(self, other: "Survey") -> None:
        self.counts.update(other.counts)
        for name, counts in other.tools.items():
            self.tools[name].update(counts)
        self.examples = [*self.examples, *other.examples][:3]

    def summary(self) -> dict[str, Any]:
        tools = {name: dict(counts.most_common()) for name, counts in self.tools.items()}
        rate = self.counts["looping_runs"] / self.counts["runs"]
        lists = {"examples": self.examples, "left_out": self.left_out}
        return {**self.counts, "loop_rate": rate, **tools, **lists}


SURVEY = """Loop rate: {loop_rate:.1%}, or {looping_runs:,} of {runs:,} runs
Loop steps: {loop_steps:,} of {steps:,} tool calls
  after a file change since the same call: {loop_steps_after_file_change:,}
  after a user message since the same call: {loop_steps_after_user_message:,}
Files and runs that were left out: {left_out:,}
Runs with no call: {runs_without_calls:,}
Calls with no result: {calls_without_result:,}
Calls that were ignored: {ignored_calls:,}
Calls that a fork has from another run, and that count only there: {inherited_calls:,}
Credentials that were masked: {masked_credentials:,}
Tools that loop most: {looping_tools}
Tools that end a loop: {chosen_tools}
Pairs: {pairs:,}, in {file}
  after a file change, and trained only with --after-changes: {pairs_after_file_change:,}
  with a user message between the loop and its recovery: {pairs_across_user:,}
  not in that file, as their prompt is too long for a model: {pairs_too_long:,}"""


def save_pairs(run: Run, pairs: Iterable[Pair], survey: Survey) -> None:
    """Write pairs.jsonl and, if any run was mined, write and print its counts."""
    run.write("pairs.jsonl", (pair.as_row() for pair in pairs))
    if not survey.counts:
        return
    run.write("loops.json", summary := survey.summary())
    shown: dict[str, Any] = defaultdict(int, summary)
    shown |= {"left_out": len(survey.left_out), "file": run.path / "pairs.jsonl"}
    for name, tools in survey.tools.items():
        shown[name] = ", ".join(f"{tool} {n:,}" for tool, n in tools.most_common(8)) or "none"
    lines = [SURVEY.format_map(shown)]
    for example in survey.examples:
        lines += ["", f"In {example['run']}:"]
        parts = ("repeated", "observation", "recovery")
        lines += [f"  {part}: {' '.join(example[part].split())[:120]}" for part in parts]
    print(printable("\n".join(lines)))


# ---- Appendix: pairs from --logs and --pairs -----------------------------------------------------

MAX_FALL = 1.0  # nats per token: the model can no longer write a chosen reply that fell further


@dataclass(frozen=True)
class Splits:
    train: list[Targets]
    dev: list[Targets] = field(default_factory=list)
    held_out: list[Targets] = field(default_factory=list)


def check_flags(args: Args) -> None:
    if args.env == "none" and not (args.logs or args.pairs):
        raise UserError("--env none leaves nothing to mine: give --logs or --pairs")
    if args.mine_only and (args.pairs or args.eval_only or (args.logs and args.resume)):
        raise UserError(
            "--mine-only cannot be used with --pairs, --eval-only, or a resume of --logs"
        )


def given_pairs(survey: Survey, envs: Environments | None, run: Run, args: Args) -> list[Pair]:
    """The pairs of --pairs and --logs, without credentials, and without any held-out task."""
    if not (args.pairs or args.logs):
        return []
    held_out, masker, dropped = envs and HeldOut(envs), Masker(), Counter[str]()

    def may_train(kind: str, task: str | None, messages: list[Message]) -> bool:
        if held_out and held_out.has(task, messages):
            dropped[kind] += 1
            return False
        return True

    pairs = [pair for pair in read_pairs(args.pairs) if may_train("pairs", pair.task, pair.prompt)]
    pairs = masker.masked_pairs(pairs)
    if args.logs:
        logs = read_logs(args.logs, survey.left_out)
        logs = (log for log in logs if may_train("runs", log.task, log.messages))
        pairs += survey.pairs_of(logs, masker, args.max_context)
        print("The logs hold {runs} runs, which give {pairs} pairs.".format_map(survey.counts))
    run.note("Credentials", masker.notice())
    if dropped:
        counts = " and ".join(f"{count:,} {kind}" for kind, count in dropped.items())
        line = f"{counts} are of dev or test tasks of --env {args.env}, and are left out."
        if not pairs:
            raise UserError(f"there are no pairs to train on: {line}")
        run.note("Held out", line)
    require_pairs(pairs, survey, run, args)
    return pairs


def require_pairs(pairs: list[Pair], survey: Survey, run: Run, args: Args) -> None:
    if not pairs and survey.counts["pairs_too_long"]:
        raise UserError("there are no pairs to train on: every prompt exceeds --max-context")
    if not pairs:
        raise UserError(
            "there are no pairs to train on. A pair needs a loop that another call ends, and "
            "{looping_runs} of {runs} runs looped. Mine more runs, or an agent that forgets "
            "more.".format_map(survey.counts)
        )
    if skipped := sum(not trains_on(pair, args) for pair in pairs):
        line = (
            f"{skipped} of {len(pairs)} pairs repeat a call after a file change, and are not "
            "trained on. --after-changes trains on them, as the paper does."
        )
        if skipped == len(pairs):
            raise UserError(f"there are no pairs to train on: {line}")
        run.note("Pairs", line)


def written_pair(pair: Pair, chat: Chat) -> Targets:
    """Tokenize a pair that comes as text, from --logs or --pairs."""
    x, chosen, rejected = encode_pair(pair, chat)  # with calls in the template's own form
    return Target(prompt_ids=x, ids=chosen), Target(prompt_ids=x, ids=rejected)


def tokenized(pairs: list[Pair], chat: Chat, run: Run, args: Args) -> list[tuple[str, Targets]]:
    """Each pair's run and tokens, unless the template cannot write the pair or it is too long."""
    fit, refusals = [], []
    for pair in pairs:
        try:
            targets = written_pair(pair, chat)
        except ValueError as error:
            refusals.append(f"{pair.run}, as {error}")
            continue
        if max(len(y.prompt_ids) + len(y.ids) for y in targets) <= args.max_context:
            fit.append((pair.run, targets))
    written = len(pairs) - len(refusals)
    if refusals and not written:
        raise UserError(f"no pair can be written for this model, such as that of {refusals[0]}")
    if refusals:
        run.warn(f"{len(refusals)} pairs are left out, such as that of {refusals[0]}")
    if too_long := written - len(fit):
        run.warn(f"{too_long} of {written} pairs exceed --max-context: left out")
    return fit


def split_by_run(pairs: list[tuple[str, Targets]], run: Run, args: Args) -> Splits:
    """With no environment, the pairs of a tenth of the runs are held out.

    A third as many runs again give the dev pairs, if there are enough to spare one.
    """
    names = sorted({name for name, _ in pairs}, key=stable_seed)
    held = math.ceil(len(names) / 10) if args.env == "none" else 0
    if held == len(names):
        raise UserError(
            f"only {len(names)} runs have pairs that fit --max-context {args.max_context}, "
            "which leaves none to train on. With --env none, at least one is held out."
        )
    dev = min(math.ceil(held / 3), args.dev_tasks) if len(names) >= 10 else 0

    # Forks and repeated attempts share prompts, and each prompt must stay on one side.
    sides: list[list[Targets]] = []
    taken: set[tuple[int, ...]] = set()
    for some in ({*names[:held]}, {*names[held : held + dev]}, {*names[held + dev :]}):
        taken.update(tuple(chosen.prompt_ids) for side in sides for chosen, _ in side)
        own = (targets for name, targets in pairs if name in some)
        sides.append([targets for targets in own if tuple(targets[0].prompt_ids) not in taken])
    splits = Splits(held_out=sides[0], dev=sides[1], train=sides[2])
    if shared := len(pairs) - sum(map(len, sides)):
        line = f"{shared} of {len(pairs)} pairs have a held-out pair's prompt, and are left out."
        if not splits.train:
            raise UserError(f"there are no pairs to train on: {line}")
        run.note("Held out", line)
    return splits


@torch.no_grad()
def pair_trial(splits: Splits, agent: Agent, args: Args, number: int) -> list[list[float]]:
    """With no environment, check whether the policy prefers y+, and can still write it.

    DPO can win its margin by making both replies unlikely, and the model then writes nonsense.
    """
    if number >= 2:  # a further round on the same pairs is no new evidence
        return []
    # Too few runs leave no dev pairs, but a collapse shows on training pairs too.
    dev = (splits.dev or splits.train[:2])[: args.dev_tasks]
    rows = []
    for s in score_pairs(dev, agent, args):
        per_token = s.logp / s.lengths
        intact = ((s.ref_logp - s.logp) / s.lengths)[:, 0] < MAX_FALL
        preferred = intact & (per_token[:, 0] > per_token[:, 1])
        rows += torch.stack([preferred, intact], dim=1).float().tolist()
    return gather(rows)


# ---- Appendix: what a run logs -------------------------------------------------------------------

SHOWN = 8  # episodes or pairs in the report


def sampler_gaps(targets: Sequence[Target], ref_logp: Tensor, temperature: float) -> list[float]:
    """Return how far the sampler's log-probs are from those of the model that it sampled from."""
    if temperature != 1:  # the sampler's are at its temperature, and the trainer's at 1
        return []
    replies = zip(ref_logp.cpu().split([len(t.ids) for t in targets]), targets, strict=True)
    return [
        abs(ours - old)
        for logp, target in replies
        for ours, old in zip(logp.tolist(), target.old_logprobs, strict=False)
    ]


def pair_rows(scores: Scores, losses: Tensor, args: Args) -> list[dict[str, float]]:
    d = scores.logp - scores.ref_logp
    per_token = scores.logp / scores.lengths
    columns = {
        "loss": losses.detach(),
        "margin": args.beta * (d[:, 0] - d[:, 1]),
        "reward_accuracy": d[:, 0] - d[:, 1] > 1e-3,  # rounding must not break the first tie
        "prefers_chosen": per_token[:, 0] > per_token[:, 1],
        "chosen_logp": scores.logp[:, 0],
        "rejected_logp": scores.logp[:, 1],
    }
    return [{name: float(c[i]) for name, c in columns.items()} for i in range(len(d))]


def means(rows: list[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def warn_if_worse(after: dict[str, Any], run: Run) -> None:
    """An agent that gives up or makes invalid calls has fewer loops too."""
    before = json.loads((run.path / "eval.json").read_bytes())["before"]
    if "success" in before and after["success"] < before["ci95"][0]:
        run.warn(
            f"Success fell from {before['success']:.1%} to {after['success']:.1%}, below the "
            "start's 95% interval, so a lower loop rate is no gain. Lower --lr, or raise --beta."
        )


def show_loops(run: Run, episodes: list[Episode], found: list[Loops]) -> None:
    """For the report: each call with its flag s, and beside a loop the reply that is preferred."""
    looping = [(e, loops) for e, loops in zip(episodes, found, strict=True) if loops.pairs]
    refusals = [not end.sampled.step.valid for loops in found for _, end in loops.pairs]
    if any(refusals):
        line = f"In the first batch's {len(refusals)} pairs, {sum(refusals)} chosen replies were"
        run.note("Recoveries", f"{line} invalid calls. DeLoop trains on those too.")
    looping.sort(key=lambda own: not all(end.sampled.step.valid for _, end in own[1].pairs))
    group, marks = [], []
    for i, (episode, loops) in enumerate(looping[:SHOWN]):
        turns = [  # each with the note that its prompt held
            replace(turn, shown=[{"role": "user", "content": turn.extra["note"]}, *turn.shown])
            for turn in episode.turns
        ]
        group.append(replace(episode, turns=turns))
        better = {loop.turn: recovery for loop, recovery in loops.pairs}
        for call, flag in zip(loops.calls, loops.flags, strict=True):
            mark = partial(Mark, episode=i, turn=call.turn)
            kind = "rejected" if call.turn in better else "context"
            marks.append(mark(kind=kind, text=call.reply, numbers={"t": call.turn, "s": flag}))
            if chosen := better.get(call.turn):
                note = "" if chosen.sampled.step.valid else "invalid, but it ends the loop"
                numbers = {"t'": float(chosen.turn)}
                marks.append(mark(kind="chosen", text=chosen.reply, numbers=numbers, note=note))
    run.show(0, group, marks)


# The run folder stores this text, and the report is drawn from that folder alone.
ABOUT = About(
    title="DeLoop",
    benchmarks=["codegym", "alfworld"],
    not_in_paper="logs pairs mine_only mine_episodes episodes_at_once lora_rank thinking "
    "temperature max_turns max_reply_tokens max_context weight_decay max_grad_norm",
    departures={  # Each key is a condition, as in PRESETS.
        "": "Prompts are in our own words, and a reply with no call is not a step. The LoRA rank, "
        "thinking, the temperature and the limits are our choices.",
        "codegym built-in": "The tasks are generated, and are not the benchmark's.",
        "codegym --data": "The held-out tasks are our own split.",
        "--lora-rank=0": "All weights are trained, with no LoRA.",
    },
    group_rule="We show the first pairs that were found, and put episodes with an invalid "
    "recovery last.",
    legend={
        "s": "1 if this call has had this result before: a loop. t is its turn",
        "rejected": "a loop's reply, which is made less likely",
        "chosen": "the reply that later ended the loop, which is made more likely in its place",
    },
    captions={
        "loss": "The preference loss. DPO's should start at ln 2 = 0.693, and fall.",
        "margin": "beta (D(y+) - D(y-)): how far the pairs have moved apart. It should rise.",
        "reward_accuracy": "The share of pairs with a positive margin. It should rise from 0.",
        "prefers_chosen": "The share of pairs whose recovery is more likely than the loop, per "
        "token. It should rise.",
        "chosen_logp": "The recovery's log-prob. It should rise or hold. If it falls with the "
        "rejected one, the model is unlearning both.",
        "rejected_logp": "The looping reply's log-prob. It should fall.",
    },
    labels={  # of the rows in the table of results
        "prefers_chosen": "chosen reply is more likely",
        "loop_rate": "loop rate",
        "greedy_loop_rate": "greedy loop rate",
        "reward_accuracy": "moved towards the chosen",
        "loss": "loss",
        "chosen_logp": "chosen log-prob",
        "rejected_logp": "rejected log-prob",
        "tokens": "tokens per task",
        "compressed": "episodes with a compressed history",
    },
    percentages="prefers_chosen loop_rate greedy_loop_rate reward_accuracy compressed".split(),
)


# ---- Presets, warm start and main ----------------------------------------------------------------

# The built-in tasks' replies have three tokens, so they get a large beta. They reach the log-prob
# gap that beta = 0.05 asks for only when both become unlikely, and the model then writes nonsense.
SMALL = {
    "memory": "ledger", "history_tokens": 0, "max_turns": 8, "max_reply_tokens": 48,
    "max_context": 8192, "episodes_at_once": 100, "beta": 5.0, "after_changes": False,
}  # fmt: skip
REAL_LOGS = {"beta": Args.beta, "lr": Args.lr, "activation_checkpointing": True, "thinking": False}
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {
        "model": "tiny", "lora_rank": 0, "mine_pairs": 8000, "lr": 3e-5, "beta": 2.0,
        "warm_start": 1200, "warm_batch": 32, "warm_lr": 3e-3,
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "mine_pairs": 600, "mine_episodes": 1200,
        "pairs_per_update": 8, "lr": 8e-5, "warm_start": 120, "micro_batch_tokens": 1024,
        "save_every": 25, "eval_tasks": 200,
    },
    "zero": SMALL | {  # with no demonstrator: a model that calls tools as it is
        "model": "ibm-granite/granite-4.0-350m", "lora_rank": 8, "max_reply_tokens": 128,
        "mine_pairs": 160, "mine_episodes": 640, "pairs_per_update": 8, "lr": 5e-5,
        "eval_tasks": 100, "dev_tasks": 16, "episodes_at_once": 64,
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "memory": "ledger", "history_tokens": 0,
        "max_turns": 12, "max_reply_tokens": 128, "mine_pairs": 2000, "lr": 5e-5, "beta": 5.0,
        "max_context": 8192, "warm_start": 100, "warm_lr": 2e-4, "after_changes": False,
    },
    "paper": {"model": "Qwen/Qwen3-8B", "thinking": True, "max_reply_tokens": 4096},
    # Overrides of the preset. Each applies if the run has all presets, envs and flags in its key.
    "alfworld": {"max_turns": 25},
    "paper codegym --data": {"max_turns": 256},  # the most calls that a reference solution makes
    "paper codegym built-in": {"history_tokens": 256},  # short tasks
    # SFT has no reference to hold it back, and IPO aims at a gap of only 1 / (2 beta) per token.
    "tiny --loss=sft": {"lr": 2e-5}, "tiny --loss=ipo": {"beta": 0.25},
    "laptop --loss=sft": {"lr": 2e-5}, "laptop --loss=ipo": {"beta": 1.0},
    "gpu --loss=sft": {"lr": 1e-5}, "gpu --loss=ipo": {"beta": 1.0},
    "none": REAL_LOGS,
    "--logs": REAL_LOGS | {"env": "none"},
    "--logs --mine-only": {"device": "cpu"},  # It loads no model.
    "gpu none": {"max_context": Args.max_context},
    "gpu --logs": {"max_context": Args.max_context},
}  # fmt: skip


def demonstration_prompt(episode: Episode, turn: Turn, chat: Chat, args: Args) -> Turn:
    """Compress the warm start's prompts too. A ledger takes the place of a summary."""
    memory = compress(episode, chat, args)
    return replace(turn, prompt_ids=build_prompt(episode, memory, chat), extra=asdict(memory))


def elimination_drills(i: int, episode: Episode, chat: Chat) -> list[Sample]:
    """Random words, and then each of them once more in a new order.

    A pretrained model can skip what a list has already had. The tiny model does not learn that from
    demonstrations alone, and DPO then finds nothing that tells a repeat from a new call.
    """
    rng = random.Random(stable_seed("drill", i))
    words = sorted(set(episode.history()) - set(chat.end_of_turn))
    drills = []
    for _ in range(2):
        listed = rng.sample(words, min(rng.randint(3, 7), len(words)))
        shuffled = rng.sample(listed, len(listed))
        drills.append(Sample(prompt_ids=listed + chat.end_of_turn, ids=shuffled))
    return drills


def experiment(envs: Environments | None, run: Run, args: Args) -> None:
    """Get the pairs, by mining or from files, and train between two evaluations."""
    stored = run.has(("pairs",))  # then a resume needs neither the files nor any mining
    survey = Survey(args.ignore_tools)
    given = [] if stored else given_pairs(survey, envs, run, args)
    trained = [pair for pair in given if trains_on(pair, args)]
    args = run.begin(envs, uses_train_split=not (stored or given))

    words = [LEDGER.format("a, b")]  # for the tiny model's tokenizer
    if not envs:
        words += [message["content"] for pair in given for message in pair.prompt]
    prompter = partial(demonstration_prompt, args=args)
    drills = elimination_drills if args.model == "tiny" else None
    start = warm_start(run, envs, vocabulary=words, extra=drills, prompter=prompter)
    splits = run.get(("pairs",), Splits) if stored else Splits(train=[])
    if given:  # before the weights load, since they may not fit this model's template
        chat = load_chat(start, bool(envs and envs.any_call_form), args.thinking)
        splits = split_by_run(tokenized(trained, chat, run, args), run, args)
    if splits.held_out:
        run.show_prompt(splits.held_out[0][0].prompt_ids)
    agent = load_agent(start, args, envs, reference=True)

    def measure() -> tuple[dict[str, Any], list[Episode]]:
        if envs:
            return evaluate(agent, envs, args)
        return evaluate_pairs(splits.held_out, agent, args), []

    with Checkpoints(run, agent) as saver:
        if not run.has_evaluation("before"):
            run.log_evaluation("before", *measure())
        if args.eval_only:
            return
        if given:
            save_pairs(run, given, survey)
            run.show_pairs(trained[:SHOWN])
        elif envs and not stored:
            splits = Splits(train=collect_pairs(agent, envs, run, args))
        if args.mine_only:
            return
        if not stored:
            run.put(("pairs",), splits)
        if envs:
            saver.keep_best(episode_trial(rollout, agent, envs, args))
        else:
            saver.keep_best(partial(pair_trial, splits, agent, args))
        train(agent, saver, run, args, splits.train)
        if saver.has_collapsed():
            run.log_evaluation("last", *measure())
            saver.roll_back()
        saver.save_model("model")
        result, episodes = measure()
        run.log_evaluation("after", result, episodes)
        warn_if_worse(result, run)


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    check_flags(args)
    about = replace(ABOUT, title=f"{ABOUT.title}, --loss {args.loss}")
    with Run(args, about, PRESETS, private=bool(args.logs or args.pairs)) as run:
        if args.logs and args.mine_only:  # no model, and one logged run in memory at a time
            survey = Survey(args.ignore_tools)
            logs = tqdm(read_logs(args.logs, survey.left_out), unit=" runs", leave=False)
            save_pairs(run, survey.pairs_of(logs, max_context=args.max_context), survey)
            return
        check_loss(token_loss, token_columns([], "cpu"), args.compile)
        with nullcontext() if args.env == "none" else Environments.from_args(args) as envs:
            experiment(envs, run, args)
        run.finish()


# What other code may import.
__all__ = [
    "Args", "Memory", "Survey", "Target", "loop_flags", "loop_pairs", "main", "mine", "pair_loss",
    "recoveries", "repeats", "sampled_pair", "token_columns", "token_loss", "written_pair",
]  # fmt: skip

if __name__ == "__main__":
    main()
