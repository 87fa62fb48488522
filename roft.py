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
    L = -1/T sum_{(h, y) in D} sum_j log pi(y_j | h, y_<j)          Eq. 1    normalised, token_loss

Each y is trimmed, and gets an end-of-turn token and a newline. T counts all the tokens y_j in D. h
has no loss, but the gradient flows through it. The 0.9 matters: training on a model's own samples
at temperature 1 changes nothing on average. Sampling below 1 and scoring at 1 makes its likely
explanations more likely. The paper finds by experiment that this also changes its actions.

Differences from the paper (docs/roft.md has the full list):
  - The prompts are in our own words, and sampling waits for each update, so no attempt is stale.
  - For --weighting evidence and correction, the starting model labels sentences, not a larger one.
  - Small models get an SFT warm start on actions. It contains no retrospection.

    python roft.py                                  # SmolLM2-135M on a CPU, Qwen on a GPU
    python roft.py --preset paper --data rows/      # SWE-bench's or SWE-rebench's tasks
    python roft.py --prompt my_instruction.txt      # steer what it learns by what it is asked

Shapes: N trained tokens in a micro-batch, n in a chunk, d hidden size, V vocabulary size.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from statistics import fmean, median
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm import tqdm

from common import (
    Agent, Chat, Columns, Count, Environments, Episode, Fraction, Message, Move, Output, Positive,
    Reply, Run, RunArgs, Sample, UserError, check_loss, episode_metrics, eval_batches,
    evaluation_metrics, gather, guarded_rollout, mean_attention, outcomes, parse_args, plain_errors,
    resolve_hardware, result_of, retrospection_inputs, retrospection_report, score, share,
    small_talk, stable_seed, storage, sum_metrics, train_batch, usable,
)  # fmt: skip

__all__ = [
    "Args", "Target", "bounded", "build_target", "collapsed", "context", "main", "normalised",
    "record", "token_columns", "token_loss",
]  # fmt: skip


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
    mode: Literal["online", "frozen-writer", "offline"] = "online"  # ablations: see `train`
    weighting: Literal["uniform", "evidence", "correction", "attention"] = "uniform"  # of tokens
    collapse_tokens: int = 100  # stop if retrospections stay shorter than this; 0 disables it

    # Training
    updates: int = 20  # iterations, with one optimizer step each
    tasks_per_update: Count = 64  # attempts per iteration, one at each task
    screen: int = 3  # keep only tasks with a pass and a failure in this many attempts; 0 keeps all
    zone_tasks: Count = 767  # screening ends when it has found this many tasks
    task: str = ""  # train on this one task, with no screening
    episodes_at_once: Count = 64  # parallel attempts in evaluation and screening
    lr: float = 1e-6  # AdamW learning rate
    weight_decay: float = 0.1  # AdamW weight decay
    max_grad_norm: Positive = 0.25  # equals the paper's 1, as its code scales the loss by 4
    env: str = "swe"
    model: str = "Qwen/Qwen3.5-4B"
    max_turns: Count = 100
    max_reply_tokens: Count = 8192
    max_context: Count = 131072
    eval_tasks: Count = 500
    warm_skill: Fraction = 0.5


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
MAX_TASK, MAX_FIELD, MAX_ATTEMPT, MAX_PATCH, MAX_FEEDBACK = 4000, 600, 24000, 2000, 3000  # chars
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
            "Thought": turn.text[:start] + turn.text[stop:],
            "Action": turn.text[start:stop],
            "Result": "\n".join(message["content"] for message in turn.step.messages),
        }
        lines += [f"{k}: {bounded(v.strip(), MAX_FIELD)}" for k, v in fields.items() if v.strip()]
    task = "\n".join(m["content"] for m in episode.start.messages if m["role"] != "system")
    last = episode.turns[-1].step
    feedback = {name.capitalize(): str(text) for name, text in last.feedback.items()}
    parts = [bounded("\n".join(lines), MAX_ATTEMPT)]
    if (patch := feedback.pop("Patch", None)) is not None:
        parts.append(f"Patch:\n{bounded(patch.rstrip(), MAX_PATCH) or 'none'}")
    if verdict:
        passed = False if episode.end == "error" else last.success
        outcome = f"Verdict: {VERDICTS[passed]}. Reward: {score(episode):.2g}."
        parts = [f"Task: {bounded(task, MAX_TASK)}", *parts]
        parts += [f"{name}:\n{bounded(text, MAX_FEEDBACK)}" for name, text in feedback.items()]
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
    body = re.sub(r"\A\s*((<think>)?\s*</think>)?\s*", "", text)  # real thinking is trained on
    if reply.finish == "length" or not body:
        return None
    start, stop = chat.token_span(reply.ids, (len(text) - len(body), len(text.rstrip())))
    ids = reply.ids[start:stop] + suffix(chat)
    old = reply.logprobs[:stop] if start == 0 else ()  # trimming its start changes y's log-probs
    return Target(prompt_ids=prompt_ids, ids=ids, weights=[1.0] * len(ids), old_logprobs=old)


