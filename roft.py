"""ROFT: an agent explains its own attempts, and is trained on those explanations alone.

Light et al., "Shockingly Simple Self-retrospection Improves Agentic Models Without RL",
arXiv 2609.35741.

The agent makes one attempt at a task. Shown a record of it, the same model writes K retrospections:
what it decided, what the evidence was, and what it would do next time. It is fine-tuned on those
words. The loss has no reward, advantage, reference model or teacher, and a failed attempt is used
just as a success is. Later attempts see no retrospection: only the weights carry it.

For a task x, an attempt tau and its feedback v:

    h = an instruction, and a bounded rendering of (x, tau, v)               context
    y ~ pi(. | h), K times, at temperature 0.9                               retrospect
    D = the pairs (h, y) whose y is finished and not empty                   build_target
    L = -1/T sum_{(h, y) in D} sum_j log pi(y_j | h, y_<j)          Eq. 1    normalised, token_loss

where T is the number of all the tokens y_j in D. h has no loss, but the gradient flows through it.
The 0.9 matters. Summed over a model's own unfiltered samples at temperature 1, the gradient is 0 on
average. Below 1 it moves the model towards its likelier explanations. `train` has the loop.

Where we depart from the paper (docs/roft.md has more):
  - The prompts are in our own words, and sampling waits for each update, so no attempt is stale.
  - For --weighting evidence and correction, the starting model labels sentences, not a larger one.
  - A small model first clones an imperfect demonstrator's actions, and rehearses its own small
    talk so that it keeps its prose. It is shown no retrospection.

    python roft.py                                  # SmolLM2-135M on a laptop, Qwen on a GPU
    python roft.py --preset paper --data rows/      # SWE-bench's or SWE-rebench's tasks
    python roft.py --prompt my_instruction.txt      # steer what it learns by what it is asked
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from common import (
    Chat, Count, Environments, Episode, Fraction, Mark, Network, Output, Policy, Positive, Reply,
    Run, Sample, Sampler, UserError, WarmStart, episode_metrics, evaluation_metrics, gather,
    load_chat, load_sampler, mean_attention, outcomes, parse_args, plain_errors, result_of, score,
    share, stable_seed, succeeded, usable, use_compiler,
)  # fmt: skip

__all__ = [
    "Args", "Target", "bounded", "build_target", "collapsed", "context", "main", "normalised",
    "record", "token_columns", "token_loss",
]  # fmt: skip

# ---- Settings ------------------------------------------------------------------------------------


@dataclass(frozen=True)
class Args:
    # The method. Defaults follow the paper, and a preset replaces some of them.

    retrospections: Count = 4  # K: written about each attempt
    retrospection_temperature: Positive = 0.9  # of their sampling; the loss is always at 1
    max_retrospection_tokens: Count = 8192  # one that is cut off here is rejected
    verdict: bool = True  # show the writer the task, the verdict, feedback and why it stopped
    prompt: str = "default"  # the instruction: default, direct (asks for shortcuts) or a text file
    cue: str = "Now write your retrospection."  # the last words of the context
    # Who samples. frozen-writer: the starting model writes. offline: it also makes the attempts.
    mode: Literal["online", "frozen-writer", "offline"] = "online"
    weighting: Literal["uniform", "evidence", "correction", "attention"] = "uniform"  # of tokens
    collapse_tokens: int = 100  # retrospections that stay shorter stop the training; 0: never

    # Training.

    updates: int = 20  # batches to sample and learn from, one optimiser step each
    tasks_per_update: Count = 64  # attempts in a batch, one at each task
    screen: int = 3  # keep only tasks with both outcomes in this many attempts; 0 keeps all
    zone_tasks: Count = 767  # screening ends when it has found this many
    task: str = ""  # train on this one task, with no screening
    lr: float = 1e-6  # AdamW's, on float32 weights
    weight_decay: float = 0.1  # AdamW's
    max_grad_norm: Positive = 0.25  # the paper clips 4 x the gradient at 1: to Adam, the same

    # Episodes.

    env: str = "swe"  # a known environment, or path/to/file.py:Class
    env_args: str = "{}"  # its keyword arguments, as JSON
    data: str | None = None  # the benchmark's own files; without them, built-in tasks
    env_timeout: Positive = 60.0  # seconds after which a reset or a step counts as hung
    temperature: Positive = 1.0  # of attempts and evaluation
    episodes_at_once: Count = 64  # attempts side by side, in evaluation and screening
    max_turns: Count = 100  # replies in an episode
    max_reply_tokens: Count = 8192  # tokens in a reply
    max_context: Count = 131072  # tokens in an attempt, or in a retrospection and its context
    eval_tasks: Count = 500  # held-out tasks, the same before and after
    eval_split: Literal["test", "dev"] = "test"  # tune on dev
    dev_tasks: int = 32  # played now and then, to keep the best weights; 0 keeps the last

    # The model.

    model: str = "Qwen/Qwen3.5-4B"  # a Hugging Face name, a folder, or "tiny"
    lora_rank: int = 0  # 0 trains all weights
    warm_start: int = 0  # steps of cloning the environment's demonstrator first
    warm_batch: Count = 4  # demonstrations in each of those steps
    warm_lr: Positive = 2e-4  # their learning rate
    warm_skill: Fraction = 0.5  # the demonstrator's: 1 is an expert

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


SMALL = {
    "max_turns": 8, "max_reply_tokens": 48, "max_context": 4096, "eval_tasks": 200, "screen": 0,
    "episodes_at_once": 100, "tasks_per_update": 8, "max_retrospection_tokens": 64,
}  # fmt: skip
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {  # it knows no prose, and can only show the mechanics
        "model": "tiny", "lr": 1e-5, "collapse_tokens": 0,
        "warm_start": 200, "warm_batch": 8, "warm_lr": 3e-3,
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "updates": 10, "lr": 2e-5,
        "collapse_tokens": 15, "warm_start": 50, "micro_batch_tokens": 1024,
        # Unless it is asked a question, a model of this size copies the record.
        "cue": "Why did your attempt end this way? Answer in a few sentences.",
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "lora_rank": 32, "lr": 2e-5, "max_turns": 12,
        "max_reply_tokens": 256, "max_retrospection_tokens": 512, "max_context": 8192,
        "collapse_tokens": 30, "screen": 0, "micro_batch_tokens": 4096, "warm_start": 20,
    },
    "paper": {"model": "Qwen/Qwen3.5-4B", "activation_checkpointing": True},
    "alfworld": {"max_turns": 20},  # these go with their --env or flag, on top of any of the above
    "searchqa": {"max_turns": 4},
    "--data": {"env_timeout": 3600.0},  # an image has to be pulled, and real tests take minutes
}  # fmt: skip

LOOK_BACK = (
    "You are looking back on your own attempt at a task. In one short paragraph, with no lists, "
    "name a decision that mattered, the evidence for or against it, what would have been right if "
    "it was wrong, and how to spot such a case next time. The outcome does not settle whether each "
    "decision was right. If you are unsure, say so."
)
SHORTCUT = (  # with --prompt direct, after a success
    "You are looking back on your own successful attempt at a task. In one short paragraph, with "
    "no lists, name work that you could have spared, a more direct way that is just as safe, and "
    "how to spot such a case next time. Keep the checks that matter. If you are unsure, say so."
)
SMALL_TALK = [  # for the warm start, in which the model writes its own answers
    "What is this about? Answer in one sentence.",
    "Who might have written this, and why? Answer in two sentences.",
    "Where would one see such a text? Answer briefly.",
]
LABEL = 'Here is a retrospection:\n{text}\n\nDoes its sentence "{sentence}" {kind}? Say Yes or No.'
KINDS = {
    "evidence": "report something that was observed, such as a test result or an error",
    "correction": "say what should have been assumed or done instead",
}

# ---- The method ----------------------------------------------------------------------------------

TASK, FIELD, ATTEMPT, PATCH, FEEDBACK = 4000, 600, 24000, 2000, 3000  # the paper's, in characters
STOPPED = {
    "done": "finished", "turn_limit": "out of turns", "context_limit": "out of context",
    "error": "the last action crashed the environment",
}  # fmt: skip
VERDICTS = {True: "passed", False: "failed", None: "unknown"}  # never guessed from a reward


def bounded(text: str, budget: int) -> str:
    """Of a text that is too long, the budget's first two thirds and its last third."""
    if len(text) <= budget:
        return text
    head = 2 * budget // 3
    return f"{text[:head]}\n[...]\n{text[len(text) - (budget - head) :]}"


