"""Where transformers keeps a model's parts and settings, which differs between families."""

import math
from typing import Any

from transformers import PreTrainedModel


def of_any_layer(config: Any, name: str) -> Any:
    """Return the language model's largest value of a setting, which may vary by layer, or 0."""
    text = config.get_text_config()
    layers = text.per_layer_config if text.is_heterogeneous else [text]
    values = [getattr(layer, name, None) or 0 for layer in layers]
    return max(max(value) if isinstance(value, list) else value for value in values)


def body(model: Any) -> Any:
    """Return all of a model but its head. Llama 4's `base_model` is the model itself."""
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def language_model(model: Any) -> Any:
    """Return the body without any encoders of images and sound."""
    text = model.config.get_text_config()
    parts = (part for part in body(model).modules() if isinstance(part, PreTrainedModel))
    return next((part for part in parts if part.config is text), body(model))


def unused_weights(model: Any) -> set[str]:
    """Return the names of the weights that no text reaches, such as a vision tower's."""
    others = {*body(model).parameters()} - {*language_model(model).parameters()}
    return {name for name, weight in model.named_parameters() if weight in others}


def rope_limit(config: Any, kind: str) -> float:
    """Return the length past which RoPE of this kind changes its frequencies, if the model has it.

    transformers then changes them for all positions, and for all sequences in the batch.
    """
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    for own in (rope, *rope.values()):  # Each type of layer may have its own.
        if isinstance(own, dict) and own.get("rope_type") == kind:
            is_long = kind == "longrope"
            return own["original_max_position_embeddings"] if is_long else positions(config)
    return math.inf


def positions(config: Any) -> int:
    """Return the number of positions that the model was made for, or 0 if it states none."""
    return of_any_layer(config, "max_position_embeddings")
