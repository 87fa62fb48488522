"""One update of roft.py, and the same in TRL's SFTTrainer: same tokens, all weights."""

import random
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PrinterCallback
from trl import SFTConfig, SFTTrainer

import roft
from common.model import load_chat

from .measure import Work
from .our_step import offline_agent, offline_step, running_adamw
from .trl_step import Stopwatch, one_step

PROMPTS, K, PROMPT, TARGET = 2, 4, 498, 58


def make_targets() -> list[roft.Target]:
    """With log-probs of a sampler, so that our check against them is part of the time."""
    rng = random.Random(0)
    prompts = [rng.choices(range(20, 300), k=PROMPT) for _ in range(PROMPTS)]
    return [
        roft.Target(
            prompt_ids=prompt,
            ids=rng.choices(range(20, 300), k=TARGET),
            weights=[1.0] * TARGET,
            old_logprobs=[0.0] * TARGET,
        )
        for prompt in prompts
        for _ in range(K)
    ]


def our_step(args: roft.Args) -> Work:
    return offline_step(roft.accumulate, make_targets(), offline_agent(args), args)


def trl_step(args: roft.Args, *, attention: str, micro_batch: int) -> Work:
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation=attention, device_map=args.device
    )
    rows = [
        {"input_ids": t.prompt_ids + t.ids, "labels": [-100] * PROMPT + t.ids}
        for t in make_targets()
    ]
    out, watch, at_once = tempfile.TemporaryDirectory(), Stopwatch(), min(micro_batch, len(rows))
    config = SFTConfig(
        output_dir=out.name,
        use_cpu=args.device == "cpu",
        bf16=args.dtype == "bfloat16",
        gradient_checkpointing=False,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=len(rows) // at_once,
        max_grad_norm=args.max_grad_norm,
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SFTTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=load_chat(args.model).tokenizer,
        callbacks=[watch],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.optimizer = running_adamw(model.parameters(), args)
    return lambda: one_step(trainer, watch, out)
