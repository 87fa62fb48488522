"""The detector, the miner and the losses, against plain versions and worked examples."""

import math
import random
from unittest.mock import MagicMock

import pytest
import torch
from helpers import (
    agent_of,
    nudge,
    plain_logprobs,
    plain_model,
    random_samples,
    relative_error,
    take_gradient,
)

import deloop
from common import Call
from common.model import Policy
from common.run import parse_args
from deloop import Args, Target, loop_flags, mine, pair_loss, recoveries


def calls(*steps):
    """Each step is a letter for the call and one for its result, or the call alone."""
    return [Call(key=s[0], observation=s[1:] or None, reply=s, turn=t) for t, s in enumerate(steps)]


def brute_force(steps):
    x = [(call.key, call.observation) for call in steps]
    s = [x[t][1] is not None and any(x[t] == x[i] for i in range(t)) for t in range(len(x))]
    pairs = []
    for t in range(len(x)):
        ways_out = [u for u in range(t + 1, len(x)) if not s[u] and x[u][0] != x[t][0]]
        if s[t] and ways_out:
            pairs.append((t, min(ways_out)))
    return s, pairs


@pytest.mark.parametrize(
    ("steps", "flags", "pairs"),
    [
        ("A1 B1 A1 A1 C1", "00110", [(2, 4), (3, 4)]),  # not adjacent; one recovery for both
        ("A1 A2 B1", "000", []),  # a new result is no loop
        ("A1 A1 A2 B1", "0100", [(1, 3)]),  # nor can it end that call's loop
        ("A1 B1 A1 B1 B2", "00110", [(2, 4)]),  # but it can end another's
        ("A1 A1 A1", "011", []),  # no way out
        ("A A B", "000", []),  # results that were not logged may have differed
        ("A1 B1 A1 B C", "00100", [(2, 4)]),  # or may not: that B is no way out
    ],
)
def test_worked_examples(steps, flags, pairs):
    run = calls(*steps.split())
    assert loop_flags(run) == [flag == "1" for flag in flags]
    assert [(loop.turn, recovery.turn) for loop, recovery in mine(run)] == pairs


def test_the_detector_and_the_miner_agree_with_brute_force():
    rng, total = random.Random(0), 0
    for _ in range(2000):
        length = rng.randint(0, 14)
        run = calls(*(rng.choice("ABCD") + rng.choice(["1", "1", "2", ""]) for _ in range(length)))
        flags, pairs = brute_force(run)
        assert loop_flags(run) == flags
        assert recoveries([call.key for call in run], flags) == pairs
        if all(call.observation for call in run):
            assert [(loop.turn, recovery.turn) for loop, recovery in mine(run)] == pairs
        total += len(pairs)
    assert total > 1000


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


@pytest.mark.parametrize(
    ("loss", "expected"),
    [  # D(y+) = 1 over 2 tokens, D(y-) = -2 over 4, beta = 0.5 and z = 0.2
        ("dpo", -math.log(sigmoid(1.5))),
        ("ipo", (0.5 + 0.5 - 1) ** 2),
        ("kto", (1 - sigmoid(0.5 * 0.8) + 1 - sigmoid(0.5 * 2.2)) / 2),
        ("sft", 1.5),
    ],
)
def test_a_pairs_loss_by_hand(loss, expected):
    logp, ref, lengths = (torch.tensor([row]) for row in ([-3.0, -7.0], [-4.0, -5.0], [2, 4]))
    actual = pair_loss(logp, ref, lengths, Args(loss=loss, beta=0.5), z=0.2)
    assert actual.tolist() == pytest.approx([expected], abs=1e-6)


def random_pairs(count=6):
    samples = random_samples(seed=1, count=count + 1, longest=15)
    return [
        tuple(Target(prompt_ids=own.prompt_ids, ids=y.ids) for y in (own, other))
        for own, other in zip(samples, samples[1:], strict=False)
    ]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_the_first_dpo_loss_is_ln_2_and_a_step_lowers_it(model_folder, lora_rank):
    policy = Policy(model_folder("llama"), lora_rank=lora_rank)
    saver, run = MagicMock(**{"updates.return_value": [1, 2]}), MagicMock()
    deloop.train(agent_of(policy, policy.reference()), saver, run, Args(lr=1e-3), random_pairs())
    first, second = (call.args[1] for call in run.log.call_args_list)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) and first["reward_accuracy"] == 0
    assert second["loss"] < first["loss"] and second["margin"] > 0


