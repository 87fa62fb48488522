"""Two processes under torchrun against one: over gloo, and over NCCL where there are two GPUs."""

import json
from unittest.mock import patch

import pytest
import torch
from families import make
from helpers import TOY_ENVS, everything, lines, plain_model, relative_error, torchrun
from rank_cases import CASES, PAIRS, compute
from scripts import ANY_BATCH, one_script
from torch.nn.utils import parameters_to_vector

from common.model import ranks, share

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=two_gpus)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def on_two_ranks(device, model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks") / "results.pt"
    folders = json.dumps({case.model: model_folder(case.model) for case in CASES.values()})
    torchrun("tests/model/rank_cases.py", folders, device, out)
    return torch.load(out)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_shares_are_even_and_make_up_the_whole_in_order(monkeypatch, count):
    monkeypatch.setattr(ranks, "count", lambda: count)
    for size in range(20):
        parts = []
        for rank in range(count):
            with patch.object(ranks, "rank", return_value=rank):
                parts.append(share(range(size)))
        assert sum(parts, []) == list(range(size))
        assert max(map(len, parts)) - min(map(len, parts)) <= 1


@pytest.mark.parametrize(("script", "title"), PAIRS, indirect=["script"])
def test_two_ranks_give_one_ranks_gradient_and_step(
    script, device, on_two_ranks, model_folder, title
):
    case, two = CASES[title], on_two_ranks[script.module.__name__, title]
    one = compute(script, case, model_folder(case.model), device)
    tolerance = 0.05 if title == "bfloat16" else 1e-4
    for name in ("gradient", "merged", "sampler"):
        assert relative_error(two[name], one[name]) < tolerance
    assert two["norm"] == pytest.approx(one["norm"], rel=tolerance)
    assert two["metrics"] == pytest.approx(one["metrics"], rel=tolerance, abs=tolerance / 10)
    assert two["held"] < 0.8 * one["held"]
    assert any(two["idle"]) == (case.rows != 7)


# Adam steps by the sign of a gradient that is only rounding error, so one rank's weights and two
# ranks' part in proportion to the rate. At the other tests' rate, that can change a sampled token.
GENTLY = ["--lr", "1e-3"]


def assert_same_run(actual, expected):
    a, b = everything(actual), everything(expected)
    assert (a["episodes"], a["eval"]) == (b["episodes"], b["eval"])
    for row, expected_row in zip(a["metrics"], b["metrics"], strict=True):
        assert row == pytest.approx(expected_row, rel=1e-3, abs=1e-4)
    weights = [
        parameters_to_vector(plain_model(out / "model").parameters()).detach()
        for out in (actual, expected)
    ]
    assert relative_error(*weights) < 1e-3


@pytest.mark.parametrize("lora_rank", ["0", pytest.param("4", marks=pytest.mark.slow)])
def test_a_checkpoint_from_two_ranks_resumes_on_one(
    script, device, model_folder, tmp_path, lora_rank
):
    flags = [*script.flags, *GENTLY, "--model", model_folder("llama"), "--device", device]
    flags += ["--lora-rank", lora_rank, "--dev-tasks", "8"]
    done = torchrun(script.module.__file__, *flags, "--out", tmp_path / "two")
    assert done.stdout.count("Before training: ") == 1
    assert len(list((tmp_path / "two").glob("checkpoint/update-2/*.safetensors"))) == 2
    script.module.main(["--resume", "--out", str(tmp_path / "two"), "--updates", "4"])
    script.module.main([*flags, "--out", str(tmp_path / "one"), "--updates", "4"])
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@one_script
def test_a_checkpoint_from_one_rank_resumes_on_two(script, device, model_folder, tmp_path):
    flags = [*script.flags, *GENTLY, "--model", model_folder("qwen2"), "--device", device]
    script.module.main([*flags, "--out", str(tmp_path / "two")])
    torchrun(script.module.__file__, "--resume", "--out", tmp_path / "two", "--updates", "4")
    script.module.main([*flags, "--out", str(tmp_path / "one"), "--updates", "4"])
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@one_script
def test_two_ranks_warm_start_a_tiny_model_and_share_a_single_episode(script, device, tmp_path):
    flags = [*script.flags, "--env", f"{TOY_ENVS}:Doors", "--model", "tiny", "--device", device]
    flags += "--warm-start 60 --warm-batch 5 --warm-skill 1 --lr 0 --eval-tasks 1".split()
    torchrun(script.module.__file__, *flags, "--out", tmp_path / "two")
    assert lines(tmp_path / "two" / "metrics.jsonl")[0]["success"] > 0.2  # untrained: 0


@pytest.mark.slow
@pytest.mark.long
@one_script
def test_two_ranks_train_a_pretrained_model_with_compiled_layers(script, device, tmp_path):
    flags = [
        *script.flags,
        *ANY_BATCH,
        "--preset",
        "laptop",
        "--compile",
        "--activation-checkpointing",
    ]
    torchrun(script.module.__file__, *flags, "--lr", "1e-5", "--device", device, "--out", tmp_path)
    first, second = lines(tmp_path / "metrics.jsonl")
    assert first["grad_norm"] > 0 and first["logprob_gap"] < 1e-3 and second["logprob_gap"] < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "longrope"])
@one_script
def test_two_ranks_train_and_save_other_families_as_one_does(script, device, tmp_path, name):
    flags = [*script.flags, *GENTLY, "--model", make(name, tmp_path / "start"), "--device", device]
    torchrun(script.module.__file__, *flags, "--out", tmp_path / "two")
    script.module.main([*flags, "--out", str(tmp_path / "one")])
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@one_script
def test_an_error_on_one_rank_is_shown_and_ends_both(script, model_folder, tmp_path):
    flags = [*script.flags, "--model", model_folder("llama"), "--env", f"{TOY_ENVS}:DownOnOneRank"]
    done = torchrun(script.module.__file__, *flags, "--out", tmp_path / "a", succeeds=False)
    assert "failed to start: AssertionError: no server" in done.stderr


@pytest.mark.parametrize(
    ("device_flag", "message"),
    [("cuda:1", "give cpu, or cuda"), ("cuda", "needs one GPU per rank")],
)
def test_ranks_without_a_gpu_each_are_refused(script, monkeypatch, capsys, device_flag, message):
    monkeypatch.setenv("WORLD_SIZE", "99")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "99")
    with pytest.raises(SystemExit, match="2"):
        script.module.main(["--device", device_flag])
    assert message in capsys.readouterr().err
