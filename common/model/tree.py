"""The prefix tree, which computes a prefix shared by several sequences only once.

A group's episodes share their first prompt, a turn shares all earlier turns, and an auxiliary
prompt shares the history that it is appended to. The tree's distinct tokens go through the model
as a single row. Only attention changes: each token attends to its own ancestors.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

# (layer, query [B, H, T, d], key and value [B, H_kv, T, d], scale) -> [B, H, T, d]
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
ATTENTION = "prefix_tree"
ROUND = 32  # Pad lengths to a multiple of this, because a CPU builds a kernel for each new shape.


class Opaque:
    """Hide `attend`: torch.compile recompiles for each new function, even in a dataclass."""

    def __init__(self, attend: Attend) -> None:
        self.attend = attend


@torch.compiler.disable  # `attend` changes with every batch.
def delegate(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **kw: Any) -> Any:
    """Compute attention with the function passed as `model(..., attention=Opaque(attend))`."""
    out = kw["attention"].attend(module.layer_idx, query, key, value, kw["scaling"])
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
        if before is not None:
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


def matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Compute attention with plain matmuls. Its CPU bfloat16 backward beats the fused kernel's."""
    heads, kv_heads, length = query.size(1), key.size(1), key.size(2)
    scores = (query * scale).reshape(kv_heads, -1, query.size(3)) @ key[0].mT
    weights = (scores.view(heads, -1, length) + mask).softmax(dim=-1)
    return (weights.view(kv_heads, -1, length) @ value[0]).view(1, heads, query.size(2), -1)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Avoid `enable_gqa`. With a mask, a GPU would store all scores, and a CPU idle its threads."""
    kv_heads, group = key.size(1), query.size(1) // key.size(1)
    if query.is_cpu:  # a batch of KV heads, with no copy
        query = query[0].unflatten(0, (kv_heads, group))
        key, value = (x[0, :, None].expand(-1, group, -1, -1) for x in (key, value))
    else:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale).flatten(0, 1)[None]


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
    kernel = (
        matmul_attention if (device.type, dtype) == ("cpu", torch.bfloat16) else fused_attention
    )
    needed, masks = [], []
    for start in range(0, size, block):
        queries = np.arange(start, min(start + block, size))[:, None]
        keys = np.flatnonzero(last[: start + block] >= start)
        visible = (keys <= queries) & (queries <= last[keys])
        padding = (0, -len(keys) % ROUND)
        needed.append(np.pad(keys, padding))
        padded = torch.from_numpy(np.pad(visible, ((0, 0), padding))).to(device)
        masks.append(torch.where(padded, 0, -torch.inf).to(dtype))
    index, sizes = torch.from_numpy(np.concatenate(needed)).to(device), [len(k) for k in needed]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        # Gather and split once, because the backward pass of many slices would be quadratic.
        queries = query.to(dtype).split(block, dim=2)
        keys, values = (x.to(dtype).index_select(2, index).split(sizes, 2) for x in (key, value))
        blocks = zip(queries, keys, values, masks, strict=True)
        return torch.cat([kernel(*block, scale) for block in blocks], dim=2)

    return attend
