"""ROFT: an agent explains its own attempts, and is trained on those explanations alone.

Light et al., "Shockingly Simple Self-retrospection Improves Agentic Models Without RL",
arXiv 2609.35741.

The agent makes one attempt at a task. Shown a record of it, the same model writes K retrospections:
what it decided, what the evidence was, and what it would do next time. It is fine-tuned on those
words. The loss has no reward, advantage, reference model or teacher, and a failed attempt is used
just as a success is. Later attempts see no retrospection: only the weights carry it.

For a task x, an attempt tau and its feedback v:

    h = an instruction, and a bounded rendering of (x, tau, v)               record, context
    y ~ pi(. | h), K times, at temperature 0.9                               retrospect
    D = the pairs (h, y) whose y is finished and not empty                   build_target
    L = -1/T sum_{(h, y) in D} sum_j log pi(y_j | h, y_<j)          Eq. 1    token_loss

Each y is trimmed, and gets an end-of-turn token and a newline. T counts all the tokens y_j in D. h
has no loss, as in ordinary SFT. The 0.9 matters: training on a model's own samples at temperature 1
changes nothing on average. Sampling below 1 and scoring at 1 makes its likely explanations more
likely. The paper finds by experiment that this also changes its actions.

Differences from the paper (docs/roft.md has the full list):
  - The prompts are in our own words, and sampling waits for each update, so no attempt is stale.
  - For --weighting evidence and correction, the starting model labels sentences, not a larger one.
  - Small models get an SFT warm start on actions. It contains no retrospection.

    python roft.py                                  # SmolLM2-135M on a CPU, Qwen on a GPU
    python roft.py --data humanevalpack.jsonl       # HumanEvalFix's bugs, with no Docker
    python roft.py --preset paper --data rows/      # SWE-bench's or SWE-rebench's tasks
    python roft.py --prompt my_instruction.txt      # steer what it learns by what it is asked
    python roft.py --mode ssd                       # the control: train on the attempts instead

Read down to the end of `train` to know the method. The section "The equations" needs only torch
and numpy, so it can be pasted into any training loop.

Shapes: N trained tokens in a micro-batch, n in a chunk, d hidden size, V vocabulary size.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from os.path import commonprefix
from pathlib import Path
from statistics import fmean, median
from typing import Any, Literal

import common  # noqa: F401  Before torch, so that its idle threads sleep and do not spin.

import torch
from torch import Tensor
from tqdm import tqdm

from common import Chat, Environments, Episode, Message, Move, Reply, Sample, UserError, draw_batch
from common import episode_metrics, evaluation_metrics, outcomes, plain_errors, result_of, score
from common import Turn, stable_seed, succeeded, usable_groups, with_retries
from common.model import Agent, Output, gather, load_agent, mean_attention, share, sum_metrics
from common.run import About, Checkpoints, Count, Fraction, Mark, Positive, Run, RunArgs
from common.run import check_loss, episode_trial, parse_args, warm_start


@dataclass(frozen=True, kw_only=True)
class Args(RunArgs):
    """The paper's settings. PRESETS, at the end, scales them down to a machine."""

    # ROFT
    retrospections: Count = 4  # K: retrospections per attempt
    retrospection_temperature: Positive = 0.9  # for sampling them; the loss is always at 1
    max_retrospection_tokens: Count = 8192  # one that is cut off here is rejected
    verdict: bool = True  # put the task, the verdict, feedback and the stop reason into h
    prompt: str = "default"  # the instruction: default, direct (asks for shortcuts) or a text file
    cue: str = "Now write your retrospection."  # the last words of h
    mode: Literal["online", "frozen-writer", "offline", "ssd"] = "online"  # ssd trains on attempts
    weighting: Literal["uniform", "evidence", "correction", "attention"] = "uniform"  # of tokens
    collapse_tokens: int = 100  # stop if retrospections stay shorter than this; 0 disables it

    # Training
    updates: int = 20  # iterations, with one optimizer step each
    tasks_per_update: Count = 64  # attempts per iteration, one at each task
    screen: int = 3  # keep only tasks with a pass and a failure in this many attempts; 0 keeps all
    zone_tasks: Count = 767  # screening ends at this many such tasks, the learning zone
    task: str = ""  # train on this one task, with no screening
    episodes_at_once: Count = 64  # parallel attempts in evaluation and screening
    lr: float = 1e-6  # AdamW learning rate
    weight_decay: float = 0.1  # AdamW weight decay
    max_grad_norm: Positive = 0.25  # equals the paper's 1, as its code scales the loss by 4

    # Other defaults for flags that all scripts have, which --help describes
    env: str = "swe"
    model: str = "Qwen/Qwen3.5-4B"
    max_turns: Count = 100
    max_reply_tokens: Count = 8192
    max_context: Count = 131072
    eval_tasks: Count = 500
    warm_skill: Fraction = 0.5


