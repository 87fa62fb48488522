"""The sampler's KV cache on a GPU, where launching a kernel can cost more than running it.

So the decoding step is captured once as a CUDA graph and then replayed. A graph needs fixed shapes
and addresses, so the cache grows only in large steps, and a row whose reply has ended stays in the
batch, idle. Apple's MPS gains from that too, because it compiles its kernels for each new shape.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from .flash import flash, offsets
from .kv import Pieces, PrefixCache, Read, Twins
from .masked import Scoring, causal_mask, decoding_attention
from .network import Network
from .recurrent import OneStep, States


def recorded(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Capture `step` as a CUDA graph, unless it synchronises with the GPU, as MoE routing may."""
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        step()
    except RuntimeError:
        return step
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL has threads of its own
        result = step()

    def replay(keep_alive: object = step) -> Tensor:  # The graph reads tensors that `step` holds.
        graph.replay()
        return result

    return replay


class FixedCache(PrefixCache):
    """`rows` are sorted, like the tree's branches. `live` holds the indices of unfinished rows."""

    growth = 256  # Masked attention reads the whole length.

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.step: Callable[[], Tensor] | None = None

    def prefill(self, prompts: list[list[int]], room: int) -> Tensor:
        order, shape = sorted(range(len(prompts)), key=prompts.__getitem__), self.shape
        states = super().prefill([prompts[i] for i in order], room)
        self.live, self.twins = np.argsort(order).tolist(), Twins()
        if self.shape != shape:
            self.step = None
        return states[self.live]

    def keep(self, order: list[int]) -> None:
        self.live = [self.live[i] for i in order]

    def decode(self, tokens: list[int]) -> Tensor:
        # Token, position and column per row. An idle row writes to its unused last column.
        inputs = np.tile([[0], [0], [self.shape[1] - 1]], self.shape[0])
        if self.step is None:  # All rows are idle, so that a rehearsal moves no recurrent state.
            self.inputs = torch.tensor(inputs, device=self.network.device)
            readers = self.step_reader(self.inputs[1], self.shape[1])
            step = partial(decode, self.network, self.layers, self.states, self.inputs, readers)
            self.step = recorded(step) if self.inputs.is_cuda else step
        for row, token in zip(self.live, tokens, strict=True):
            inputs[:, row] = token, len(self.rows[row]), len(self.rows[row])
            self.rows[row].append(token)
        self.inputs.copy_(torch.from_numpy(inputs))
        return self.step()[self.live]

    @staticmethod
    def step_reader(positions: Tensor, length: int) -> Callable[[], Read]:
        """Return a function that prepares attention for the present values of `positions`."""
        keys = torch.arange(length, device=positions.device)

        def prepare() -> Read:
            masks = cache(partial(causal_mask, positions[:, None, None], keys))

            def read(query: Tensor, stores: list[Tensor], scoring: Scoring) -> Tensor:
                mask, (k, v) = masks(scoring.window, query.dtype), stores
                out = decoding_attention(query.transpose(0, 2), k, v, mask, scoring)
                return out.transpose(0, 2)

            return read

        return prepare


class FlashCache(FixedCache):
    """Attention is one FlashAttention call for all rows, and reads only the columns in use."""

    growth = 1024

    def new_store(self, like: Tensor) -> Tensor:
        store = like.new_zeros(*self.shape, like.size(1), like.size(3), dtype=self.network.dtype)
        return store.transpose(1, 2)  # The kernel needs the rows' tokens one after another.

    def reader(self, pieces: Pieces) -> Read:
        device, (rows, length) = self.network.device, self.shape
        counts, ends = [0] * rows, [1] * rows  # A row can have no tokens in this pass.
        for row, count, end in pieces:
            counts[row], ends[row] = count, end
        starts = offsets(counts, device), offsets([length] * rows, device)
        used = torch.tensor(ends, dtype=torch.int32, device=device)
        return flash_reader(starts, (max(2, *counts), max(ends)), used)

    @staticmethod
    def step_reader(positions: Tensor, length: int) -> Callable[[], Read]:
        rows, device = len(positions), positions.device
        starts = offsets([1] * rows, device), offsets([length] * rows, device)
        return lambda: flash_reader(starts, (1, length), (positions + 1).int())


def flash_reader(starts: tuple[Tensor, Tensor], longest: tuple[int, int], used: Tensor) -> Read:
    def read(query: Tensor, stores: list[Tensor], scoring: Scoring) -> Tensor:
        k, v = (store.transpose(1, 2).flatten(0, 1) for store in stores)
        out = flash(query[0].transpose(0, 1), k, v, starts, longest, scoring, used)
        return out.transpose(0, 1)[None]

    return read


def decode(
    network: Network,
    layers: dict[int, list[Tensor]],
    states: States,
    inputs: Tensor,
    prepare: Callable[[], Read],
) -> Tensor:
    """One decoding step. Its tokens form one row, to suit compiled layers.

    It is no method: a step that held its cache would keep that memory until a garbage collection.
    """
    tokens, positions, columns = inputs
    rows, read = torch.arange(len(tokens), device=inputs.device), prepare()

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        for store, new in zip(layers[layer], (k, v), strict=True):
            store[rows, :, columns] = new[0].transpose(0, 1).to(store.dtype)
        return read(q.to(network.dtype), layers[layer], scoring)

    step = OneStep(states, len(rows), is_live=positions > 0)
    return network.backbone(tokens[None], positions[None], attend, step)[0]
