"""The fused loss alone, against its three matrix products, plain autograd and Liger."""

from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

import cope
from common.model import Output

from .measure import Contender, Work

TOKENS, WIDTH, VOCABULARY = 2048, 896, 151_936  # Qwen2.5-0.5B's head


def inputs(args: cope.Args) -> tuple[Output, dict[str, Tensor]]:
    torch.manual_seed(0)
    hidden = torch.randn(TOKENS, WIDTH, dtype=getattr(torch, args.dtype), device=args.device)
    head = torch.randn(VOCABULARY, WIDTH, device=args.device).mul_(0.02)
    target = cope.Target(
        kind="policy",
        turn=0,
        prompt_ids=[0],
        ids=torch.randint(VOCABULARY, (TOKENS,)).tolist(),
        weight=1 / TOKENS,
        advantage=1.0,
        old_logprobs=[-12.0] * TOKENS,
    )
    token = cope.token_columns([target], args.temperature, args.device)
    return Output(hidden.requires_grad_(), head.requires_grad_()), token


def matmuls(args: cope.Args) -> Work:
    output, _ = inputs(args)
    hidden, head = output.hidden.detach(), output.head.detach().to(output.hidden.dtype)

    def work() -> None:
        logits = hidden @ head.T
        _ = logits @ head, logits.T @ hidden

    return work


def fused(args: cope.Args) -> Work:
    output, token = inputs(args)
    loss_fn = partial(cope.token_loss, args=args)
    return lambda: {"loss": cope.fused_backward(loss_fn, output, token)[1]["loss"]}


def eager(args: cope.Args) -> Work:
    output, token = inputs(args)

    def work() -> dict[str, float]:
        all_logp = output.logits().log_softmax(dim=-1)
        logp = all_logp.gather(1, token["id"][:, None])[:, 0]
        loss, _ = cope.token_loss(logp, -(all_logp.exp() * all_logp).sum(dim=-1), token, args)
        del all_logp
        loss.backward()
        return {"loss": loss.item()}

    return work


def liger(args: cope.Args) -> Work:
    """Liger's fused linear cross-entropy with entropy, feeding our `token_loss`."""
    from liger_kernel.ops import fused_linear_scaled_cross_entropy as ops

    if not find_spec("cutlass"):  # Its Hopper kernel needs that. So take what an A100 gets.
        ops._load_sm90_function = lambda: ops._FusedLinearPPOFallbackFunction
    kernel, (output, token) = ops.LigerFusedLinearScaledCrossEntropyFunction, inputs(args)

    def work() -> dict[str, float]:
        head = output.head.to(output.hidden.dtype)
        options = {"return_entropy": True, "accum_dtype": torch.float32}
        nll, entropy = kernel.apply(output.hidden, head, token["id"], args.temperature, **options)
        loss, _ = cope.token_loss(-nll, entropy, token, args)
        loss.backward()
        return {"loss": loss.item()}

    return work


def contenders(args: cope.Args) -> dict[str, Contender]:
    chosen = [matmuls, fused, eager, *[liger] * bool(find_spec("liger_kernel"))]
    return {contender.__name__: partial(contender, args) for contender in chosen}
