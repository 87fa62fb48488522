"""Plain versions of the kernels that a CPU lacks. They refuse what the real ones would."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from .card import card

UNRESTRICTED = (
    torch._C._dispatch_tls_local_include_set(),
    torch._C._dispatch_tls_local_exclude_set(),
)


def plain_flash(query, key, value, starts, longest, scoring, used=None):
    """One sequence at a time, insisting on all that the kernel takes on trust."""
    assert {x.dtype for x in (query, key, value)} == {torch.bfloat16}
    assert {x.dtype for x in (*starts, used) if x is not None} == {torch.int32}
    assert starts[0][-1] == len(query) and starts[1][-1] <= len(key)
    assert used is None or len(used) == len(starts[0]) - 1
    parts, spans = [], zip(*(pairwise(x.tolist()) for x in starts), strict=True)
    for i, ((first, last), (start, stop)) in enumerate(spans):
        n, m = last - first, stop - start if used is None else int(used[i])
        assert n <= longest[0] and n <= m <= min(longest[1], stop - start)
        assert n == 1 or longest[0] > 1
        k, v = (
            x[start : start + m].float().repeat_interleave(query.size(1) // x.size(1), 1)
            for x in (key, value)
        )
        scores = torch.einsum("nhd,mhd->hnm", query[first:last].float(), k) * scoring.scale
        hidden = torch.ones(n, m, dtype=torch.bool, device=query.device).triu(m - n + 1)
        hidden |= torch.ones_like(hidden).tril(m - n - (scoring.window or m))
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        parts.append(torch.einsum("hnm,mhd->nhd", weights, v))
    return torch.cat(parts).bfloat16()


def attend(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale, seqused_k=None, **window):
    if card.major < 8:
        raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
    left, right = window.pop("window_size_left", None), window.pop("window_size_right", None)
    assert causal and not (dropout or right or window)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    scoring = SimpleNamespace(scale=scale, window=None if left is None else left + 1)
    return plain_flash(q, k, v, (cu_q, cu_k), (max_q, max_k), scoring, seqused_k)


def flash_forward(query, *args, **options):
    out = attend(query, *args[:-1], **options)
    return out, *map(torch.zeros, [(query.size(1), len(query)), 2, (), 0])


def flash_backward(grad, query, key, value, out, logsumexp, *args, **options):
    assert grad.dtype == out.dtype
    with torch._C._ForceDispatchKeyGuard(*UNRESTRICTED), torch.enable_grad():  # for autograd
        inputs = [x.detach().requires_grad_() for x in (query, key, value)]
        return torch.autograd.grad(attend(*inputs, *args[:-2], **options), inputs, grad)


def addmm(bias, left, right, out_dtype, *, out=None, **factors):
    assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
    assert bias.dtype in (left.dtype, out_dtype) and (out is None or out.dtype == out_dtype)
    result = torch.addmm(bias.float(), left.float(), right.float(), **factors).to(out_dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


def mm(left, right, out_dtype, *, out=None):
    return addmm(left.new_zeros(()), left, right, out_dtype, out=out)


KERNELS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "histc": lambda x, *args: torch.histc(x.float(), *args).to(x.dtype),  # MoE routing counts ints
    **dict.fromkeys(["mm.dtype", "mm.dtype_out"], mm),
    **dict.fromkeys(["addmm.dtype", "addmm.dtype_out"], addmm),
}
