"""The processes that torchrun starts. Without torchrun there is one, and nothing here does much.

Every rank runs the whole script on the same data. Where work is dear, `share` gives each a part of
it, and `gather` gives each all the results. All ranks must reach each `gather`.
"""

import os
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from .errors import UserError

T = TypeVar("T")
P = ParamSpec("P")
group: Any = None  # carries Python objects, on the CPU
leaving: Any = None


def join(device: str) -> None:
    """From here on, "cuda" means this rank's own GPU."""
    global group, leaving
    if group is not None or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return
    if device not in ("cpu", "cuda"):
        raise UserError(f"--device {device}: under torchrun give cpu, or cuda for a GPU a rank")
    if device == "cuda":
        ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
        if ranks > gpus:
            raise UserError(f"--nproc-per-node {ranks} needs a GPU a rank, and there are {gpus}")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    # A rank may wait long for the others' episodes. If one of them dies, torchrun stops the rest.
    group = dist.new_group(backend="gloo", timeout=timedelta(days=1))
    leaving = weakref.finalize(leave, leave)  # at exit: unlike atexit, after vLLM's finalisers


def leave() -> None:
    global group
    group = None
    if dist.is_initialized():
        dist.destroy_process_group()


def abandon() -> None:
    """After an error, which may be this rank's alone: leaving in order would wait for the rest."""
    if leaving:
        leaving.detach()


def count() -> int:
    return 1 if group is None else group.size()


def rank() -> int:
    return 0 if group is None else group.rank()


def share(items: Sequence[T]) -> list[T]:
    """This rank's part, which may be empty. Neighbours stay together: they share prefixes."""
    start, stop = (-(-len(items) * i // count()) for i in (rank(), rank() + 1))
    return list(items[start:stop])


def gather(items: Sequence[T]) -> list[T]:
    """All ranks' items, in order, so that `gather(share(items)) == items`."""
    parts: list[Any] = [items] * count()
    if group is not None:
        dist.all_gather_object(parts, items, group)
    return [item for part in parts for item in part]


def barrier() -> None:
    gather([])


def first_only(function: Callable[P, None]) -> Callable[P, None]:
    """For what writes a file or reports."""

    @wraps(function)
    def on_first(*args: P.args, **kwargs: P.kwargs) -> None:
        if rank() == 0:
            function(*args, **kwargs)

    return on_first
