"""Our speed and memory, as ratios within one run. docs/performance.md has the method and figures.

pip install trl==1.20.0 liger-kernel==0.8.7
python benchmarks/speed.py --json speed.json
"""

import json
import math
import os
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
sys.path.insert(0, str(Path(__file__).parent.parent))

import common  # noqa: F401  Before torch, as in the scripts.

# isort: split
import torch
import transformers
import tyro
from rich.console import Console
from rich.table import Table

import cope
import deloop
import roft
from benchmarks.speed_parts import loss, mining, phases
from benchmarks.speed_parts.families import families
from benchmarks.speed_parts.measure import Contender, Figures, alternate, measure
from benchmarks.speed_parts.our_step import Groups, count_work, matmul_floor, our_step
from benchmarks.speed_parts.scaling import scaling
from benchmarks.speed_parts.sharing import sharing
from common import UserError, plain_errors
from common.model.hardware import pick_device, pick_dtype
from common.model.loading import use_compiler
from common.model.memory import keep_freed_memory
from common.run.provenance import provenance

Part = Literal["loss", "scaling", "families", "step", "dpo", "sft", "sharing", "phases", "mining"]
Results = tuple[dict[str, Figures], Figures]  # each contender's figures, and the ratios


def step_part(args: cope.Args, rounds: int, trl_options: dict[str, Any]) -> Results:
    from benchmarks.speed_parts.trl_step import trl_step  # imports TRL

    played: Groups = []
    our_step(args, played)()  # compiles, and plays the episodes that TRL is then held to
    work, trl = count_work(played), partial(trl_step, args, played, **trl_options)
    contenders: dict[str, Contender] = {
        "ours": partial(our_step, args, []),
        "trl": partial(trl, carry_cache=False),
        "ours_with_forecast": partial(our_step, replace(args, aux="forecast"), []),
        "trl_with_kv_cache": partial(trl, carry_cache=True),
        "floor": partial(matmul_floor, args, work),
    }
    figures = alternate(contenders, rounds, args.device)
    figures["ours"] |= work
    for name in ("trl", "trl_with_kv_cache"):
        norms = figures[name]["grad_norm"], figures["ours"]["grad_norm"]
        if not math.isclose(*norms, rel_tol=0.002 if args.dtype == "float32" else 0.1):
            raise UserError(f"{name} did other work than we did: the gradient norms are {norms}")
    seconds = {name: own["seconds"] for name, own in figures.items()}
    return figures, {
        "grpo_step": seconds["trl"] / seconds["ours"],
        "grpo_step_kv_cache": seconds["trl_with_kv_cache"] / seconds["ours"],
        "grpo_step_at_floor": seconds["trl"] / seconds["floor"],
        "grpo_memory": figures["trl"]["peak_gb"] / figures["ours"]["peak_gb"],
        "forecast_step": seconds["ours_with_forecast"] / seconds["ours"],
    }


def require_same(name: str, ours: Figures, trl: Figures, dtype: str) -> None:
    for key in ("loss", "grad_norm"):
        print(f"{name} {key}: ours {ours[key]:.6f}, TRL's {trl[key]:.6f}")
        if not math.isclose(ours[key], trl[key], rel_tol=0.001 if dtype == "float32" else 0.1):
            raise UserError(f"TRL did other work than we did: {key} is {ours[key], trl[key]}")


def dpo_part(grpo: cope.Args, rounds: int, trl_options: dict[str, Any]) -> Results:
    from benchmarks.speed_parts import dpo_step  # imports TRL

    names = ("model", "device", "dtype", "micro_batch_tokens")
    args = deloop.Args(**{name: getattr(grpo, name) for name in names})
    dpo_step.our_step(args)()  # compiles
    ours, trl = dpo_step.our_step, partial(dpo_step.trl_step, **trl_options)
    figures = alternate(
        {"ours": partial(ours, args), "trl": partial(trl, args)}, rounds, args.device
    )
    ipo = replace(args, loss="ipo")  # only to compare the losses
    figures["ours_ipo"] = measure(partial(ours, ipo), args.device)
    figures["trl_ipo"] = measure(partial(trl, ipo), args.device)
    require_same("dpo", figures["ours"], figures["trl"], args.dtype)
    require_same("ipo", figures["ours_ipo"], figures["trl_ipo"], args.dtype)
    return figures, {
        "dpo_step": figures["trl"]["seconds"] / figures["ours"]["seconds"],
        "dpo_memory": figures["trl"]["peak_gb"] / figures["ours"]["peak_gb"],
    }


