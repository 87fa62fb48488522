"""DeLoop: an agent's own loops, and its own recoveries from them, become preference pairs.

Chen et al., "DeLoop: Repeated Actions as Self-Supervision for Long-Horizon Agents",
arXiv 2610.19376.

An agent whose history is compressed repeats calls that it has made, and gets the same results.
Finding such loops needs no judge. The agent often leaves a loop by itself, and then its log holds
a better reply too. DeLoop pairs that reply with the repeated one, after the prompt in which the
loop happened, and trains with DPO. It needs no reward, so it also works on any agent's logs.

For a run with calls a_t, their normalized names and arguments kappa(a_t), and observations o_t:

    s_t = 1 if (kappa(a_t), o_t) = (kappa(a_i), o_i) for some i < t       loop_flags
    t'  = the first u > t with s_u = 0 and kappa(a_u) != kappa(a_t)       recoveries
    (x, y+, y-) = (the prompt at t, reply t', reply t), where s_t = 1     mine, sampled_pair
    D(y) = log pi(y | x) - log pi_ref(y | x)
    L    = mean over pairs of -log sigmoid(beta (D(y+) - D(y-)))          pair_loss

Loops are found in the whole log, while x is the compressed prompt that the agent really had (see
`compress`). pi_ref is the model before DPO. The loop rate is the share of runs with some s_t = 1.

Differences from the paper (docs/deloop.md has the full list):
  - The summary's prompt, the LoRA rank, and keeping the last turn whole are our choices.
  - A reply with no call is not a step, so it is neither a loop nor a recovery.
  - A repeat after a file change, such as a build, is not trained on, except with --preset paper.
  - Small models get an SFT warm start that loops, and a list of their calls in place of a summary.

    python deloop.py                               # SmolLM2-135M on a CPU, Qwen on a GPU
    python deloop.py --logs my_logs/ --mine-only   # how often does your own agent loop?
    python deloop.py --logs my_logs/ --model NAME  # train on those loops

Shapes: P pairs and N trained tokens in a micro-batch, n in a chunk, d hidden size, V vocabulary.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common import (
    Action, Agent, Call, Chat, Columns, Count, Environments, Episode, Fraction, Log, Move, Output,
    Pair, Positive, Reply, Run, RunArgs, Sample, Step, Turn, check_loss, draw_batch, encode_pair,
    eval_batches, gather, guarded_rollout, loop_report, pair_data, parse_args, plain_errors,
    resolve_hardware, share, stable_seed, without_thinking,
)  # fmt: skip

__all__ = [
    "Args", "Memory", "Survey", "Target", "loop_flags", "main", "mine", "pair_loss", "recoveries",
    "sampled_pair", "token_columns", "token_loss", "written_pair",
]  # fmt: skip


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
    pairs: tuple[str, ...] = ()  # or pool these files of mined pairs, as DeLoop-Mix does
    ignore_tools: tuple[str, ...] = ()  # tools whose calls make no loop, such as those that poll
    after_changes: bool = True  # also train on repeats that follow a file change
    mine_only: bool = False  # stop before training; with --logs, no model is loaded

    # Training
    updates: int | None = None  # optimizer steps; by default, one pass over the pairs
    pairs_per_update: Count = 16  # batch size
    episodes_at_once: Count = 256  # parallel episodes in mining and evaluation
    lr: float = 8e-6  # AdamW learning rate
    weight_decay: float = 0.0  # AdamW weight decay
    max_grad_norm: Positive = 1.0  # gradient clipping threshold
    env: str = "codegym"  # a built-in one, path/to/file.py:Class, or none to evaluate on pairs
    model: str = "Qwen/Qwen3-8B"
    lora_rank: int = 16
    max_turns: Count = 30
    eval_tasks: Count = 300
    warm_lr: Positive = 1e-3
    warm_skill: Fraction = 0.5


# ---- The method ----------------------------------------------------------------------------------

# A `Log` is one run of an agent, played here or read from a file. Each of its `calls` has
# kappa(a_t) as its `key`, o_t as its `observation`, and the `reply` that made the call.


def loop_flags(calls: Sequence[Call]) -> list[bool]:
    """s_t: the same call with the same result, at any distance. A new result is not a loop."""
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


def mine(calls: Sequence[Call]) -> list[tuple[Call, Call]]:
    """A run's (loop, recovery) pairs. One loop can give many, and success plays no part."""
    # In real logs, two cases look like recoveries but are not. A repeated call whose result was
    # not logged may be a loop itself, so it is dropped.
    first = {call.key: call for call in reversed(calls)}  # the earliest call with each key
    known = [call for call in calls if call.observation is not None or call is first[call.key]]
    # And parallel calls are written at once. Loops are sorted last within their reply, so that a
    # recovery always comes from a later reply.
    steps = sorted(zip(known, loop_flags(known), strict=True), key=lambda s: (s[0].turn, s[1]))
    found = recoveries([call.key for call, _ in steps], [flag for _, flag in steps])
    pairs = [(steps[t][0], steps[u][0]) for t, u in found]
    return [pair for pair in pairs if pair[0].reply != pair[1].reply]  # y+ = y- teaches nothing