def record(episode: Episode, verdict: bool) -> str:
    """(x, tau, v) as text. Without `verdict`, the writer sees only the attempt and the patch."""
    lines = []
    for turn in episode.turns:
        start, stop = turn.action.span if turn.action else (0, 0)
        fields = {
            "Thought": turn.text[:start] + turn.text[stop:],
            "Action": turn.text[start:stop],
            "Result": "\n".join(message["content"] for message in turn.step.messages),
        }
        lines += [f"{k}: {bounded(v.strip(), FIELD)}" for k, v in fields.items() if v.strip()]
    task = "\n".join(m["content"] for m in episode.start.messages if m["role"] != "system")
    last = episode.turns[-1].step
    feedback = {name.capitalize(): str(text) for name, text in last.feedback.items()}
    parts = [bounded("\n".join(lines), ATTEMPT)]
    if (patch := feedback.pop("Patch", None)) is not None:
        parts.append(f"Patch:\n{bounded(patch.rstrip(), PATCH) or 'none'}")
    if verdict:
        passed = False if episode.end == "error" else last.success
        outcome = f"Verdict: {VERDICTS[passed]}. Reward: {score(episode):.2g}."
        parts = [f"Task: {bounded(task, TASK)}", *parts]
        parts += [f"{name}:\n{bounded(text, FEEDBACK)}" for name, text in feedback.items()]
        parts.append(f"{outcome} Stopped: {STOPPED[str(episode.end)]}.")
    return "\n\n".join(parts)


