"""Attention under an explicit mask, for wherever FlashAttention does not run."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Scoring(NamedTuple):
    """How a layer turns queries and keys into attention weights."""

    scale: float
    window: int | None = None  # a query sees this many positions, its own included
    cap: float | None = None  # Gemma 2 squashes the scores into (-cap, cap)
    sinks: Tensor | None = None  # [H]: gpt-oss gives each head one more score, with no value

    @property
    def fuses(self) -> bool:
        """Whether torch's fused kernels can compute it."""
        return not self.cap and self.sinks is None


def causal_mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """Return 0 where a query sees a key, and -inf elsewhere. Both are given as positions."""
    distance = queries[..., None] - keys
    visible = (distance >= 0) & (distance < window) if window else distance >= 0
    return torch.where(visible, 0, -torch.inf).to(dtype)


def matmul_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """Compute attention with plain matmuls, which store all scores."""
    rows, grouped = query.shape[:3], (len(key), key.size(1), -1)
    scores = ((query * scoring.scale).reshape(*grouped, key.size(3)) @ key.mT).view(*rows, -1)
    if scoring.cap:
        scores = scoring.cap * torch.tanh(scores / scoring.cap)
    scores = scores + mask
    if scoring.sinks is None:
        weights = scores.softmax(dim=-1)
    else:
        sinks = scoring.sinks.to(scores.dtype)[:, None, None].expand(*rows, 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(dim=-1)[..., :-1]
    return (weights.reshape(*grouped, key.size(2)) @ value).view(*rows, -1)


def fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """Attention for one sequence: `query` is [1, H, n, d], and `mask` is [n, keys].

    It avoids `enable_gqa`. With a mask, a GPU would store all scores, and a CPU idle its threads.
    """
    if not scoring.fuses:
        return matmul_attention(query, key, value, mask, scoring)
    kv_heads, group = key.size(1), query.size(1) // key.size(1)
    if query.is_cpu:  # a batch of KV heads, with no copy
        query = query[0].unflatten(0, (kv_heads, group))
        key, value = (x[0, :, None].expand(-1, group, -1, -1) for x in (key, value))
    else:
        key, value = (x.repeat_interleave(group, 1) for x in (key, value))
    out = F.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)
    return out.flatten(0, 1)[None]


def decoding_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring
) -> Tensor:
    """Attention for one token a row: `query` is [B, H, 1, d], and `mask` is [B, 1, 1, keys]."""
    if not (query.is_cpu and scoring.fuses):  # A GPU's fused kernel pads to 32 queries or more.
        return matmul_attention(query, key, value, mask, scoring)
    # Treat the query heads that share a KV head as its queries, so it is read only once.
    grouped = query.reshape(len(query), key.size(1), -1, query.size(3))
    out = F.scaled_dot_product_attention(grouped, key, value, mask, scale=scoring.scale)
    return out.reshape(*query.shape[:3], -1)
