"""A batch with nothing to learn from changes nothing, and a tied group is not computed."""

import copy
import json
from dataclasses import replace
from functools import partial

import pytest
import torch
from helpers import (
    TOY_ENVS,
    agent_of,
    everything,
    lines,
    nudge,
    one_update,
    relative_error,
    scripted,
    take_gradient,
)
from scripts import SCRIPTS

import agent_reflex
import cope
import roft
import trca
from agent_reflex import Card, Skill
from common.model import Policy
from common.run import tensors as checkpoint

A, B, C = "a! search[red]", "b! click[red]", "c! click[buy now]"
ONLY_RL = {"agent_reflex": "--stages orpo --no-opd", "cope": "", "trca": ""}
SKILL = Skill(trigger="an error", diagnosis="it passes", recovery="try again")
CARDS = {"default": Card(environment="default", bad_patterns=[], skills=[SKILL])}


def group(chat, *outcomes, texts=([A, B, C], [A, C], [B, B, C])):
    episodes = [scripted(chat, own, won) for own, won in zip(texts, outcomes, strict=False)]
    return [replace(episode, extra={"kind": "clean"}) for episode in episodes]


def learn(name, groups, policy, optimizer, chat, cards=None, **settings):
    """One update, with KL and entropy strong enough to move any weight that they reach."""
    args = SCRIPTS[name].module.Args(**{"kl_coef": 0.3, "max_grad_norm": 1e9} | settings)
    agent = agent_of(policy, policy.start if args.kl_coef else None, chat=chat)
    if name == "cope":
        args = replace(args, minibatches=settings.get("minibatches", 1))
        return one_update(partial(cope.train, args=args), agent, optimizer, groups)
    if name == "trca":
        args = replace(args, minibatches=settings.get("minibatches", 1), advantage="grpo")
        train = partial(trca.train, args=args, rubric=trca.GENERIC)
        return one_update(train, agent, optimizer, groups)
    train = partial(agent_reflex.orpo, args=args, cards=cards or {})
    return one_update(train, agent, optimizer, groups)


@pytest.fixture
def policy(model_folder):
    policy = Policy(model_folder("llama"))
    policy.start = policy.reference()
    nudge(policy.weights().values())
    return policy


def snapshot(policy, optimizer):
    return copy.deepcopy([policy.model.state_dict(), optimizer.state_dict()["state"]])


def assert_same_bits(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


class Recorder:
    """An optimizer that keeps the gradient and changes no weight."""

    def __init__(self, policy):
        self.policy = policy

    def step(self):
        self.gradient = take_gradient(self.policy.model)


@pytest.mark.parametrize(
    ("name", "won", "settings"),
    [
        ("cope", False, {}),
        ("cope", False, {"aux": "sft", "minibatches": 2}),
        ("cope", True, {"aux": "none"}),
        ("cope", True, {"aux_coef": 0}),
        ("trca", False, {}),
        ("trca", True, {"minibatches": 2}),
        ("agent_reflex", False, {}),
        ("agent_reflex", True, {"cards": CARDS, "opd_coef": 0}),
    ],
)
def test_a_batch_with_no_signal_leaves_weights_and_adam_as_they_were(
    policy, chat, monkeypatch, name, won, settings
):
    optimizer = torch.optim.AdamW(policy.weights().values(), 1e-2)
    first = learn(name, [group(chat, True, False)], policy, optimizer, chat)  # Adam has momentum
    before = snapshot(policy, optimizer)
    monkeypatch.setattr(Policy, "__call__", None)  # so any pass through a model fails
    tied = [group(chat, won, won), group(chat, won, won, won)]
    second = learn(name, tied, policy, optimizer, chat, **settings)
    assert (first["optimizer_steps"], second["optimizer_steps"]) == (1, 0)
    assert_same_bits(snapshot(policy, optimizer), before)


def test_roft_takes_no_step_when_no_retrospection_is_kept(policy, chat, monkeypatch):
    optimizer = torch.optim.AdamW(policy.weights().values(), 1e-2)
    train = partial(roft.train, args=roft.Args(), plan=roft.Plan("", ["task"]))
    snapshots = []
    for target in (roft.Target(prompt_ids=[5, 6], ids=[7, 8], weights=[1.0, 1.0]), None):
        written = [roft.Retrospection(0, [], "", target)]
        monkeypatch.setattr(roft, "retrospect", lambda *_, written=written: written)
        one_update(train, agent_of(policy), optimizer, [group(chat, True)])
        snapshots.append(snapshot(policy, optimizer))
    assert snapshots[0][1]
    assert_same_bits(*snapshots)


@pytest.mark.parametrize(
    ("name", "won", "settings"),
    [
        ("cope", True, {}),
        ("cope", False, {"aux": "echo"}),
        ("agent_reflex", False, {"cards": CARDS}),
    ],
)
def test_a_tied_group_with_an_auxiliary_target_is_trained(policy, chat, name, won, settings):
    metrics = learn(name, [group(chat, won, won)], policy, Recorder(policy), chat, **settings)
    assert metrics["optimizer_steps"] == 1 and metrics["grad_norm"] > 0


@pytest.mark.parametrize("name", ["cope", "trca"])
def test_only_the_minibatch_with_a_signal_takes_a_step(policy, chat, name):
    optimizer = torch.optim.AdamW(policy.weights().values())
    groups = [group(chat, False, False), group(chat, True, False)]
    assert learn(name, groups, policy, optimizer, chat, minibatches=2)["optimizer_steps"] == 1
    assert {int(state["step"]) for state in optimizer.state.values()} == {1}


def every_target(name, groups, chat, args):
    if name == "cope":
        return [t for own in groups for t in cope.build_targets(own, 1 / len(groups), chat, args)]
    if name == "agent_reflex":
        return agent_reflex.build_targets(groups, {}, chat, args)
    steps = [
        step
        for own in groups
        for e, credits in zip(own, trca.assign_credit(own, trca.GENERIC, args), strict=True)
        for step in zip(e.turns, credits, strict=True)
    ]
    return trca.build_targets(steps, chat, args.train_on)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[("cope", {"entropy_coef": 0, "reduction": r}) for r in ("paper", "token_mean", "mixed")],
        ("trca", {"entropy_coef": 0, "advantage": "grpo"}),
        ("agent_reflex", {}),
    ],
)
def test_skipping_a_tied_group_changes_no_policy_or_auxiliary_gradient(
    policy, chat, name, settings
):
    module, recorder, settings = SCRIPTS[name].module, Recorder(policy), settings | {"kl_coef": 0}
    groups = [group(chat, True, False, True), group(chat, False, False), group(chat, False, True)]
    skipping = learn(name, groups, policy, recorder, chat, **settings)
    args = module.Args(**settings)
    whole = module.accumulate(every_target(name, groups, chat, args), agent_of(policy), args)
    assert relative_error(recorder.gradient, take_gradient(policy.model)) < 1e-5
    assert skipping["loss"] == pytest.approx(whole["loss"], rel=1e-5)