def context(episode: Episode, args: Args, instruction: str = LOOK_BACK) -> list[dict[str, str]]:
    """h is a new chat, and not the attempt's own, continued."""
    shortcut = args.prompt == "direct" and episode.turns[-1].step.success
    return [
        {"role": "system", "content": SHORTCUT if shortcut else instruction},
        {"role": "user", "content": f"{record(episode, args.verdict)}\n\n{args.cue}"},
    ]


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """A retrospection y (`ids`) after its context h (`prompt_ids`)."""

    weights: Sequence[float]  # of each token
    old_logprobs: Sequence[float] = ()  # the sampler's, only to check it against the trainer


def suffix(chat: Chat) -> list[int]:
    """What the paper appends to every target, and trains on."""
    return chat.end_of_turn + chat.encode("\n")


def build_target(prompt_ids: list[int], reply: Reply, chat: Chat) -> Target | None:
    """None if y was cut off or is empty. Nothing replaces it, and nothing judges its quality."""
    text = chat.decode(reply.ids)
    body = re.sub(r"\A\s*((<think>)?\s*</think>)?\s*", "", text)  # drops thinking only if empty
    if reply.finish == "length" or not body:
        return None
    start, stop = chat.token_span(reply.ids, (len(text) - len(body), len(text.rstrip())))
    ids = reply.ids[start:stop] + suffix(chat)
    old = reply.logprobs[:stop] if start == 0 else ()  # without its start, y has other log-probs
    return Target(prompt_ids=prompt_ids, ids=ids, weights=[1.0] * len(ids), old_logprobs=old)


def normalised(targets: Sequence[Target]) -> list[Target]:
    """Each weight over the sum of all in the batch. As all are 1 by default, that is Eq. 1's 1/T.

    So the loss is a plain sum, and it cannot matter how tokens are cut into micro-batches.
    """
    total = sum(sum(target.weights) for target in targets)
    return [replace(t, weights=[weight / total for weight in t.weights]) for t in targets]


def token_loss(
    logp: Tensor,  # [N], of each target token
    entropy: Tensor,  # [N], only logged
    token: dict[str, Tensor],  # [N] each: see token_columns
) -> tuple[Tensor, dict[str, Tensor]]:
    """Eq. 1. This is all of it."""
    return -(token["weight"] * logp).sum(), {"entropy": (token["weight"] * entropy).sum()}


def collapsed(lengths: Sequence[int], limit: int) -> bool:
    """For a limit of 100: the median target is under 100 tokens, or over 10% have 10 or fewer."""
    if not lengths:
        return limit > 0
    return median(lengths) < limit or fmean(n <= limit / 10 for n in lengths) > 0.1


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