class Loops(NamedTuple):
    log: Log
    calls: list[Call]  # without those of ignored tools
    flags: list[bool]  # s_t
    pairs: list[tuple[Call, Call]]


def find_loops(log: Log, ignore: Sequence[str]) -> Loops:
    calls = [call for call in log.calls if not ignore or call.tool not in ignore]
    flags = loop_flags(calls)
    return Loops(log, calls, flags, mine(calls) if any(flags) else [])


def text_pair(log: Log, loop: Call, recovery: Call) -> Pair:
    """(x, y+, y-). y+ follows the loop's prompt, though it was written later, with more context."""
    x = log.prompt(loop)
    return Pair(prompt=x, chosen=recovery.reply, rejected=loop.reply, **log.origin(loop))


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


def written_pair(pair: Pair, chat: Chat) -> Targets:
    """Tokenize a pair that comes as text, from --logs or --pairs."""
    x, chosen, rejected = encode_pair(pair, chat)  # with calls in the template's own form
    return Target(prompt_ids=x, ids=chosen), Target(prompt_ids=x, ids=rejected)


def pair_loss(
    logp: Tensor,  # [P, 2]: log pi(y+ | x) and log pi(y- | x), summed over a reply's tokens
    ref_logp: Tensor,  # [P, 2]
    lengths: Tensor,  # [P, 2], in tokens
    args: Args,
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


def collect_pairs(agent: Agent, envs: Any, args: Args, data: pair_data.PairData) -> list[Targets]:
    """Play and mine, once, before any training. With --logs or --pairs, nothing is played."""
    for tasks, seeds in data.mining_batches():  # until there are --mine-pairs
        # 1. Play training tasks with the starting model, whose history gets compressed.
        episodes = rollout(agent, envs, args, tasks, seeds)

        # 2. Flag the loops, and pair each one with its recovery.
        found = [find_loops(Log.of(e), args.ignore_tools) for e in episodes if e.end != "outage"]
        mined = [
            (text_pair(loops.log, loop, recovery), sampled_pair(loop.sampled, recovery.sampled))
            for loops in found
            for loop, recovery in loops.pairs
        ]
        data.add(mined, found, episodes)
    return data.finish()  # saves all pairs, and returns those that --after-changes allows


def train(agent: Agent, run: Run, args: Args, pairs: list[Targets]) -> None:
    # 3. Minimize L, offline, by default in one pass over the pairs.
    weights = agent.policy.weights().values()
    optimizer = torch.optim.AdamW(weights, args.lr, weight_decay=args.weight_decay, fused=True)
    size = min(args.pairs_per_update, len(pairs))
    last = math.ceil(len(pairs) / size) if args.updates is None else args.updates
    for update in run.updates(last, optimizer):  # restores and saves checkpoints
        metrics = accumulate(draw_batch(pairs, update, size, args.seed), agent, args)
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


@guarded_rollout  # retries an outage of the environment
def rollout(
    agent: Agent,
    envs: Environments,
    args: Args,
    tasks: list[str],
    seeds: list[int],
    greedy: bool = False,
    blocker: bool = False,
) -> list[Episode]:
    """Play one episode of each task in parallel, one turn at a time."""
    chat, episodes = agent.chat, envs.start(share(tasks), share(seeds))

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


def evaluate(agent: Agent, envs: Environments, args: Args) -> tuple[dict[str, Any], list[Episode]]:
    """Play each held-out task sampled, and greedily: less randomness alone is no gain there."""
    sampled, greedy, args = [], [], args.for_evaluation()
    for tasks, seeds in eval_batches(envs.tasks(args.eval_split), args.episodes_at_once, args):
        sampled += rollout(agent, envs, args, tasks, seeds, blocker=args.blocker)
        greedy += rollout(agent, envs, args, tasks, seeds, greedy=True, blocker=args.blocker)
    find = partial(find_loops, ignore=args.ignore_tools)
    return loop_report.evaluation(sampled, greedy, find, BLOCKED), sampled


@torch.no_grad()
def evaluate_pairs(pairs: Sequence[Targets], agent: Agent, args: Args) -> tuple[Any, list[Episode]]:
    """With no environment, we can only ask which reply of a held-out pair the policy prefers."""
    rows, z = [], kto_point(pairs, agent, args)
    for s in score_pairs(pairs, agent, args):
        rows += loop_report.pair_rows(s, pair_loss(s.logp, s.ref_logp, s.lengths, args, z), args)
    return loop_report.pair_evaluation(rows), []


# ---- Fused loss and gradient accumulation --------------------------------------------------------

# The logits of all N tokens, [N, V], would dominate memory. So the loss is backpropagated to the
# hidden states one chunk at a time, and the backbone then gets a single backward pass.
CHUNK = 512
TokenLoss = Callable[[Tensor, Tensor, Columns], tuple[Tensor, Columns]]


@torch.compile(fullgraph=True, dynamic=True)
def score_tokens(output: Output, token: Columns) -> tuple[Tensor, Tensor]:
    """Log-prob and entropy, [n] each. torch.compile fuses the softmax, forward and backward."""
    logits = output.logits() / token["temperature"][:, None]  # hidden [n, d] @ head.T [d, V]
    all_logp = logits - logits.logsumexp(dim=-1, keepdim=True)
    is_target = torch.arange(logits.size(1), device=logits.device) == token["id"][:, None]
    return (all_logp * is_target).sum(dim=-1), -(all_logp.exp() * all_logp).sum(dim=-1)


@torch.compile(fullgraph=True, dynamic=True)
def chunk_loss(loss_fn: TokenLoss, output: Output, token: Columns) -> tuple[Tensor, Tensor, Any]:
    logp, entropy = score_tokens(output, token)
    loss, terms = loss_fn(logp, entropy, token)
    return loss, logp.detach(), {name: t.detach() for name, t in ({"loss": loss} | terms).items()}


def chunks(output: Output, token: Columns) -> Iterator[tuple[Output, Columns]]:
    """Split the N tokens, and cut their hidden states off from the backbone's graph."""
    for i, hidden in enumerate(output.hidden.detach().split(CHUNK)):
        columns = {name: column.split(CHUNK)[i].clone() for name, column in token.items()}
        yield output._replace(hidden=hidden.clone().requires_grad_()), columns


def fused_backward(loss_fn: TokenLoss, output: Output, token: Columns) -> tuple[Tensor, Any]:
    """loss_fn(...).backward(), chunk by chunk. Return the log-probs [N] and the summed terms."""
    logps, hidden_grads, totals = list[Tensor](), list[Any](), Counter[str]()
    for chunk, columns in chunks(output, token):
        loss, logp, terms = chunk_loss(loss_fn, chunk, columns)
        loss.backward()  # reaches the head and chunk.hidden, and frees the logits
        logps.append(logp)
        hidden_grads.append(chunk.hidden.grad)
        totals.update(terms)
    output.hidden.backward(torch.cat(hidden_grads))
    return torch.cat(logps), {name: float(total) for name, total in totals.items()}


@torch.no_grad()
def logprobs(output: Output, token: Columns) -> Tensor:
    return torch.cat([score_tokens(chunk, columns)[0] for chunk, columns in chunks(output, token)])


def token_columns(targets: Sequence[Target], device: Any) -> Columns:
    """Flatten the targets into one [N] tensor for each input of the loss."""
    ids = torch.tensor([i for t in targets for i in t.ids], dtype=torch.long, device=device)
    ones = torch.ones(len(ids), device=device)
    return {"id": ids, "temperature": ones, "weight": torch.zeros_like(ones)}


def token_loss(logp: Tensor, entropy: Tensor, token: Columns) -> tuple[Tensor, Columns]:
    """With weight = dL / d log pi(y | x) on each token of y, this sum has the gradient of L.

    This runs compiled, chunk by chunk. So write each term as (weight * value).sum(), never as a
    .mean(), and use torch.where instead of an `if` on a tensor. To change L, edit `pair_loss`.
    """
    return (token["weight"] * logp).sum(), {}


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
        token, sizes = token_columns(targets, agent.policy.device), [len(t.ids) for t in targets]
        ref_logp, output = logprobs(agent.reference(targets), token), agent.policy(targets)
        yield Scores(
            output=output,
            token=token,
            logp=by_reply(logprobs(output, token), sizes),
            ref_logp=by_reply(ref_logp, sizes),
            lengths=torch.tensor(sizes, dtype=torch.long).view(-1, 2),
            gaps=loop_report.sampler_gaps(targets, ref_logp, args.temperature),
        )


def accumulate(pairs: Sequence[Targets], agent: Agent, args: Args) -> dict[str, float]:
    """Add the gradient of L to the policy's, over micro-batches, and return the metrics."""
    rows, gaps, z = [], [], kto_point(pairs, agent, args)
    for s in score_pairs(pairs, agent, args):
        # L is not a sum over tokens, so it cannot be computed chunk by chunk. Use the chain rule:
        # its derivative by a reply's log-prob becomes the weight of that reply's tokens.
        logp = s.logp.clone().requires_grad_()
        losses = pair_loss(logp, s.ref_logp, s.lengths, args, z)
        (slopes,) = torch.autograd.grad(losses.sum() / len(pairs), logp)
        s.token["weight"].copy_(slopes.flatten().repeat_interleave(s.lengths.flatten()))
        fused_backward(token_loss, s.output, s.token)
        rows += loop_report.pair_rows(s, losses, args)
        gaps += s.gaps
    return loop_report.pair_metrics(rows, gaps)


# ---- Baselines and statistics: not needed to understand DeLoop -----------------------------------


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


class Survey(loop_report.Counts):
    """Mines logs one at a time, and counts what it finds: see `summary`."""

    def add(self, log: Log) -> list[tuple[Call, Call]]:
        self.count(loops := find_loops(log, self.ignore))
        return loops.pairs

    def pairs_of(self, logs: Iterable[Log]) -> Iterator[Pair]:
        return (text_pair(log, *calls) for log in logs for calls in self.add(log))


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
        "max_context": 8192, "warm_start": 100, "warm_lr": 2e-4, "after_changes": False,
    },
    "paper": {"model": "Qwen/Qwen3-8B", "thinking": True, "max_reply_tokens": 4096},
    # Overrides of the preset. Each applies if the run has all presets, envs and flags in its key.
    "alfworld": {"max_turns": 25}, "paper codegym built-in": {"history_tokens": 256},  # short tasks
    "laptop --loss=sft": {"lr": 2e-5}, "laptop --loss=ipo": {"beta": 1.0},  # 8e-5 and 5 suit DPO
    "none": REAL_LOGS, "--logs": REAL_LOGS | {"env": "none"},
    "gpu none": {"max_context": Args.max_context}, "gpu --logs": {"max_context": Args.max_context},
}  # fmt: skip


