"""What only a GPU runs: FlashAttention and CUDA graphs. A CPU puts a plain kernel in its place."""

import random

import pytest
import torch
from families import make, plain
from helpers import VOCABULARY, largest_gap, nudge, plain_model, random_samples, relative_error
from simcuda.cuda_only import plain_flash
from torch._dynamo.testing import CompileCounterWithBackend

import common.model.policy
from common.model import Policy, fixed_cache, flash, memory, probe, torch_sampler
from common.model.masked import Scoring
from common.model.torch_sampler import TorchSampler
from common.model.tree import merge, tree_attention

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STOPS = frozenset(range(0, VOCABULARY, 6))  # so that replies end at many different lengths
ROUNDING = 0.15  # of a log-prob in bfloat16


@pytest.fixture
def gpu(device, monkeypatch):
    """A GPU, or a CPU that takes a GPU's path."""
    if device == "cpu":
        monkeypatch.setattr(probe, "has_flash", lambda _, dtype: dtype == torch.bfloat16)
        monkeypatch.setattr(flash, "flash", plain_flash)
        monkeypatch.setattr(fixed_cache, "flash", plain_flash)
        monkeypatch.setattr(torch_sampler, "PrefixCache", fixed_cache.FixedCache)
    return device


@needs_gpu
@pytest.mark.parametrize("counts", [[1, 1, 1], [200, 0, 1], [1, 0, 1]])
@pytest.mark.parametrize("kv_heads", [2, 6])
@pytest.mark.parametrize("window", [None, 5])
def test_the_plain_kernel_is_the_real_one(counts, kv_heads, window):
    torch.manual_seed(0)
    query = torch.randn(sum(counts), 6, 64).cuda().bfloat16()
    key, value = torch.randn(2, 3 * 2048, kv_heads, 64).cuda().bfloat16()
    starts = flash.offsets(counts, query.device), flash.offsets([2048] * 3, query.device)
    used = torch.tensor([1500, 9, 1], dtype=torch.int32).cuda()
    longest = max(counts) + (0 in counts), 2048
    real, expected = (
        kernel(query, key, value, starts, longest, Scoring(0.2, window), used).float()
        for kernel in (flash.flash, plain_flash)
    )
    assert relative_error(real, expected) < 0.01


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("window", [None, 4])
def test_attention_by_branches_and_its_gradient_are_those_by_blocks(gpu, seed, window):
    samples = random_samples(seed, count=40, longest=[70, 70, 5, 1][seed])
    tree = merge([sample.prompt_ids + sample.ids[:-1] for sample in samples])
    torch.manual_seed(seed)
    *inputs, weights = (torch.randn(1, heads, len(tree.tokens), 16) for heads in (6, 2, 2, 6))
    results = []
    for attend, device in [
        (flash.branch_attention(tree, torch.device(gpu)), gpu),
        (tree_attention(tree, torch.device("cpu"), torch.float32), "cpu"),
    ]:
        own = (x.requires_grad_().to(device) for x in inputs)
        out = attend(0, *own, Scoring(0.4, window)).float().cpu()
        results.append([out.detach(), *torch.autograd.grad((out * weights).sum(), inputs)])
    assert max(map(relative_error, *results)) < 0.015


def play(sampler, model, seed):
    """The largest gap, as prompts grow, repeat and rewind, in batches that grow and shrink."""
    rng, gaps = random.Random(seed), []
    prompts = [sample.prompt_ids for sample in random_samples(seed, longest=9)]
    for count in (10, 10, 16, 1, 5, 0):
        replies = sampler.sample(prompts, seeds=range(len(prompts)), temperature=1, max_tokens=8)
        gaps.append(largest_gap(model, prompts, replies))
        grown = [p + r.ids + [5] * rng.randrange(3) for p, r in zip(prompts, replies, strict=True)]
        prompts = rng.choices(grown + [p[: rng.randint(1, len(p))] for p in grown[:3]], k=count)
    return max(gaps)