@dataclass(frozen=True)
class Retrospection:
    attempt: int  # its place in the batch
    h: list[dict[str, str]]
    text: str
    target: Target | None  # None: rejected


def retrospect(
    attempts: list[Episode], sampler: Sampler, chat: Chat, args: Args, instruction: str
) -> list[Retrospection]:
    """K for each attempt, passed or failed, whose context leaves room for one."""
    contexts = [context(episode, args, instruction) for episode in attempts]
    prompts = [chat.prompt([], h) for h in contexts]
    room = args.max_context - args.max_retrospection_tokens - len(suffix(chat))
    fit = [i for i, prompt in enumerate(prompts) if len(prompt) <= room]
    slots = [(i, k) for i in fit for k in range(args.retrospections)]
    replies = sampler.sample(
        [prompts[i] for i, _ in share(slots)],
        seeds=[stable_seed(attempts[i].seed, "retrospection", k) for i, k in share(slots)],
        temperature=args.retrospection_temperature,
        max_tokens=args.max_retrospection_tokens,
    )
    sampler.release()
    return [
        Retrospection(i, contexts[i], chat.decode(reply.ids), build_target(prompts[i], reply, chat))
        for (i, _), reply in zip(slots, gather(replies), strict=True)
    ]


def is_prose(text: str) -> bool:
    """A rough test, only logged: five words or more, mostly plain ones, and a sentence's end."""
    words = text.split()
    plain = [bool(re.fullmatch(r"\W{0,2}[^\W\d_]+(['-][^\W\d_]+)*\W{0,3}", w)) for w in words]
    return len(words) >= 5 and fmean(plain) >= 0.75 and bool(re.search(r"[.!?](\s|$)", text))


