"""LoRA adapters, through peft. A saved model is merged, and has its adapter in a subfolder."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

FOLDER = "adapter"  # in the model's own folder, transformers would apply it a second time


def saved_rank(name: str) -> int:
    """The rank of the adapter in a model's folder, or 0 if it has none."""
    config = Path(name) / FOLDER / "adapter_config.json"
    return json.loads(config.read_bytes())["r"] if config.is_file() else 0


def adapted_layers(model: Any) -> dict[str, Any]:
    """peft's layers, by the name of the weight that each adapts in a plain model.

    That is a linear layer's `weight`, or a parameter such as the stacked experts of a mixture.
    """
    return {
        f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }


def attach(model: Any, name: str, rank: int, seed: int) -> Any:
    """Gives `model` an adapter in place, and returns peft's wrapper.

    If the folder `name` has one of this rank, it is taken out of the merged weights again. Those
    may be rounded to bfloat16, which would lose about half of a small update.
    """
    import peft  # slow to import

    if saved_rank(name) != rank:
        torch.manual_seed(seed)
        # "all-linear" leaves out the output layer, so `head` stays a single matrix.
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        return peft.get_peft_model(model, config).eval()
    merged = dict(model.named_parameters())
    wrapper = peft.PeftModel.from_pretrained(model, Path(name) / FOLDER, is_trainable=True)
    with torch.no_grad():
        for weight, layer in adapted_layers(model).items():
            merged[weight] -= layer.get_delta_weight("default")
    return wrapper.eval()


def save(wrapper: Any, weights: dict[str, Tensor], folder: Path) -> None:
    named = {f"base_model.model.{name}": weight for name, weight in weights.items()}
    wrapper.save_pretrained(folder / FOLDER, state_dict=named, save_embedding_layers=False)
    (folder / FOLDER / "README.md").unlink(missing_ok=True)  # peft's empty model card
