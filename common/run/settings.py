"""The command line. A flag beats a preset, and a resumed run keeps the settings that it had."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

import tyro

from ..envs import LIMITS
from ..errors import UserError
from ..model.loading import origin, pick_device, pick_dtype
from ..model.sampler import pick_sampler
from ..ranks import gather
from ..redaction import MASK, public_settings
from .folder import saved_settings
from .resuming import refuse_stored_code, resumed_env_args

A = TypeVar("A")
Count = Annotated[int, "positive"]  # a plain int or float may also be 0, but never negative
Positive = Annotated[float, "positive"]
Fraction = Annotated[float, "at most 1"]

# What `--resume` may change: how the run is computed, and not what it is meant to learn.
RESUMABLE = {
    "resume", "out", "updates", "save_every", "device", "compile", "prefix_tree",
    "micro_batch_tokens", "activation_checkpointing", "env_timeout", "track", "sampler",
    "max_logprob_gap",
}  # fmt: skip
# And what lets Agent-Reflex go on, where it has stopped. A finished stage stays as it is.
MENDABLE = {"stages", "batches", "min_tasks", "analyser", "analyser_url"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_numbers(args: Any) -> None:
    hints = get_type_hints(type(args), include_extras=True)
    for name, value in asdict(args).items():
        if type(value) in (int, float):
            positive = hints[name] in (Count, Positive)
            if hints[name] == Fraction and not 0 <= value <= 1:
                raise UserError(f"{flag(name)} must be a number from 0 to 1, got {value}")
            if not math.isfinite(value) or value < 0 or (positive and value == 0):
                rule = "above 0" if positive else "0 or more"
                raise UserError(f"{flag(name)} must be a number {rule}, got {value}")


def parse_args(cls: type[A], presets: dict[str, dict[str, Any]], argv: Sequence[str] | None) -> A:
    """`cls` from the command line, with every "auto" settled.

    Other entries of `presets` are laid over the chosen one, in order, if each word of their name
    is the preset, the environment or a flag that was given: "laptop webshop --data", for example.
    """

    def parse(defaults: dict[str, Any]) -> Any:
        about = (sys.modules[cls.__module__].__doc__ or "").partition("\n")[0]
        return tyro.cli(cls, args=argv, default=cls(**defaults), description=about)

    args = parse({"model": ""})
    public_settings(args)  # from now on, their secrets are struck out of messages
    check_numbers(args)
    if args.resume:
        if args.eval_only:
            raise UserError("--eval-only takes a model, not --resume: give --model RUN/model")
        saved = saved_settings(args.out)
        saved |= {name: tuple(value) for name, value in saved.items() if isinstance(value, list)}
        refuse_stored_code(saved, given=parse({"model": "", "env": ""}))
        args = parse(saved)
        auto = {name: saved[name] for name in ("preset", "dtype") if getattr(args, name) == "auto"}
        env_args = resumed_env_args(args.env_args, saved["env_args"])
        args = replace(args, **auto, env_args=env_args, device=pick_device(args.device))
        was, now = public_settings(replace(args, **saved)), public_settings(args)
        for name in saved:
            if name not in RESUMABLE | MENDABLE and now[name] != was[name]:
                raise UserError(
                    f"--resume keeps a run's settings, and this one has {flag(name)} {was[name]}, "
                    f"not {now[name]}. Leave the flag out, or start a run with a new --out."
                )
            if name != "env_args" and MASK in str(getattr(args, name)):
                raise UserError(f"--resume: {flag(name)} held a secret, so give it again")
        return replace(args, sampler=pick_sampler(args.sampler, args.device, args.temperature))

    device, traits, preset = pick_device(args.device), origin(args.model), args.preset
    if preset == "auto":
        preset = "tiny" if "tiny" in traits else "gpu" if device.startswith("cuda") else "laptop"
    defaults = presets[preset] | LIMITS.get(args.env, {})
    given = {preset, args.env, *(flag(name) for name, value in asdict(args).items() if value)}
    for name, settings in presets.items():
        if name != preset and given.issuperset(name.split()):
            defaults |= settings
    args = parse(defaults | ({"warm_start": 0} if "trained" in traits else {}))
    script = Path(sys.modules[cls.__module__].__file__ or "run").stem
    out = args.out or f"runs/{script}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
    return replace(
        args,
        preset=preset,
        device=device,
        dtype=pick_dtype(args.dtype, device),
        sampler=pick_sampler(args.sampler, device, args.temperature),
        out=gather([out])[0],
    )
