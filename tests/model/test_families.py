"""Model families, known and unknown, against transformers' own forward pass."""

import pytest
import torch
from families import FAMILIES, LONG, SHORT, gap, make, plain
from helpers import largest_gap, lines, nudge, plain_logprobs, relative_error, take_gradient
from scripts import SCRIPTS
from transformers import AutoConfig
from transformers.masking_utils import create_sliding_window_causal_mask
from transformers.models.llama import modeling_llama

import cope
from common import Sample, UserError
from common.model import Policy, load_chat, mean_attention, saving
from common.model.policy import check_context
from common.model.torch_sampler import TorchSampler


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    return lambda name: str(root / name) if (root / name).exists() else make(name, root / name)


def sample(policy, prompts, max_tokens=5):
    sampler = TorchSampler(policy, frozenset(range(0, 320, 17)))
    return sampler.sample(prompts, seeds=range(len(prompts)), temperature=1, max_tokens=max_tokens)


def run(folder, out, *flags):
    cope.main(["--model", folder, *SCRIPTS["cope"].flags, *flags, "--out", str(out)])
    return lines(out / "metrics.jsonl")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_trainer_and_the_sampler_compute_the_plain_model(family, name):
    policy, model = Policy(family(name), activation_checkpointing=True), plain(family(name))
    assert policy.prefix_tree == (name not in ("falcon_h1", "llama4", "longrope", "nemotron_h"))
    assert gap(policy, model) < 1e-4
    prompts = [SHORT.prompt_ids, LONG.prompt_ids, LONG.prompt_ids[:40], SHORT.prompt_ids[:9]]
    assert largest_gap(model, prompts, sample(policy, prompts)) < 1e-4
    policy([SHORT, LONG]).logits().log_softmax(-1)[:, 7].sum().backward()
    sum(plain_logprobs(model, s)[0][:, 7].sum() for s in (SHORT, LONG)).backward()
    for weight_name, weight in model.named_parameters():
        assert (weight.grad is not None) == (weight_name in policy.weights())
        weight.requires_grad_(weight.grad is not None)
    assert relative_error(take_gradient(policy.model), take_gradient(model)) < 1e-4


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("rank", "file_bytes"), [(0, 10**9), (4, 1000)])
def test_a_trained_model_is_saved_as_it_is(family, name, rank, file_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "FILE_BYTES", file_bytes)
    policy = Policy(family(name), lora_rank=rank)
    nudge(policy.weights().values(), 0.1)
    policy.save(tmp_path, load_chat(family(name)))
    assert (len([*tmp_path.glob("*.safetensors")]) > 1) == (file_bytes == 1000)
    assert gap(policy, plain(tmp_path)) < 1e-4 < gap(policy, plain(family(name)))
    assert not rank or gap(Policy(str(tmp_path), as_saved=True), plain(tmp_path)) < 1e-4


def test_a_run_on_gemma3_does_not_depend_on_the_prefix_tree_and_resumes(family, tmp_path):
    merged = run(family("gemma3"), tmp_path / "tree", "--updates", "3")
    run(family("gemma3"), tmp_path / "plain", "--no-prefix-tree")
    cope.main(["--resume", "--out", str(tmp_path / "plain"), "--updates", "3"])
    norms = [row["grad_norm"] for row in lines(tmp_path / "plain" / "metrics.jsonl")]
    assert norms == pytest.approx([row["grad_norm"] for row in merged], rel=1e-3)


def test_a_run_resumes_although_a_weight_never_had_a_gradient(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)
    whole = run(model_folder("llama"), tmp_path / "whole", "--updates", "3")
    run(model_folder("llama"), tmp_path / "run")
    cope.main(["--resume", "--out", str(tmp_path / "run"), "--updates", "3"])
    assert lines(tmp_path / "run" / "metrics.jsonl")[-1]["grad_norm"] == whole[-1]["grad_norm"]


@torch.no_grad()
def test_with_longrope_each_token_is_predicted_as_from_its_own_prefix_alone(family):
    policy, model = Policy(family("longrope")), plain(family("longrope"))
    prompts = [LONG.prompt_ids[:length] for length in (5, 20, *range(24, 35), 50)]
    replies = sample(policy, prompts, max_tokens=8)
    samples = [Sample(prompt_ids=p, ids=r.ids) for p, r in zip(prompts, replies, strict=True)]
    assert any(len(s.prompt_ids) < 32 < len(s.prompt_ids + s.ids[:-1]) for s in samples)
    steps = [(s.prompt_ids + s.ids[:n], i) for s in samples for n, i in enumerate(s.ids)]
    expected = torch.stack(
        [model(torch.tensor([row])).logits[0, -1].log_softmax(-1)[i] for row, i in steps]
    )
    trained = policy(samples).logits().log_softmax(-1)[range(len(steps)), [i for _, i in steps]]
    sampled = torch.tensor([p for reply in replies for p in reply.logprobs])
    assert torch.allclose(trained, expected, atol=1e-4)
    assert torch.allclose(sampled, expected, atol=1e-4)


