"""Read attention weights. `output_attentions` would keep a [T, T] matrix per head and layer."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ..errors import UserError
from ..records import Sample
from .network import Network
from .probe import refusing

WATCHED, BLOCK = "watched", 256


def watched(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kw: Any) -> Any:
    """Compute causal attention in query blocks, and pass the last positions' weights to `watch`.

    `mask` is transformers' function that tells whether a query sees a key.
    """
    length, cap = query.size(2), kw.get("softcap")
    sees: Any = mask or causal_mask_function
    key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    places, out, kept = torch.arange(length, device=query.device), [], []
    for rows in places.split(BLOCK):
        scores = (query[:, :, rows] @ key.mT).float() * kw["scaling"]  # [1, H, BLOCK, T]
        scores = cap * torch.tanh(scores / cap) if cap else scores
        weights = scores.masked_fill(~sees(0, 0, rows[:, None], places), -torch.inf)
        if (sinks := kw.get("s_aux")) is not None:  # gpt-oss: a logit per head, with no value
            weights = torch.cat([weights, sinks[:, None, None].expand(1, -1, len(rows), 1)], dim=-1)
        weights = weights.softmax(dim=-1)[..., :length]
        out.append(weights.to(value.dtype) @ value)
        kept.append(weights[0][:, rows >= kw["watch_from"]].mean(dim=0))
    kw["watch"](sees is not causal_mask_function, torch.cat(kept))
    return torch.cat(out, dim=2).transpose(1, 2), None


AttentionInterface.register(WATCHED, watched)
AttentionMaskInterface.register(WATCHED, lambda mask_function, **_: mask_function)


@torch.no_grad()
def mean_attention(network: Network, sample: Sample) -> Tensor:
    """Return [n, T]: the attention weights of the position before each of the n scored tokens.

    Average over heads and over the full-attention layers, or over all layers if there are none.
    `network` must be a policy's `reference()`.
    """
    tokens, model = sample.prompt_ids + sample.ids[:-1], network.language_model
    stock = model.config._attn_implementation
    sums: dict[bool, Tensor] = {}  # keyed by whether the layers see only a window or a chunk

    def watch(windowed: bool, weights: Tensor) -> None:
        sums[windowed] = weights + sums.get(windowed, 0)

    model.set_attn_implementation(WATCHED)
    try:
        with (
            refusing(model, "its attention cannot be read"),
            torch.compiler.set_stance("force_eager"),
        ):
            options: dict[str, Any] = {"watch": watch, "watch_from": len(sample.prompt_ids) - 1}
            network.backbone([tokens], [list(range(len(tokens)))], **options)
    finally:
        model.set_attn_implementation(stock)
    if not sums:
        raise UserError(f"--model: {network.model.config.model_type}'s attention cannot be read")
    total = sums[min(sums)]
    return total / total.sum(dim=-1, keepdim=True)  # a layer's row sums to 1, but for a sink
