"""What a script trains. Model code is imported only when a run loads one."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .chat import Chat

if TYPE_CHECKING:
    from .model.policy import Policy
    from .model.sampler import Sampler

Columns = dict[str, Tensor]  # by name: a loss's inputs, [N] each, or its terms


@dataclass
class Agent:
    policy: "Policy"  # policy(samples) returns an Output
    chat: Chat
    sampler: "Sampler"  # samples from the weights of its last `sync`
    reference: "Policy | None" = None  # a frozen copy of the policy, if the method needs one


class Output(NamedTuple):
    """The two factors of the logits of N scored tokens."""

    hidden: Tensor  # [N, d]
    head: Tensor  # [V, d]
    softcap: float | None = None  # Gemma's

    def logits(self) -> Tensor:
        logits = F.linear(self.hidden, self.head.to(self.hidden.dtype)).float()
        return self.softcap * torch.tanh(logits / self.softcap) if self.softcap else logits
