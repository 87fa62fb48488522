"""Per-layer optimisations: torch.compile saves time, and activation checkpointing saves memory."""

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
    # Just below 1, the backward pass recomputes norms and gates, but no matmul.
    saving = torch._functorch.config.patch(activation_memory_budget=0.99)
    fused = saving(torch.compile(eager, dynamic=True))

    def forward(states: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # [B, T, d]
        # Decoding is bound by reading the weights, so a separate graph for it would gain little.
        return (eager if states.size(1) == 1 else fused)(states, *args, **kwargs)

    return forward


def compile_layers(model: nn.Module) -> None:
    """Fuse the norms, rotary embeddings and gates between matmuls. All layers share the graphs."""
    for layer in layers(model):
        layer.forward = compiled(layer.forward)


def checkpointed(plain: Callable[..., Tensor], wanted: Callable[[int], bool]) -> Any:
    def forward(states: Tensor, *args: Any, **kwargs: Any) -> Tensor:  # [B, T, d]
        if wanted(states.size(0) * states.size(1)):
            return checkpoint(partial(plain, **kwargs), states, *args, use_reentrant=False)
        return plain(states, *args, **kwargs)

    return forward


def checkpoint_activations(model: nn.Module, wanted: Callable[[int], bool]) -> None:
    """Checkpoint each layer in a pass for which `wanted(tokens)` holds.

    transformers' own switch needs training mode, which enables dropout.
    """
    for layer in layers(model):
        layer.forward = checkpointed(layer.forward, wanted)
