"""The sampler's cache for Apple's MPS, on a CPU that is given two of that device's habits."""

import pytest
import torch
from helpers import VOCABULARY
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.model import Policy, fixed_cache
from common.model.torch_sampler import TorchSampler, new_cache

STOPS = frozenset(range(0, VOCABULARY, 6))  # so that replies end at many different lengths


class LikeMps(TorchDispatchMode):
    """Writes `index_select(out=)` densely whatever the strides, and notes each kernel's shapes."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.shapes.add((func, *(x.shape for x in tree_leaves(args) if torch.is_tensor(x))))
        if func is torch.ops.aten.index_select.out:
            out = kwargs["out"]
            out.as_strided((out.numel(),), (1,), 0).copy_(torch.index_select(*args).flatten())
            return out
        return func(*args, **kwargs or {})


def as_on_mps(policy):
    sampler = TorchSampler(policy, STOPS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler.network, "device", torch.device("mps"))
        sampler.cache = new_cache(sampler.network)
    return sampler


def play(sampler):
    prompts, played = [[3, 4, 5 + i] * (1 + i) for i in range(6)], []
    for _ in range(3):
        replies = sampler.sample(prompts, seeds=range(len(prompts)), temperature=1, max_tokens=8)
        prompts = [p + r.ids + [7] for p, r in zip(prompts, replies, strict=True)][:0:-1]
        played += replies
    return played


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3.5"])
def test_several_turns_give_the_cpus_replies(model_folder, name):
    policy = Policy(model_folder(name))
    with LikeMps():
        replies = play(as_on_mps(policy))
    for reply, expected in zip(replies, play(TorchSampler(policy, STOPS)), strict=True):
        assert reply.ids == expected.ids
        assert reply.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3.5"])
def test_the_model_decodes_with_the_same_shapes_as_replies_grow_and_end(
    model_folder, monkeypatch, name
):
    sampler, steps = as_on_mps(Policy(model_folder(name))), []
    decode = fixed_cache.decode

    def watched(*args):
        with LikeMps() as device:
            states = decode(*args)
        steps.append(device.shapes)
        return states

    monkeypatch.setattr(fixed_cache, "decode", watched)
    assert len({len(reply.ids) for reply in play(sampler)}) > 2
    assert len(steps) > 10 and all(shapes == steps[0] for shapes in steps)
