"""Finding an NVIDIA card that torch cannot use, and saying what to install."""

import os
import subprocess
import sys
from importlib.util import find_spec

import torch

from ..errors import UserError

TORCH = "torch==2.13.0"  # as in requirements.txt, or `make` would replace it again
OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA


def refuse_unused_card(lacks_kernels: bool = False) -> None:
    """torch has no working CUDA. That is an error if the machine has a visible NVIDIA card."""
    if not (card := visible_card()):
        return
    index, name, version = card
    # A driver that does not know this field is too old for every build.
    capability = number("".join(nvidia_smi("compute_cap", f"--id={index}")))
    driver, cuda = number(version), int(number(torch.version.cuda or ""))
    fix = install_advice(driver, capability)
    if not cuda:
        why = "it was built without CUDA"
    elif 0 < driver < OLDEST_DRIVER.get(cuda, 0):
        why = f"it needs driver {OLDEST_DRIVER[cuda]} or later, and this machine has {version}"
    elif lacks_kernels:
        why = f"it has no kernels for compute capability {capability}"
    else:
        why = "CUDA does not start, although the driver is new enough"
        fix = "Restart the machine or its container, and check that no other job holds the card."
    raise UserError(
        f"torch {torch.__version__} cannot use this machine's {name}: {why}. {fix}\n"
        "To go on without the card, add --device cpu."
    )


def install_advice(driver: float, capability: float) -> str:
    if 0 < capability < 5:
        return "No build of torch supports so old a card."
    # The build for CUDA 12.6 covers capabilities 5.0 to 9.0, and that for 13.0 starts at 7.5.
    takes_13 = capability >= 10 or (capability >= 7.5 and driver >= OLDEST_DRIVER[13])
    build, oldest = ("cu130", OLDEST_DRIVER[13]) if takes_13 else ("cu126", OLDEST_DRIVER[12])
    first = f"Update the driver to {oldest} or later, and run" if driver < oldest else "Run"
    # transformers imports these if they are there, and they load only beside their own torch.
    packages = " ".join([TORCH, *filter(find_spec, ["torchvision", "torchaudio"])])
    return (
        f"{first}:\n    {sys.executable} -m pip install --force-reinstall {packages} "
        f"--index-url https://download.pytorch.org/whl/{build}"
    )


def visible_card() -> tuple[str, str, str] | None:
    """The index, name and driver of the first card that CUDA_VISIBLE_DEVICES leaves, if any."""
    wanted = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    if wanted.isdigit() or wanted.startswith(("GPU-", "MIG-")):
        for line in nvidia_smi("index,uuid,driver_version,name"):
            index, uuid, driver, name = line.split(", ", 3)
            if wanted == index or uuid.startswith(wanted) or wanted.startswith("MIG-"):
                return index, name, driver
    return None


def nvidia_smi(fields: str, *options: str) -> list[str]:
    """A line for each card. A cluster's CPU nodes often have the program, and there it fails."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader", *options]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return []
    if "version mismatch" in done.stdout + done.stderr:
        raise UserError(
            "the NVIDIA driver that is loaded does not match its libraries, as happens after an "
            "update. Restart the machine.\nTo go on without the card, add --device cpu."
        )
    lines = done.stdout.splitlines() if done.returncode == 0 else []
    return [line for line in lines if line[:1].isdigit()]  # without warnings and "[N/A]"


def number(version: str) -> float:
    """550.54 for "550.54.15", and 0 for a version that is unknown."""
    return float(".".join(version.split(".")[:2])) if version[:1].isdigit() else 0