# ---- The equations: plain numbers and tensors ----------------------------------------------------

Columns = dict[str, Tensor]  # by name: a loss's inputs, one value per token, or its terms


def token_weights(weights: Sequence[Sequence[float]]) -> list[list[float]]:
    """Divide the weight of each token of each y by their total. With all 1, that is Eq. 1's 1/T."""
    total = sum(sum(own) for own in weights)
    return [[weight / total for weight in own] for own in weights]


def token_loss(logp: Tensor, entropy: Tensor, token: Columns) -> tuple[Tensor, Columns]:
    """Eq. 1, and the entropy, which is only logged. Inputs are [n] each.

    This runs compiled, chunk by chunk. So write each term as (weight * value).sum(), never as a
    .mean(), and use torch.where instead of an `if` on a tensor.
    """
    return -(token["weight"] * logp).sum(), {"entropy": (token["weight"] * entropy).sum()}


def collapsed(lengths: Sequence[int], limit: int) -> bool:
    """For a limit of 100: no target, a median under 100 tokens, or over 10% with 10 or fewer."""
    if not lengths:
        return limit > 0
    tiny_share = fmean(length <= limit / 10 for length in lengths)
    return median(lengths) < limit or tiny_share > 0.1


# ---- The method ----------------------------------------------------------------------------------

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
# The most characters that each part of a record may have. A "field" is one part of a turn.
LIMITS = {"task": 4000, "field": 600, "attempt": 24000, "patch": 2000, "feedback": 3000}
STOPPED = {
    "done": "finished", "turn_limit": "out of turns", "context_limit": "out of context",
    "error": "the last action crashed the environment",
}  # fmt: skip
VERDICTS = {True: "passed", False: "failed", None: "unknown"}  # never guessed from a reward


def bounded(text: str, budget: int) -> str:
    """Cut the middle out of a long text: two thirds of the budget go to its start."""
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
            "Thought": re.sub(r"</?think>", "", turn.text[:start] + turn.text[stop:]),
            "Action": turn.text[start:stop],
            "Result": "\n".join(message["content"] for message in turn.step.messages),
        }
        for name, text in fields.items():
            if text.strip():
                lines.append(f"{name}: {bounded(text.strip(), LIMITS['field'])}")
    task = "\n".join(m["content"] for m in episode.start.messages if m["role"] != "system")
    last = episode.turns[-1].step
    feedback = {name.capitalize(): str(text) for name, text in last.feedback.items()}
    parts = [bounded("\n".join(lines), LIMITS["attempt"])]
    if (patch := feedback.pop("Patch", None)) is not None:  # a coding task's diff
        parts.append(f"Patch:\n{bounded(patch.rstrip(), LIMITS['patch']) or 'none'}")
    if verdict:
        passed = False if episode.end == "error" else last.success
        outcome = f"Verdict: {VERDICTS[passed]}. Reward: {score(episode):.2g}."
        parts = [f"Task: {bounded(task, LIMITS['task'])}", *parts]
        for name, text in feedback.items():
            parts.append(f"{name}:\n{bounded(text, LIMITS['feedback'])}")
        parts.append(f"{outcome} Stopped: {STOPPED[str(episode.end)]}.")
    return "\n\n".join(parts)


def context(episode: Episode, args: Args, instruction: str = LOOK_BACK) -> list[Message]:
    """h. It is a new chat, and does not continue the attempt's own."""
    shortcut = args.prompt == "direct" and episode.turns[-1].step.success
    return [
        {"role": "system", "content": SHORTCUT if shortcut else instruction},
        {"role": "user", "content": f"{record(episode, args.verdict)}\n\n{args.cue}"},
    ]


