"""What only a GPU runs: FlashAttention and CUDA graphs. A CPU puts a plain kernel in its place."""

import random
from itertools import pairwise

import pytest
import torch
from helpers import VOCABULARY, largest_gap, nudge, plain_model, random_samples, relative_error
from torch._dynamo.testing import CompileCounterWithBackend

import common.model.policy
from common.model import Policy, flash, flash_cache, memory, probe
from common.model.torch_sampler import TorchSampler
from common.model.tree import merge, tree_attention

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STOPS = frozenset(range(0, VOCABULARY, 6))  # so that replies end at many different lengths
ROUNDING = 0.1  # of a log-prob in bfloat16


def plain_flash(query, key, value, starts, longest, scale, used=None):
    """One sequence at a time, insisting on all that the kernel takes on trust."""
    assert {x.dtype for x in (query, key, value)} == {torch.bfloat16}
    assert {x.dtype for x in (*starts, used) if x is not None} == {torch.int32}
    assert starts[0][-1] == len(query) and starts[1][-1] <= len(key)
    assert used is None or len(used) == len(starts[0]) - 1
    parts, spans = [], zip(*(pairwise(x.tolist()) for x in starts), strict=True)
    for i, ((first, last), (start, stop)) in enumerate(spans):
        n, m = last - first, stop - start if used is None else int(used[i])
        assert n <= longest[0] and n <= m <= min(longest[1], stop - start)
        assert n == 1 or longest[0] > 1
        k, v = (
            x[start : start + m].float().repeat_interleave(query.size(1) // x.size(1), 1)
            for x in (key, value)
        )
        scores = torch.einsum("nhd,mhd->hnm", query[first:last].float(), k) * scale
        hidden = torch.ones(n, m, dtype=torch.bool, device=query.device).triu(m - n + 1)
        weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        parts.append(torch.einsum("hnm,mhd->nhd", weights, v))
    return torch.cat(parts).bfloat16()


@pytest.fixture
def gpu(device, monkeypatch):
    """A GPU, or a CPU that takes a GPU's path."""
    if device == "cpu":
        monkeypatch.setattr(probe, "has_flash", lambda _, dtype: dtype == torch.bfloat16)
        monkeypatch.setattr(flash, "flash", plain_flash)
        monkeypatch.setattr(flash_cache, "flash", plain_flash)
        monkeypatch.setattr(flash_cache, "recorded", lambda step: step)
    return device


@needs_gpu
@pytest.mark.parametrize("counts", [[1, 1, 1], [200, 0, 1], [1, 0, 1]])
@pytest.mark.parametrize("kv_heads", [2, 6])
def test_the_plain_kernel_is_the_real_one(counts, kv_heads):
    torch.manual_seed(0)
    query = torch.randn(sum(counts), 6, 64).cuda().bfloat16()
    key, value = torch.randn(2, 3 * 2048, kv_heads, 64).cuda().bfloat16()
    starts = flash.offsets(counts, query.device), flash.offsets([2048] * 3, query.device)
    used = torch.tensor([1500, 9, 1], dtype=torch.int32).cuda()
    longest = max(counts) + (0 in counts), 2048
    real, plain = (
        kernel(query, key, value, starts, longest, 0.2, used).float()
        for kernel in (flash.flash, plain_flash)
    )
    assert relative_error(real, plain) < 0.01


@pytest.mark.parametrize("seed", range(4))
def test_attention_by_branches_and_its_gradient_are_those_by_blocks(gpu, seed):
    samples = random_samples(seed, count=40, longest=[70, 70, 5, 1][seed])
    tree = merge([sample.prompt_ids + sample.ids[:-1] for sample in samples])
    torch.manual_seed(seed)
    *inputs, weights = (torch.randn(1, heads, len(tree.tokens), 16) for heads in (6, 2, 2, 6))
    results = []
    for attend, device in [
        (flash.branch_attention(tree, torch.device(gpu)), gpu),
        (tree_attention(tree, torch.device("cpu"), torch.float32), "cpu"),
    ]:
        out = attend(0, *(x.requires_grad_().to(device) for x in inputs), 0.4).float().cpu()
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


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@pytest.mark.parametrize(("growth", "pass_tokens"), [(1, 2048), (1024, 2048), (8, 5)])
def test_sampled_logprobs_match_plain_forwards(
    gpu, model_folder, monkeypatch, name, growth, pass_tokens
):
    monkeypatch.setattr(memory, "PREFILL_TOKENS", pass_tokens)
    monkeypatch.setattr(flash_cache, "GROWTH", growth)
    policy = Policy(model_folder(name), device=gpu, dtype="bfloat16")
    sampler, model = TorchSampler(policy, STOPS), plain_model(model_folder(name))
    assert isinstance(sampler.cache, flash_cache.FlashCache)
    assert play(sampler, model, seed=0) < ROUNDING
    nudge(policy.weights().values(), 0.1)
    nudge(model.parameters(), 0.1)
    assert play(sampler, model, seed=1) > 5 * ROUNDING
    sampler.sync(policy)
    assert play(sampler, model, seed=1) < ROUNDING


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
def test_decoding_is_replayed_across_turns_unless_the_model_waits_for_the_gpu(model_folder, waits):
    policy, passes = Policy(model_folder("llama"), device="cuda", dtype="bfloat16"), []
    sampler, prompts = TorchSampler(policy, frozenset()), [[3, 4], [5]]
    sampler.network.model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, out: passes.append(waits and out.sum().item())
    )
    for _ in range(2):
        replies = sampler.sample(prompts, seeds=[0, 1], temperature=1, max_tokens=10)
        assert largest_gap(plain_model(model_folder("llama")), prompts, replies) < ROUNDING
        prompts = [prompt + reply.ids for prompt, reply in zip(prompts, replies, strict=True)]
    assert len(passes) == (20 if waits else 4)  # two prefills, a rehearsal and the recording