@pytest.mark.parametrize("name", ["llama", "qwen3", "mistral", "qwen3.5"])
@pytest.mark.parametrize(("growth", "pass_tokens"), [(1, 2048), (1024, 2048), (8, 5)])
def test_sampled_logprobs_match_plain_forwards(
    gpu, model_folder, monkeypatch, name, growth, pass_tokens
):
    monkeypatch.setattr(memory, "PREFILL_TOKENS", pass_tokens)
    monkeypatch.setattr(fixed_cache.FlashCache, "growth", growth)
    policy = Policy(model_folder(name), device=gpu, dtype="bfloat16")
    sampler, model = TorchSampler(policy, STOPS), plain_model(model_folder(name))
    assert isinstance(sampler.cache, fixed_cache.FlashCache)
    assert play(sampler, model, seed=0) < ROUNDING
    nudge(policy.weights().values(), 0.1)
    nudge(model.parameters(), 0.1)
    assert play(sampler, model, seed=1) > 3 * ROUNDING
    sampler.sync(policy)
    assert play(sampler, model, seed=1) < ROUNDING


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "gpt_oss", "qwen3_5", "lfm2"])
@pytest.mark.parametrize(("growth", "pass_tokens"), [(256, 2048), (8, 5)])
def test_in_float32_the_cache_of_fixed_shape_matches_plain_forwards(
    gpu, tmp_path, monkeypatch, name, growth, pass_tokens
):
    monkeypatch.setattr(memory, "PREFILL_TOKENS", pass_tokens)
    monkeypatch.setattr(fixed_cache.FixedCache, "growth", growth)
    sampler = TorchSampler(Policy(make(name, tmp_path), device=gpu), STOPS)
    assert type(sampler.cache) is fixed_cache.FixedCache
    assert play(sampler, plain(tmp_path), seed=2) < 1e-4


def test_a_kernel_that_refuses_a_model_or_computes_another_is_not_used(
    gpu, model_folder, monkeypatch
):
    def refuse(*_):
        raise RuntimeError("head_size must be a multiple of 8")

    for kernel in (refuse, lambda query, *_: query):
        monkeypatch.setattr(flash, "flash", kernel)
        policy = Policy(model_folder("llama"), device=gpu, dtype="bfloat16")
        assert policy.prefix_tree and not policy.flash


def test_compiled_layers_share_their_graphs_between_scoring_prefill_and_decoding(
    gpu, model_folder, monkeypatch
):
    monkeypatch.setattr(common.model.policy, "WORTH_COMPILING", 0)
    policy = Policy(model_folder("llama"), device=gpu, dtype="bfloat16", compile=True)
    sampler, counter = TorchSampler(policy, frozenset()), CompileCounterWithBackend("eager")
    torch.compiler.reset()
    torch.compiler.set_stance("default", force_backend=counter)
    with torch.no_grad():
        sampler.network(random_samples(0))
    graphs = counter.frame_count
    sampler.sample([[3] * 9, [4] * 5, [5]], seeds=range(3), temperature=1, max_tokens=3)
    assert counter.frame_count == graphs > 0


@needs_gpu
@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3.5"])
def test_decoding_is_replayed_across_turns_unless_the_model_waits_for_the_gpu(
    model_folder, name, dtype, waits
):
    policy, passes = Policy(model_folder(name), device="cuda", dtype=dtype), []
    sampler, prompts = TorchSampler(policy, frozenset()), [[3, 4], [5]]
    sampler.network.model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, out: passes.append(waits and out.sum().item())
    )
    for _ in range(2):
        replies = sampler.sample(prompts, seeds=[0, 1], temperature=1, max_tokens=10)
        assert largest_gap(plain_model(model_folder(name)), prompts, replies) < ROUNDING
        prompts = [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]
    assert len(passes) == (20 if waits else 4)  # two prefills, a rehearsal and the recording


def test_a_model_that_rounds_badly_on_special_tokens_keeps_flash_and_is_saved(
    model_folder, chat, gpu, tmp_path
):
    model = plain_model(model_folder("llama"))
    embeddings, layer = model.model.embed_tokens.weight.data, model.model.layers[0]
    embeddings[:, 0] = 0.1 * (torch.arange(len(embeddings)) < 14)
    layer.self_attn.o_proj.weight.data[0] = 0
    # Three units fire on those tokens alone. They cancel in float32, but not in bfloat16.
    for linear in (layer.mlp.gate_proj, layer.mlp.up_proj):
        linear.weight.data[:3] = 0
        linear.weight.data[:3, 0] = 6
    layer.mlp.down_proj.weight.data[:, :3] = torch.tensor([1 + 2**-9, -1, -(2**-9)]) * 8
    model.save_pretrained(tmp_path / "start")

    policy = Policy(str(tmp_path / "start"), device=gpu, dtype="bfloat16")
    with torch.no_grad():
        exact = probe.own_logits(model, torch.device("cpu"))
        assert probe.median_error(policy(probe.SAMPLES).logits().cpu(), exact) > 0.5
    assert policy.flash
    policy.save(tmp_path / "saved", chat)