@dataclass(frozen=True, kw_only=True)
class Target(Sample):
    """A retrospection y (`ids`) after its context h (`prompt_ids`)."""

    weights: Sequence[float]  # per token
    old_logprobs: Sequence[float] = ()  # the sampler's, only to check it against the trainer


def suffix(chat: Chat) -> list[int]:
    """The tokens that the paper appends to every target, and trains on."""
    return chat.end_of_turn + chat.encode("\n")


def build_target(prompt_ids: list[int], reply: Reply, chat: Chat) -> Target | None:
    """Return None if y was cut off or is empty. It is not resampled, and quality is not judged."""
    text = chat.decode(reply.ids)
    # Trim leading whitespace and an empty thought. A real thought stays, and is trained on.
    body = re.sub(r"\A\s*((<think>)?\s*</think>)?\s*", "", text)
    if reply.finish == "length" or not body:
        return None
    characters = (len(text) - len(body), len(text.rstrip()))
    start, stop = chat.token_span(reply.ids, characters)
    ids = reply.ids[start:stop] + suffix(chat)
    old = reply.logprobs[:stop] if start == 0 else ()  # trimming its start changes y's log-probs
    return Target(prompt_ids=prompt_ids, ids=ids, weights=[1.0] * len(ids), old_logprobs=old)


def normalised(targets: Sequence[Target]) -> list[Target]:
    """The batch's targets, with weights that add up to 1."""
    weights = token_weights([target.weights for target in targets])
    return [replace(target, weights=own) for target, own in zip(targets, weights, strict=True)]


@dataclass(frozen=True)
class Retrospection:
    attempt: int  # index in the batch
    h: list[Message]
    text: str
    target: Target | None  # None: rejected


def retrospect(
    attempts: list[Episode], agent: Agent, args: Args, instruction: str
) -> list[Retrospection]:
    """Sample K for each attempt, passed or failed, whose context leaves room for one."""
    chat = agent.chat
    contexts = [context(episode, args, instruction) for episode in attempts]
    prompts = [chat.prompt([], h) for h in contexts]
    room = args.max_context - args.max_retrospection_tokens - len(suffix(chat))
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) <= room]
    slots = [(i, k) for i in fitting for k in range(args.retrospections)]
    replies = agent.sampler.sample(  # under torchrun, each rank samples its share
        [prompts[i] for i, _ in share(slots)],
        seeds=[stable_seed(attempts[i].seed, "retrospection", k) for i, k in share(slots)],
        temperature=args.retrospection_temperature,
        max_tokens=args.max_retrospection_tokens,
    )
    agent.sampler.release()
    written = []
    for (i, _), reply in zip(slots, gather(replies), strict=True):
        target = build_target(prompts[i], reply, chat)
        written.append(Retrospection(i, contexts[i], chat.decode(reply.ids), target))
    return written


@dataclass(frozen=True)
class Plan:
    """What is fixed before the first update, and kept for a resume."""

    instruction: str  # the system message of h
    zone: list[str] | None  # the tasks that --screen kept


def training_tasks(envs: Environments, args: Args, plan: Plan) -> list[str]:
    return [args.task] if args.task else (plan.zone or envs.tasks("train"))


def adamw(agent: Agent, args: Args) -> torch.optim.AdamW:
    weights = agent.policy.weights().values()
    return torch.optim.AdamW(
        weights, args.lr, betas=(0.9, 0.98), weight_decay=args.weight_decay, fused=True
    )


