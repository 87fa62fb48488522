"""Does a step with ten times the turns, or the rollouts, cost more than its tokens need?"""

from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

import cope

from .measure import Figures, alternate
from .our_step import Groups, count_work, our_step

LAYERS = 2  # with few layers, whatever grows too fast outside them stands out


def scaling(args: cope.Args, rounds: int) -> dict[str, Figures]:
    """The figures of a small step and of two large ones, with the `flop` that each needs."""
    model: Any = AutoModelForCausalLM.from_pretrained(args.model)
    model.base_model.layers = model.base_model.layers[:LAYERS]
    model.config.num_hidden_layers = LAYERS
    if hasattr(model.config, "layer_types"):
        model.config.layer_types = model.config.layer_types[:LAYERS]
    per_token = 2 * sum(p.numel() for p in model.base_model.layers.parameters())
    per_sampled = 2 * model.get_output_embeddings().weight.numel()
    per_pair = 4 * LAYERS * model.base_model.layers[0].self_attn.q_proj.out_features

    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(folder)
        small = replace(args, model=folder, tasks_per_update=1, group_size=16, max_turns=3)
        sizes = {
            "small": small,
            "turns_x10": replace(small, max_turns=10 * small.max_turns),
            "group_x10": replace(small, group_size=10 * small.group_size),
        }
        played: dict[str, Groups] = {name: [] for name in sizes}
        our_step(small, [])()  # compiles
        contenders = {name: partial(our_step, sizes[name], played[name]) for name in sizes}
        figures = alternate({**contenders}, rounds, args.device)
    for name, own in figures.items():
        own |= count_work(played[name])
        once = per_token * own["tokens"] + per_sampled * own["sampled"] + per_pair * own["pairs"]
        own["flop"] = 4 * once  # to sample, forward, and twice backward
    return figures
