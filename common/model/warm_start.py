"""The warm start: a small model clones an imperfect demonstrator, so that it can act at all.

Untrained, a 135M model makes no valid action, every reward is 0, and no method has a signal.
"""

import gc
import json
import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tqdm import tqdm

from ..envs.outages import retrying
from ..envs.pool import Environments, Intercept
from ..errors import UserError, printable
from ..ranks import gather, share
from ..records import Episode, Message, Reply, Sample
from ..seeds import stable_seed
from .cache import cached
from .chat import Chat, tool_list
from .loading import load_chat, origin
from .muon import Float32Muon, on_whole_matrices
from .policy import Policy
from .tiny import build_tiny
from .torch_sampler import TorchSampler

RECIPE = 1  # part of the cache key: raise it when a change here changes the weights
MAX_DEMONSTRATIONS = 4_000  # a longer warm start goes through them again
AT_ONCE = 32


def demonstrations(
    envs: Environments,
    count: int,
    *,
    skill: float,
    max_turns: int,
    seed: int,
    intercept: Intercept | None = None,
) -> list[Episode]:
    """The demonstrator's episodes on training tasks, as text: they have no tokens yet."""
    blank = Reply(ids=[], logprobs=[], finish="stop")

    def demonstrate(live: list[Episode], env: Any, i: int) -> str:
        rng = random.Random(stable_seed(live[i].seed, len(live[i].turns)))
        return env.demonstrate(rng, skill)

    def play(numbers: list[int]) -> list[Episode]:
        seeds = [stable_seed(seed, "demonstration", i) for i in share(numbers)]
        tasks = [random.Random(s).choice(envs.tasks("train")) for s in seeds]
        batch = envs.start(tasks, seeds)
        for _ in range(max_turns if envs.demonstrates else 0):
            live = [episode for episode in batch if episode.end is None]
            texts = envs.each(live, partial(demonstrate, live))
            live = [live[i] for i in texts]
            envs.step(live, [[]] * len(live), [blank] * len(live), list(texts.values()), intercept)
        return gather(batch)

    episodes: list[Episode] = []
    reliably, warned = retrying(play), False
    for first in tqdm(range(0, count, AT_ONCE), "demonstrations", leave=False, disable=None):
        batch = reliably(list(range(count)[first : first + AT_ONCE]))
        failed = [episode for episode in batch if "error" in episode.extra]
        episodes += [episode for episode in batch if "error" not in episode.extra]
        if not episodes:
            raise UserError(f"--env {envs.name} failed in every episode: {batch[0].extra['error']}")
        if failed and not warned:
            warned, cause = True, printable(failed[0].extra["error"])
            tqdm.write(f"warning: demonstrations that crash are not imitated. The first: {cause}")
        sizes = [episode.extra["oversize"] for episode in episodes if "oversize" in episode.extra]
        if len(sizes) > max(len(episodes), AT_ONCE) / 5:
            raise UserError(
                f"{len(sizes)} of {len(episodes)} demonstrations met an observation that cannot "
                f"fit --max-context, of up to {max(sizes):,} characters. Shorten the observations."
            )
    return episodes


def with_tokens(episode: Episode, chat: Chat, max_context: int) -> Episode:
    """The turns that fit the context, as if the model had written them."""
    encoded = replace(episode, turns=[])
    own_format = chat.takes_tools and chat.any_call_form and "tools" in episode.start.messages[0]
    for turn in episode.turns:
        prompt, ids = chat.prompt(encoded.history(), turn.shown), chat.encode_reply(turn.text)
        if own_format and turn.action:
            name, _, arguments = turn.action.key.partition(" ")
            ids = chat.encode(chat.write_call(name, json.loads(arguments))) + chat.end_of_turn
        if len(prompt) + len(ids) > max_context:
            break
        encoded.turns.append(replace(turn, prompt_ids=prompt, reply=replace(turn.reply, ids=ids)))
    return encoded


def copy_drill(rng: random.Random, words: Sequence[int]) -> list[Sample]:
    """Random words, then pieces of them again. It teaches a new model to look words up."""
    ids = rng.sample(words, min(rng.randint(10, 20), len(words)))
    source, samples = list(ids), []
    for _ in range(4):
        start = rng.randrange(len(source) - 2)
        cue, *rest = source[start : start + rng.randint(3, 6)]
        samples.append(Sample(prompt_ids=[*ids, cue], ids=rest))
        ids += [cue, *rest]
    return samples


def own_answers(policy: Policy, chat: Chat, prompts: list[list[int]], seed: int) -> list[Sample]:
    """What the model says now. Learning that too keeps it from answering all with an action."""
    sampler, answers = TorchSampler(policy, chat.stop_ids), []
    for first in tqdm(range(0, len(prompts), AT_ONCE), "its own words", leave=False):
        some = share(prompts[first : first + AT_ONCE])
        seeds = [stable_seed(seed, "own words", *prompt) for prompt in some]
        replies = sampler.sample(some, seeds=seeds, temperature=0.7, max_tokens=48)
        answers += gather(
            [Sample(prompt_ids=p, ids=r.ids) for p, r in zip(some, replies, strict=True)]
        )
    return answers


