"""What the tests of compilation, ranks, vLLM and devices need to know about each script."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType

import pytest
from helpers import TOY_ENVS, agent_of, random_samples

import agent_reflex
import cope
import deloop
import roft
import trca


@dataclass(frozen=True)
class Script:
    module: ModuleType
    flags: list[str]  # for two quick updates of a random model
    # (samples, policy, reference, micro_batch_tokens): adds the gradient of the script's loss on
    # the samples, with every term in play, and returns its metrics
    backward: Callable
    taught: str = (
        "TaughtCoin"  # an environment with a demonstrator, in which the script has a signal
    )
    other_way: str = "--minibatches 2"  # flags for another path through its update


def cope_backward(samples, policy, reference, micro_batch_tokens=10_000):
    args = cope.Args(
        temperature=0.7, kl_coef=0.3, entropy_coef=0.2, micro_batch_tokens=micro_batch_tokens
    )
    targets = [
        cope.Target(
            kind="forecast" if i % 3 == 2 else "policy",
            turn=0,
            prompt_ids=sample.prompt_ids,
            ids=sample.ids,
            weight=1 / (1 + i),
            advantage=(-1) ** i,
            old_logprobs=[-6.0] * len(sample.ids),
        )
        for i, sample in enumerate(samples)
    ]
    return cope.accumulate(targets, agent_of(policy, reference), args)


def trca_backward(samples, policy, reference, micro_batch_tokens=10_000):
    # Only the third sample is clipped. Near the edge, rounding would switch a gradient on or off.
    args = trca.Args(clip=0.99, clip_high=99, temperature=0.7, kl_coef=0.3, entropy_coef=0.2)
    args = replace(args, micro_batch_tokens=micro_batch_tokens)
    targets = [
        trca.Target(
            prompt_ids=sample.prompt_ids,
            ids=sample.ids,
            weight=1 / (1 + i),
            advantage=(-1) ** i,
            old_logprobs=[-20.0 if i == 2 else -6.0] * len(sample.ids),
        )
        for i, sample in enumerate(samples)
    ]
    return trca.accumulate(targets, agent_of(policy, reference), args)


def deloop_backward(samples, policy, reference, micro_batch_tokens=10_000):
    loss = "kto" if micro_batch_tokens == 1 else "dpo"  # KTO makes passes with no backward one
    args = deloop.Args(loss=loss, beta=0.02, micro_batch_tokens=micro_batch_tokens)
    pairs = [
        (
            deloop.Target(prompt_ids=sample.prompt_ids, ids=sample.ids[:1] + [9]),
            deloop.Target(prompt_ids=sample.prompt_ids, ids=sample.ids, old_logprobs=[-6.0]),
        )
        for sample in samples
    ]
    return deloop.accumulate(pairs, agent_of(policy, reference or policy.reference()), args)


def roft_backward(samples, policy, reference, micro_batch_tokens=10_000):
    targets = [
        roft.Target(
            prompt_ids=sample.prompt_ids,
            ids=sample.ids,
            weights=[1.0 + j % 2 for j in range(len(sample.ids))],
            old_logprobs=[-6.0] * len(sample.ids),
        )
        for sample in samples
    ]
    return roft.accumulate(
        targets, agent_of(policy), roft.Args(micro_batch_tokens=micro_batch_tokens)
    )


def agent_reflex_backward(samples, policy, reference, micro_batch_tokens=10_000):
    args = agent_reflex.Args(temperature=0.7, kl_coef=0.3, opd_coef=0.5, gate_beta=1)
    args = replace(args, micro_batch_tokens=micro_batch_tokens)
    targets = [
        agent_reflex.Target(
            prompt_ids=sample.prompt_ids,
            ids=sample.ids,
            weight=1 / (1 + i),
            advantage=(-1) ** i,
            old_logprobs=[-6.0] * len(sample.ids),
            teacher_ids=() if i % 3 == 2 else [7, 8, *sample.prompt_ids],
            opd_weight=0.0 if i % 3 == 2 else 0.5,
        )
        for i, sample in enumerate(samples)
    ]
    return agent_reflex.accumulate(targets, agent_of(policy, reference), args)


QUICK = [
    *("--env", f"{TOY_ENVS}:Coin"),
    *"--eval-tasks 4 --max-reply-tokens 6 --updates 2 --lr 1e-2 --warm-start 0".split(),
    *"--dev-tasks 0 --no-compile --device cpu --dtype float32 --sampler torch".split(),
]
# cope.py then imitates every episode, so that it takes a step even if none succeeds.
ANY_BATCH = "--aux sft --no-success-filter".split()
GROUPS = "--tasks-per-update 2 --group-size 4".split()
PAIRS = [
    *("--env", f"{TOY_ENVS}:Echo"),
    *"--mine-episodes 10 --pairs-per-update 3 --lora-rank 0 --history-tokens 30".split(),
]
# A random model needs about this many tokens to come upon the end of a turn.
ATTEMPTS = "--tasks-per-update 3 --max-retrospection-tokens 64 --collapse-tokens 0".split()
FROZEN = "--mode frozen-writer --weighting attention"
STAGES = "--batches 1 --min-tasks 1 --resft-batch 6 --resft-lr 1e-3 --noise-tasks 0".split()
SCRIPTS = {
    "cope": Script(cope, [*QUICK, *GROUPS, "--format-steps", "0"], cope_backward),
    "trca": Script(trca, [*QUICK, *GROUPS], trca_backward),
    "deloop": Script(deloop, [*QUICK, *PAIRS], deloop_backward, "Echo", "--loss kto"),
    "roft": Script(roft, [*QUICK, *ATTEMPTS], roft_backward, "Doors", FROZEN),
    "agent_reflex": Script(
        agent_reflex,
        [*QUICK, *GROUPS, *STAGES],
        agent_reflex_backward,
        other_way="--separate-norm --noisy-share 0.5",
    ),
}

# For an expensive test of common/, which any script would drive alike.
one_script = pytest.mark.parametrize("script", ["cope"], indirect=True)


def rows(count):
    return random_samples(seed=3, count=count, longest=20)