def train(
    agent: Agent, envs: Environments, saver: Checkpoints, run: Run, args: Args, plan: Plan
) -> None:
    """The training loop. In the ablation --mode frozen-writer, the frozen starting model writes the
    retrospections, and in --mode offline it also makes the attempts."""
    policy = agent.policy
    frozen = agent.reference or policy  # a frozen copy is loaded only for the ablations
    tasks = training_tasks(envs, args, plan)
    optimizer = adamw(agent, args)
    for update in saver.updates(args.updates, optimizer):  # restores and saves checkpoints
        # 1. Make one attempt at each task.
        agent.sampler.sync(frozen if args.mode == "offline" else policy)
        episodes = rollout(agent, envs, args, new_batch(tasks, update, args))
        attempts = [episode for episode in episodes if episode.turns and episode.end != "outage"]
        run.lap("rollout")

        # 2. Write K retrospections about each attempt, and keep the finished ones.
        if args.mode == "frozen-writer":
            agent.sampler.sync(frozen)
        written = retrospect(attempts, agent, args, plan.instruction)
        if args.weighting != "uniform":  # an ablation, in which some tokens count for more
            written = gather([reweighted(r, agent, args.weighting) for r in share(written)])
        targets = [r.target for r in written if r.target]
        run.lap("retrospection")

        # 3. Take one optimizer step on Eq. 1. With no target, momentum must not move the weights.
        metrics = episode_metrics(episodes) | {"loss": 0.0, "grad_norm": 0.0}
        if targets:
            metrics |= accumulate(targets, agent, args)  # backpropagates L on normalised(targets)
            metrics["grad_norm"] = policy.step(optimizer, max_norm=args.max_grad_norm)
        metrics |= retrospection_metrics(attempts, written, args)
        log_retrospections(run, update, attempts, written, args)
        run.log(update, metrics, episodes)
        if attempts:  # with none, the environment is at fault
            advise(run, metrics)  # only prints warnings

        # 4. Stop if the retrospections have collapsed in two batches in a row.
        short = collapsed([len(target.ids) for target in targets], args.collapse_tokens)
        if run.streak("collapsed", short and bool(attempts)) == 2:
            run.stop(COLLAPSE_MESSAGE.format(update, args.collapse_tokens), collapsed=True)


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


def new_batch(tasks: list[str], update: int, args: Args) -> list[Episode]:
    drawn = draw_batch(tasks, update, args.tasks_per_update, args.seed)
    return [
        Episode(task=task, seed=stable_seed(args.seed, "train", update, i))
        for i, task in enumerate(drawn)
    ]


