"""A model's logits as two factors, so that a loss can form a chunk of them at a time."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LOSS_TOKENS = 512  # The memory plan has room for an uncompiled loss of this many tokens.


class Output(NamedTuple):
    """The two factors of the logits of N scored tokens."""

    hidden: Tensor  # [N, d]
    head: Tensor  # [V, d]
    softcap: float | None = None  # Gemma's

    def logits(self) -> Tensor:
        logits = F.linear(self.hidden, self.head.to(self.hidden.dtype)).float()
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits

    def chunks(self) -> list[tuple[Tensor, slice]]:
        """Split the hidden states, detached, into those whose logits a loss should form at once.

        Each chunk moves the head and its gradient, which takes a GPU longer than a small bfloat16
        product. Compiled, a loss holds no float32 copies, so a larger chunk fits the same room.
        """
        is_fast = self.hidden.is_cuda and self.hidden.dtype == torch.bfloat16
        is_compiled = torch._dynamo.eval_frame._stance.stance != "force_eager"
        size = 4 * LOSS_TOKENS if is_fast and is_compiled else LOSS_TOKENS
        parts = enumerate(self.hidden.detach().split(size))
        return [(hidden, slice(i * size, (i + 1) * size)) for i, hidden in parts]

    def add_head_gradient(self, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to the head's float32 gradient, if the head is trained."""
        head, is_rounded = self.head, left.dtype != self.head.dtype
        if not head.requires_grad:
            return
        # A head with a bias is no leaf, and only CUDA multiplies bfloat16 into float32.
        if not head.is_leaf or (is_rounded and not head.is_cuda):
            head.backward((left @ right).to(head.dtype))
            return
        # In place, because autograd would write the product, convert it, and then add it.
        options: dict[str, Any] = {"out_dtype": head.dtype} if is_rounded else {}
        if head.grad is None:
            head.grad = torch.mm(left, right, **options)
        else:
            torch.addmm(head.grad, left, right, out=head.grad, **options)
