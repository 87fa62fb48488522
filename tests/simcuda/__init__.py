"""A simulated CUDA card for a CPU build of torch, as a plugin: `pytest -p simcuda`.

Tensors are really on cuda:0, over host memory, so dispatch, autocast, autograd and Dynamo take a
GPU's paths. Streams, memory use, NCCL and speed are not simulated. It needs g++ and torch's
internals, and cannot be removed from a process, so other tests must not share one with it.
"""

import torch

from . import card, kernels


def pytest_load_initial_conftests():  # before Dynamo copies torch.cuda's functions
    if not torch.backends.cuda.is_built():
        kernels.install()
        card.install()