def test_a_context_with_no_single_right_result_is_refused(family, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(family("dynamic_rope"), tmp_path / "run", "--max-context", "81")
    assert "Use --max-context 80" in capsys.readouterr().err and not (tmp_path / "run").exists()
    check_context(family("dynamic_rope"), 80, "torch")
    check_context(family("longrope"), 32, "vllm")
    with pytest.raises(UserError, match="--sampler torch"):
        check_context(family("longrope"), 33, "vllm")


@pytest.mark.parametrize("name", ["gpt_oss", "gemma3", "llama4", "ministral3", "deepseek"])
def test_attention_weights_respect_sinks_windows_and_chunks(family, name):
    row = torch.tensor([LONG.prompt_ids + LONG.ids[:-1]])
    layers = torch.cat(plain(family(name))(row, output_attentions=True).attentions).detach()
    full = layers if name in ("ministral3", "deepseek") else layers[1:]
    expected = full.mean(dim=(0, 1))[len(LONG.prompt_ids) - 1 :]
    reference = Policy(family(name)).reference()
    actual = mean_attention(reference, LONG)
    assert relative_error(actual, expected / expected.sum(-1, keepdim=True)) < 1e-4
    assert gap(reference, plain(family(name)), [SHORT, LONG]) < 1e-4  # and it runs as before


# Models that nobody has seen: a Llama whose code does something that its config does not state.


def window_by_transformers(**arguments):
    config = AutoConfig.for_model("mistral", sliding_window=24)
    config._attn_implementation = arguments["config"]._attn_implementation
    return create_sliding_window_causal_mask(**arguments | {"config": config})


def window_of_its_own(*, inputs_embeds, **_):
    back = torch.arange(inputs_embeds.size(1))[:, None] - torch.arange(inputs_embeds.size(1))
    return torch.where((back >= 0) & (back < 24), 0, -torch.inf)[None, None]


def test_an_unknown_window_is_found_although_the_probe_is_shorter(model_folder, monkeypatch):
    monkeypatch.setattr(modeling_llama, "create_causal_mask", window_by_transformers)
    policy, model = Policy(model_folder("llama")), plain(model_folder("llama"))
    assert gap(policy, model) < 1e-4
    assert largest_gap(model, [LONG.prompt_ids], sample(policy, [LONG.prompt_ids])) < 1e-4


def test_a_mask_that_ignores_the_cache_is_refused(model_folder, monkeypatch):
    def mask(**arguments):  # right for a whole sequence, and hides the cache from a single token
        whole = window_of_its_own(**arguments)
        seen = arguments["past_key_values"].get_seq_length() if arguments["past_key_values"] else 0
        return torch.nn.functional.pad(whole, (seen, 0), value=-torch.inf)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", mask)
    with pytest.raises(UserError, match="decoding from its cache"):
        Policy(model_folder("llama"))


def test_an_unknown_argument_of_attention_rules_out_the_tree(model_folder, monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda *a, **kw: forward(*a, reach=4096, **kw)
    )
    assert not Policy(model_folder("llama")).prefix_tree


def test_an_unknown_dependence_on_the_longest_sequence_is_refused(model_folder, monkeypatch):
    def squeezed(self, x, position_ids):
        return forward(self, x, position_ids / (1 + position_ids.max() // 1000))

    forward = modeling_llama.LlamaRotaryEmbedding.forward
    monkeypatch.setattr(modeling_llama.LlamaRotaryEmbedding, "forward", squeezed)
    with pytest.raises(UserError, match="longest sequence"):
        Policy(model_folder("llama"))


def test_a_model_that_padding_disturbs_is_sampled_without_it(model_folder, monkeypatch):
    def unpadded(**arguments):
        return window_by_transformers(**arguments | {"attention_mask": None})

    monkeypatch.setattr(modeling_llama, "create_causal_mask", unpadded)
    prompts, model = [SHORT.prompt_ids, LONG.prompt_ids], plain(model_folder("llama"))
    assert largest_gap(model, prompts, sample(Policy(model_folder("llama")), prompts)) < 1e-4


def test_an_output_layer_that_we_would_get_wrong_is_refused(model_folder, monkeypatch):
    def rectified(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits.relu()
        return output

    forward = modeling_llama.LlamaForCausalLM.forward
    monkeypatch.setattr(modeling_llama.LlamaForCausalLM, "forward", rectified)
    with pytest.raises(UserError, match="output layer"):
        Policy(model_folder("llama"))
