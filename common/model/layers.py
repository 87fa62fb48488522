"""Two ways to run a model's layers: compiled, to save time, and twice, to save memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer


def layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def compiled(eager: Callable[..., Tensor]) -> Callable[..., Tensor]:
    fused = torch.compile(eager, dynamic=True)

    def forward(states: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # [B, T, d]
        # Decoding waits for the weights and would gain too little from a graph of its own.
        return (eager if states.size(1) == 1 else fused)(states, *args, **kwargs)

    return forward


def compile_layers(model: nn.Module) -> None:
    """Fuses the norms, rotations and gates between the matrix products. Layers share the graphs."""
    for layer in layers(model):
        layer.forward = compiled(layer.forward)


def checkpoint_activations(model: nn.Module) -> None:
    """transformers' own switch works only in training mode, which would turn dropout on."""
    for layer in layers(model):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
