"""The prefix tree, which computes a prefix shared by several sequences only once.

A group's episodes share their first prompt, a turn shares all earlier turns, and an auxiliary
prompt shares the history that it is appended to. The tree's distinct tokens go through the model
as a single row. Only attention and recurrence change: each token sees its own ancestors.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from .masked import Scoring, fused_attention, matmul_attention
from .recurrent import Recurrence

# (layer, query [B, H, T, d], key and value [B, H_kv, T, d], scoring) -> [B, H, T, d]
Attend = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]
ATTENTION = "prefix_tree"
ROUND = 32  # Pad lengths to a multiple of this, because a CPU builds a kernel for each new shape.


class Opaque:
    """Hide `attend`: torch.compile recompiles for each new function, even in a dataclass."""

    def __init__(self, attend: Attend, recurrence: Recurrence | None) -> None:
        self.attend, self.recurrence = attend, recurrence


@torch.compiler.disable  # `attend` changes with every batch.
def delegate(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kw: Any) -> Any:
    """Compute attention with the function passed as `model(..., attention=Opaque(...))`."""
    scoring = Scoring(kw["scaling"], kw.get("sliding_window"), kw.get("softcap"), kw.get("s_aux"))
    out = kw["attention"].attend(module.layer_idx, query, key, value, scoring)
    return out.transpose(1, 2), None


AttentionInterface.register(ATTENTION, delegate)


def common_prefix(a: list[int], b: list[int]) -> int:
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])


@dataclass(frozen=True)
class Tree:
    """Distinct tokens in depth-first order."""

    tokens: list[int]
    positions: list[int]
    paths: list[np.ndarray]  # each sequence's token indices into `tokens`; -1 where skipped
    branches: list[tuple[int, int]]  # in order: (sequence, number of new tokens at its end)


def merge(sequences: Sequence[list[int]], skip: Sequence[int] | None = None) -> Tree:
    """Build the tree of `sequences`, without the first `skip[i]` tokens of sequence i."""
    tree = Tree([], [], [np.full(len(sequence), -1) for sequence in sequences], [])
    before = None
    # In sorted order, no earlier sequence shares a longer prefix than the previous one does.
    for i in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence, path, shared = sequences[i], tree.paths[i], 0
        if before is not None and (not skip or skip[before] == skip[i]):
            shared = common_prefix(sequences[before], sequence)
            path[:shared] = tree.paths[before][:shared]
        start = max(shared, skip[i] if skip else 0)
        if count := len(sequence) - start:
            path[start:] = len(tree.tokens) + np.arange(count)
            tree.tokens.extend(sequence[start:])
            tree.positions.extend(range(start, len(sequence)))
            tree.branches.append((i, count))
        before = i
    return tree


def split(sequences: list[list[int]], max_tokens: int, padded: bool) -> Iterator[slice]:
    """Split sorted sequences into micro-batches of at most `max_tokens`, as a tree or padded rows.

    No sequence is ever truncated: the longest one raises the limit to its own length.
    """
    limit = max([max_tokens, *map(len, sequences)])
    # shared[i] is the length of the prefix that sequence i shares with sequence i - 1.
    shared = [common_prefix(a, b) for a, b in pairwise([[], *sequences, []])]
    start = 0
    while start < len(sequences):
        distinct, rows, width, waste = shared[start], 0, 0, {}
        for i in range(start, len(sequences)):
            distinct += len(sequences[i]) - shared[i]
            rows += i == start or shared[i] < len(sequences[i - 1])
            width = max(width, len(sequences[i]))
            if (rows * width if padded else distinct) > limit:
                break
            # Each split costs a pass and recomputes the shared prefix. So a short micro-batch that
            # ends between two episodes can beat a full one that ends inside an episode.
            waste[i + 1] = (limit / 8 + shared[i + 1]) / distinct
        stop = min(reversed(waste), key=waste.__getitem__)
        yield slice(start, stop)
        start = stop


def query_block(device: torch.device, longest: int) -> int:
    """A larger block wastes more work on masked keys, but from 192 a CPU's kernel is faster."""
    return 1024 if device.type != "cpu" else 128 if longest < 384 else 192


def tree_attention(tree: Tree, device: torch.device, dtype: torch.dtype) -> Attend:
    """Return attention over a tree, computed in query blocks that read only the keys they need."""
    size = len(tree.tokens)
    last = np.arange(size)  # depth first: j is an ancestor of i exactly if j <= i <= last[j]
    for i, _ in tree.branches:
        last[tree.paths[i]] = tree.paths[i][-1]
    block = query_block(device, max(map(len, tree.paths)))
    # On a CPU in bfloat16, plain matmuls have a faster backward pass than the fused kernel.
    is_slow = (device.type, dtype) == ("cpu", torch.bfloat16)
    kernel, positions = matmul_attention if is_slow else fused_attention, np.array(tree.positions)

    @cache
    def blocks(window: int | None) -> tuple[Tensor, list[int], list[Tensor]]:
        """Return the keys of all blocks, how many each block has, and each block's mask."""
        needed, masks = [], []
        for start in range(0, size, block):
            queries = np.arange(start, min(start + block, size))[:, None]
            keys = np.flatnonzero(last[: start + block] >= start)
            visible = (keys <= queries) & (queries <= last[keys])
            if window:
                visible &= positions[queries] - window < positions[keys]
                seen = visible.any(axis=0)
                keys, visible = keys[seen], visible.compress(seen, axis=1)
            padding = (0, -len(keys) % ROUND)
            needed.append(np.pad(keys, padding))
            padded = torch.from_numpy(np.pad(visible, ((0, 0), padding))).to(device)
            masks.append(torch.where(padded, 0, -torch.inf).to(dtype))
        return torch.from_numpy(np.concatenate(needed)).to(device), [*map(len, needed)], masks

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        index, sizes, masks = blocks(scoring.window)
        # Gather and split once, because the backward pass of many slices would be quadratic.
        queries = query.to(dtype).split(block, dim=2)
        keys, values = (x.to(dtype).index_select(2, index).split(sizes, 2) for x in (key, value))
        each = zip(queries, keys, values, masks, strict=True)
        return torch.cat([kernel(*inputs, scoring) for inputs in each], dim=2)

    return attend
