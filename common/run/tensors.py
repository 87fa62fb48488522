"""Trained weights and optimizer state, as safetensors.

Each rank writes its shards, and any number of ranks read them.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from ..errors import UserError, summary
from ..model import ranks
from ..model.policy import Policy
from .migrations import Format1Reader

FILE_ELEMENTS = 2**25  # the writer builds a file in memory, twice over, so files are kept small


def optimizer_state(policy: Policy, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    unused = not optimizer.state
    state = get_optimizer_state_dict(policy.model, optimizer)
    if unused:  # torch has filled it by a dummy step, which Adam's bias correction would count
        for entry in optimizer.state.values():
            entry["step"].zero_()
        optimizer.state.clear()
    # A weight that has had no gradient has no state, but loading asks for every weight's.
    entries: Any = state["state"]
    example: dict[str, Any] = next(iter(entries.values()), {})
    for name in sorted(policy.weights().keys() - entries.keys()):
        weight = policy.weights()[name]
        entries[name] = {k: torch.zeros_like(weight if v.dim() else v) for k, v in example.items()}
    return state


def contents(policy: Policy, optimizer: torch.optim.Optimizer | None) -> dict[str, Any]:
    """Only tensors. The optimizer's settings come from the run's."""
    policy.reshard()
    return {
        "weights": {name: weight.detach() for name, weight in policy.weights().items()},
        "optimizer": {"state": optimizer_state(policy, optimizer)["state"]} if optimizer else {},
    }


@contextmanager
def failing_as(problem: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as failure:  # it wraps whatever a rank raised
        cause, _ = next(iter(failure.failures.values()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise UserError(f"{problem} ({summary(cause)})") from failure


def sizes(state: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    """Each tensor's name in a checkpoint, and its number of elements."""
    for name, value in state.items():
        if isinstance(value, dict):
            yield from sizes(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value.numel()


def save(folder: Path, policy: Policy, optimizer: torch.optim.Optimizer | None) -> None:
    state, files, total = contents(policy, optimizer), {}, 0
    for name, size in sizes(state):
        files[name], total = 1 + total // FILE_ELEMENTS, total + size
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    with failing_as(f"cannot write {folder}"):
        dcp.save(state, storage_writer=writer, no_dist=ranks.count() == 1)


def load(folder: Path, policy: Policy, optimizer: torch.optim.Optimizer | None) -> None:
    state = contents(policy, optimizer)
    kind = Format1Reader if (folder / ".metadata").exists() else dcp.HuggingFaceStorageReader
    with failing_as(f"cannot resume: {folder} is damaged"):
        dcp.load(state, storage_reader=kind(str(folder)), no_dist=ranks.count() == 1)  # in place
    if optimizer:
        restored = optimizer_state(policy, optimizer) | state["optimizer"]
        set_optimizer_state_dict(policy.model, optimizer, restored)
