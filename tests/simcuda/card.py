"""What `torch.cuda` says about the card, what it counts, and its CUDA graphs."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

CARDS = {
    "T4": {"major": 7, "minor": 5, "total_memory": 15_600_000_000},
    "L4": {"major": 8, "minor": 9, "total_memory": 23_600_000_000},
}
card = SimpleNamespace(
    **CARDS["L4"], name="simulated", warp_size=32, multi_processor_count=40, gcnArchName="",
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=1024, L2_cache_size=4 << 20,
    max_threads_per_block=1024, shared_memory_per_block=49152, shared_memory_per_block_optin=65536,
)  # fmt: skip
counts = Counter()  # of syncs, launches, replays, and Triton kernels built
state = SimpleNamespace(installed=False, tape=None, refuses_syncs=False)


def sync(why):
    if state.tape is not None:
        raise RuntimeError(f"operation not permitted when stream is capturing ({why})")
    if state.refuses_syncs:
        raise RuntimeError(f"called a synchronizing CUDA operation ({why})")
    counts["syncs"] += 1


def launch(compute, written):
    """Run a kernel, or in a capture also record it with the tensors that it has made."""
    result = compute()
    counts["launches"] += 1
    if state.tape is not None:
        state.tape.append((compute, [] if written else tree_leaves(result)))
    return result


class Graph:
    """It runs its kernels again on the same memory, and none of the Python around them."""

    @torch.no_grad()
    def replay(self):
        counts["replays"] += 1
        for compute, results in self.tape:
            for old, new in zip(results, tree_leaves(compute()), strict=False):
                old.copy_(new)


@contextmanager
def capture(graph, **_):
    state.tape = graph.tape = []
    try:
        yield
    finally:
        state.tape = None


def install():
    def returning(value):  # a new function each time, because Dynamo keeps a rule for each
        return lambda *_, **__: value

    stream = SimpleNamespace(synchronize=returning(None), wait_stream=returning(None))
    idle = "_lazy_init _lazy_call set_device empty_cache synchronize set_rng_state"
    zero = "current_device _exchange_device _maybe_exchange_device memory_allocated"
    vars(torch.cuda).update(
        {name: returning(None) for name in idle.split()},
        **{name: returning(0) for name in zero.split()},
        is_available=returning(True),
        device_count=returning(1),
        get_rng_state=returning(torch.zeros(16, dtype=torch.uint8)),
        get_device_properties=returning(card),
        current_stream=returning(stream),
        stream=returning(nullcontext()),
        is_bf16_supported=lambda including_emulation=True: card.major >= 8 or including_emulation,
        mem_get_info=lambda *_: (card.total_memory, card.total_memory),
        is_current_stream_capturing=lambda: state.tape is not None,
        set_sync_debug_mode=lambda mode: setattr(state, "refuses_syncs", mode == "error"),
        CUDAGraph=Graph,
        graph=capture,
    )
    state.installed = True
