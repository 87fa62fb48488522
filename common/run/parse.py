"""The command line. A flag overrides a preset."""

import os
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import tyro

from ..errors import UserError
from ..files import run_source
from ..model import ranks
from ..model.hardware import pick_device, pick_dtype, pick_sampler
from ..redaction import public_settings
from ..settings import RESUMABLE, A, check_numbers
from .help import print_help
from .presets import Presets, merged_env_args, paper_args, preset_defaults
from .resuming import resumed_args, start_of


def on_this_machine(args: A) -> A:
    """Replace each "auto". Under torchrun, also join the other ranks and share one --out."""
    device = pick_device(args.device)
    dtype = pick_dtype(args.dtype, device)
    args = replace(args, device=device, dtype=dtype, out=ranks.gather([args.out])[0])
    return replace(args, sampler=pick_sampler(args))


def parse_args(
    cls: type[A],
    presets: Presets,
    argv: Sequence[str] | None,
    resumable: Collection[str] = (),  # more settings that --resume may change
    code: Collection[str] = (),  # settings besides `env` that name a Python file to run
) -> A:
    words = [*(sys.argv[1:] if argv is None else argv)]
    flags = [word for word in words if word not in ("-h", "--help")]

    def parse(defaults: dict[str, Any]) -> A:
        return tyro.cli(cls, args=flags, default=cls(**defaults))

    run_source.cache_clear()  # Each command runs a user's file afresh, and only once.
    args = parse({"model": ""})
    public_settings(args)  # from now on, secrets in them are removed from messages
    check_numbers(args)
    if args.resume and flags == words:
        return on_this_machine(resumed_args(args, parse, RESUMABLE | {*resumable}, {"env", *code}))
    if args.start_from:
        args = replace(args, model=start_of(args))
    defaults = preset_defaults(args, presets)
    args = replace(parse(defaults), preset=defaults["preset"])
    args = replace(args, env_args=merged_env_args(defaults.get("env_args", ""), args.env_args))
    if args.start_from:
        args = replace(args, model=defaults["model"], warm_start=0)
    if flags != words:
        with suppress(UserError):  # the help needs no device that works
            args = on_this_machine(args)
        print_help(args, paper_args(args, presets))
        raise SystemExit(0)
    script = Path(sys.modules[cls.__module__].__file__ or "run").stem
    new_folder = f"runs/{script}-{datetime.now():%Y%m%d-%H%M%S}-{os.getpid()}"
    return on_this_machine(replace(args, out=args.out or new_folder))
