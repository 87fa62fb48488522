"""The same step in TRL's GRPOTrainer, on the same tokens."""

import copy
import math
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig, PrinterCallback, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

import cope
from common import Reply
from common.model import Agent, load_chat

from .measure import Figures, Work, clock
from .our_step import Groups, play, running_adamw


class Generate:
    """transformers' `generate` in the place of our sampler, steered to the tokens of `played`."""

    def __init__(self, model: Any, played: Groups, carry_cache: bool) -> None:
        self.model, self.carry_cache = model, carry_cache
        self.turns = zip(*(episode.turns for group in played for episode in group), strict=True)
        self.release()

    def release(self) -> None:
        self.cache: Any = None
        self.ids: list[list[int]] = []
        self.mask: list[list[int]] = []

    def sample(self, prompts: list[list[int]], *, max_tokens: int, **_: Any) -> list[Reply]:
        turns = next(self.turns)
        assert prompts == [turn.prompt_ids for turn in turns]
        if not (self.carry_cache and self.ids):
            self.cache, self.ids, self.mask = None, [[] for _ in prompts], [[] for _ in prompts]
        added = [prompt[sum(mask) :] for prompt, mask in zip(prompts, self.mask, strict=True)]
        for new, ids, mask in zip(added, self.ids, self.mask, strict=True):
            padding = [0] * (max(map(len, added)) - len(new))
            ids += padding + new
            mask += padding + [1] * len(new)
        inputs, masks, wanted = (
            torch.tensor(rows, device=self.model.device)
            for rows in (self.ids, self.mask, [turn.reply.ids for turn in turns])
        )

        def steer(so_far: Tensor, scores: Tensor) -> Tensor:
            return scores.scatter_(1, wanted[:, so_far.size(1) - inputs.size(1), None], 1e4)

        self.model.generation_config = GenerationConfig(
            do_sample=True, top_k=0, max_new_tokens=max_tokens, return_dict_in_generate=True
        )
        out = self.model.generate(
            inputs, attention_mask=masks, past_key_values=self.cache, logits_processor=[steer]
        )
        self.cache = out.past_key_values if self.carry_cache else None
        self.ids, self.mask = out.sequences.tolist(), [m + [1] * max_tokens for m in self.mask]
        return [Reply(ids=ids[-max_tokens:], logprobs=[], finish="length") for ids in self.ids]


class Stopwatch(TrainerCallback):
    """Leaves out what `train` does before its first step."""

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = clock()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = clock() - self.began


def one_step(trainer: Any, watch: Stopwatch, out: tempfile.TemporaryDirectory[str]) -> Figures:
    with out:
        trainer.train()
    logged = trainer.state.log_history[0]
    return {"seconds": watch.seconds, "loss": logged["loss"], "grad_norm": logged["grad_norm"]}


def as_rows(groups: Groups) -> dict[str, Any]:
    """An episode is a prompt and one completion, in which a mask marks what was sampled."""
    rows: dict[str, Any] = {"prompt_ids": [], "completion_ids": [], "env_mask": [], "won": []}
    for episode in (episode for group in groups for episode in group):
        opening, mask = episode.turns[0].prompt_ids, [0] * len(episode.history())
        for turn in episode.turns:
            for place in range(len(turn.reply.ids)):
                mask[len(turn.prompt_ids) + place] = 1
        rows["prompt_ids"].append(opening)
        rows["completion_ids"].append(episode.history()[len(opening) :])
        rows["env_mask"].append(mask[len(opening) :])
        rows["won"].append(float(cope.succeeded(episode)))
    return rows | {"logprobs": None}


def trl_step(
    args: cope.Args, played: Groups, *, carry_cache: bool, attention: str, micro_batch: int
) -> Work:
    chat, dtype, figures = load_chat(args.model), getattr(torch, args.dtype), {}
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation=attention, device_map=args.device
    )
    writer = copy.deepcopy(model).eval()  # a copy for generation needs no autocast
    writer.set_attn_implementation("sdpa")
    for weight in writer.parameters():
        weight.data = weight.data.to(dtype)

    def rollout(prompts: Sequence[str], trainer: Any) -> dict[str, Any]:
        began = clock()
        writer.load_state_dict(model.state_dict())
        sampler: Any = Generate(writer, played, carry_cache)
        rows = as_rows(play(Agent(writer, chat, sampler), args))
        figures["rollout_seconds"] = clock() - began
        return rows

    def reward(won: list[float | None], **_: Any) -> list[float | None]:
        return won

    out, watch = tempfile.TemporaryDirectory(), Stopwatch()
    config = GRPOConfig(
        output_dir=out.name,
        use_cpu=args.device == "cpu",
        bf16=dtype == torch.bfloat16,
        gradient_checkpointing=False,
        beta=0,
        loss_type="grpo",
        num_generations=args.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=args.tasks_per_update * args.group_size // micro_batch,
        max_completion_length=args.max_context,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        model,
        reward,
        config,
        train_dataset=Dataset.from_dict({"prompt": ["task"] * args.tasks_per_update}),
        processing_class=chat.tokenizer,
        optimizers=(running_adamw(model.parameters(), args), None),
        callbacks=[watch],
        rollout_func=rollout,
    )
    trainer.remove_callback(PrinterCallback)

    def step() -> Figures:
        with out:
            trainer.train()
        # TRL's standard deviation divides by G - 1 and ours by G, which scales the whole gradient.
        bessel = math.sqrt(args.group_size / (args.group_size - 1))
        norm = trainer.state.log_history[0]["grad_norm"] * bessel
        return figures | {"seconds": watch.seconds, "grad_norm": norm}

    return step
