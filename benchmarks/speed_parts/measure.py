"""Contenders take turns, so that a machine whose speed drifts treats them alike."""

import ctypes
import gc
import math
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

Figures = dict[str, float]
Work = Callable[[], Figures | None]  # what is timed; it may report figures of its own
Contender = Callable[[], Work]  # what sets it up, untimed


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def process_gb(field: str) -> float:
    found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[0]) * 1024 / 1e9


def reset_peak(device: str) -> float:
    """Returns the GB in use now. A CPU's memory is measured on Linux only."""
    gc.collect()
    if device.startswith("cuda"):
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated() / 1e9
    if sys.platform != "linux":
        return math.nan
    ctypes.CDLL(None).malloc_trim(0)  # or one contender would reuse what another has freed
    Path("/proc/self/clear_refs").write_text("5")
    return process_gb("VmRSS")


def peak(device: str) -> float:
    if device.startswith("cuda"):
        return torch.cuda.max_memory_allocated() / 1e9
    return process_gb("VmHWM") if sys.platform == "linux" else math.nan


def measure(contender: Contender, device: str) -> Figures:
    """`peak_gb` includes what the set-up holds, such as weights. `extra_gb` is the work's own."""
    empty = reset_peak(device)
    work = contender()
    ready, began = reset_peak(device), clock()
    own = work() or {}
    seconds, most = clock() - began, peak(device)
    return {"seconds": seconds, "peak_gb": most - empty, "extra_gb": most - ready} | own


def alternate(contenders: dict[str, Contender], rounds: int, device: str) -> dict[str, Figures]:
    """Each contender's medians, with its fastest and slowest round."""
    runs: dict[str, list[Figures]] = {name: [] for name in contenders}
    for i in range(rounds):
        for name, contender in contenders.items():
            runs[name].append(measure(contender, device))
            print(f"round {i + 1}, {name}: {runs[name][-1]['seconds']:.3g} s", flush=True)
    return {
        name: {key: median(run[key] for run in own) for key in own[0]}
        | {"fastest": min(r["seconds"] for r in own), "slowest": max(r["seconds"] for r in own)}
        for name, own in runs.items()
    }