def normalised(targets: Sequence[Target]) -> list[Target]:
    """Divide each weight by the batch's total. All are 1 by default, so that is Eq. 1's 1/T."""
    total = sum(sum(target.weights) for target in targets)
    return [replace(t, weights=[weight / total for weight in t.weights]) for t in targets]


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
    return median(lengths) < limit or fmean(n <= limit / 10 for n in lengths) > 0.1


def train(
    agent: Agent, envs: Environments, run: Run, args: Args, tasks: list[str], instruction: str
) -> None:
    """The training loop. In the ablation --mode frozen-writer, the frozen starting model writes the
    retrospections, and in --mode offline it also makes the attempts."""
    policy, frozen = agent.policy, agent.reference or agent.policy
    optimizer = torch.optim.AdamW(
        policy.weights().values(), args.lr, (0.9, 0.98), weight_decay=args.weight_decay, fused=True
    )
    for update in run.updates(args.updates, optimizer):  # restores and saves checkpoints
        # 1. Make one attempt at each task.
        agent.sampler.sync(frozen if args.mode == "offline" else policy)
        played = rollout(agent, envs, args, *train_batch(tasks, update, args))
        attempts = [episode for (episode,) in usable(played) if episode.turns]
        run.lap("rollout")

        # 2. Write K retrospections about each attempt, and keep the finished ones.
        if args.mode == "frozen-writer":
            agent.sampler.sync(frozen)
        written = retrospect(attempts, agent, args, instruction)
        if args.weighting != "uniform":  # an ablation; each rank computes its share
            written = gather([reweighted(r, agent, args.weighting) for r in share(written)])
        targets = [r.target for r in written if r.target]
        run.lap("retrospection")

        # 3. Take one optimizer step on Eq. 1. With no target, momentum must not move the weights.
        metrics = episode_metrics([e for (e,) in played]) | {"loss": 0.0, "grad_norm": 0.0}
        if targets:
            metrics |= accumulate(targets, agent, args)
            metrics["grad_norm"] = policy.step(optimizer, max_norm=args.max_grad_norm)
        records = [record(episode, args.verdict) for episode in attempts]
        metrics |= retrospection_report.save(run, update, attempts, records, written)
        run.log(update, metrics, played)

        # 4. Stop if the retrospections have collapsed in two batches in a row.
        short = collapsed([len(target.ids) for target in targets], args.collapse_tokens)
        if run.streak("collapsed", short and bool(attempts)) == 2:
            run.stop(retrospection_report.COLLAPSE.format(update, args.collapse_tokens), True)


# ---- Rollout and evaluation ----------------------------------------------------------------------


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
    chat, contexts = agent.chat, [context(episode, args, instruction) for episode in attempts]
    prompts = [chat.prompt([], h) for h in contexts]
    room = args.max_context - args.max_retrospection_tokens - len(suffix(chat))
    fitting = [i for i, prompt in enumerate(prompts) if len(prompt) <= room]
    slots = [(i, k) for i in fitting for k in range(args.retrospections)]
    replies = agent.sampler.sample(
        [prompts[i] for i, _ in share(slots)],
        seeds=[stable_seed(attempts[i].seed, "retrospection", k) for i, k in share(slots)],
        temperature=args.retrospection_temperature,
        max_tokens=args.max_retrospection_tokens,
    )
    agent.sampler.release()
    return [
        Retrospection(i, contexts[i], chat.decode(reply.ids), build_target(prompts[i], reply, chat))
        for (i, _), reply in zip(slots, gather(replies), strict=True)
    ]


