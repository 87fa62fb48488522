"""A real vLLM engine: on a GPU if there is one, or else its CPU build, which .ci/run installs."""

import json
import random
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from helpers import ROOT, VOCABULARY, lines, torchrun
from scripts import ANY_BATCH, SCRIPTS

from common import Sample
from common.model import Policy
from common.model.vllm_sampler import VllmSampler
from common.run import RunArgs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STOPS = frozenset(range(5, VOCABULARY, 16))  # without the config's own end tokens, 0 and 2
# Longer than a block of the prefix cache, which has 128 tokens on a CPU.
PROMPTS = [random.Random(i // 2).choices(range(3, VOCABULARY), k=300) for i in range(8)]
WIDE = {"hidden_size": 128}  # vLLM has no kernel for heads narrower than 32
STARTED = []
MODELS = {"full_tied": ("llama", 0), "full_untied": ("qwen2", 0), "lora": ("llama", 4)}


@pytest.fixture(scope="module", params=MODELS)
def pair(request, model_folder):
    if DEVICE == "cuda" and STARTED:
        pytest.skip(f"a process can have one engine on a GPU: run with -k {request.param}")
    STARTED.append(request.param)
    name, lora_rank = MODELS[request.param]
    policy = Policy(model_folder(name, **WIDE), device=DEVICE, lora_rank=lora_rank)
    sampler = VllmSampler(
        policy, STOPS, RunArgs(max_context=512, dtype="float32", lora_rank=lora_rank)
    )
    yield policy, sampler
    sampler.release()


def sample(sampler, prompts=PROMPTS, temperature=0.7, first_seed=0):
    seeds = range(first_seed, first_seed + len(prompts))
    return sampler.sample(prompts, seeds=seeds, temperature=temperature, max_tokens=12)


@torch.no_grad()
def largest_gap(policy, sampler):
    replies = sample(sampler)
    samples = [Sample(prompt_ids=p, ids=r.ids) for p, r in zip(PROMPTS, replies, strict=True)]
    ids = [i for reply in replies for i in reply.ids]
    logp = (policy(samples).logits() / 0.7).log_softmax(-1)[range(len(ids)), ids].cpu()
    return float((logp - torch.tensor([p for r in replies for p in r.logprobs])).abs().max())


def update(script, policy, sampler):
    """Leaves the prompts in the engine's cache."""
    sampler.sync(policy)
    samples = [
        Sample(prompt_ids=p, ids=r.ids) for p, r in zip(PROMPTS, sample(sampler), strict=True)
    ]
    script.backward(samples, policy, None)
    policy.step(torch.optim.Adam(policy.weights().values(), 0.01), max_norm=1)
    assert sampler.asleep
    sample(sampler)


def test_log_probs_match_the_trainers_after_an_update_and_a_sync(script, pair):
    policy, sampler = pair
    assert largest_gap(policy, sampler) < 1e-3
    update(script, policy, sampler)
    assert largest_gap(policy, sampler) > 0.05  # so the sync below is what closes the gap
    sampler.sync(policy)
    assert largest_gap(policy, sampler) < 1e-3


def test_without_the_cache_reset_they_would_not(script, pair, monkeypatch):
    policy, sampler = pair
    update(script, policy, sampler)
    monkeypatch.setattr(sampler.llm, "reset_prefix_cache", lambda: True)
    sampler.sync(policy)
    assert largest_gap(policy, sampler) > 0.01


@pytest.mark.parametrize("order", [("release", "sync"), ("sync", "release", "release")])
def test_the_engine_wakes_with_the_trained_weights(script, pair, order):
    policy, sampler = pair
    update(script, policy, sampler)
    for call in order:
        sampler.sync(policy) if call == "sync" else sampler.release()
    assert largest_gap(policy, sampler) < 1e-3


def test_a_sync_with_a_reference_samples_from_the_past(pair):
    policy, sampler = pair
    past = policy.reference()
    update(SCRIPTS["roft"], policy, sampler)
    sampler.sync(policy)
    sampler.sync(past)
    assert largest_gap(past, sampler) < 1e-3 < 0.05 < largest_gap(policy, sampler)


def test_replies_follow_their_seeds_and_our_stop_tokens(pair):
    _, sampler = pair
    replies = sample(sampler, [[3, 4]] * 100, temperature=2)
    assert len({tuple(reply.ids) for reply in replies}) > 90
    assert sample(sampler, [[3, 4]], temperature=2, first_seed=5)[0].ids == replies[5].ids
    assert {reply.finish for reply in replies} == {"stop", "length"}
    assert any({0, 2} & set(reply.ids[:-1]) for reply in replies)
    for reply in replies:
        assert not STOPS & set(reply.ids[:-1])
        assert reply.ids[-1] in STOPS if reply.finish == "stop" else len(reply.ids) == 12
    assert len({tuple(reply.ids) for reply in sample(sampler, [[3, 4]] * 4, temperature=0)}) == 1
    assert sample(sampler, []) == []


def test_each_prompt_can_have_its_own_temperature(pair):
    greedy, sampled, mixed = (sample(pair[1], temperature=t) for t in (0, 0.7, [0, 0.7] * 4))
    assert [r.ids for r in mixed] == [(greedy, sampled)[i % 2][i].ids for i in range(8)]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_asleep_the_engine_gives_its_memory_back(pair):
    _, sampler = pair
    sample(sampler)
    free, total = torch.cuda.mem_get_info()
    sampler.release()
    assert torch.cuda.mem_get_info()[0] - free > 0.3 * total


@pytest.mark.parametrize(
    ("script", "ranks", "more"),
    [
        pytest.param(
            "cope",
            1,
            "--preset laptop --env webshop --max-turns 2 --lr 1e-5 --compile",
            marks=pytest.mark.long,
        ),
        ("cope", 2, ""),
        ("cope", 2, "--lora-rank 4 --dtype bfloat16"),
        ("deloop", 2, ""),  # It trains long after it has sampled.
        *(pytest.param(s, 2, "", marks=pytest.mark.long) for s in ("trca", "roft", "agent_reflex")),
    ],
    indirect=["script"],
)
def test_a_script_trains_with_an_engine_on_each_rank(script, model_folder, tmp_path, ranks, more):
    if 0 < torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    out = tmp_path / "run"
    flags = [script.module.__file__, *script.flags]
    if script.module.__name__ in ("cope", "trca"):  # each update needs a group that is not tied
        flags += ANY_BATCH if "--preset" in more else ["--group-size", "8"]
    if "--preset" not in more:  # which brings a pretrained model
        flags += ["--model", model_folder("llama", **WIDE)]
    flags += ["--sampler", "vllm", "--device", DEVICE, "--out", out, *more.split()]
    if ranks == 1:
        subprocess.run([sys.executable, *flags], cwd=ROOT, check=True)
    else:
        assert "Traceback" not in torchrun(*flags).stderr
    first, second = lines(out / "metrics.jsonl")
    assert first["grad_norm"] > 0
    assert max(first["logprob_gap"], second["logprob_gap"]) < (0.05 if "bfloat16" in more else 1e-3)
    settings = json.loads((out / "args.json").read_text())
    assert (settings["args"]["sampler"], settings["hardware"]["ranks"]) == ("vllm", ranks)
