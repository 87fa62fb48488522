"""Small random models of today's families, in the layouts in which they are published."""

import copy

import torch
from helpers import CHATML, VOCABULARY, make_tokenizer, nudge, plain_logprobs, with_long_memory
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from common import Sample

SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4,
    "num_key_value_heads": 2, "bos_token_id": None, "pad_token_id": 0, "eos_token_id": [0, 2],
}  # fmt: skip
BASE = SIZES | {"num_hidden_layers": 2, "head_dim": 8}
# Every length at which a model changes is longer than the probe, and shorter than LONG.
WINDOW = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
VISION = {
    "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2,
    "image_size": 28, "patch_size": 14,
}  # fmt: skip
GEMMA4 = BASE | WINDOW | {
    "global_head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 320,
    "num_hidden_layers": 4, "layer_types": WINDOW["layer_types"] * 2, "num_kv_shared_layers": 2,
}  # fmt: skip
LLAMA4 = BASE | {
    "intermediate_size_mlp": 48, "num_local_experts": 4, "attention_chunk_size": 24,
    "no_rope_layers": [1, 0], "floor_scale": 30, "attn_scale": 1.0,
}  # fmt: skip
LONGROPE = {
    "rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 4, "long_factor": [1.0, 2.0, 8.0, 32.0],
}  # fmt: skip
DELTA = BASE | {
    "num_hidden_layers": 3, "layer_types": ["linear_attention"] * 2 + ["full_attention"],
    "linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}  # fmt: skip
CONV = SIZES | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen3": ("qwen3", BASE),
    "qwen3_moe": ("qwen3_moe", BASE | EXPERTS),
    "qwen3_5": ("qwen3_5", {
        "text_config": DELTA, "image_token_id": 319, "video_token_id": 318,
        "vision_config": {
            "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2,
            "out_hidden_size": 32, "num_position_embeddings": 4,
        },
    }),
    "qwen3_5_moe": ("qwen3_5_moe_text", DELTA | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "lfm2": ("lfm2", CONV | {"conv_bias": True}),
    "lfm2_moe": ("lfm2_moe", CONV | EXPERTS | {"num_dense_layers": 1}),
    "gemma3_text": ("gemma3_text", BASE | WINDOW),
    "gemma3": ("gemma3", {
        "text_config": BASE | WINDOW, "vision_config": VISION, "mm_tokens_per_image": 4,
        "image_token_index": 319, "boi_token_index": 317, "eoi_token_index": 318,
    }),
    "gemma4_text": ("gemma4_text", GEMMA4),
    "gemma4": ("gemma4", {
        "text_config": GEMMA4 | {"final_logit_softcapping": 2.0}, "vision_config": None,
        "audio_config": None, "image_token_id": 317, "video_token_id": 318, "audio_token_id": 319,
    }),
    "falcon_h1": ("falcon_h1", BASE | {
        "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_d_ssm": 64,
        "mamba_chunk_size": 16, "lm_head_multiplier": 0.04,
    }),
    "llama4": ("llama4", {
        "text_config": LLAMA4,
        "vision_config": VISION | {
            "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16,
        },
    }),
    "deepseek": ("deepseek_v3", SIZES | {
        "num_hidden_layers": 2, "num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8,
        "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8, "first_k_dense_replace": 1,
        "moe_intermediate_size": 16, "n_routed_experts": 4, "num_experts_per_tok": 2,
        "n_group": 1, "topk_group": 1,
    }),
    "longrope": ("phi3", BASE | {
        "max_position_embeddings": 1024, "original_max_position_embeddings": 32,
        "rope_parameters": LONGROPE,
    }),
    "dynamic_rope": ("llama", BASE | {
        "max_position_embeddings": 80,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4},
    }),
    "gpt_oss": ("gpt_oss", BASE | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "nemotron_h": ("nemotron_h", SIZES | {
        "head_dim": 8, "layers_block_type": ["mamba", "attention", "mlp"], "mamba_num_heads": 4,
        "mamba_head_dim": 16, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 16,
    }),
    "ministral3": ("mistral3", {
        "text_config": BASE | {"model_type": "ministral3"}, "image_token_index": 319,
        "vision_config": VISION | {"model_type": "pixtral", "head_dim": 8},
    }),
}  # fmt: skip
SHORT = Sample(prompt_ids=[*range(3, 20)], ids=[40, 41, 42])
LONG = Sample(prompt_ids=[*range(100, 160)], ids=[50, 51, 52])


def make(name, folder):
    kind, options = FAMILIES[name]
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if "text_config" in options else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(kind, **copy.deepcopy(options)))
    nudge(with_long_memory(model).parameters(), 0.1)
    model.save_pretrained(folder)
    make_tokenizer(CHATML).save_pretrained(folder)
    return str(folder)


def plain(folder):
    config = AutoConfig.from_pretrained(folder)
    auto = AutoModelForImageTextToText if config.model_type == "mistral3" else AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32).float()


@torch.no_grad()
def gap(policy, model, samples=(SHORT, LONG)):
    expected = torch.cat([plain_logprobs(model, sample)[0] for sample in samples])
    return float((policy(samples).logits().log_softmax(-1) - expected).abs().max())
