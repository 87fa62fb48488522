"""Write a model for plain transformers, and check it, with one file's weights in memory at most."""

import copy
import json
import logging
import re
import tempfile
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device  # type: ignore[import-untyped]
from safetensors import safe_open
from torch import Tensor
from transformers import GenerationConfig

from ..errors import UserError
from .layers import layers
from .loading import from_pretrained, read_config
from .probe import median_error, ordinary_samples, own_logits

FILE_BYTES = 10**9
LAYER = re.compile(r".*?\.\d+\.|.*")  # a weight's name up to its layer's number, if it has one
WEIGHTS = "model.safetensors"
Weights = Iterable[tuple[str, Tensor]]


def checksum(weight: Tensor) -> int:
    return zlib.crc32(weight.detach().float().contiguous().numpy().data)


def files(weights: Weights) -> Iterator[dict[str, Tensor]]:
    """Never split a layer, because a checkpoint may store several of its weights as one."""
    file: dict[str, Tensor] = {}
    for _, layer in groupby(weights, lambda named: LAYER.findall(named[0])[0]):
        if sum(weight.nbytes for weight in file.values()) > FILE_BYTES:
            yield file
            file.clear()
        file.update((name, weight.cpu().contiguous()) for name, weight in layer)
    yield file


def write(skeleton: Any, weights: Weights, folder: Path) -> dict[str, int]:
    """Write `skeleton`'s config with these weights, and return their checksums."""
    checksums: dict[str, int] = {}
    parts: list[Path] = []
    # transformers loads sampling defaults that contradict each other, but refuses to save them.
    bare = copy.copy(skeleton)
    bare.generation_config = GenerationConfig()
    for file in files(weights):
        checksums |= {name: checksum(weight) for name, weight in file.items()}
        bare.save_pretrained(folder, state_dict=dict(file), max_shard_size=2**62)
        parts.append((folder / WEIGHTS).rename(folder / f"{len(parts)}.part"))
    skeleton.generation_config.to_json_file(folder / "generation_config.json")
    if len(parts) == 1:
        parts[0].rename(folder / WEIGHTS)
        return checksums
    places: dict[str, str] = {}
    size = sum(part.stat().st_size for part in parts)
    for number, part in enumerate(parts, 1):
        path = part.rename(folder / f"model-{number:05}-of-{len(parts):05}.safetensors")
        with safe_open(path, "pt") as stored:
            places |= dict.fromkeys(stored.keys(), path.name)
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(index, indent=2))
    return checksums


def placement(skeleton: Any) -> dict[str, str]:
    """Return a device map that leaves each layer on disk until it runs."""
    own = set(layers(skeleton))
    on_disk = {f"{name}." for name, module in skeleton.named_modules() if module in own}
    names = [*skeleton.state_dict(), *dict(skeleton.named_buffers())]
    others = {name for name in names if LAYER.findall(name)[0] not in on_disk}
    places = {name.replace(".base_layer", ""): "cpu" for name in others}
    return places | {name.removesuffix("."): "disk" for name in on_disk}


@torch.no_grad()
def reloaded_logits(folder: Path, places: dict[str, str], checksums: dict[str, int]) -> Tensor:
    """Load `folder` as a user would, and fail unless it has the weights that were written."""
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # It reports offloading.
    with tempfile.TemporaryDirectory(dir=folder) as scratch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The following device_map keys")  # those of buffers
        config = read_config(str(folder))
        model = from_pretrained(str(folder), config, device_map=places, offload_folder=scratch)
        for name, expected in checksums.items():
            owner, _, leaf = name.rpartition(".")
            with align_module_device(module := model.get_submodule(owner)):
                if checksum(getattr(module, leaf)) != expected:
                    raise UserError(f"its {name} differs")
        return own_logits(model, torch.device("cpu"), ordinary_samples(model))


def check(
    skeleton: Any, folder: Path, checksums: dict[str, int], logits: Tensor, tolerance: float
) -> None:
    """Fail unless the saved model has these checksums, and the trained model's `logits`."""
    actual = None
    if not (folder / WEIGHTS).exists():
        with suppress(
            RuntimeError, ValueError, UserError
        ):  # A few architectures cannot run from disk.
            actual = reloaded_logits(folder, placement(skeleton), checksums)
    if actual is None:
        actual = reloaded_logits(folder, {"": "cpu"}, checksums)
    error = median_error(actual, logits)
    if logits.isfinite().all() and not error <= tolerance:
        raise UserError(f"its logits differ by {error:.1%}")
