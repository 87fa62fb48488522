"""Test each way in which we run a model against its own forward pass, before any work.

Comparing a few tokens cannot show what begins after thousands, such as a chunk's border. So we also
look at what the model asks of its attention, and move a sequence to the model's last positions.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ..errors import UserError, summary
from ..records import Sample
from .architecture import positions
from .flash import has_flash
from .kv import PlainCache, PrefixCache
from .network import Network
from .output import Output
from .recurrent import adapt_mixers
from .tree import ATTENTION

INSPECTED = "inspected"
# The arguments of an attention function that do not change its result, or that the tree applies.
HARMLESS = {"scaling", "position_ids", "cache_position", "use_cache", "is_causal", "return_dict"}
HARMLESS |= {"softcap", "s_aux"}
# They share a prefix, differ in length, and each has a token for the sampler to decode.
SAMPLES = [
    Sample(prompt_ids=[5, 6, 7, 8, 9, 10, 11], ids=[12, 13]),
    Sample(prompt_ids=[5, 6, 13, 11], ids=[9, 7]),
]


def inspected_mask(*, mask_function: Any, local_size: int = 0, **_: Any) -> Tensor | None:
    """Return a mask that holds its window, and fail if it is anything but causal or a window."""
    if mask_function is causal_mask_function:
        return None
    keys = torch.arange(4 * local_size + 1)
    for query in keys[:: max(local_size // 3, 1)]:
        expected = (query - local_size < keys) & (keys <= query)
        if not torch.equal(mask_function(0, 0, query, keys), expected):
            raise NotImplementedError("chunks, or a mask of its own")
    return torch.full((1, 1, 1, 1), local_size)


def inspected(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any = None, **kw: Any
) -> Any:
    """Stand in for attention, and fail if it is given more than a `Scoring` holds."""
    if (None if mask is None else int(mask)) != kw.pop("sliding_window", None):
        raise NotImplementedError("a mask that the layer's arguments do not describe")
    given = [argument for name, argument in kw.items() if name not in HARMLESS]
    if any(torch.is_tensor(argument) or argument for argument in given):
        raise NotImplementedError("more than causal attention")
    return value.repeat_interleave(query.size(1) // value.size(1), 1).transpose(1, 2), None


AttentionMaskInterface.register(INSPECTED, inspected_mask)
AttentionInterface.register(INSPECTED, inspected)


def ordinary_samples(model: Any) -> list[Sample]:
    """Return tokens on which a rounded pass can be compared with an exact one.

    A vocabulary starts with special tokens. On those of SAMPLES, bfloat16 alone can change most of
    a trained model's logits by over 50%.
    """
    size = model.config.get_text_config().vocab_size
    ids = Random(0).choices(range(size // 4, size // 2), k=32)
    return [Sample(prompt_ids=ids[:1], ids=ids[1:]), Sample(prompt_ids=ids[:8], ids=ids[:8])]


def median_error(actual: Tensor, expected: Tensor) -> float:
    """Take the median token, because rounding can give a single one another expert or sink."""
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median())


def own_logits(model: Any, device: torch.device, samples: list[Sample] = SAMPLES) -> Tensor:
    """Return the logits of the scored tokens, by the model's own forward pass."""
    logits = []
    for sample in samples:
        row = torch.tensor([sample.prompt_ids + sample.ids], device=device)
        logits.append(model(row, use_cache=False).logits[0, len(sample.prompt_ids) - 1 : -1])
    return torch.cat(logits).float()


def is_close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).norm() <= 1e-3 * expected.norm())


def decoded_logits(network: Network, batch: list[Sample]) -> Tensor:
    """Return the logits of the scored tokens, by the sampler's prefill and one decoding step."""
    cache = (PrefixCache if network.prefix_tree else PlainCache)(network)
    ending = batch[1:]  # These replies end at once, and leave the batch.
    first = cache.prefill([sample.prompt_ids for sample in ending + batch], room=2)[len(ending) :]
    cache.keep([*range(len(ending), len(ending) + len(batch))])
    second = cache.decode([sample.ids[0] for sample in batch])
    states = torch.stack([first, second], dim=1).flatten(0, 1)
    return Output(network.features(states), network.head(), network.softcap).logits()


def ignores_far_neighbours(network: Network) -> bool:
    """Whether a sequence's result is the same beside a sequence at the model's last positions."""
    row = SAMPLES[0].prompt_ids
    last = int(min(max(positions(network.model.config), len(row)), network.rope_switch))
    near, far = [*range(len(row))], [*range(last - len(row), last)]
    beside_near, beside_far = (network.backbone([row, row], [near, p])[0] for p in (near, far))
    return is_close(beside_far, beside_near)


def works(test: Callable[[], bool]) -> bool:
    """A model's code may fail in any way on a path that it was not written for."""
    try:
        return test()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False


def unsupported(model: Any, why: str) -> UserError:
    return UserError(f"--model: {model.config.model_type} is not supported, because {why}")


@contextmanager
def refusing(model: Any, problem: str) -> Iterator[None]:
    try:
        yield
    except (UserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise unsupported(model, f"{problem} ({summary(error)})") from error


@torch.no_grad()
def choose_paths(network: Network, dtype: torch.dtype, prefix_tree: bool) -> None:
    """Turn on each fast path that computes the model. Refuse it if the plain path does not."""
    model, text = network.model, network.language_model

    def trains() -> bool:
        return is_close(network(SAMPLES).logits(), expected)

    def samples(*batches: list[Sample]) -> bool:
        return is_close(torch.cat([decoded_logits(network, batch) for batch in batches]), expected)

    def tree_agrees() -> bool:
        text.set_attn_implementation(INSPECTED)
        network.backbone([SAMPLES[0].prompt_ids], [[*range(len(SAMPLES[0].prompt_ids))]])
        text.set_attn_implementation(ATTENTION)
        network.prefix_tree = True
        return trains() and samples(SAMPLES)

    with refusing(model, "it fails on a few tokens"):
        expected = own_logits(model, network.device)
        if not trains():
            raise unsupported(model, "we cannot compute its output layer, or it is not causal")
        if not ignores_far_neighbours(network):
            raise unsupported(model, "its result depends on the longest sequence in the batch")
        stock = text.config._attn_implementation
        network.recurrent = adapt_mixers(text)
        may_merge = text._supports_attention_backend or network.recurrent
        # The tree computes sequences of all lengths in one pass, and so with the same RoPE.
        may_merge &= network.rope_switch == torch.inf
        if prefix_tree and may_merge and not works(tree_agrees):
            text.set_attn_implementation(stock)
            network.prefix_tree = False
        if not network.prefix_tree and not works(lambda: samples(SAMPLES)):
            network.longest_batched = 0
            if not samples(SAMPLES[:1], SAMPLES[1:]):
                raise unsupported(model, "decoding from its cache gives another result")
    network.dtype = dtype
    if dtype != torch.float32:
        with refusing(model, "it needs --dtype float32"):
            network(SAMPLES)
    if network.prefix_tree and has_flash(network.device, dtype):
        ordinary = ordinary_samples(model)
        masked = network(ordinary).logits()
        network.flash = True
        # The kernel refuses older GPUs, and some sizes of head.
        network.flash = works(lambda: median_error(network(ordinary).logits(), masked) <= 0.1)
