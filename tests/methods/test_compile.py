"""What torch.compile makes of a script's loss and of a model's layers."""

from pathlib import Path

import pytest
import torch
from helpers import nudge, relative_error, take_gradient
from scripts import one_script, rows
from torch._dynamo.testing import CompileCounterWithBackend

import common.model.policy
from common import Sample
from common.model import Policy
from common.model.torch_sampler import TorchSampler


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def eager_and_compiled(script, policy, stances=("force_eager", "default")):
    """The metrics and the gradient of each."""
    reference, results = policy.reference(), []
    nudge(policy.weights().values())
    for stance in stances:
        torch.compiler.set_stance(stance)
        metrics = script.backward(rows(7), policy, reference)
        results.append((metrics, take_gradient(policy.model)))
    return results


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_the_compiled_loss_is_the_eager_one(script, device, model_folder, name):
    eager, compiled = eager_and_compiled(script, Policy(model_folder(name), device=device))
    assert compiled[0] == pytest.approx(eager[0], rel=1e-4)
    assert 0 < relative_error(compiled[1], eager[1]) < 1e-5


def test_kernels_are_whole_graphs_and_fifty_shapes_recompile_them_at_most_twice(
    script, model_folder, monkeypatch
):
    monkeypatch.setattr("common.model.output.LOSS_TOKENS", 32)  # A last chunk has every length.
    policy, counter = Policy(model_folder("llama")), CompileCounterWithBackend("aot_eager")
    torch.compiler.set_stance("default", force_backend=counter)
    graphs = []
    for length in [20, *range(1, 51)]:
        script.backward([Sample(prompt_ids=[3] * length, ids=[4] * length)], policy, policy)
        graphs.append(counter.frame_count)
    source = Path(script.module.__file__).read_text()
    assert source.count("@torch.compile(fullgraph=True") == source.count("torch.compile(") == 2
    assert 1 <= graphs[0] <= 2
    assert graphs[-1] - graphs[0] <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param(
            {"lora_rank": 4, "dtype": "bfloat16", "activation_checkpointing": True},
            marks=pytest.mark.long,
        ),
    ],
)
@one_script
def test_compiled_layers_are_the_eager_ones_and_serve_all_lengths(
    script, device, model_folder, monkeypatch, options
):
    monkeypatch.setattr(common.model.policy, "WORTH_COMPILING", 0)
    policy = Policy(model_folder("qwen3"), device=device, compile=True, **options)
    assert policy.compiled
    exact = Policy(model_folder("qwen3"), device=device, **options | {"dtype": "float32"})
    exact.model.load_state_dict(policy.model.state_dict())  # LoRA's start is random
    # Each rounds in its own way, so they are compared by their distance from float32.
    [(_, expected)] = eager_and_compiled(script, exact, stances=["force_eager"])
    [(_, eager), (_, compiled)] = eager_and_compiled(script, policy)
    assert relative_error(compiled, expected) < 1e-5 + 1.5 * relative_error(eager, expected)

    reference, sampler = policy.reference(), TorchSampler(policy, frozenset())
    sampler.sample([[3] * 9], seeds=[0], temperature=1, max_tokens=2)
    torch.compiler.set_stance("fail_on_recompile")
    for count in range(3, 12):
        samples = rows(count)
        script.backward(samples, policy, reference)
        prompts = [[count] * 5 + sample.prompt_ids for sample in samples]
        sampler.sample(prompts, seeds=range(count), temperature=1, max_tokens=2)