def learning_zone(
    play: Callable[..., list[list[Episode]]], pool: list[str], run: Run, args: Args
) -> list[str]:
    """The tasks that the starting model sometimes solves. The paper picks them to favour GRPO."""

    def screen(tasks: list[str]) -> list[str]:
        seeds = [stable_seed(args.seed, "screen", task) for task in tasks]
        groups = usable(play(tasks, seeds, args.screen, args.temperature))
        return [group[0].task for group in groups if len(set(outcomes(group))) > 1]

    zone: list[str] = []
    at_once = max(args.episodes_at_once // args.screen, 1)
    for start in tqdm(range(0, len(pool), at_once), "screening", leave=False):
        some = pool[start : start + at_once]
        zone += run.once(list[str], partial(screen, some), "screen", some)
        if len(zone) >= args.zone_tasks:
            break
    if not zone:
        raise UserError(f"no task had both outcomes in {args.screen} attempts. Try --screen 0.")
    print(f"Screening kept {len(zone[: args.zone_tasks])} of {start + len(some)} tasks.")
    return zone[: args.zone_tasks]


# ---- Fused loss and update -----------------------------------------------------------------------

# `fused_backward` equals token_loss(...).backward(), but never holds the logits of all N scored
# tokens over the vocabulary V. For n tokens at a time, it goes from hidden states [n, d] to logits,
# to two numbers a token, through the loss, and back. Then the backbone gets one backward pass.
# The kernel is the same in every script. This one uses its temperature only to check the sampler.

TokenLoss = Callable[[Tensor, Tensor, dict[str, Tensor]], tuple[Tensor, dict[str, Tensor]]]
CHUNK = 1024  # n


def token_columns(targets: Sequence[Target], device: Any) -> dict[str, Tensor]:
    """What the loss needs to know about each of the targets' N tokens, [N] each."""
    ids = torch.tensor([i for t in targets for i in t.ids], dtype=torch.long, device=device)
    weight = torch.tensor([w for t in targets for w in t.weights], device=device)
    # Scoring at 0.9, as they were sampled, would cancel the very thing that gives a gradient.
    return {"id": ids, "weight": weight, "temperature": torch.ones_like(weight)}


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


def sampler_gaps(targets: Sequence[Target], output: Output, temperature: float) -> list[float]:
    """How far the sampler's log-probs are from the trainer's, on each target's first 8 tokens."""
    rows: list[int] = []
    old: list[float] = []
    first = 0
    for target in targets:
        old += target.old_logprobs[:8]
        rows += range(first, first + len(target.old_logprobs[:8]))
        first += len(target.ids)
    token = {k: column[rows] for k, column in token_columns(targets, output.hidden.device).items()}
    token["temperature"] *= temperature
    logp = logprobs(output._replace(hidden=output.hidden.detach()[rows]), token).tolist()
    return [abs(ours - theirs) for ours, theirs in zip(logp, old, strict=True)]


def accumulate(targets: Sequence[Target], policy: Policy, args: Args) -> dict[str, float]:
    """Adds the gradient of the targets' loss to the policy's, and returns its terms."""
    results, gaps = [], []
    for batch in policy.batches(normalised(targets), max_tokens=args.micro_batch_tokens):
        output = policy(batch)  # h is computed once for its K retrospections, and gets gradient
        if args.mode == "online":  # otherwise the sampler is meant to differ
            gaps += sampler_gaps(batch, output, args.retrospection_temperature)
        results.append(fused_backward(token_loss, output, token_columns(batch, policy.device))[1])
    results, gaps = gather(results), gather(gaps)
    metrics = {name: sum(terms.get(name, 0) for terms in results) for name in ("loss", "entropy")}
    return metrics | ({"logprob_gap": fmean(gaps)} if gaps else {})


def learn(
    targets: Sequence[Target], policy: Policy, optimizer: torch.optim.Optimizer, args: Args
) -> dict[str, float]:
    """One pass and one step. With T = 0 there is none: momentum and decay would still move."""
    if not targets:
        return {"loss": 0.0, "grad_norm": 0.0}
    metrics = accumulate(targets, policy, args)
    return metrics | {"grad_norm": policy.step(optimizer, max_norm=args.max_grad_norm)}


# ---- Weighting -----------------------------------------------------------------------------------

# An ablation, the paper's Eq. 6: token i gets a weight a_i, and L = -sum a_i log pi(y_i) / sum a_i.


def label_weights(target: Target, start: Network, chat: Chat, kind: str) -> list[float]:
    """2 for the tokens of each sentence that the starting model takes for that kind, else 1."""
    text, weights = chat.decode(target.ids[: -len(suffix(chat))]), [1.0] * len(target.ids)
    sentences = list(re.finditer(r"\S.*?(?:[.!?](?=\s)|$)", text, re.MULTILINE))
    answers, words = [], [chat.encode(word)[:1] for word in ("Yes", "No")]
    for sentence in sentences:
        question = LABEL.format(text=text, sentence=sentence[0], kind=KINDS[kind])
        prompt = chat.prompt([], [{"role": "user", "content": question}])
        answers += [Target(prompt_ids=prompt, ids=word, weights=[1.0]) for word in words]
    logp = logprobs(start(answers), token_columns(answers, start.device)).view(-1, 2).tolist()
    for sentence, (yes, no) in zip(sentences, logp, strict=True):
        if yes > no:
            first, stop = chat.token_span(target.ids, sentence.span())
            weights[first:stop] = [2.0] * (stop - first)
    return weights


def attention_weights(target: Target, start: Network, chat: Chat, bare: list[int]) -> list[float]:
    """1 + m, the share of the starting model's attention that is on the user's message.

    `bare` is the prompt with that message empty, so the message lies where the two differ.
    """
    h, words = target.prompt_ids, len(target.ids) - len(suffix(chat))
    first, after = len(commonprefix([h, bare])), len(commonprefix([h[::-1], bare[::-1]]))
    attention = mean_attention(start, target)  # [y, h + y], the mean over heads and layers
    mass = attention[:words, first : len(h) - after].sum(dim=-1)
    return (1 + mass).tolist() + [1.0] * len(suffix(chat))


def reweighted(r: Retrospection, start: Network, chat: Chat, weighting: str) -> Retrospection:
    if r.target is None:
        return r
    if weighting == "attention":
        bare = chat.prompt([], [r.h[0], {"role": "user", "content": ""}])
        weights = attention_weights(r.target, start, chat, bare)
    else:
        weights = label_weights(r.target, start, chat, weighting)
    return replace(r, target=replace(r.target, weights=weights))


# ---- Evaluation ----------------------------------------------------------------------------------


def evaluate(
    play: Callable[..., list[list[Episode]]], tasks: list[str], args: Args
) -> tuple[dict[str, Any], list[Episode]]:
    """One sampled and one greedy episode of each task. A gain in both is more than sharpening."""
    sampled, greedy, at_once = [], [], args.episodes_at_once
    for start in tqdm(range(0, len(tasks), at_once), "evaluation", leave=False):
        some = tasks[start : start + at_once]
        seeds = [stable_seed(args.seed, "evaluation", task) for task in some]
        sampled += play(some, seeds, group_size=1, temperature=args.temperature)
        greedy += play(some, seeds, group_size=1, temperature=0.0)
    episodes = [episode for (episode,) in sampled]
    return evaluation_metrics(episodes) | result_of([e for (e,) in greedy], "greedy_"), episodes


# ---- Main ----------------------------------------------------------------------------------------


def starting_model(envs: Environments, args: Args) -> str:
    """The model that training starts from. It has cloned actions, and no retrospection.

    Cloned on actions alone it would answer everything with one, so it also rehearses small talk.
    """
    warm = WarmStart(args, envs, vocabulary=[LOOK_BACK, SHORTCUT, args.cue])
    questions = []
    for i, episode in enumerate(warm.episodes[::4]):
        page = bounded(episode.turns[i % len(episode.turns)].shown[-1]["content"], FIELD)
        question = {"role": "user", "content": f"{page}\n\n{SMALL_TALK[i % len(SMALL_TALK)]}"}
        questions.append([{"role": "system", "content": "You explain things."}, question])
    return warm.train([[] for _ in warm.episodes], questions)


def read_instruction(args: Args) -> str:
    if args.prompt in ("default", "direct"):
        return LOOK_BACK
    try:
        with Path(args.prompt).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(100_001)
    except (OSError, ValueError) as error:
        raise UserError(f"--prompt takes default, direct or a UTF-8 text file ({error})") from error
    if not text.strip() or len(text) > 100_000:
        raise UserError(f"--prompt: {args.prompt} is empty, or has over 100,000 characters")
    return text.strip()


def report(
    run: Run, update: int, attempts: list[Episode], written: list[Retrospection], args: Args
) -> dict[str, float]:
    """Saves and shows the retrospections, since reading them is how to judge a run."""
    rows, marks = [], []
    for i, episode in enumerate(attempts):
        own = [r for r in written if r.attempt == i]
        texts = [{"text": r.text, "kept": r.target is not None} for r in own]
        row = {"task": episode.task, "success": succeeded(episode)}
        rows.append(row | {"record": record(episode, args.verdict), "retrospections": texts})
        for t, turn in enumerate(episode.turns):
            marks.append(Mark(episode=i, turn=t, kind="context", text=turn.text, numbers={}))
        for r in own:
            mark = partial(Mark, episode=i, turn=len(episode.turns) - 1, text=r.text)
            if r.target:
                numbers = {"tokens": len(r.target.ids), "mean weight": fmean(r.target.weights)}
                marks.append(mark(kind="retrospection", numbers=numbers))
            else:
                marks.append(mark(kind="context", numbers={}, note="rejected: cut off or empty"))
    run.log_retrospections(update, rows)
    run.show(update, attempts[:8], marks)
    lengths = [len(r.target.ids) for r in written if r.target]
    return {
        "target_tokens": sum(lengths),
        "median_tokens": median(lengths or [0]),
        "rejected_rate": 1 - len(lengths) / max(len(attempts) * args.retrospections, 1),
        "prose_rate": fmean([is_prose(r.text) for r in written] or [0]),
    }


def diagnose(metrics: dict[str, float]) -> Iterator[str]:
    """What is wrong with a batch, and what to try."""
    if metrics["rejected_rate"] > 0.5:
        yield (
            "Over half of a batch's retrospections were rejected (rejected_rate). Raise "
            "--max-retrospection-tokens, and --max-context if it has no room for them."
        )
    if metrics["prose_rate"] < 0.5:
        yield (
            "Under half of a batch's retrospections are prose (prose_rate): read them in "
            "retrospections.jsonl. If they are actions, try less --warm-start or a larger --model."
        )


def train(args: Args, envs: Environments, run: Run) -> None:
    saved = run.recall()  # on a resume, what the run was given and what screening found
    instruction = saved[0]["instruction"] if saved else read_instruction(args)
    pool = [] if args.eval_only else [args.task] if args.task else envs.tasks("train")
    if args.task and not any(args.task in tasks for tasks in envs.splits.values()):
        like = envs.tasks(args.eval_split)[0]
        raise UserError(f"--task {args.task} is unknown. Ids look like {like}.")
    held_out = [task for task in envs.tasks(args.eval_split) if task != args.task]
    held_out = held_out[: args.eval_tasks]
    if not held_out:
        raise UserError(f"--task {args.task} is trained on, and no other task is left to evaluate")
    use_compiler(args.compile, args.device)
    start = run.saved_start() or starting_model(envs, args)
    chat, policy = load_chat(start, envs.any_call_form), Policy.from_args(start, args)
    # ROFT itself needs no second model. Some ablations sample or label with the starting one.
    frozen = policy if (args.mode, args.weighting) == ("online", "uniform") else policy.reference()
    solver = frozen if args.mode == "offline" else policy
    writer = policy if args.mode == "online" else frozen
    optimizer = torch.optim.AdamW(
        policy.weights().values(), args.lr, (0.9, 0.98), weight_decay=args.weight_decay, fused=True
    )
    sampler = load_sampler(policy, chat.stop_ids, args)  # while Adam's state is still empty
    run.begin(start, policy, chat, optimizer)  # restores a checkpoint
    play = run.guarded(partial(rollout, envs, sampler, chat, args))  # retries outages

    if not run.has_evaluated("before"):
        run.evaluated("before", *evaluate(play, held_out, args))
    if args.eval_only:
        return
    if not saved:
        zone = learning_zone(play, pool, run, args) if args.screen and not args.task else None
        run.keep(saved := [{"instruction": instruction, "zone": zone}])
    pool = saved[0]["zone"] or pool

    # Now and then, the run plays some dev tasks, and keeps the weights that do best.
    run.watch(envs, sampler, partial(play, group_size=1, temperature=args.temperature))
    for update in run.updates(args.updates):
        tasks = draw_tasks(pool, update=update, count=args.tasks_per_update, seed=args.seed)
        seeds = [stable_seed(args.seed, "train", update, i) for i in range(len(tasks))]
        with run.timing("rollout"):
            sampler.sync(solver)
            played = play(tasks, seeds, 1, args.temperature)
        episodes = [episode for (episode,) in played]
        attempts = [episode for (episode,) in usable(played) if episode.turns]
        with run.timing("retrospection"):
            if writer is not solver:
                sampler.sync(writer)
            written = retrospect(attempts, sampler, chat, args, instruction)
            if args.weighting != "uniform":
                own = [reweighted(r, frozen, chat, args.weighting) for r in share(written)]
                written = gather(own)
        targets = [r.target for r in written if r.target]
        with run.timing("update"):
            metrics = episode_metrics(episodes) | learn(targets, policy, optimizer, args)

        metrics |= report(run, update, attempts, written, args)
        run.log(update, metrics, episodes)
        run.warn(*diagnose(metrics) if attempts else [])  # with none, the environment is at fault
        short = collapsed([len(target.ids) for target in targets], args.collapse_tokens)
        if run.streak("collapsed", short and bool(attempts)) == 2:
            run.stop(
                f"Stopped after update {update}: in two batches in a row, retrospections were too "
                f"short for --collapse-tokens {args.collapse_tokens}, or none was kept.",
                collapsed=True,
            )
    run.conclude(partial(evaluate, play, held_out, args))  # saves model/, and evaluates it


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    if args.prompt == "direct" and not args.verdict:
        raise UserError("--prompt direct chooses its instruction by the verdict: drop --no-verdict")
    if args.screen == 1:
        raise UserError("--screen 1 cannot see two outcomes: give 2 or more, or 0 for no screening")
    if args.max_retrospection_tokens >= args.max_context:
        raise UserError("--max-retrospection-tokens leaves no room for a record in --max-context")
    with Run(args, "ROFT") as run, Environments.from_args(args) as envs:
        run.announce(envs.description)
        train(args, envs, run)
        run.finish()


if __name__ == "__main__":
    main()