def sft_part(grpo: cope.Args, rounds: int, trl_options: dict[str, Any]) -> Results:
    from benchmarks.speed_parts import sft_step  # imports TRL

    names = ("model", "device", "dtype", "micro_batch_tokens")
    args = roft.Args(**{name: getattr(grpo, name) for name in names})
    sft_step.our_step(args)()  # compiles
    ours, trl = partial(sft_step.our_step, args), partial(sft_step.trl_step, args, **trl_options)
    figures = alternate({"ours": ours, "trl": trl}, rounds, args.device)
    require_same("sft", figures["ours"], figures["trl"], args.dtype)
    return figures, {
        "sft_step": figures["trl"]["seconds"] / figures["ours"]["seconds"],
        "sft_memory": figures["trl"]["peak_gb"] / figures["ours"]["peak_gb"],
    }


def mining_part(args: cope.Args, rounds: int) -> Results:
    """One round, as it takes minutes. The time of a single run is that of starting Python."""
    figures, ratios = {"1_runs": (start := mining.mine(1))}, {}
    for title, name in (("mining", "log.jsonl"), ("mining_gzip", "log.jsonl.gz")):
        small, large = (mining.mine(runs, name) for runs in (10_000, 100_000))
        figures |= {f"{title}_10000_runs": small, f"{title}_100000_runs": large}
        growth = (large["seconds"] - start["seconds"]) / (small["seconds"] - start["seconds"])
        ratios[f"{title}_x10_time"] = growth / 10
        ratios[f"{title}_x10_memory"] = large["peak_gb"] / small["peak_gb"] / 10
    return figures, ratios


def loss_part(args: cope.Args, rounds: int) -> Results:
    contenders = loss.contenders(args)
    for contender in contenders.values():
        contender()()  # compiles, or on a GPU picks its kernels
    figures = alternate(contenders, rounds, args.device)
    fused, eager = figures["fused"], figures["eager"]
    for name in figures.keys() - {"matmuls"}:
        if not math.isclose(figures[name]["loss"], eager["loss"], rel_tol=1e-3):
            raise UserError(
                f"{name}'s loss is {figures[name]['loss']}, and eager's {eager['loss']}"
            )
    ratios = {
        "loss": figures["matmuls"]["seconds"] / fused["seconds"],
        "loss_eager": eager["seconds"] / fused["seconds"],
        "loss_memory": fused["extra_gb"] / eager["extra_gb"],
    }
    if "liger" in figures:
        name = "loss_liger" if find_spec("cutlass") else "loss_liger_without_cutlass"
        ratios[name] = figures["liger"]["seconds"] / fused["seconds"]
    return figures, ratios


def scaling_part(args: cope.Args, rounds: int) -> Results:
    figures, ratios = scaling(args, rounds), {}
    for name in ("turns_x10", "group_x10"):  # how much a cost grew, over how much its need did
        growth = {key: value / figures["small"][key] for key, value in figures[name].items()}
        ratios[f"{name}_time"] = growth["seconds"] / growth["flop"]
        ratios[f"{name}_memory"] = growth["extra_gb"] / growth["tokens"]
    return figures, ratios


def families_part(args: cope.Args, rounds: int) -> Results:
    figures, ratios = families(args, rounds), {}
    for own in figures.values():
        own["update_seconds"] = own["seconds"] - own["rollout_seconds"]
    for name in list(figures)[1:]:
        for phase in ("update", "rollout"):
            key = f"{phase}_seconds"
            ratios[f"{name}_{phase}"] = figures[name][key] / figures["full"][key]
    return figures, ratios


def sharing_part(args: cope.Args, rounds: int) -> Results:
    figures = sharing(args, rounds)
    return figures, {"shared_step": figures["shared"]["seconds"] / figures["alone"]["seconds"]}


def phases_part(args: cope.Args, rounds: int) -> Results:
    """One round, as it takes minutes. A ratio is that of the phase whose time grew most."""
    figures: dict[str, Figures] = {}
    ratios = {}
    for script in phases.SCRIPTS:
        small, large = phases.phases(script, args.device)
        figures |= {script.__name__: small, f"{script.__name__}_x10": large}
        ratios[f"{script.__name__}_x10_time"] = max(large[key] / small[key] for key in small) / 10
    return figures, ratios


