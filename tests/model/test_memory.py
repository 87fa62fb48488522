"""The memory plan, against the tensors that real code makes at a real model's size.

The meta device has shapes but no data, and takes a GPU's path. A GPU measures the real thing.
"""

import copy
import platform
import re
import subprocess
import sys
import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT
from scripts import SCRIPTS, one_script
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

import common.model.policy
import cope
from benchmarks.random_model import SHAPES
from common import Sample
from common.model import Policy, masked, memory, network, probe, torch_sampler
from common.model.torch_sampler import TorchSampler
from common.run import parse_args

# What is free on each card once CUDA has started, and its dtype. A T4 has no bfloat16.
CARDS = {16: (15.3, "float32"), 24: (23.3, "bfloat16"), 80: (84.0, "bfloat16")}
MEASURED = {}


class Meter(TorchDispatchMode):
    """Adds up the live storages that operations make on a device. Views of `old` are free."""

    def __init__(self, device="meta", old=()):
        super().__init__()
        self.device, self.now, self.peak = device, 0, 0
        self.sizes = {id(tensor.untyped_storage()): 0 for tensor in old}

    def forget(self, key):
        self.now -= self.sizes.pop(key)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return True if args[0].dtype == torch.bool else 1.0
        to_host = func is torch.ops.aten._to_copy.default and str(kwargs.get("device")) == "cpu"
        if to_host and args[0].is_meta:  # as in tolist()
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        result = func(*args, **kwargs or {})
        for x in filter(torch.is_tensor, tree_leaves(result)):
            if x.device.type == self.device and id(s := x.untyped_storage()) not in self.sizes:
                self.sizes[id(s)] = s.nbytes()
                self.now += s.nbytes()
                weakref.finalize(s, self.forget, id(s))
        self.peak = max(self.peak, self.now)
        return result


def efficient_attention(query, key, value, mask=None, scale=None):
    """The kernel that a GPU picks for a mask. The meta device would store all scores."""
    mask = mask.expand(*query.shape[:3], -1)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, mask, torch.is_grad_enabled(), scale=scale)[0]


def draw(logits, uniforms, temperatures):
    cumulative = torch.log_softmax(logits / temperatures[:, None], dim=-1).exp().cumsum(dim=-1)
    return [1] * len(cumulative), [0.0] * len(cumulative)


def random_model(name, device):
    with torch.device(device):
        return AutoModelForCausalLM.from_config(copy.deepcopy(SHAPES[name]))


@pytest.fixture
def on_meta(monkeypatch):
    """Return a function that loads a policy on the meta device."""
    linear, dtypes = F.linear, [torch.float32]

    def autocast(self):  # the meta device has none, so `rounding` does its work
        dtypes[0] = self.dtype
        return nullcontext()

    def rounding(*tensors):
        return linear(*(x if x is None else x.to(dtypes[0]) for x in tensors))

    monkeypatch.setattr(F, "linear", rounding)
    monkeypatch.setattr(common.model.policy, "load_model", random_model)
    monkeypatch.setattr(common.model.policy, "load_config", SHAPES.get)
    monkeypatch.setattr(common.model.policy, "fingerprint", lambda model: "")
    monkeypatch.setattr(probe, "has_flash", lambda _, dtype: dtype == torch.bfloat16)
    monkeypatch.setattr(probe, "median_error", lambda *_: 0.0)  # there are no values to compare
    monkeypatch.setattr(network.Network, "autocast", autocast)
    kernels = SimpleNamespace(scaled_dot_product_attention=efficient_attention)
    monkeypatch.setattr(masked, "F", kernels)
    monkeypatch.setattr(torch_sampler, "draw", draw)
    return lambda args: Policy.from_args(args.model, replace(args, device="meta", compile=False))


@cache
def auto_args(name, card):
    module, (memory_gb, dtype) = SCRIPTS[name].module, CARDS[card]
    with patch("common.run.parse.on_this_machine", lambda args: args):  # which may have no GPU
        args = parse_args(module.Args, module.PRESETS, ["--device", "cuda"])
    return replace(args, memory_gb=memory_gb, dtype=dtype, sampler="torch")


