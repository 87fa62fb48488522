"""A random model with a real one's shape, to measure speed and memory with no download.

python benchmarks/random_model.py HuggingFaceTB/SmolLM2-135M-Instruct DIR
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import tyro
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen2Config

from benchmarks.speed_parts.filler import WORDS
from common.run.warm.tiny import SPECIAL, TEMPLATE, train_tokenizer

BOTH: dict[str, Any] = {"tie_word_embeddings": True, "bos_token_id": None, "eos_token_id": 0}
SHAPES = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        **BOTH,
    ),
    "Qwen/Qwen2.5-1.5B-Instruct": Qwen2Config(
        vocab_size=151936,
        hidden_size=1536,
        intermediate_size=8960,
        num_hidden_layers=28,
        num_attention_heads=12,
        num_key_value_heads=2,
        **BOTH,
    ),
}


def main(name: str, folder: Path, /) -> None:
    """Write a model with the shape of `name`. Its tokenizer has a word for every id."""
    if name not in SHAPES:
        sys.exit(f"error: the known shapes are {', '.join(SHAPES)}")
    tokenizer = train_tokenizer([" ".join(2 * WORDS), *WORDS])
    spare = range(tokenizer.get_vocab_size(), SHAPES[name].vocab_size)
    tokenizer.add_tokens([f" w{i}" for i in spare])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(SHAPES[name]).save_pretrained(folder)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], chat_template=TEMPLATE
    ).save_pretrained(folder)


if __name__ == "__main__":
    tyro.cli(main)