def show(figures: dict[str, Figures], ratios: Figures) -> None:
    columns = ["seconds", "fastest", "slowest", "rollout_seconds", "peak_gb", "extra_gb"]
    table = Table("", *(column.removesuffix("_seconds") for column in columns))
    for name, own in figures.items():
        table.add_row(name, *(f"{own[key]:.3g}" if key in own else "" for key in columns))
    Console().print(table)
    print("\n".join(f"{name}: {ratio:.2f}" for name, ratio in ratios.items()))


@plain_errors()
def main(
    json_file: Annotated[Path | None, tyro.conf.arg(name="json")] = None,
    parts: tuple[Part, ...] = get_args(Part),
    rounds: int = 3,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    device: str = "auto",
    dtype: Literal["auto", "float32", "bfloat16"] = "auto",
    micro_batch_tokens: int | None = None,
    trl_micro_batch: Literal[1, 2, 4, 8, 16, 32] | None = None,
    trl_attention: Literal["eager", "sdpa"] | None = None,
) -> None:
    """Our speed and memory against TRL, plain autograd and bare matrix products.

    Args:
        json_file: where to write the ratios and all figures, after each part
        parts: which measurements to make
        rounds: turns that each contender takes
        model: of the step, dpo, sft, scaling and sharing parts; families takes its tokenizer
        device: cuda if there is one, else cpu
        dtype: of both sides: bfloat16 where the hardware has it
        micro_batch_tokens: ours: 1,700 on a CPU, but 1,280 for dpo, and 16,384 on a GPU
        trl_micro_batch: episodes, pairs or targets in TRL's: 1 on a CPU and 32 on a GPU
        trl_attention: in TRL's update: eager for bfloat16 on a CPU, else sdpa
    """
    if rounds < 1:
        raise UserError(f"--rounds must be 1 or more, got {rounds}")
    uses_trl = {"step", "dpo", "sft"} & set(parts)
    if uses_trl and not find_spec("trl"):
        raise UserError("the step, dpo and sft parts need TRL: pip install trl==1.20.0")
    if json_file and not json_file.absolute().parent.is_dir():
        raise UserError(f"--json: there is no folder {json_file.parent}")
    device = pick_device(device)
    on_cpu, settled = device == "cpu", pick_dtype(dtype, device)
    args = cope.Args(
        aux="none",
        reduction="token_mean",  # as in TRL
        grad_ratio_every=0,
        tasks_per_update=4,
        group_size=8,
        minibatches=1,
        kl_coef=0,
        entropy_coef=0,
        max_turns=5,
        max_reply_tokens=16,
        max_context=4096,
        model=model,
        device=device,
        dtype=settled,
        sampler="torch",
        micro_batch_tokens=micro_batch_tokens or (1700 if on_cpu else 16384),
    )
    trl_options = {
        "micro_batch": trl_micro_batch or (1 if on_cpu else 32),
        "attention": trl_attention or ("eager" if on_cpu and settled == "bfloat16" else "sdpa"),
    }
    transformers.logging.disable_progress_bar()
    use_compiler(True, device)
    keep_freed_memory(device)  # as a script does. TRL gets it too
    report: dict[str, Any] = {"ratios": {}, "figures": {}, **provenance()}
    report |= {"model": model, "device": device, "dtype": settled}
    report |= {"rounds": rounds, "micro_batch_tokens": {}}
    if uses_trl:
        report["trl"] = {"version": version("trl"), **trl_options}
    print(f"On {device} in {settled}, with {torch.get_num_threads()} threads")
    run: dict[str, Any] = {
        "step": partial(step_part, trl_options=trl_options),
        "dpo": partial(dpo_part, trl_options=trl_options),
        "sft": partial(sft_part, trl_options=trl_options),
        "mining": mining_part,
        "loss": loss_part,
        "scaling": scaling_part,
        "families": families_part,
        "sharing": sharing_part,
        "phases": phases_part,
    }
    for part in parts:
        torch.compiler.reset()  # each part gets the graphs that a run of its own would
        own = args
        if part == "dpo" and on_cpu and not micro_batch_tokens:
            own = replace(args, micro_batch_tokens=1280)  # two pairs
        figures, ratios = run[part](own, rounds)
        show(figures, ratios)
        report["figures"][part] = figures
        report["micro_batch_tokens"][part] = own.micro_batch_tokens
        report["ratios"] |= ratios
        if json_file:
            json_file.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    tyro.cli(main)
