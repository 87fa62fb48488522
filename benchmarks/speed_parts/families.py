"""What sliding windows and recurrent layers cost, against full attention of the same size."""

import json
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cope

from .measure import Contender, Figures, alternate
from .our_step import our_step

SIZES = {
    "num_hidden_layers": 8, "hidden_size": 384, "intermediate_size": 1024, "head_dim": 64,
    "num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True,
}  # fmt: skip
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "full": ("qwen3", {}),
    "windows": ("gemma3_text", {"sliding_window": 512}),
    "recurrent": ("qwen3_5_text", {
        "linear_num_key_heads": 6, "linear_num_value_heads": 6,
        "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    }),
}  # fmt: skip
PAGES = {"opening": 370, "later": 23}  # with the template and a reply: 400 tokens, then 50 a turn


def families(args: cope.Args, rounds: int) -> dict[str, Figures]:
    """Time a CoPE step on one group, on one thread and uncompiled."""
    args = replace(args, aux="forecast", tasks_per_update=1, max_turns=10, compile=False)
    args = replace(args, env_args=json.dumps(PAGES))
    tokenizer, threads = AutoTokenizer.from_pretrained(args.model), torch.get_num_threads()
    contenders: dict[str, Contender] = {}
    with TemporaryDirectory() as folder, torch.compiler.set_stance("force_eager"):
        for name, (kind, options) in FAMILIES.items():
            torch.manual_seed(0)
            config = AutoConfig.for_model(kind, vocab_size=len(tokenizer), **SIZES | options)
            for part in (AutoModelForCausalLM.from_config(config), tokenizer):
                part.save_pretrained(f"{folder}/{name}")
            contenders[name] = partial(our_step, replace(args, model=f"{folder}/{name}"), [])
        torch.set_num_threads(1)
        try:
            return alternate(contenders, rounds, args.device)
        finally:
            torch.set_num_threads(threads)
