"""How vLLM shares a GPU with the trainer, with a mock for the engine and for the card's memory."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from scripts import rows

import cope
from benchmarks.random_model import SHAPES
from common.errors import UserError
from common.model import Oracle, Policy, load_agent, vllm_sampler
from common.model.vllm_memory import engine_memory
from common.run import RunArgs, parse, parse_args

ON_CPU = RunArgs(device="cpu", dtype="float32", sampler="vllm", max_context=1100)


@pytest.fixture
def engine(monkeypatch):
    engine = MagicMock(awake=True)
    engine.sleep.side_effect = lambda level: setattr(engine, "awake", False)
    engine.wake_up.side_effect = lambda: setattr(engine, "awake", True)
    vllm = SimpleNamespace(LLM=lambda *_, **__: engine)
    monkeypatch.setattr(vllm_sampler, "import_vllm", lambda: vllm)
    monkeypatch.setattr("common.model.hardware.why_not_vllm", lambda *_: None)
    return engine


@pytest.mark.parametrize(
    "work",
    [
        lambda agent: agent.policy(rows(2)),
        lambda agent: agent.reference(rows(2)),
        lambda agent: agent.policy.reference(),
        lambda agent: Policy(agent.policy.model.name_or_path),
    ],
    ids=["a pass", "a pass of the reference", "a copy", "a second model"],
)
def test_the_engine_sleeps_before_anything_else_takes_memory(engine, model_folder, work):
    agent = load_agent(model_folder("llama"), ON_CPU, MagicMock(), reference=True)
    agent.sampler.sync(agent.policy)
    assert engine.awake
    work(agent)
    assert not engine.awake


@pytest.mark.parametrize("sampler", ["torch", "vllm"])
def test_a_local_oracle_stays_loaded_unless_vllm_needs_its_memory(
    model_folder, monkeypatch, sampler
):
    monkeypatch.setattr("common.model.oracle.MAX_ANSWER_TOKENS", 2)
    oracle = Oracle(model_folder("llama"), "", replace(ON_CPU, sampler=sampler), "--oracle")
    oracle.ask(["ready?"])
    assert ("local" in vars(oracle)) == (sampler == "torch")


def use_card(monkeypatch, total, allocated=0):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (total - allocated, total))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: allocated)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_engine_leaves_room_for_adam_and_for_a_reference_that_is_made_later(
    model_folder, monkeypatch, lora_rank
):
    policy = Policy(model_folder("llama"), dtype="bfloat16", lora_rank=lora_rank)
    held = {*policy.model.parameters()}
    later = [*{*policy.reference().model.parameters()} - held, *2 * [*policy.weights().values()]]
    now, to_come = (sum(weight.nbytes for weight in weights) for weights in (held, later))
    use_card(monkeypatch, 2 * (now + to_come), allocated=now)
    args = RunArgs(dtype="bfloat16", lora_rank=lora_rank)
    assert engine_memory(model_folder("llama"), args).given == pytest.approx(0.8 * (now + to_come))


@pytest.mark.parametrize(
    ("gb", "dtype", "fits"), [(15.3, "float32", False), (23.3, "bfloat16", True)]
)
def test_auto_samples_with_torch_where_the_engine_would_not_fit(
    engine, tmp_path, monkeypatch, capsys, gb, dtype, fits
):
    SHAPES[cope.PRESETS["gpu"]["model"]].save_pretrained(tmp_path)
    use_card(monkeypatch, gb * 1e9)
    monkeypatch.setattr(parse, "pick_device", lambda device: device)
    flags = ["--device", "cuda", "--dtype", dtype, "--model", str(tmp_path)]
    assert parse_args(cope.Args, cope.PRESETS, flags).sampler == ("vllm" if fits else "torch")
    assert ("Sampling with torch, because vLLM needs" in capsys.readouterr().out) != fits
    if not fits:
        with pytest.raises(UserError, match="--sampler vllm: vLLM needs"):
            parse_args(cope.Args, cope.PRESETS, [*flags, "--sampler", "vllm"])