def learning_zone(agent: Agent, envs: Environments, run: Run, args: Args) -> list[str]:
    """The tasks that the starting model sometimes solves. The paper's GRPO baseline needs those."""
    pool = envs.tasks("train")
    size = max(args.episodes_at_once // args.screen, 1)
    zone: list[str] = []
    for start in tqdm(range(0, len(pool), size), "screening", leave=False):
        tasks = pool[start : start + size]
        key = ("screen", tasks)
        if not run.has(key):  # a resume does not play a batch again
            planned = [
                Episode(task=task, seed=stable_seed(args.seed, "screen", task), extra={"member": m})
                for task in tasks
                for m in range(args.screen)
            ]
            groups = usable_groups(rollout(agent, envs, args, planned))
            run.put(key, [group[0].task for group in groups if len(set(outcomes(group))) > 1])
        zone += run.get(key, list[str])
        if len(zone) >= args.zone_tasks:
            break
    if not zone:
        raise UserError(f"no task had both outcomes in {args.screen} attempts. Try --screen 0.")
    print(f"Screening kept {len(zone[: args.zone_tasks])} of {start + len(tasks)} tasks.")
    return zone[: args.zone_tasks]


def evaluate(agent: Agent, envs: Environments, args: Args) -> tuple[dict[str, Any], list[Episode]]:
    """Play each held-out task sampled, and greedily: less randomness alone is no gain there."""
    agent.sampler.sync(agent.policy)
    tasks = [task for task in envs.tasks(args.eval_split) if task != args.task]
    # Played side by side, a task's two episodes share their tokens until their replies differ.
    planned = [
        Episode(task=task, seed=stable_seed(args.seed, "evaluation", task), extra={"greedy": g})
        for task in tasks[: args.eval_tasks]
        for g in (False, True)
    ]
    size = 2 * max(args.episodes_at_once // 2, 1)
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


def token_columns(targets: Sequence[Target], device: Any) -> Columns:
    """Flatten the targets into one [N] tensor for each input of the loss."""
    ids = torch.tensor([i for t in targets for i in t.ids], dtype=torch.long, device=device)
    weight = torch.tensor([w for t in targets for w in t.weights], device=device)
    # Scoring at 0.9, as they were sampled, would make the expected gradient about 0.
    return {"id": ids, "weight": weight, "temperature": torch.ones_like(weight)}


def accumulate(targets: Sequence[Target], agent: Agent, args: Args) -> dict[str, float]:
    """Add the gradient of L to the policy's, over micro-batches, and return the metrics."""
    policy = agent.policy
    rows, gaps = [], []
    for batch in policy.batches(normalised(targets), max_tokens=args.micro_batch_tokens):
        output = policy(batch)  # h is computed once for its K retrospections, and gets gradient
        if args.mode == "online":  # otherwise the sampler is meant to differ from the policy
            gaps += sampler_gaps(batch, output, args.retrospection_temperature)
        rows.append(fused_backward(token_loss, output, token_columns(batch, policy.device))[1])
    gaps = gather(gaps)
    return sum_metrics(rows) | ({"logprob_gap": fmean(gaps)} if gaps else {})


# ---- Appendix: the control, which trains on the attempts -----------------------------------------

# Simple self-distillation (SSD, the paper's C.6) has the same loss, with other targets: every reply
# of the starting model's attempts, passed or failed. It shows what training on one's own words does
# when they explain nothing.

SSD_ATTEMPTS = 2  # at each task


def ssd_batch(tasks: list[str], update: int, args: Args) -> list[Episode]:
    """As many attempts as ROFT has retrospections in an update."""
    size = args.tasks_per_update * args.retrospections
    drawn = draw_batch(tasks, update, ceil(size / SSD_ATTEMPTS), args.seed)
    return [
        Episode(task=drawn[i // SSD_ATTEMPTS], seed=stable_seed(args.seed, "train", update, i))
        for i in range(size)
    ]


def reply_target(turn: Turn, chat: Chat) -> Target:
    """A reply that was cut off gets an end of turn, which the paper trains on too."""
    ids = turn.reply.ids + (chat.end_of_turn if turn.reply.finish == "length" else [])
    return Target(prompt_ids=turn.prompt_ids, ids=ids, weights=[1.0] * len(ids))


def train_ssd(
    agent: Agent, envs: Environments, saver: Checkpoints, run: Run, args: Args, plan: Plan
) -> None:
    assert agent.reference
    tasks = training_tasks(envs, args, plan)
    optimizer = adamw(agent, args)
    for update in saver.updates(args.updates, optimizer):
        agent.sampler.sync(agent.reference)
        episodes = rollout(agent, envs, args, ssd_batch(tasks, update, args))
        attempts = [episode for episode in episodes if episode.turns and episode.end != "outage"]
        run.lap("rollout")

        targets = [reply_target(turn, agent.chat) for e in attempts for turn in e.turns]
        metrics = episode_metrics(episodes) | {"loss": 0.0, "grad_norm": 0.0}
        metrics["target_tokens"] = sum(len(target.ids) for target in targets)
        if targets:
            metrics |= accumulate(targets, agent, args)
            metrics["grad_norm"] = agent.policy.step(optimizer, max_norm=args.max_grad_norm)
        marks = [
            Mark(episode=i, turn=t, kind="policy", text=turn.text, numbers={})
            for i, episode in enumerate(attempts[:8])
            for t, turn in enumerate(episode.turns)
        ]
        run.show(update, attempts[:8], marks)
        run.log(update, metrics, episodes)


# ---- Appendix: token weighting, an ablation ------------------------------------------------------

# Eq. 6: token i gets a weight a_i, and L = -sum a_i log pi(y_i) / sum a_i.

LABEL = 'Here is a retrospection:\n{text}\n\nDoes its sentence "{sentence}" {kind}? Say Yes or No.'
KINDS = {
    "evidence": "report something that was observed, such as a test result or an error",
    "correction": "say what should have been assumed or done instead",
}


def label_weights(target: Target, agent: Agent, kind: str) -> list[float]:
    """2 for the tokens of each sentence that the starting model labels as `kind`, and else 1."""
    chat = agent.chat
    frozen = agent.reference or agent.policy
    text = chat.decode(target.ids[: -len(suffix(chat))])
    sentences = list(re.finditer(r"\S.*?(?:[.!?](?=\s)|$)", text, re.MULTILINE))
    words = [chat.encode(word)[:1] for word in ("Yes", "No")]
    answers = []
    for sentence in sentences:
        question = LABEL.format(text=text, sentence=sentence[0], kind=KINDS[kind])
        prompt = chat.prompt([], [{"role": "user", "content": question}])
        answers += [Target(prompt_ids=prompt, ids=word, weights=[1.0]) for word in words]
    logp = logprobs(frozen(answers), token_columns(answers, frozen.device)).view(-1, 2).tolist()
    weights = [1.0] * len(target.ids)
    for sentence, (yes, no) in zip(sentences, logp, strict=True):
        if yes > no:
            first, stop = chat.token_span(target.ids, sentence.span())
            weights[first:stop] = [2.0] * (stop - first)
    return weights


def attention_weights(target: Target, agent: Agent, system: Message) -> list[float]:
    """1 + m, where m is the starting model's mean attention on h's user message."""
    h = target.prompt_ids
    y_length = len(target.ids) - len(suffix(agent.chat))
    # The record's tokens are those in which h differs from a prompt with an empty user message.
    empty = agent.chat.prompt([], [system, {"role": "user", "content": ""}])
    before, after = len(commonprefix([h, empty])), len(commonprefix([h[::-1], empty[::-1]]))
    attention = mean_attention(agent.reference or agent.policy, target)  # [y, h + y]
    mass = attention[:y_length, before : len(h) - after].sum(dim=-1)
    return (1 + mass).tolist() + [1.0] * len(suffix(agent.chat))


def reweighted(r: Retrospection, agent: Agent, weighting: str) -> Retrospection:
    if r.target is None:
        return r
    if weighting == "attention":
        weights = attention_weights(r.target, agent, system=r.h[0])
    else:
        weights = label_weights(r.target, agent, weighting)
    return replace(r, target=replace(r.target, weights=weights))


# ---- Appendix: checks of the input, before a model loads -----------------------------------------

MAX_CHARACTERS = 100_000  # of a --prompt file


def check_flags(args: Args) -> None:
    if args.prompt == "direct" and not args.verdict:
        raise UserError("--prompt direct chooses its instruction by the verdict: drop --no-verdict")
    is_steered = args.prompt != "default" or args.weighting != "uniform" or not args.verdict
    if args.mode == "ssd" and is_steered:
        raise UserError(
            "--mode ssd writes no retrospections: drop --prompt, --weighting and --no-verdict"
        )
    if args.screen == 1:
        raise UserError("--screen 1 cannot see two outcomes: give 2 or more, or 0 for no screening")
    if args.max_retrospection_tokens >= args.max_context:
        raise UserError("--max-retrospection-tokens leaves no room for a record in --max-context")


def check_task(args: Args, envs: Environments) -> None:
    held_out = envs.tasks(args.eval_split)
    if args.task and not any(args.task in tasks for tasks in envs.splits.values()):
        raise UserError(f"--task {args.task} is unknown. Ids look like {held_out[0]}.")
    if set(held_out) == {args.task}:
        raise UserError(f"--task {args.task} is trained on, and no other task is left to evaluate")


def read_instruction(prompt: str) -> str:
    """Return the text of the file that `--prompt` names, if it names one."""
    if prompt in ("default", "direct"):
        return LOOK_BACK
    try:
        with Path(prompt).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except (OSError, ValueError) as error:
        raise UserError(f"--prompt takes default, direct or a UTF-8 text file ({error})") from error
    if not text.strip() or len(text) > MAX_CHARACTERS:
        raise UserError(f"--prompt: {prompt} is empty, or has over {MAX_CHARACTERS:,} characters")
    return text.strip()


# ---- Appendix: what a run logs -------------------------------------------------------------------

FILE = "retrospections.jsonl"
COLLAPSE_MESSAGE = (
    "Stopped after update {}: in two batches in a row, retrospections were too short for "
    "--collapse-tokens {}, or none was kept."
)
CHECKED_TOKENS = 8  # of each target, against the sampler


def is_prose(text: str) -> bool:
    """A rough test, only logged: five words or more, mostly plain ones, and a sentence's end."""
    words = text.split()
    plain = [bool(re.fullmatch(r"\W{0,2}[^\W\d_]+(['-][^\W\d_]+)*\W{0,3}", w)) for w in words]
    return len(words) >= 5 and fmean(plain) >= 0.75 and bool(re.search(r"[.!?](\s|$)", text))


def retrospection_metrics(
    attempts: list[Episode], written: list[Retrospection], args: Args
) -> dict[str, float]:
    lengths = [len(r.target.ids) for r in written if r.target]
    return {
        "target_tokens": sum(lengths),
        "median_tokens": median(lengths or [0]),
        "rejected_rate": 1 - len(lengths) / max(len(attempts) * args.retrospections, 1),
        "prose_rate": fmean([is_prose(r.text) for r in written] or [0]),
    }


def log_retrospections(
    run: Run, update: int, attempts: list[Episode], written: list[Retrospection], args: Args
) -> None:
    """Append each attempt to retrospections.jsonl, and keep the first few for the report."""
    rows, marks = [], []
    for i, episode in enumerate(attempts):
        own = [r for r in written if r.attempt == i]
        texts = [{"text": r.text, "kept": r.target is not None} for r in own]
        row = {"update": update, "task": episode.task, "success": succeeded(episode)}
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
    run.append(FILE, rows)
    run.show(update, attempts[:8], marks)


@torch.no_grad()
def sampler_gaps(targets: Sequence[Target], output: Output, temperature: float) -> list[float]:
    """Return how far the sampler's log-probs are from the trainer's, on each target's start."""
    rows: list[int] = []
    old: list[float] = []
    ids = [i for target in targets for i in target.ids]
    first = 0
    for target in targets:
        old += target.old_logprobs[:CHECKED_TOKENS]
        rows += range(first, first + len(target.old_logprobs[:CHECKED_TOKENS]))
        first += len(target.ids)
    ours = []
    for start in range(0, len(rows), 128):  # so that few logits exist at once
        some = rows[start : start + 128]
        logits = output._replace(hidden=output.hidden[some]).logits() / temperature
        ours += logits.log_softmax(dim=-1)[range(len(some)), [ids[row] for row in some]].tolist()
    return [abs(a - b) for a, b in zip(ours, old, strict=True)]


def advise(run: Run, metrics: dict[str, float]) -> None:
    if metrics["rejected_rate"] > 0.5:
        run.warn(
            "Over half of a batch's retrospections were rejected (rejected_rate). Raise "
            "--max-retrospection-tokens, and --max-context if it has no room for them."
        )
    if metrics["prose_rate"] < 0.5:
        run.warn(
            f"Under half of a batch's retrospections are prose (prose_rate): read them in {FILE}. "
            "If they are actions, try less --warm-start or a larger --model."
        )


# The run folder stores this text, and the report is drawn from that folder alone.
ABOUT = About(
    title="ROFT",
    benchmarks=["swe"],
    not_in_paper="episodes_at_once",
    departures={  # Each key is a condition, as in PRESETS.
        "": "Prompts are in our own words, and no attempt is stale: sampling waits for updates.",
        "swe built-in": "The tasks are generated, and are not the benchmarks'.",
        "swe --data": "The paper trains on 767 tasks of SWE-rebench, and tests on SWE-bench "
        "Verified and Pro.",
        "--mode=ssd": "This is the paper's control, SSD, and not ROFT. It samples new attempts for "
        "each update, where the paper samples them once.",
        "--weighting=evidence": "The starting model labels sentences, where a "
        "larger one labels spans.",
        "--weighting=correction": "The starting model labels sentences, where a "
        "larger one labels spans.",
    },
    group_rule="We show the first attempts of the last update.",
    legend={"retrospection": "the model's own explanation of the attempt, and all that is trained"},
    captions={
        "loss": "The negative log-prob of the model's own retrospections, or with --mode ssd of "
        "its replies, per token. A fall towards 0 means that they have become repetitive.",
        "median_tokens": "A retrospection's median length. It should hold. A fall is a collapse.",
        "prose_rate": "The share of retrospections that look like sentences. It should stay high.",
        "rejected_rate": "The share that were cut off or empty. It should stay low.",
        "target_tokens": "Trained tokens in the batch. It should be steady.",
    },
    logs=[FILE],
)


# ---- Presets and main ----------------------------------------------------------------------------

SMALL = {
    "max_turns": 8, "max_reply_tokens": 48, "max_context": 4096, "eval_tasks": 200, "screen": 0,
    "episodes_at_once": 100, "tasks_per_update": 8, "max_retrospection_tokens": 64,
}  # fmt: skip
# Unless it is asked a question, a small model copies the record.
QUESTION = "Why did your attempt end this way? Answer in a few sentences."
PRESETS: dict[str, dict[str, Any]] = {
    "tiny": SMALL | {  # it knows no prose, and can only show the mechanics
        "model": "tiny", "lr": 1e-5, "collapse_tokens": 0,
        "warm_start": 200, "warm_batch": 8, "warm_lr": 3e-3,
    },
    "laptop": SMALL | {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct", "updates": 10, "lr": 2e-5,
        "collapse_tokens": 15, "warm_start": 50, "micro_batch_tokens": 1024,
        "cue": QUESTION,
    },
    "zero": SMALL | {  # with no demonstrator: a model that calls tools as it is
        "model": "ibm-granite/granite-4.0-350m", "lora_rank": 8, "max_reply_tokens": 128,
        "updates": 10, "lr": 5e-5, "max_retrospection_tokens": 128, "collapse_tokens": 15,
        "eval_tasks": 100, "dev_tasks": 16, "episodes_at_once": 64, "cue": QUESTION,
    },
    "gpu": {
        "model": "Qwen/Qwen2.5-1.5B-Instruct", "lora_rank": 32, "lr": 2e-5, "max_turns": 12,
        "max_reply_tokens": 256, "max_retrospection_tokens": 512, "max_context": 8192,
        "collapse_tokens": 30, "screen": 0, "warm_start": 20,
    },
    "paper": {"model": "Qwen/Qwen3.5-4B", "thinking": True, "activation_checkpointing": True},
    # Overrides of the preset. Each applies if the run has all presets, envs and flags in its key.
    "laptop swe": {"max_reply_tokens": 96},  # room for --env-args '{"thought": true}'
    "paper swe": {"env_args": '{"shell": true}'},
    "gpu swe --data": {"env_args": '{"shell": true, "thought": true}', "max_reply_tokens": 512},
    "laptop swe --data": {  # sized so that HumanEvalFix takes under an hour
        "env_args": '{"shell": true, "thought": true}', "max_reply_tokens": 160, "updates": 8,
        "max_retrospection_tokens": 128, "dev_tasks": 16, "episodes_at_once": 50,
        "warm_start": 30, "warm_lr": 3e-4, "warm_skill": 0.8, "micro_batch_tokens": 2048,
    },
    "alfworld": {"max_turns": 20},
    "searchqa": {"max_turns": 4},
}  # fmt: skip


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(Args, PRESETS, argv)
    check_flags(args)
    check_loss(token_loss, token_columns([], "cpu"), args.compile)
    with Run(args, ABOUT, PRESETS) as run, Environments.from_args(args) as envs:
        has_plan = run.has(("plan",))  # then a resume no longer needs the --prompt file
        instruction = "" if has_plan else read_instruction(args.prompt)
        check_task(args, envs)
        args = run.begin(envs, uses_train_split=not args.task)
        # The warm start is SFT on actions, mixed with the model's own prose so that it keeps that.
        start = warm_start(run, envs, vocabulary=[LOOK_BACK, SHORTCUT, args.cue], rehearse=True)
        ablation = args.mode != "online" or args.weighting != "uniform"  # needs a frozen copy
        agent = load_agent(start, args, envs, reference=ablation)
        with Checkpoints(run, agent) as saver:
            if not run.has_evaluation("before"):
                run.log_evaluation("before", *evaluate(agent, envs, args))
            if not args.eval_only:
                if not has_plan:
                    screens = args.screen and not args.task
                    zone = learning_zone(agent, envs, run, args) if screens else None
                    run.put(("plan",), Plan(instruction, zone))
                saver.keep_best(episode_trial(rollout, agent, envs, args))
                loop = train_ssd if args.mode == "ssd" else train
                loop(agent, envs, saver, run, args, run.get(("plan",), Plan))
                if saver.has_collapsed():
                    run.log_evaluation("last", *evaluate(agent, envs, args))
                    saver.roll_back()
                saver.save_model("model")
                run.log_evaluation("after", *evaluate(agent, envs, args))
        run.finish()


# What other code may import.
__all__ = [
    "Args", "Target", "bounded", "build_target", "collapsed", "context", "main", "normalised",
    "record", "token_columns", "token_loss", "token_weights",
]  # fmt: skip

if __name__ == "__main__":
    main()