def episodes(tokens, length):
    """Episodes of `length` distinct tokens, with 20 forecasts each. All is trained on."""
    samples = []
    for first in range(tokens // length):
        ids = [first] * (length - 20 * 8)
        samples.append(Sample(prompt_ids=ids[:1], ids=ids[1:]))
        cuts = [len(ids) * turn // 21 for turn in range(1, 21)]
        samples += [Sample(prompt_ids=[*ids[:cut], 999], ids=[999] * 8) for cut in cuts]
    return samples


def rows_at_once(args):
    return getattr(args, "episodes_at_once", 0) or args.tasks_per_update * args.group_size


def train_and_sample(policy, args, passes):
    """All that a run holds at once, through its largest passes."""
    reference, sampler = policy.reference(), TorchSampler(policy, frozenset())
    moments = [torch.zeros_like(weight) for weight in policy.weights().values() for _ in "mv"]
    for weight in policy.weights().values():
        weight.grad = torch.zeros_like(weight)  # from an earlier micro-batch
    for samples in passes:
        targets = [cope.Target(kind="policy", turn=0, weight=1, **vars(s)) for s in samples]
        token = cope.token_columns(targets, 1, policy.device)
        token["ref_logp"] = cope.logprobs(reference(targets), token)
        cope.fused_backward(lambda *x: cope.token_loss(*x, cope.Args()), policy(targets), token)
    policy.zero_grad()
    prompts = [[row % 2] * (args.max_context - 2) for row in range(rows_at_once(args))]
    wave = sampler.waves(prompts, 2)[0]
    sampler.sample([prompts[i] for i in wave], seeds=wave, temperature=1, max_tokens=2)
    del moments


def largest_passes(plan, args):
    """A full micro-batch, the longest episode, and the longest one that is not checkpointed."""
    plain = min(plan.longest(False), args.max_context)
    lengths = {args.max_context, plain} - {0}
    return [episodes(plan.micro_batch_tokens, 1024), *(episodes(n, n) for n in lengths)]


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_the_auto_plan_fits_the_card(script, on_meta, card):
    args = auto_args(script.module.__name__, card)
    key = card, args.model, args.lora_rank, args.max_context, rows_at_once(args)
    if key not in MEASURED:  # several scripts have the same sizes
        with Meter() as meter:
            policy = on_meta(args)
            train_and_sample(policy, args, largest_passes(policy.plan, args))
        MEASURED[key] = policy.plan, meter.peak
    plan, peak = MEASURED[key]
    print(card, plan.describe(0, args.max_context), f"Measured: {peak / 1e9:.1f} GB")
    assert (plan.sizes.block == 0) == (args.dtype == "bfloat16")  # it measured FlashAttention
    assert (args.micro_batch_tokens, args.activation_checkpointing) == (0, None)
    assert not plan.shortfall(0, args.max_context)
    assert 0.5 < peak / (args.memory_gb * 1e9) < memory.USABLE  # and it is not far too timid


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("script", ["cope", "deloop"], indirect=True)
def test_the_auto_plan_fits_a_gpu_that_is_limited_to_the_card(script, monkeypatch, card):
    args, total = auto_args(script.module.__name__, card), torch.cuda.mem_get_info()[1]
    if args.memory_gb * 1e9 > total:
        pytest.skip(f"needs a GPU of {card} GB")
    monkeypatch.setattr(common.model.policy, "load_model", random_model)
    monkeypatch.setattr(common.model.policy, "load_config", SHAPES.get)
    torch.compiler.set_stance("default")
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(args.memory_gb * 1e9 / total)
    try:
        policy = Policy.from_args(args.model, args)
        train_and_sample(policy, args, largest_passes(policy.plan, args))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    print(card, policy.plan.describe(0, args.max_context), torch.cuda.max_memory_allocated() / 1e9)
    assert torch.cuda.max_memory_allocated() < memory.USABLE * args.memory_gb * 1e9


DELTA_HEADS = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}  # of 128, as published


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_5_text", DELTA_HEADS),
        ("lfm2", {"layer_types": ["conv"] * 3 + ["full_attention"]}),
        ("gemma2", {"head_dim": 16}),
    ],
)
def test_the_plan_covers_recurrent_states_and_stored_scores(monkeypatch, kind, options):
    shape = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4}
    shape |= {"vocab_size": 1000, "num_attention_heads": 4, "num_key_value_heads": 2}
    monkeypatch.setitem(SHAPES, kind, AutoConfig.for_model(kind, **shape | options))
    monkeypatch.setattr(common.model.policy, "load_model", random_model)
    policy = Policy(kind)
    sampler, sizes = TorchSampler(policy, frozenset()), policy.plan.sizes
    held = [*policy.model.parameters(), *sampler.network.model.parameters(), sampler.head]
    assert policy.prefix_tree
    with Meter("cpu", held) as meter:
        policy(episodes(1024, 1024)).hidden.sum().backward()
    assert 0.4 < meter.peak / sizes.update(1024, False) < 1
    for rows, length in ((128, 32), (2, 1024)):
        sampler.release()
        with Meter("cpu", held) as meter:
            prompts = [[row % 2] * (length - 2) for row in range(rows)]
            sampler.sample(prompts, seeds=range(rows), temperature=1, max_tokens=2)
        assert 0.15 < meter.peak / sizes.sampling(rows, length) < 1