@guarded_rollout  # retries an outage of the environment
def rollout(
    agent: Agent,
    envs: Environments,
    args: Args,
    tasks: list[str],
    seeds: list[int],
    group_size: int = 1,
    last_greedy: bool = False,  # for evaluation: each group's last episode has temperature 0
) -> list[list[Episode]]:
    """Play `group_size` episodes of each task in parallel, one turn at a time."""
    # A group shares one environment seed, so its episodes differ only in the sampled tokens.
    slots = share([(i, member) for i in range(len(tasks)) for member in range(group_size)])
    episodes = envs.start([tasks[i] for i, _ in slots], [seeds[i] for i, _ in slots])
    for t in range(args.max_turns):
        active, prompts, reply_seeds, temperatures = [], [], [], []
        for episode, (_, member) in zip(episodes, slots, strict=True):
            if episode.end is not None:
                continue
            prompt = agent.chat.prompt(episode.history(), episode.unseen)  # + the new observation
            if len(prompt) + args.max_reply_tokens > args.max_context:
                episode.end = "context_limit"
                continue
            active.append(episode)
            prompts.append(prompt)
            reply_seeds.append(stable_seed(episode.seed, member, t))
            temperatures.append(0 if last_greedy and member == group_size - 1 else args.temperature)
        replies = agent.sampler.sample(
            prompts, seeds=reply_seeds, temperature=temperatures, max_tokens=args.max_reply_tokens
        )
        turns = zip(active, prompts, replies, strict=True)
        envs.step([Move(e, agent.chat.reply_text(r.ids), prompt, r) for e, prompt, r in turns])
    agent.sampler.release()
    episodes = gather(envs.finish(episodes))  # under torchrun, each rank has played its share
    return [episodes[i : i + group_size] for i in range(0, len(episodes), group_size)]


