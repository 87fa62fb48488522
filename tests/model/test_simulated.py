"""The GPU's code on a simulated card: `pytest -p simcuda -m slow tests/model/test_simulated.py`."""

import json

import pytest
import torch
from helpers import TOY_ENVS, largest_gap, lines, nudge, plain_model, relative_error, take_gradient
from scripts import ANY_BATCH, one_script, rows
from simcuda import compiler
from simcuda.card import CARDS, card, counts, state

import common.model.policy
from common.model import Policy
from common.model.torch_sampler import TorchSampler
from common.run import Run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU build of torch"),
    pytest.mark.skipif(not state.installed, reason="needs a process of its own, with -p simcuda"),
]
DTYPES = {"T4": "float32", "L4": "bfloat16"}


@pytest.fixture(params=CARDS)
def name(request):
    vars(card).update(CARDS[request.param])
    counts.clear()
    return request.param


def on_card(name):
    return pytest.mark.parametrize("name", [name], indirect=True)


def train(script, out, *more):
    flags = [*script.flags, "--model", "tiny", "--env", f"{TOY_ENVS}:{script.taught}"]
    flags += "--warm-start 2 --warm-batch 4 --dev-tasks 2 --updates 1".split()
    script.module.main([*flags, "--device", "auto", "--dtype", "auto", "--out", str(out), *more])


def test_a_script_trains_and_resumes(script, name, tmp_path):
    lora = ["--lora-rank", "4", "--activation-checkpointing"]
    train(script, tmp_path, *(lora if name == "T4" else []))
    script.module.main(["--resume", "--out", str(tmp_path), "--updates", "2"])
    args = json.loads((tmp_path / "args.json").read_text())["args"]
    assert (args["device"], args["dtype"]) == ("cuda", DTYPES[name])
    updates = lines(tmp_path / "metrics.jsonl")
    assert len(updates) == 2 and any(update["grad_norm"] > 0 for update in updates)
    assert counts["replays"]


@one_script
@on_card("T4")
def test_a_run_fails_if_it_leaves_a_tensor_on_the_cpu(script, name, tmp_path, monkeypatch):
    real = script.module.token_columns

    def columns(*args):
        token = real(*args)
        return token | {"advantage": token["advantage"].cpu()}

    monkeypatch.setattr(script.module, "token_columns", columns)
    with pytest.raises(RuntimeError, match="same device"):
        train(script, tmp_path)


@one_script
@pytest.mark.parametrize(
    ("name", "layers", "tolerance"), [("T4", False, 1e-5), ("L4", True, 0.03)], indirect=["name"]
)
def test_the_triton_kernels_build_and_compute_the_eager_loss(
    script, name, layers, tolerance, model_folder, monkeypatch
):
    compiler.install(monkeypatch)
    monkeypatch.setattr(common.model.policy, "WORTH_COMPILING", 0)
    policy = Policy(model_folder("qwen3"), device="cuda", dtype=DTYPES[name], compile=layers)
    assert (policy.flash, policy.compiled) == (name == "L4", layers)
    reference, losses, gradients = None if layers else policy.reference(), [], []
    nudge(policy.weights().values())
    for stance in ("force_eager", "default"):
        torch.compiler.set_stance(stance)
        losses.append(script.backward(rows(7), policy, reference)["loss"])
        gradients.append(take_gradient(policy.model))
    assert counts["built"] >= (10 if layers else 2)
    assert losses[1] == pytest.approx(losses[0], rel=tolerance)
    assert 0 < relative_error(*gradients) < tolerance


@one_script
@on_card("T4")
def test_without_a_cpp_compiler_a_run_still_compiles_and_only_in_its_first_update(
    script, name, tmp_path, monkeypatch, capsys
):
    compiler.install(monkeypatch)
    built, log = [], Run.log
    monkeypatch.setattr(Run, "log", lambda *args: built.append(counts["built"]) or log(*args))
    with (
        torch._inductor.config.patch("cpp.cxx", [str(tmp_path / "missing")]),
        torch._dynamo.config.patch(specialize_float=False),
    ):
        train(script, tmp_path / "run", "--compile", "--updates", "4", *ANY_BATCH)
    assert "runs eagerly" not in capsys.readouterr().out
    assert built == [built[0]] * 4 and built[0] > 2


@pytest.mark.parametrize("model", ["llama", "mistral", "qwen3.5"])
def test_a_token_is_one_graph_and_a_reply_ends_without_a_sync(name, model, model_folder):
    policy = Policy(model_folder(model), device="cuda", dtype=DTYPES[name])
    assert policy.prefix_tree and policy.flash == (name == "L4")
    sampler, prompts = TorchSampler(policy, frozenset()), [[3, 4 + i] * 4 for i in range(4)]
    replies = sampler.sample(prompts, seeds=range(4), temperature=1, max_tokens=3)
    gap = largest_gap(plain_model(model_folder(model)), prompts, replies)
    assert gap < (0.15 if policy.flash else 1e-4)
    counts.clear()
    sampler.cache.keep([3, 1, 2])
    assert not counts
    sampler.cache.decode([5, 6, 7])
    assert counts["replays"] == 1 and counts["launches"] <= 3  # to send tokens, and to pick rows


@on_card("L4")
def test_a_product_of_bfloat16_can_be_kept_in_float32(name):
    x, total = torch.full((1, 1), 255.0).cuda().bfloat16(), torch.ones(1, 1).cuda()
    torch.addmm(total, x, x, out_dtype=torch.float32, out=total)
    assert total.item() == torch.mm(x, x, out_dtype=torch.float32).item() + 1 == 255**2 + 1
