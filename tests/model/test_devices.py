"""The scripts on a GPU, and for want of one on the CPU."""

import pytest
import torch
from helpers import lines, nudge, relative_error, take_gradient
from scripts import rows

from common.model import Policy
from common.model.hardware import pick_dtype
from common.model.masked import Scoring
from common.model.tree import merge, tree_attention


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
