"""The scripts on a GPU, and for want of one on the CPU and on a pretend GPU."""

import copy

import pytest
import torch
from helpers import TOY_ENVS, lines, nudge, relative_error, take_gradient
from scripts import rows
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import common.model.policy
from common.model import Policy
from common.model.hardware import pick_dtype
from common.model.loading import load_model
from common.model.masked import Scoring
from common.model.tree import merge, tree_attention

PRETEND = torch.device("cpu", 1)
MAY_MIX = "__getitem__ __setitem__ __set__ copy_ to _has_compatible_shallow_copy_type".split()


def storages(tree):
    tensors = [torch.func.debug_unwrap(x) for x in tree_leaves(tree) if torch.is_tensor(x)]
    return [(x, x.untyped_storage()) for x in tensors if torch._C._has_storage(x) and not x.is_meta]


def moved(storage):
    return getattr(storage, "moved", False)


class PretendGpu(TorchFunctionMode):
    """Marks what is put on PRETEND or computed from it, and refuses to mix that with the rest."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        inputs = storages((args, kwargs))
        there = any(moved(storage) for _, storage in inputs)
        if func == torch.Tensor.device.__get__ and there:
            return PRETEND
        if there and name not in MAY_MIX:
            assert name != "numpy", "numpy() of a tensor on the device"
            strays = [x.shape for x, storage in inputs if x.dim() and not moved(storage)]
            assert not strays, f"{name} mixes devices: {strays}"
        devices = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.device | str)]
        sent = any(str(device) == str(PRETEND) for device in devices)
        result = func(*args, **kwargs)
        if name == "cpu" or (name == "to" and sent != there and devices):
            result, there = result.clone(), False
        if (sent or there) and name != "copy_":
            for _, storage in storages(result):
                storage.moved = True
        return result


@pytest.fixture
def pretend_gpu(monkeypatch):
    def load(name, device):
        model = load_model(name, "cpu")
        for _, storage in storages([*model.parameters(), *model.buffers()]):
            storage.moved = True
        return model

    monkeypatch.setattr(common.model.policy, "load_model", load)
    with PretendGpu():
        yield


def test_the_pretend_gpu_notices_a_tensor_that_was_left_behind(pretend_gpu):
    there = copy.deepcopy(torch.ones(2, device=PRETEND) * 2)
    assert (there + torch.ones(2).to(there.device)).cpu().numpy().tolist() == [3, 3]
    with pytest.raises(AssertionError, match="mixes devices"):
        there + torch.ones(2)


@pytest.mark.parametrize(
    ("name", "more"), [("llama", "--dtype bfloat16"), ("gemma2", "--lora-rank 2"), ("tiny", "")]
)
def test_a_run_keeps_its_tensors_on_its_device(
    script, pretend_gpu, model_folder, tmp_path, name, more
):
    model = name if name == "tiny" else model_folder(name)
    flags = [*script.flags, "--model", model, "--env", f"{TOY_ENVS}:{script.taught}"]
    flags += ["--warm-start", "2"]
    script.module.main([*flags, "--device", str(PRETEND), "--out", str(tmp_path), *more.split()])
    assert lines(tmp_path / "metrics.jsonl")[-1]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("name", "has", "dtype"),
    [
        ("Intel Xeon", "avx512_bf16", "float32"),
        ("Intel Xeon", "amx_bf16", "bfloat16"),
        ("AMD EPYC", "avx512_bf16", "bfloat16"),
        ("AMD EPYC", "avx2", "float32"),
    ],
)
def test_a_cpu_gets_bfloat16_where_that_is_faster(monkeypatch, name, has, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, has: True})
    assert pick_dtype("auto", "cpu") == dtype


def test_attention_as_a_gpu_runs_it_gives_the_right_shapes_at_the_papers_length():
    tree = merge([[0] * 1000 + [i] * 5128 for i in range(1, 4)])  # 16,384 distinct tokens
    attend = tree_attention(tree, torch.device("meta"), torch.bfloat16)
    query, key = (torch.empty(1, heads, 16384, 128, device="meta") for heads in (28, 4))
    out = attend(0, query, key, key, Scoring(1.0))
    assert (out.shape, out.dtype, out.device) == (query.shape, torch.bfloat16, query.device)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.1)])
def test_the_gradient_is_that_of_plain_float32_on_the_cpu(
    script, device, model_folder, name, dtype, tolerance
):
    gradients = []
    for options in ({"device": device, "dtype": dtype}, {"prefix_tree": False}):
        policy = Policy(model_folder(name), **options)
        reference = policy.reference()
        nudge(policy.weights().values())
        script.backward(rows(150), policy, reference)  # more than one block of attention
        gradients.append(take_gradient(policy.model).cpu())
    assert relative_error(*gradients) < tolerance


@pytest.mark.parametrize("more", ["--activation-checkpointing", "--lora-rank 4"])
def test_a_run_in_bfloat16_resumes_on_the_cpu(script, device, model_folder, tmp_path, more):
    flags = [*script.flags, "--model", model_folder("qwen3"), "--dtype", "bfloat16", *more.split()]
    if script.module.__name__ == "roft":  # a random model finishes few, and a gap needs one a batch
        flags += ["--retrospections", "24"]
    script.module.main([*flags, "--device", device, "--out", str(tmp_path)])
    script.module.main(["--resume", "--out", str(tmp_path), "--device", "cpu", "--updates", "3"])
    gaps = [row["logprob_gap"] for row in lines(tmp_path / "metrics.jsonl")]
    assert len(gaps) == 3 and max(gaps) < 0.05
