"""Compute the prefix tree's attention in one FlashAttention call, for bfloat16 on a GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .masked import Scoring
from .tree import Attend, Tree


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (device.type, dtype) == ("cuda", torch.bfloat16)


def offsets(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)


def flash(
    query: Tensor,  # [queries, H, d]: the sequences, concatenated
    key: Tensor,  # [keys, H_kv, d]
    value: Tensor,
    starts: tuple[Tensor, Tensor],  # the `offsets` of the sequences' queries, and of their keys
    longest: tuple[int, int],  # upper bounds; (1, _) promises exactly one query in each sequence
    scoring: Scoring,
    used: Tensor | None = None,  # each sequence's number of valid keys, if not all are valid
) -> Tensor:
    """Compute causal attention, where each sequence's queries belong to its last tokens."""
    if not scoring.fuses:
        raise NotImplementedError("a cap, or sinks")
    options: dict[str, Any] = {"scale": scoring.scale, "seqused_k": used}
    if scoring.window:
        options |= {"window_size_left": scoring.window - 1, "window_size_right": 0}
    # Call the op behind `varlen_attn`, because in torch 2.11 that function does not forward `used`.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *starts, *longest, 0.0, True, False, **options
    )[0]


def branch_attention(tree: Tree, device: torch.device) -> Attend:
    """Return attention in which each branch attends to the path from the root to its own tip."""
    counts = [count for _, count in tree.branches]
    paths = [tree.paths[i] for i, _ in tree.branches]
    lengths = [len(path) for path in paths]
    index = torch.from_numpy(np.concatenate(paths)).to(device)
    starts = offsets(counts, device), offsets(lengths, device)
    longest = max(2, *counts), max(lengths)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        q, k, v = (x[0].transpose(0, 1).bfloat16() for x in (query, key, value))
        # Unlike indexing, `embedding` adds up the gradients of a key's many copies in float32.
        k, v = (F.embedding(index, x.flatten(1)).unflatten(1, x.shape[1:]) for x in (k, v))
        return flash(q, k, v, starts, longest, scoring).transpose(0, 1)[None]

    return attend
