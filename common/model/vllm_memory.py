"""How much of a GPU vLLM may take, and whether that is enough. It needs only a model's config."""

from typing import NamedTuple

import torch

from ..settings import RunArgs
from . import ranks
from .loading import empty_model
from .memory import GB, Sizes
from .network import Network

SHARE = 0.8  # of the memory that the trainer does not hold between updates
WORKSPACE = 2 * GB  # an estimate of the engine's activations, logits and CUDA graphs


class EngineMemory(NamedTuple):
    given: float
    needed: float  # for its weights, its workspace, and the cache of one full context


def engine_memory(name: str, args: RunArgs) -> EngineMemory:
    """The engine sleeps during updates, so it leaves room only for what the trainer keeps.

    That includes Adam's state and a frozen reference, whether or not a script has made them yet.
    """
    network = Network(empty_model(name))
    sizes, itemsize = Sizes.of(network), getattr(torch, args.dtype).itemsize
    count, matrices = network.model.num_parameters(), network.matrices()
    frozen = 4 * count - (4 - itemsize) * sum(matrix.numel() for matrix in matrices)
    if args.eval_only:
        kept = 4.0 * count
    elif args.lora_rank:  # The reference shares the frozen weights, and copies the adapter.
        adapter = args.lora_rank * sum(sum(matrix.shape) for matrix in matrices)
        kept = frozen + (12 + itemsize) * adapter
    else:
        kept = frozen + 12 * count / ranks.count()
    torch.cuda.empty_cache()
    ours = torch.cuda.mem_get_info()[0] + torch.cuda.memory_allocated()
    cache = args.max_context * sizes.layers * 2 * sizes.keys
    given = SHARE * max(min(ranks.gather([ours])) - kept, 0)
    return EngineMemory(given, needed=itemsize * (count + cache) + WORKSPACE)


def why_no_room(args: RunArgs) -> str | None:
    given, needed = engine_memory(args.model, args)
    if given >= needed:
        return None
    return (
        f"vLLM needs about {needed / GB:.1f} GB for this model, and can have only "
        f"{given / GB:.1f} GB beside the trainer"
    )
