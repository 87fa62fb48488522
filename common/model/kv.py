"""Two KV caches for the sampler. Both return the hidden state for the next token, [B, d]."""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from . import memory
from .masked import Scoring, causal_mask, decoding_attention, fused_attention
from .network import Network
from .recurrent import OneStep, OnTree, States
from .tree import Attend, Tree, common_prefix, merge

# The new tokens of a pass, in order: a row, how many it has, and its length after them.
Pieces = list[tuple[int, int, int]]
Read = Callable[[Tensor, list[Tensor], Scoring], Tensor]  # attention over a layer's stores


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


def pieces_of(tree: Tree, start: int, stop: int) -> Pieces:
    pieces = []
    for row, size in tree.branches:
        tip = int(tree.paths[row][-1]) + 1
        first, end = max(tip - size, start), min(tip, stop)
        if first < end:
            pieces.append((row, end - first, tree.positions[end - 1] + 1))
    return pieces


class PrefixCache:
    """A KV cache that reuses tokens from the previous call, and computes shared prefixes once."""

    growth = 1  # Its length is a multiple of this.

    def __init__(self, network: Network) -> None:
        self.network = network
        self.rows: list[list[int]] = []  # the tokens that each row holds; live rows come first
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, each [rows, H_kv, length, d]
        self.states: States = {}  # of the recurrent layers
        self.shape = 0, 0  # rows and length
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
            if self.network.recurrent:  # A state cannot be rewound to part of its row.
                matches = [(size, row) for size, row in matches if size == len(self.rows[row])]
            found.append(max(matches, default=(0, 0)))
        return found

    def prefill(self, prompts: list[list[int]], room: int) -> Tensor:
        device, count = self.network.device, len(prompts)
        held, sources = zip(*self.lookup(prompts), strict=True)
        length, kept = max(map(len, prompts)) + room, max(held)
        if count > self.shape[0] or length > self.shape[1]:
            self.shape = count, length + -length % self.growth
        source_rows, moved = torch.tensor(sources, device=device), set()
        self.move_states(source_rows, torch.tensor(held, device=device) == 0)

        def stores(layer: int, *new: Tensor) -> list[Tensor]:
            """In the first pass, give each row its cached prefix, in place if the shape allows."""
            if layer not in moved:
                moved.add(layer)
                old = self.layers.get(layer, [])
                if not old or old[0].shape[::2] != self.shape:
                    self.layers[layer] = [self.new_store(x) for x in new]
                for store, before in zip(self.layers[layer], old, strict=False):
                    store[:count, :, :kept] = before[source_rows, :, :kept]
            return self.layers[layer]

        def writing(places: np.ndarray, read: Read) -> Attend:
            rows, columns, nodes = torch.from_numpy(places).to(device)

            def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
                for store, new in zip(stores(layer, k, v), (k, v), strict=True):
                    store[rows, :, columns] = new[0].transpose(0, 1).to(store.dtype)[nodes]
                return read(q.to(self.network.dtype), self.layers[layer], scoring)

            return attend

        self.rows = [list(prompt) for prompt in prompts]
        self.twins = find_twins([*map(tuple, prompts)])
        return self.run_passes(merge(prompts, skip=held), held, writing)

    def new_store(self, like: Tensor) -> Tensor:
        """Keys and values each have their own: DeepSeek's keys are wider than its values."""
        rows, length = self.shape
        return like.new_zeros(rows, like.size(1), length, like.size(3), dtype=self.network.dtype)

    def move_states(self, sources: Tensor, is_new: Tensor) -> None:
        for key, old in self.states.items():
            if len(old) != self.shape[0]:
                self.states[key] = old.new_zeros(self.shape[0], *old.shape[1:])
            blank = is_new.view(-1, *[1] * (old.ndim - 1))
            self.states[key][: len(sources)] = old[sources].masked_fill_(blank, 0)

    def run_passes(
        self, tree: Tree, held: Sequence[int], writing: Callable[[np.ndarray, Read], Attend]
    ) -> Tensor:
        """Compute a tree in passes of limited size, and return the last state of each sequence."""
        fresh = [
            (np.full(len(path) - start, row), np.arange(start, len(path)), path[start:])
            for row, (path, start) in enumerate(zip(tree.paths, held, strict=True))
        ]
        places = np.concatenate(fresh, axis=1)  # each new entry's row and column, and its token
        lasts, order = np.unique([path[-1] for path in tree.paths], return_inverse=True)
        count, states = math.ceil(len(tree.tokens) / memory.PREFILL_TOKENS), []
        for start, stop in pairwise(len(tree.tokens) * i // count for i in range(count + 1)):
            own = places[:, (start <= places[2]) & (places[2] < stop)] - [[0], [0], [start]]
            attend, recurrence = writing(own, self.reader(pieces_of(tree, start, stop))), None
            if self.network.recurrent:
                paths = np.split(own[2], np.searchsorted(own[0], range(1, self.shape[0])))
                recurrence = OnTree(paths, stop - start, self.network.device, self.states)
            inputs = [tree.tokens[start:stop]], [tree.positions[start:stop]]
            hidden = self.network.backbone(*inputs, attend, recurrence)
            states.append(hidden[0, [i - start for i in lasts if start <= i < stop]])
        return torch.cat(states)[order.tolist()]

    def span(self, first: int, end: int, window: int | None) -> slice:
        """Return the columns that the queries from position `first` up to `end` must read."""
        start = max(first + 1 - window, 0) if window else 0
        return slice(start - start % self.growth, end + -end % self.growth)

    def reader(self, pieces: Pieces) -> Read:
        columns = torch.arange(self.shape[1], device=self.network.device)

        @cache
        def view(count: int, end: int, window: int | None) -> tuple[slice, Tensor]:
            span, queries = self.span(end - count, end, window), columns[end - count : end]
            return span, causal_mask(queries, columns[span], window, self.network.dtype)

        def read(query: Tensor, stores: list[Tensor], scoring: Scoring) -> Tensor:
            queries, out = query.split([count for _, count, _ in pieces], dim=2), []
            for (row, count, end), q in zip(pieces, queries, strict=True):
                span, mask = view(count, end, scoring.window)
                k, v = (store[row, None, :, span] for store in stores)
                out.append(fused_attention(q, k, v, mask, scoring))
            return torch.cat(out, dim=2)

        return read

    def keep(self, order: list[int]) -> None:
        """Move row `order[i]` to live row i. Finished rows stay after them, for the next call."""
        self.kinds = np.arange(len(self.rows))[self.twins.kinds][order].tolist()
        moves = [(i, row) for i, row in enumerate(order) if i != row]
        if moves:
            holes, movers = map(list, zip(*moves, strict=True))
            length = max(len(self.rows[row]) for row in holes + movers)
            used = [store[:, :, :length] for stores in self.layers.values() for store in stores]
            for store in [*used, *self.states.values()]:
                store[holes + movers] = store[movers + holes]
            for hole, mover in moves:
                self.rows[hole], self.rows[mover] = self.rows[mover], self.rows[hole]

    def decode(self, tokens: list[int]) -> Tensor:
        """Compute one row of each kind, and store its keys and values in all of them."""
        device, dtype, live = self.network.device, self.network.dtype, len(tokens)
        self.twins = find_twins([*zip(self.kinds, tokens, strict=True)])
        positions = [len(row) for row in self.rows[:live]]
        rows, columns = torch.arange(live, device=device), torch.tensor(positions, device=device)
        read, spread = (
            torch.tensor(index, device=device) if isinstance(index, list) else index
            for index in self.twins
        )

        @cache
        def view(window: int | None) -> tuple[slice, Tensor]:
            span = self.span(min(positions), max(positions) + 1, window)
            keys = torch.arange(span.start, span.stop, device=device)
            return span, causal_mask(columns[read][:, None, None], keys, window, dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
            for store, new in zip(self.layers[layer], (k, v), strict=True):
                store[rows, :, columns] = new[:, :, 0].to(dtype)[spread]
            span, mask = view(scoring.window)
            k, v = (store[:live, :, span][read] for store in self.layers[layer])
            return decoding_attention(q.to(dtype), k, v, mask, scoring)

        for row, token in zip(self.rows, tokens, strict=False):
            row.append(token)
        inputs = torch.tensor(tokens, device=device)[read][:, None], columns[read][:, None]
        step = OneStep(self.states, live, read, spread)
        return self.network.backbone(*inputs, attend, step)[:, 0][spread]


class PlainCache:
    """transformers' own cache, refilled on every call, for models that cannot use the tree."""

    twins, growth = Twins(), 1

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