def demonstration_prompt(episode: Episode, turn: Turn, chat: Chat, args: Args) -> Turn:
    """Compress the warm start's prompts too. A ledger takes the place of a summary."""
    memory = compress(episode, chat, args)
    return replace(turn, prompt_ids=build_prompt(episode, memory, chat), extra=asdict(memory))


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = resolve_hardware(parse_args(Args, PRESETS, argv))
    pair_data.check_flags(args)
    with Run(args, f"DeLoop, --loss {args.loss}", loop_report.REPORT) as run:
        if args.logs and args.mine_only:
            pair_data.mine_logs(run, Survey(args.ignore_tools))
            return
        check_loss(token_loss, token_columns([], "cpu"), args.compile)
        data = pair_data.PairData(run, Survey(args.ignore_tools), Target)  # reads given pairs
        with nullcontext() if args.env == "none" else Environments.from_args(args) as envs:
            words = [LEDGER.format("a, b"), *([] if envs else data.texts())]  # for --model tiny
            prompter = partial(demonstration_prompt, args=args)
            chat = run.warm_start(envs, data.needs_mining, vocabulary=words, prompter=prompter)
            data.tokenize(partial(written_pair, chat=chat))
            agent = run.load_agent(reference=True)
            measure, play = partial(evaluate_pairs, data.splits["held_out"], agent, args), None
            if envs:
                measure = partial(evaluate, agent, envs, args)
                play = partial(rollout, agent, envs, args)
            run.evaluate("before", measure)
            pairs = [] if args.eval_only else collect_pairs(agent, envs, args, data)
            if not (args.eval_only or args.mine_only):  # after a collapse, it rolls back
                run.keep_best(play, data.trial(partial(score_pairs, agent=agent, args=args)))
                train(agent, run, args, pairs)
                run.conclude(measure)  # saves model/, and evaluates it
        run.finish()


if __name__ == "__main__":
    main()
