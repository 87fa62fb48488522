"""Run the recurrent layers of Qwen3.5 and LFM2 on the prefix tree, and between turns.

Only two operations of such a layer look at earlier tokens: a short causal convolution, and the
gated delta rule. `OnTree` and `OneStep` compute those. All else is done once for each token.
"""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

LAYER_TYPES = ("linear_attention", "conv")
CHUNK = 64  # The delta rule's kernels pad to a multiple of this.
States = dict[tuple[int, str], Tensor]  # by layer and operation: [rows, ...], after the last token


def stored(states: States, key: tuple[int, str], like: Tensor, *shape: int) -> Tensor:
    if key not in states:
        states[key] = like.new_zeros(shape, dtype=torch.float32)
    return states[key]


class Call(NamedTuple):
    """Segments of a tree that go through the delta rule as one padded batch."""

    segments: list[int]  # each by its last token
    parents: list[int]  # the token before each, or -1 - row where it continues a row's state
    width: int


class OnTree:
    """The tokens of a tree, where `paths[row]` are a row's tokens in order.

    With `states`, each row continues from its state, which is then moved to the row's last token.
    """

    def __init__(
        self, paths: Sequence[np.ndarray], size: int, device: Any, states: States | None = None
    ) -> None:
        self.device, self.keeps = device, states is not None
        self.states = {} if states is None else states
        self.rows = len(paths) if self.keeps else 1
        self.parents = np.arange(size) - 1  # Padding is on no path, and follows the last token.
        self.ends = {}
        for row, path in enumerate(paths):
            if len(path):
                self.parents[path] = [-1 - row % self.rows, *path[:-1]]
                self.ends[row] = int(path[-1])
        self.moved = self.tensor([*self.ends])
        self.links: dict[int, tuple[Tensor, Tensor]] = {}

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long).to(self.device)

    def link(self, reach: int) -> tuple[Tensor, Tensor]:
        """In a table of each row's last `reach` inputs and then the tokens, return each entry's
        parent, and the last `reach` entries of each row that has tokens."""
        if reach not in self.links:
            held = self.rows * reach
            own = np.where(self.parents < 0, -self.parents * reach - 1, held + self.parents)
            parents = np.concatenate([np.arange(held).clip(min=1) - 1, own])
            tails = [held + np.array([*self.ends.values()])]
            while len(tails) < reach:
                tails.insert(0, parents[tails[0]])
            self.links[reach] = self.tensor(parents), self.tensor(np.stack(tails, axis=1))
        return self.links[reach]

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        """[n, C] -> [n, C], with `taps` [K, C] from the oldest input to the newest."""
        tails = stored(self.states, (layer, "tail"), x, self.rows, len(taps) - 1, x.size(1))
        parents, new_tails = self.link(len(taps) - 1)
        table = torch.cat([tails.flatten(0, 1), x.float()])
        out = table * taps[0]
        for tap in taps[1:]:  # Horner's scheme, where a shift in time is a step to the parent
            out = torch.addcmul(out.index_select(0, parents), table, tap)
        if self.keeps:
            tails[self.moved] = table[new_tails]
        return out[-len(x) :]

    @cached_property
    def schedule(self) -> tuple[list[Call], Tensor, Tensor, Tensor]:
        """Cut the tree into unbranched segments, and batch them so that parents come first.

        Also return each padded place's token, whether that is real, and each token's place.
        """
        size = len(self.parents)
        jumps = np.flatnonzero(self.parents != np.arange(size) - 1)
        stops = {size - 1, *(jumps - 1).tolist(), *self.parents[jumps].tolist()}
        stops |= {*self.ends.values()} if self.keeps else set()
        lasts = sorted(stop for stop in stops if stop >= 0)
        firsts = {last: before + 1 for before, last in pairwise([-1, *lasts])}
        parents = {last: int(self.parents[first]) for last, first in firsts.items()}
        depths: dict[int, int] = {}
        batches, inner = defaultdict(list), {*parents.values()}
        for last, first in firsts.items():
            depths[last] = depths.get(parents[last], 0) + 1
            depth = depths[last] if last in inner else size  # All leaves can wait until the end.
            batches[depth, ((last - first) // CHUNK).bit_length()].append(last)
        calls, places = [], []
        for _, batch in sorted(batches.items()):
            width = max(last + 1 - firsts[last] for last in batch)
            calls.append(Call(batch, [parents[last] for last in batch], width))
            for last in batch:
                tokens = firsts[last] + np.arange(width)
                places.append(np.where(tokens <= last, tokens, size))
        index = np.concatenate(places)
        order = np.argsort(index)[:size]
        return calls, self.tensor(index % size), self.tensor(index < size), self.tensor(order)

    def delta_rule(self, mixer: Any, qkv: Sequence[Tensor], g: Tensor, beta: Tensor) -> Tensor:
        """`qkv` are [n, H, d] each, and the log decay `g` and the write strength `beta` [n, H]."""
        kernel = vars(inspect.getmodule(mixer))["torch_chunk_gated_delta_rule"]  # or FLA's
        calls, index, is_token, order = self.schedule
        shape = self.rows, *qkv[1].shape[1:], qkv[2].size(2)
        held = stored(self.states, (mixer.layer_idx, "matrix"), g, *shape)
        after = {-1 - row: state for row, state in enumerate(held)}
        inputs = [x.index_select(0, index) for x in qkv]
        # With no decay and nothing written, padding leaves the state as it is.
        inputs += [x.index_select(0, index) * is_token[:, None] for x in (g, beta)]
        sizes, outs = [len(call.segments) * call.width for call in calls], []
        for call, *own in zip(calls, *(x.split(sizes) for x in inputs), strict=True):
            q, k, v, g, beta = (x.unflatten(0, (-1, call.width)) for x in own)
            before = torch.stack([after[parent] for parent in call.parents])
            options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
            out, states = kernel(q, k, v, g=g, beta=beta, initial_state=before, **options)
            after.update(zip(call.segments, states, strict=True))
            outs.append(out.flatten(0, 1))
        if self.keeps:
            held[self.moved] = torch.stack([after[end] for end in self.ends.values()])
        return torch.cat(outs).index_select(0, order)


class OneStep(NamedTuple):
    """One new token for each of the rows `read`, among the first `rows` of `states`."""

    states: States
    rows: int
    read: Tensor | slice = slice(None)
    spread: Tensor | slice = slice(None)  # for each row, the token that it takes
    is_live: Tensor | None = None  # [rows]: the other rows keep their states

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        tails = self.states[layer, "tail"][: self.rows]
        window = torch.cat([tails[self.read], x.float()[:, None]], dim=1)
        moved = window[self.spread, 1:]
        if self.is_live is not None:
            moved = torch.where(self.is_live[:, None, None], moved, tails)
        tails.copy_(moved)
        return (window * taps).sum(dim=1)

    def delta_rule(self, mixer: Any, qkv: Sequence[Tensor], g: Tensor, beta: Tensor) -> Tensor:
        """S <- exp(g) S, then S <- S + beta k (v - S'k)', and the output is S'q."""
        held = self.states[mixer.layer_idx, "matrix"][: self.rows]
        if self.is_live is not None:
            g, beta = (x * self.is_live[:, None] for x in (g, beta))
        with torch.autocast(g.device.type, enabled=False):  # It would round a copy of the state.
            q, k, v = (x.float()[:, :, None] for x in qkv)
            q, k = (x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
            state = held[self.read].mul_(g.exp()[..., None, None])
            state.addcmul_(k.mT, (v - k @ state) * beta[..., None, None])
            if torch.is_tensor(self.read):  # Then `state` is a copy.
                held.copy_(state[self.spread])
            return ((q @ state)[:, :, 0] * q.size(-1) ** -0.5).to(qkv[2].dtype)


Recurrence = OnTree | OneStep


@torch.compiler.disable  # The tree changes with every batch, and the index with every layer.
def convolve(mask: Any, mixer: Any, conv: Any, x: Tensor) -> Tensor:
    out = mask.recurrence.convolve(mixer.layer_idx, x, conv.weight[:, 0].T.contiguous())
    return out if conv.bias is None else out + conv.bias


@torch.compiler.disable
def delta_rule(mask: Any, *inputs: Any) -> Tensor:
    return mask.recurrence.delta_rule(*inputs)


def gated_delta_net(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kw: Any) -> Any:
    if not hasattr(attention_mask, "recurrence"):
        return type(self).forward(self, hidden_states, attention_mask=attention_mask, **kw)
    x = hidden_states.flatten(0, 1)
    mixed = self.in_proj_qkv(x)
    mixed = F.silu(convolve(attention_mask, self, self.conv1d, mixed)).to(mixed.dtype)
    q, k, v = mixed.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
    q, k = (part.unflatten(1, (self.num_k_heads, -1)) for part in (q, k))
    if (group := self.num_v_heads // self.num_k_heads) > 1:
        q, k = (part.repeat_interleave(group, dim=1) for part in (q, k))
    g = -self.A_log.float().exp() * F.softplus(self.in_proj_a(x).float() + self.dt_bias)
    qkv = q, k, v.unflatten(1, (self.num_v_heads, -1))
    out = delta_rule(attention_mask, self, qkv, g, self.in_proj_b(x).sigmoid())
    out = self.norm(out.flatten(0, 1), self.in_proj_z(x).reshape(-1, self.head_v_dim))
    return self.out_proj(out.reshape(*hidden_states.shape[:2], -1))


def short_conv(self: Any, hidden_states: Tensor, attention_mask: Any = None, **kw: Any) -> Any:
    if not hasattr(attention_mask, "recurrence"):
        return type(self).forward(self, hidden_states, attention_mask=attention_mask, **kw)
    gate_in, gate_out, x = self.in_proj(hidden_states.flatten(0, 1)).chunk(3, dim=-1)
    out = gate_out * convolve(attention_mask, self, self.conv, gate_in * x)
    return self.out_proj(out).view(hidden_states.shape)


FORWARDS = {
    "Qwen3_5GatedDeltaNet": gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": gated_delta_net,
    "Lfm2ShortConv": short_conv,
    "Lfm2MoeShortConv": short_conv,
}


def adapt_mixers(model: Any) -> bool:
    """Let the model's recurrent mixers take a `Recurrence` as their mask. Return if it has any."""
    mixers = [module for module in model.modules() if type(module).__name__ in FORWARDS]
    for mixer in mixers:
        mixer.forward = MethodType(FORWARDS[type(mixer).__name__], mixer)
    return bool(mixers)