@pytest.mark.parametrize("name", ONLY_RL)
def test_logged_means_do_not_shrink_with_the_share_of_skipped_groups(policy, chat, name):
    mixed, tied = group(chat, True, False), group(chat, False, False)
    alone = learn(name, [mixed], policy, Recorder(policy), chat)
    beside = learn(name, [mixed, tied, tied], policy, Recorder(policy), chat)
    for number in ("kl", "entropy", "logprob_gap"):
        assert 0 < beside[number] == pytest.approx(alone[number], rel=1e-5)
    assert beside["entropy"] < torch.tensor(len(policy.head())).log()  # of one token


def test_a_checkpoint_before_the_first_step_does_not_count_as_one(model_folder, chat, tmp_path):
    def first_step(interlude):
        policy = Policy(model_folder("llama"))
        optimizer = torch.optim.AdamW(policy.weights().values(), 1e-2, fused=True)
        interlude(tmp_path, policy, optimizer)
        learn("cope", [group(chat, True, False)], policy, optimizer, chat, kl_coef=0)
        return snapshot(policy, optimizer)

    plain = first_step(lambda *_: None)
    assert_same_bits(first_step(checkpoint.save), plain)
    assert_same_bits(first_step(checkpoint.load), plain)


def run(name, model, out, env, more):
    flags = [*SCRIPTS[name].flags, "--model", model, "--env", f"{TOY_ENVS}:{env}"]
    flags += f"{ONLY_RL[name]} --max-reply-tokens 2 --tasks-per-update 5 {more}".split()
    SCRIPTS[name].module.main([*flags, "--out", str(out)])
    return everything(out)


@pytest.mark.parametrize("name", ONLY_RL)
def test_a_run_that_only_fails_stops_with_advice_and_its_starting_model(
    name, model_folder, tmp_path, capsys
):
    start = run(name, model_folder("llama"), tmp_path / "start", "Hopeless", "--updates 0")
    stopped = run(name, model_folder("llama"), tmp_path / "run", "Hopeless", "--updates 50")
    assert [row["optimizer_steps"] for row in stopped["metrics"]] == [0] * 10
    assert stopped["weights"] == start["weights"]
    assert stopped["eval"]["after"] == stopped["eval"]["before"]
    for text in (capsys.readouterr().out, (tmp_path / "run" / "report.html").read_text()):
        assert "Stopped after update 10" in text and "Raise --max-reply-tokens" in text


def test_a_run_of_small_batches_is_given_more_of_them(model_folder, tmp_path):
    run("cope", model_folder("llama"), tmp_path, "Hopeless", "--updates 50 --tasks-per-update 4")
    assert len(lines(tmp_path / "metrics.jsonl")) == 13  # of 16 episodes each


@pytest.mark.parametrize("name", ONLY_RL)
def test_a_run_that_has_solved_its_tasks_ends_normally(name, model_folder, tmp_path):
    more = "--updates 12" + " --aux none" * (name == "cope")
    solved = run(name, model_folder("llama"), tmp_path, "Solved", more)
    assert [row["optimizer_steps"] for row in solved["metrics"]] == [0] * 12
    assert not json.loads((tmp_path / "checkpoint" / "state.json").read_text()).get("stopped")
