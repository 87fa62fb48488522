"""Two KV caches for the sampler. Both return the hidden state for the next token, [B, d]."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from . import memory
from .network import Network
from .tree import Attend, Tree, common_prefix, fused_attention, merge


class Pass(NamedTuple):
    """A slice of a tree's tokens. Those before it are already in the cache."""

    places: Tensor  # [3, n]: the row and column of each new cache entry, and its token's index
    pieces: list[tuple[int, int, int]]  # in order: a row, its new tokens, and its length after them


class Twins(NamedTuple):
    """Rows with the same tokens so far. A group's episodes often agree for most of a reply."""

    firsts: list[int] | slice = slice(None)  # one row of each kind
    kinds: list[int] | slice = slice(None)  # for each row, the place of its kind in `firsts`


def find_twins(keys: Sequence[Hashable]) -> Twins:
    firsts: dict[Hashable, int] = {}
    for row, key in enumerate(keys):
        firsts.setdefault(key, row)
    kinds = {key: kind for kind, key in enumerate(firsts)}
    has_twins = len(firsts) < len(keys)
    return Twins([*firsts.values()], [kinds[key] for key in keys]) if has_twins else Twins()


def run_passes(
    network: Network, tree: Tree, held: Sequence[int], attention: Callable[[Pass], Attend]
) -> Tensor:
    """Compute a tree in passes of limited size, and return the last state of each sequence."""
    fresh = [
        (np.full(len(path) - start, row), np.arange(start, len(path)), path[start:])
        for row, (path, start) in enumerate(zip(tree.paths, held, strict=True))
    ]
    places, lasts = np.concatenate(fresh, axis=1), np.array([path[-1] for path in tree.paths])
    count = math.ceil(len(tree.tokens) / memory.PREFILL_TOKENS)
    states = []
    for start, stop in pairwise(len(tree.tokens) * i // count for i in range(count + 1)):
        own = places[:, (start <= places[2]) & (places[2] < stop)] - [[0], [0], [start]]
        pieces = []
        for row, size in tree.branches:
            first, end = max(lasts[row] + 1 - size, start), min(lasts[row] + 1, stop)
            if first < end:
                pieces.append((row, int(end - first), tree.positions[end - 1] + 1))
        attend = attention(Pass(torch.from_numpy(own).to(network.device), pieces))
        hidden = network.backbone([tree.tokens[start:stop]], [tree.positions[start:stop]], attend)
        states.append(hidden[0, [i - start for i in np.unique(lasts) if start <= i < stop]])
    return torch.cat(states)[np.unique(lasts, return_inverse=True)[1].tolist()]


class PrefixCache:
    """A KV cache that reuses tokens from the previous call, and computes shared prefixes once."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.rows: list[list[int]] = []  # the tokens that each row holds; live rows come first
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [rows, H_kv, length, d]
        self.twins = Twins()  # among the live rows

    def kind(self, length: int, room: int) -> int | None:
        """Any prompts may share a batch."""
        return 0

    def lookup(self, prompts: list[list[int]]) -> list[tuple[int, int]]:
        """For each prompt, return the length and row of its longest cached prefix."""
        order = sorted(range(len(self.rows)), key=self.rows.__getitem__)
        found = []
        for prompt in prompts:
            place = bisect_left(order, prompt, key=self.rows.__getitem__)
            neighbours = order[max(place - 1, 0) : place + 1]
            # Always compute the last token, because its hidden state is not cached.
            matches = [(common_prefix(self.rows[row], prompt[:-1]), row) for row in neighbours]
            found.append(max(matches, default=(0, 0)))
        return found

    def prefill(self, prompts: list[list[int]], room: int) -> Tensor:
        device, dtype = self.network.device, self.network.dtype
        held, sources = zip(*self.lookup(prompts), strict=True)
        length, kept = max(map(len, prompts)) + room, max(held)
        source_rows = torch.tensor(sources, device=device)
        old, self.layers = self.layers, {}

        def attention(now: Pass) -> Attend:
            rows, columns, nodes = now.places
            masks = [  # causal, for the last `count` of `end` tokens
                torch.full((count, end), -torch.inf, dtype=dtype, device=device).triu(
                    end - count + 1
                )
                for _, count, end in now.pieces
            ]

            def attend(
                layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
            ) -> Tensor:
                if layer not in self.layers:
                    self.layers[layer] = [  # DeepSeek's keys are wider than its values.
                        x.new_zeros(len(prompts), x.size(1), length, x.size(3), dtype=dtype)
                        for x in (key, value)
                    ]
                    for store, before in zip(self.layers[layer], old.pop(layer, []), strict=False):
                        torch.index_select(
                            before[:, :, :kept], 0, source_rows, out=store[:, :, :kept]
                        )
                for store, new in zip(self.layers[layer], (key, value), strict=True):
                    store[rows, :, columns] = new[0].transpose(0, 1).to(dtype)[nodes]
                queries = query.to(dtype).split([count for _, count, _ in now.pieces], dim=2)
                out = []
                for (row, _, end), q, mask in zip(now.pieces, queries, masks, strict=True):
                    k, v = (store[row, None, :, :end] for store in self.layers[layer])
                    out.append(fused_attention(q, k, v, mask, scale))
                return torch.cat(out, dim=2)

            return attend

        self.rows = [list(prompt) for prompt in prompts]
        self.twins = find_twins([*map(tuple, prompts)])
        return run_passes(self.network, merge(prompts, skip=held), held, attention)

    def keep(self, order: list[int]) -> None:
        """Move row `order[i]` to live row i. Finished rows stay after them, for the next call."""
        self.kinds = np.arange(len(self.rows))[self.twins.kinds][order].tolist()
        moves = [(i, row) for i, row in enumerate(order) if i != row]
        if moves:
            holes, movers = map(list, zip(*moves, strict=True))
            length = max(len(self.rows[row]) for row in holes + movers)
            for stores in self.layers.values():
                for store in stores:
                    store[holes + movers, :, :length] = store[movers + holes, :, :length]
            for hole, mover in moves:
                self.rows[hole], self.rows[mover] = self.rows[mover], self.rows[hole]

    def decode(self, tokens: list[int]) -> Tensor:
        """Compute one row of each kind, and store its keys and values in all of them."""
        device, dtype, live = self.network.device, self.network.dtype, len(tokens)
        self.twins = find_twins([*zip(self.kinds, tokens, strict=True)])
        positions = [len(row) for row in self.rows[:live]]
        rows, columns = torch.arange(live, device=device), torch.tensor(positions, device=device)
        length = max(positions) + 1
        read, spread = (
            torch.tensor(index, device=device) if isinstance(index, list) else index
            for index in self.twins
        )
        visible = torch.arange(length, device=device) <= columns[read][:, None, None, None]
        mask = torch.where(visible, 0, -torch.inf).to(dtype)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            for store, new in zip(self.layers[layer], (key, value), strict=True):
                store[rows, :, columns] = new[:, :, 0].to(dtype)[spread]
            k, v = (store[:live, :, :length][read] for store in self.layers[layer])
            # Treat the query heads that share a KV head as its queries, so it is read only once.
            q = query.to(dtype).reshape(len(query), key.size(1), -1, query.size(3))
            out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
            return out.reshape(len(query), query.size(1), 1, -1)

        for row, token in zip(self.rows, tokens, strict=False):
            row.append(token)
        inputs = torch.tensor(tokens, device=device)[read][:, None]
        return self.network.backbone(inputs, columns[read][:, None], attend=attend)[:, 0][spread]


class PlainCache:
    """transformers' own cache, refilled on every call, for models that cannot use the tree."""

    twins = Twins()

    def __init__(self, network: Network) -> None:
        self.network = network

    def kind(self, length: int, room: int) -> int | None:
        """Prompts may share a batch if their lengths are of one kind. With None, one is alone."""
        switch = self.network.rope_switch
        if length + room > self.network.longest_batched or length <= switch < length + room:
            return None
        return int(length > switch)

    def prefill(self, prompts: list[list[int]], room: int) -> Tensor:
        width, self.rows = max(map(len, prompts)), prompts
        self.cache = DynamicCache(config=self.network.model.config)
        self.mask = torch.tensor(
            [[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=self.network.device
        )
        return self.advance([[0] * (width - len(p)) + p for p in prompts])

    def keep(self, order: list[int]) -> None:
        if len(order) < len(self.mask):
            self.cache.reorder_cache(torch.tensor(order, device=self.network.device))  # type: ignore[arg-type]
            self.mask, self.rows = self.mask[order], [self.rows[row] for row in order]

    def decode(self, tokens: list[int]) -> Tensor:
        self.rows = [[*row, token] for row, token in zip(self.rows, tokens, strict=True)]
        if self.mask.size(1) == self.network.rope_switch:  # The cached keys have the short RoPE.
            return self.prefill(self.rows, room=0)
        self.mask = F.pad(self.mask, (0, 1), value=1)
        return self.advance([[token] for token in tokens])

    def advance(self, tokens: list[list[int]]) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -len(tokens[0]) :].tolist()
        return self.network.backbone(
            tokens, positions, attention_mask=self.mask, past_key_values=self.cache
        )[:, -1]