class WarmStart:
    """Gathers `episodes` from the demonstrator, which `train` then clones.

    `args` are a script's settings, and `vocabulary` its own texts, for a tiny model's tokenizer.
    `intercept` may answer some of the demonstrator's actions in the environment's place.
    """

    def __init__(
        self,
        args: Any,
        envs: Environments | None,
        *,
        vocabulary: Sequence[str] = (),
        intercept: Intercept | None = None,
    ) -> None:
        self.args, self.model, self.steps = args, args.model, args.warm_start if envs else 0
        if envs and self.steps and not envs.demonstrates:
            print(f"No warm start: {envs.name} has no `demonstrate` method.")
            self.steps = 0

        def play(count: int) -> list[Episode]:
            options = {"skill": args.warm_skill, "max_turns": args.max_turns, "seed": args.seed}
            return demonstrations(envs, count, **options, intercept=intercept) if envs else []

        any_form = bool(envs and envs.any_call_form)
        if self.model == "tiny":
            sample = play(256 if envs and envs.demonstrates else AT_ONCE)  # or only openings
            messages = [message for episode in sample for message in episode.messages()]
            texts = [message["content"] for message in messages]
            # Tokens are counted without the space that joins a list to its message.
            texts += [tool_list(m["tools"], any_form).lstrip() for m in messages if "tools" in m]
            self.model = build_tiny([*texts, *vocabulary], args.seed)
        self.chat = load_chat(self.model, any_form)
        played = play(min(self.steps * args.warm_batch, MAX_DEMONSTRATIONS))
        encoded = (with_tokens(episode, self.chat, args.max_context) for episode in played)
        self.episodes = [episode for episode in encoded if episode.turns]
        if self.steps and not self.episodes:
            raise UserError(f"no demonstration's first turn fits --max-context {args.max_context}")

    def train(
        self, extra: Sequence[Sequence[Sample]], questions: Sequence[list[Message]] = ()
    ) -> str:
        """The warm model's folder. `extra[i]` is learnt together with `episodes[i]`.

        A pretrained model also rehearses its own answers to `questions`, spread over the steps.
        """
        if not self.steps:
            return self.model
        args = self.args
        examples = [
            [
                *(Sample(prompt_ids=t.prompt_ids, ids=t.reply.ids) for t in episode.turns),
                *(Sample(prompt_ids=sample.prompt_ids, ids=sample.ids) for sample in more),
            ]
            for episode, more in zip(self.episodes, extra, strict=True)
        ]

        # A pretrained model needs only AdamW. A new one has a few hundred steps to learn to read
        # a page and copy from it, so it trains all its weights, with Muon and the copy drill.
        new = origin(self.model) == ["tiny"]
        rank = 0 if new else args.lora_rank
        asked = [] if new else [self.chat.prompt([], question) for question in questions]

        def make(folder: Path) -> None:
            policy = Policy.from_args(self.model, replace(args, lora_rank=rank))
            answers = own_answers(policy, self.chat, asked, args.seed) if asked else []
            for i, answer in enumerate(answers):
                examples[i * len(examples) // len(answers)].append(answer)
            self.clone(policy, examples, new)
            policy.save(folder, self.chat, adapter=False)

        files = sorted((f.name, f.stat().st_mtime_ns) for f in Path(self.model).glob("*"))
        settings = (self.steps, args.warm_batch, args.warm_lr, args.seed, args.dtype, rank)
        folder = cached("warm", (RECIPE, self.model, files, settings, examples, *asked), make)
        gc.collect()  # a compiled or sharded model refers to itself, and would linger
        print(f"Warm start: {folder} (reuse it with --model PATH --warm-start 0)")
        return folder

    def clone(self, policy: Policy, examples: list[list[Sample]], new: bool) -> None:
        lr, size = self.args.warm_lr, self.args.warm_batch
        matrices = policy.matrices() if new else []
        rest = [p for p in policy.weights().values() if all(p is not m for m in matrices)]
        optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(rest, lr, fused=True)]
        if new:
            muon = Float32Muon if self.args.dtype == "float32" else torch.optim.Muon
            options = {"lr": lr, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
            optimizers.append(on_whole_matrices(muon, matrices, **options))
        rng = random.Random(self.args.seed)
        words = sorted({token for e in self.episodes for token in e.history()} - self.chat.stop_ids)
        used = 0
        for step in (progress := tqdm(range(self.steps), "warm start")):
            # The drill alone at first, long enough to be learnt, and then a fifth of each batch.
            drills = (size if step < 0.3 * self.steps else size // 5) if new else 0
            samples = [sample for _ in range(drills) for sample in copy_drill(rng, words)]
            for _ in range(size - drills):
                samples += examples[used % len(examples)]
                used += 1
            # Up for 10 steps, level, then down over the last 30%.
            rate = lr * min((step + 1) / 10, 1, (self.steps - step) / (0.3 * self.steps))
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate
            tokens, total = sum(len(sample.ids) for sample in samples), 0.0
            for batch in policy.batches(samples, max_tokens=self.args.micro_batch_tokens):
                ids = [i for sample in batch for i in sample.ids]
                labels = torch.tensor(ids, dtype=torch.long, device=policy.device)
                loss = F.cross_entropy(policy(batch).logits(), labels, reduction="sum") / tokens
                loss.backward()
                total += loss.item()
            policy.step(*optimizers, max_norm=1.0)
            progress.set_postfix(loss=f"{sum(gather([total])):.3f}", refresh=False)
