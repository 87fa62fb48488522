"""One update of deloop.py, and the same in TRL's DPOTrainer: same tokens, same adapter."""

import random
import tempfile
from typing import Any

import peft
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import DPOConfig, DPOTrainer

import deloop
from common.model import load_chat

from .measure import Work
from .our_step import offline_agent, offline_step, running_adamw
from .trl_step import Stopwatch, one_step

PAIRS, PROMPT, REPLY = 4, 598, 13


def make_pairs() -> list[deloop.Targets]:
    rng = random.Random(0)

    def reply(prompt: list[int]) -> deloop.Target:
        return deloop.Target(prompt_ids=prompt, ids=rng.choices(range(20, 300), k=REPLY))

    prompts = [rng.choices(range(20, 300), k=PROMPT) for _ in range(PAIRS)]
    return [(reply(prompt), reply(prompt)) for prompt in prompts]


@torch.no_grad()
def fill_adapter(model: Any) -> None:
    """An adapter that has left the reference: with a new one, any two DPO losses would agree."""
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.copy_(0.02 * torch.randn(weight.shape, generator=generator))


def our_step(args: deloop.Args) -> Work:
    agent = offline_agent(args)
    agent.reference = agent.policy.reference()
    step = offline_step(deloop.accumulate, make_pairs(), agent, args)
    fill_adapter(agent.policy.model)
    return step


class TokenTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset  # it holds tokens already


def trl_step(args: deloop.Args, *, attention: str, micro_batch: int) -> Work:
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation=attention, device_map=args.device
    )
    rows = [
        {"prompt_ids": chosen.prompt_ids, "chosen_ids": chosen.ids, "rejected_ids": rejected.ids}
        for chosen, rejected in make_pairs()
    ]
    out, watch, at_once = tempfile.TemporaryDirectory(), Stopwatch(), min(micro_batch, PAIRS)
    config = DPOConfig(
        output_dir=out.name,
        use_cpu=args.device == "cpu",
        bf16=args.dtype == "bfloat16",
        gradient_checkpointing=False,
        beta=args.beta,
        loss_type=["sigmoid" if args.loss == "dpo" else args.loss],
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=PAIRS // at_once,
        max_length=None,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rank = args.lora_rank
    trainer = TokenTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=load_chat(args.model).tokenizer,
        callbacks=[watch],
        peft_config=peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear"),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.optimizer = running_adamw((p for p in model.parameters() if p.requires_grad), args)
    fill_adapter(model)
    return lambda: one_step(trainer, watch, out)
