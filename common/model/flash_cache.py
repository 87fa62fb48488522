"""The sampler's KV cache on a GPU, where launching a kernel can cost more than running it.

So attention is one call for all prompts, and the decoding step is captured once as a CUDA graph and
then replayed. A graph needs fixed shapes and addresses, so the cache grows only in large steps, and
a row whose reply has ended stays in the batch, idle.
"""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .flash import flash, offsets
from .kv import Pass, PrefixCache, run_passes
from .network import Network
from .tree import Attend, merge

GROWTH = 1024  # tokens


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


class FlashCache(PrefixCache):
    """`rows` are sorted, like the tree's branches. `live` holds the indices of unfinished rows."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)  # Here, keys and values are each [rows, length, H_kv, d].
        self.shape = 0, 0
        self.step: Callable[[], Tensor] | None = None

    def prefill(self, prompts: list[list[int]], room: int) -> Tensor:
        device, count = self.network.device, len(prompts)
        order = sorted(range(count), key=prompts.__getitem__)
        prompts, self.live = [prompts[i] for i in order], np.argsort(order).tolist()
        held, sources = zip(*self.lookup(prompts), strict=True)
        length, kept = max(map(len, prompts)) + room, max(held)
        if count > self.shape[0] or length > self.shape[1]:
            self.shape, self.step = (count, length + -length % GROWTH), None
        source_rows, moved = torch.tensor(sources, device=device), set()

        def stores(layer: int, *new: Tensor) -> list[Tensor]:
            """In the first pass, give each row its cached prefix, in place if the shape allows."""
            if layer not in moved:
                moved.add(layer)
                old = self.layers.get(layer, [])
                if not old or old[0].shape[:2] != self.shape:
                    self.layers[layer] = [x.new_zeros(*self.shape, *x.shape[1:]) for x in new]
                for store, before in zip(self.layers[layer], old, strict=False):
                    store[:count, :kept] = before[source_rows, :kept]
            return self.layers[layer]

        def attention(now: Pass) -> Attend:
            rows, columns, nodes = now.places
            counts, ends = [0] * count, [1] * count  # A row can have no tokens in this pass.
            for row, size, end in now.pieces:
                counts[row], ends[row] = size, end
            starts = offsets(counts, device), offsets([self.shape[1]] * count, device)
            used = torch.tensor(ends, dtype=torch.int32, device=device)

            def attend(
                layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float
            ) -> Tensor:
                q, k, v = (x[0].transpose(0, 1).bfloat16() for x in (query, key, value))
                for store, new in zip(stores(layer, k, v), (k, v), strict=True):
                    store[rows, columns] = new[nodes]
                k, v = (store.flatten(0, 1) for store in self.layers[layer])
                out = flash(q, k, v, starts, (max(2, *counts), length), scale, used)
                return out.transpose(0, 1)[None]

            return attend

        self.rows = [list(prompt) for prompt in prompts]
        return run_passes(self.network, merge(prompts, skip=held), held, attention)[self.live]

    def keep(self, order: list[int]) -> None:
        self.live = [self.live[i] for i in order]

    def decode(self, tokens: list[int]) -> Tensor:
        # Token, position and column per row. An idle row writes to its unused last column.
        inputs = np.tile([[0], [0], [self.shape[1] - 1]], self.shape[0])
        for row, token in zip(self.live, tokens, strict=True):
            inputs[:, row] = token, len(self.rows[row]), len(self.rows[row])
            self.rows[row].append(token)
        if self.step is None:
            self.inputs = torch.from_numpy(inputs).to(self.network.device)
            self.step = recorded(decoder(self.network, self.layers, self.inputs))
        self.inputs.copy_(torch.from_numpy(inputs))
        return self.step()[self.live]


def decoder(
    network: Network, layers: dict[int, list[Tensor]], inputs: Tensor
) -> Callable[[], Tensor]:
    """Return a decoding step that reads `inputs`. Tokens form one row, to suit compiled layers."""
    count, length = next(iter(layers.values()))[0].shape[:2]
    tokens, positions, columns = inputs
    rows = torch.arange(count, device=inputs.device)
    starts = offsets([1] * count, inputs.device), offsets([length] * count, inputs.device)

    def step() -> Tensor:
        used = (positions + 1).int()

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            q, k, v = (x[0].transpose(0, 1).bfloat16() for x in (query, key, value))
            for store, new in zip(layers[layer], (k, v), strict=True):
                store[rows, columns] = new
            k, v = (store.flatten(0, 1) for store in layers[layer])
            return flash(q, k, v, starts, (1, length), scale, used).transpose(0, 1)[None]

        return network.backbone(tokens[None], positions[None], attend=attend)[0]

    return step