def learning_zone(agent: Agent, envs: Environments, run: Run, args: Args) -> list[str]:
    """The tasks that the starting model sometimes solves. The paper's GRPO baseline needs those."""

    def screen(tasks: list[str]) -> list[str]:
        seeds = [stable_seed(args.seed, "screen", task) for task in tasks]
        groups = usable(rollout(agent, envs, args, tasks, seeds, group_size=args.screen))
        return [group[0].task for group in groups if len(set(outcomes(group))) > 1]

    zone: list[str] = []
    pool, size = envs.tasks("train"), max(args.episodes_at_once // args.screen, 1)
    for start in tqdm(range(0, len(pool), size), "screening", leave=False):
        some = pool[start : start + size]
        zone += storage.once(run, list[str], partial(screen, some), "screen", some)
        if len(zone) >= args.zone_tasks:
            break
    if not zone:
        raise UserError(f"no task had both outcomes in {args.screen} attempts. Try --screen 0.")
    print(f"Screening kept {len(zone[: args.zone_tasks])} of {start + len(some)} tasks.")
    return zone[: args.zone_tasks]


def evaluate(agent: Agent, envs: Environments, args: Args) -> tuple[dict[str, Any], list[Episode]]:
    """Play each held-out task sampled, and greedily: less randomness alone is no gain there."""
    held_out = [task for task in envs.tasks(args.eval_split) if task != args.task]
    pairs = []
    for tasks, seeds in eval_batches(held_out, max(args.episodes_at_once // 2, 1), args):
        # Played as a group, the two episodes share their tokens until their replies differ.
        pairs += rollout(agent, envs, args.for_evaluation(), tasks, seeds, 2, last_greedy=True)
    sampled, greedy = [first for first, _ in pairs], [last for _, last in pairs]
    return evaluation_metrics(sampled) | result_of(greedy, "greedy_"), sampled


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
    weight = torch.tensor([w for t in targets for w in t.weights], device=device)
    # Scoring at 0.9, as they were sampled, would make the expected gradient about 0.
    return {"id": ids, "weight": weight, "temperature": torch.ones_like(weight)}


def accumulate(targets: Sequence[Target], agent: Agent, args: Args) -> dict[str, float]:
    """Add the gradient of L to the policy's, over micro-batches, and return the metrics."""
    rows, gaps, policy = [], [], agent.policy
    for batch in policy.batches(normalised(targets), max_tokens=args.micro_batch_tokens):
        output = policy(batch)  # h is computed once for its K retrospections, and gets gradient
        if args.mode == "online":  # otherwise the sampler is meant to differ from the policy
            gaps += retrospection_report.sampler_gaps(batch, output, args.retrospection_temperature)
        rows.append(fused_backward(token_loss, output, token_columns(batch, policy.device))[1])
    gaps = gather(gaps)
    return sum_metrics(rows) | ({"logprob_gap": fmean(gaps)} if gaps else {})


# ---- Token weighting: an ablation, not needed to understand ROFT ---------------------------------

# Eq. 6: token i gets a weight a_i, and L = -sum a_i log pi(y_i) / sum a_i.

LABEL = 'Here is a retrospection:\n{text}\n\nDoes its sentence "{sentence}" {kind}? Say Yes or No.'
KINDS = {
    "evidence": "report something that was observed, such as a test result or an error",
    "correction": "say what should have been assumed or done instead",
}


def label_weights(target: Target, agent: Agent, kind: str) -> list[float]:
    """2 for the tokens of each sentence that the starting model labels as `kind`, and else 1."""
    chat, frozen = agent.chat, agent.reference or agent.policy
    text, weights = chat.decode(target.ids[: -len(suffix(chat))]), [1.0] * len(target.ids)
    sentences = list(re.finditer(r"\S.*?(?:[.!?](?=\s)|$)", text, re.MULTILINE))
    answers, words = [], [chat.encode(word)[:1] for word in ("Yes", "No")]
    for sentence in sentences:
        question = LABEL.format(text=text, sentence=sentence[0], kind=KINDS[kind])
        prompt = chat.prompt([], [{"role": "user", "content": question}])
        answers += [Target(prompt_ids=prompt, ids=word, weights=[1.0]) for word in words]
    logp = logprobs(frozen(answers), token_columns(answers, frozen.device)).view(-1, 2).tolist()
    for sentence, (yes, no) in zip(sentences, logp, strict=True):
        if yes > no:
            first, stop = chat.token_span(target.ids, sentence.span())
            weights[first:stop] = [2.0] * (stop - first)
    return weights


def attention_weights(target: Target, agent: Agent, system: Message) -> list[float]:
    """1 + m, where m is the starting model's mean attention on h's user message."""
    h, y_length = target.prompt_ids, len(target.ids) - len(suffix(agent.chat))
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


# ---- Presets and main ----------------------------------------------------------------------------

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
        "collapse_tokens": 30, "screen": 0, "warm_start": 20,
    },
    "paper": {"model": "Qwen/Qwen3.5-4B", "thinking": True, "activation_checkpointing": True},
    # Overrides of the preset. Each applies if the run has all presets, envs and flags in its key.
    "alfworld": {"max_turns": 20},
    "searchqa": {"max_turns": 4},
    "--data": {"env_timeout": 3600.0},  # an image has to be pulled, and real tests take minutes
}  # fmt: skip


@plain_errors()
def main(argv: Sequence[str] | None = None) -> None:
    args = resolve_hardware(parse_args(Args, PRESETS, argv))
    retrospection_inputs.check_flags(args)
    check_loss(token_loss, token_columns([], "cpu"), args.compile)
    run = Run(args, "ROFT", retrospection_report.REPORT)
    with run, Environments.from_args(args) as envs:
        saved = storage.kept(run)  # on a resume: the instruction, and what screening found
        if saved:
            instruction = saved[0]["instruction"]
        else:
            instruction = retrospection_inputs.read_instruction(args.prompt, default=LOOK_BACK)
        retrospection_inputs.check_task(args, envs)
        # The warm start is SFT on actions, mixed with the model's own prose so that it keeps that.
        words = [LOOK_BACK, SHORTCUT, args.cue]  # for the tiny model's tokenizer
        run.warm_start(envs, plays=not args.task, vocabulary=words, rehearsal=small_talk)
        ablation = args.mode != "online" or args.weighting != "uniform"  # needs a frozen copy
        agent = run.load_agent(reference=ablation)
        run.evaluate("before", partial(evaluate, agent, envs, args))
        if not args.eval_only:
            if not saved:
                screens = args.screen and not args.task
                zone = learning_zone(agent, envs, run, args) if screens else None
                storage.keep(run, saved := [{"instruction": instruction, "zone": zone}])
            tasks = [args.task] if args.task else saved[0]["zone"] or envs.tasks("train")
            run.keep_best(partial(rollout, agent, envs, args))  # to roll back to after a collapse
            train(agent, envs, run, args, tasks, instruction)
            run.conclude(partial(evaluate, agent, envs, args))  # saves model/, and evaluates it
        run.finish()


if __name__ == "__main__":
    main()