@pytest.mark.parametrize("prefix_tree", [True, False])
def test_the_sampler_stays_within_its_budget_where_one_batch_would_not(model_folder, prefix_tree):
    policy = Policy(model_folder("llama"), prefix_tree=prefix_tree)
    prompts, peaks = [[3 + row] * (300 + 10 * row) for row in range(40)], []
    for budget in (policy.plan.sizes.sampling(4, 700), 1e12):
        sampler = TorchSampler(policy, frozenset())
        sampler.budget = budget
        with Meter("cpu", [*sampler.network.model.parameters(), sampler.head]) as meter:
            sampler.sample(prompts, seeds=range(40), temperature=1, max_tokens=3)
        peaks.append(meter.peak)
    assert peaks[0] < policy.plan.sizes.sampling(4, 700) < peaks[1]


@pytest.mark.parametrize(
    ("flags", "plan"),
    [
        ("", "16,384 tokens, without activation checkpointing."),
        (
            "--memory-gb 0.5315",
            "1,024 tokens, without activation checkpointing. An episode of over",
        ),
        ("--memory-gb 0.5315 --micro-batch-tokens 9000", "9,000 tokens, with activation"),
        ("--memory-gb 0.5315 --no-activation-checkpointing", "without activation checkpointing."),
        ("--activation-checkpointing", "16,384 tokens, with activation checkpointing."),
    ],
)
@one_script
def test_the_plan_is_printed_and_a_flag_beats_it(run_on, capsys, flags, plan):
    run_on("Coin", f"--preset gpu --lora-rank 0 --eval-only {flags}")
    assert plan in re.search("Memory: .*", capsys.readouterr().out)[0]


def test_only_a_pass_that_would_not_fit_is_checkpointed(model_folder):
    policy, calls = Policy(model_folder("llama"), memory_gb=0.5315), []
    policy.model.base_model.layers[0].input_layernorm.register_forward_hook(
        lambda *_: calls.append(1)
    )
    longest = policy.plan.longest(False)
    for tokens, passes in ((longest, 1), (longest + 256, 2)):
        calls.clear()
        policy([Sample(prompt_ids=[3] * tokens, ids=[4])]).hidden.sum().backward()
        assert len(calls) == passes


@one_script
def test_a_longest_episode_that_may_not_fit_is_a_warning(run_on, capsys):
    run_on("Coin", "--memory-gb 0.502")
    assert "we estimate that only 0 fit" in capsys.readouterr().out


@one_script
def test_a_budget_that_the_weights_exceed_is_refused(run_on, capsys, tmp_path):
    with pytest.raises(SystemExit, match="2"):
        run_on("Coin", "--memory-gb 0.5")
    assert "--memory-gb 0.5 is too little" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def peak_of(code):
    """Run `code` in a new process, and return its peak resident memory in GB."""
    code += "\nprint(open('/proc/self/status').read())"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return int(re.search(r"VmHWM:\s*(\d+)", done.stdout)[1]) * 1024 / 1e9


on_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
# Each block is larger than the hole that the last one left between two small ones.
FRAGMENTS = """
import torch
from common.model.memory import keep_freed_memory
keep_freed_memory("cpu", 1.0)
kept = []
for megabytes in range(40, 70):
    block = torch.ones(megabytes * 10**6, dtype=torch.uint8)
    kept.append(torch.empty(39 * 10**6, dtype=torch.uint8))
    del block
"""


@pytest.mark.slow
@on_glibc
def test_freed_memory_is_kept_only_within_the_budget():
    assert 0.9 < peak_of(FRAGMENTS) < 1.1


@pytest.mark.slow
@on_glibc
def test_saving_and_checking_a_model_needs_the_memory_of_one_file(model_folder, tmp_path):
    config = AutoConfig.from_pretrained(model_folder("llama")).to_dict()
    config |= {"hidden_size": 512, "intermediate_size": 4096, "num_hidden_layers": 24}  # 0.6 GB
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    model.bfloat16().save_pretrained(start := tmp_path / "start")
    code = f"""
from pathlib import Path
from common.model import Policy, load_chat, saving
saving.FILE_BYTES = 5 * 10**7
policy = Policy({str(start)!r}, lora_rank=4)
chat = load_chat({model_folder("llama")!r})
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
"""
    assert peak_of(code + f"policy.save(Path({str(tmp_path / 'saved')!r}), chat)") < (
        peak_of(code) + 0.2
    )


def test_each_flag_in_the_advice_after_running_out_of_memory_works_on_a_resume(
    script, run_on, tmp_path, capsys, monkeypatch
):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(script.module, "fused_backward", run_out)
        run_on("Echo" if script is SCRIPTS["deloop"] else "Coin")
    advice, command = capsys.readouterr().err.split("error: out of memory.")[1].splitlines()
    values = {"--memory-gb": ["8"], "--micro-batch-tokens": ["64"]}
    flags = [word for f in re.findall(r"--[\w-]+", advice) for word in (f, *values.get(f, []))]
    assert "--resume" in command and len(flags) >= 2
    script.module.main(["--resume", "--out", str(tmp_path / "run"), *flags])
    assert (tmp_path / "run" / "model").is_dir()