def plain_loss(model, reference, pairs, loss, beta):
    """From ordinary forward passes, a reply at a time."""

    def d(y):
        return plain_logprobs(model, y)[1].sum() - plain_logprobs(reference, y)[1].sum().detach()

    terms, strangers = [], pairs[1:] + pairs[:1]
    mismatched = [
        d(Target(prompt_ids=other[0].prompt_ids, ids=y.ids)).item()
        for pair, other in zip(pairs, strangers, strict=True)
        for y in pair
    ]
    z = max(0, sum(mismatched) / len(mismatched))
    for good, bad in pairs:
        if loss == "dpo":
            terms += [torch.log(1 + torch.exp(-beta * (d(good) - d(bad))))]
        elif loss == "ipo":
            terms += [(d(good) / len(good.ids) - d(bad) / len(bad.ids) - 0.5 / beta) ** 2]
        elif loss == "kto":
            terms += [1 - (beta * (d(good) - z)).sigmoid(), 1 - (beta * (z - d(bad))).sigmoid()]
        else:
            terms += [-plain_logprobs(model, good)[1].mean()]
    return sum(terms) / len(terms), z


@pytest.mark.parametrize(
    ("loss", "name", "micro_batch_tokens"),
    [
        *((loss, "llama", 10_000) for loss in ("dpo", "ipo", "kto", "sft")),
        ("dpo", "qwen2", 1),
        ("kto", "gemma2", 40),
        ("dpo", "phi", 40),
    ],
)
def test_loss_and_gradient_are_plain_autograds(
    model_folder, monkeypatch, loss, name, micro_batch_tokens
):
    monkeypatch.setattr("common.model.output.LOSS_TOKENS", 7)  # so that chunks end inside replies
    policy, pairs = Policy(model_folder(name)), random_pairs()
    reference, model = policy.reference(), plain_model(model_folder(name))
    # Towards every reply, so that KTO's z is above its floor.
    sum(plain_logprobs(model, y)[1].sum() for pair in pairs for y in pair).backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.003 * weight.grad.sign()
    policy.model.load_state_dict(model.state_dict())
    model.zero_grad()

    args = Args(loss=loss, beta=0.1, micro_batch_tokens=micro_batch_tokens)
    metrics = deloop.accumulate(pairs, agent_of(policy, reference), args)
    expected, z = plain_loss(model, plain_model(model_folder(name)), pairs, loss, 0.1)
    expected.backward()
    assert z > 0.1
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert relative_error(take_gradient(policy.model), take_gradient(model)) < 1e-5


def test_a_lora_gradient_is_plain_autograds(model_folder):
    policy, pairs = Policy(model_folder("llama"), lora_rank=4, prefix_tree=False), random_pairs()
    reference = policy.reference()
    nudge(policy.weights().values())
    deloop.accumulate(pairs, agent_of(policy, reference), Args())
    fused = take_gradient(policy.model)
    plain_loss(policy.model, plain_model(model_folder("llama")), pairs, "dpo", 0.05)[0].backward()
    assert relative_error(fused, take_gradient(policy.model)) < 1e-5


def test_a_pair_takes_one_pass_and_its_prompt_is_computed_once(model_folder):
    policy, x = Policy(model_folder("llama")), [5] * 90
    reference, widths = policy.reference(), []
    policy.model.model.embed_tokens.register_forward_hook(lambda *io: widths.append(io[2].size(1)))
    pair = Target(prompt_ids=x, ids=[6, 7, 8, 9]), Target(prompt_ids=x, ids=[9, 8, 7, 6])
    deloop.accumulate([pair], agent_of(policy, reference), Args(micro_batch_tokens=1))
    assert widths == [90 + 3 + 3]


@pytest.mark.parametrize(
    ("flags", "lr", "beta"),
    [
        ("--loss dpo", 8e-5, 5.0),
        ("--loss sft", 2e-5, 5.0),
        ("--loss ipo", 8e-5, 1.0),
        ("--loss sft --lr 1e-4", 1e-4, 5.0),
        ("--loss ipo --logs .", deloop.Args.lr, 0.05),
    ],
)
def test_each_loss_has_its_own_defaults_on_a_cpu(flags, lr, beta):
    args = parse_args(deloop.Args, deloop.PRESETS, ["--device", "cpu", *flags.split()])
    assert (args.lr, args.beta) == (lr, beta)
