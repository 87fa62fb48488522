"""LoRA adapters, through peft. A saved model has merged weights, and its adapter in a subfolder."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from .architecture import unused_weights
from .probe import is_close, own_logits

FOLDER = "adapter"  # In the model's own folder, transformers would apply the adapter a second time.
MAMBAS = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


def saved_rank(name: str) -> int:
    """Return the rank of the adapter in a model's folder, or 0 if it has none."""
    config = Path(name) / FOLDER / "adapter_config.json"
    return json.loads(config.read_bytes())["r"] if config.is_file() else 0


def adapted_layers(model: Any) -> dict[str, Any]:
    """Return peft's layers, keyed by the name of the weight that each adapts in the base model.

    That is a linear layer's `weight`, or a parameter such as the stacked experts of an MoE layer.
    """
    return {
        f"{name.replace('.base_layer', '')}.{getattr(layer, 'parameter_name', 'weight')}": layer
        for name, layer in model.named_modules()
        if hasattr(layer, "lora_A")
    }


def left_out(model: Any) -> list[str]:
    """Return the linear layers that get no adapter.

    Text skips a vision tower, Llama 4's router returns a pair, and peft refuses Mamba's output.
    """
    unused = unused_weights(model)
    leaves = {"router", "out_proj"} if model.config.model_type in MAMBAS else {"router"}
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        and (f"{name}.weight" in unused or name.rpartition(".")[2] in leaves)
    ]


@torch.no_grad()
def merged(model: Any, adapter: str) -> Any:
    """Return `model` with a PEFT folder's adapter merged into its weights."""
    import peft  # slow to import

    problem = f"--model: the adapter in {adapter} cannot be merged into its base model"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            wrapper = peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu").eval()
        except (UserWarning, KeyError) as error:
            raise UserError(f"{problem}, because it was made for another") from error
    if not hasattr(wrapper, "merge_and_unload"):
        raise UserError(f"{problem}, because it changes the input and not the weights")
    expected = own_logits(wrapper, model.device)
    model = wrapper.merge_and_unload()
    if not is_close(own_logits(model, model.device), expected):
        raise UserError(f"{problem}, because that changes its output")
    return model.requires_grad_()


def attach(model: Any, name: str, rank: int, seed: int) -> Any:
    """Add an adapter to `model` in place, and return peft's wrapper.

    If the folder `name` has an adapter of this rank, load it and unmerge it. The base weights may
    be rounded to bfloat16, which would lose about half of a small merged update.
    """
    import peft  # slow to import

    if saved_rank(name) != rank:
        torch.manual_seed(seed)
        # "all-linear" leaves out the output layer, so `head` stays a single matrix.
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        config.exclude_modules = left_out(model) or None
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
