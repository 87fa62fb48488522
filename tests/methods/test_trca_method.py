"""TRCA's rewards, advantages and loss, against worked examples and plain loops."""

import random
from dataclasses import replace
from statistics import fmean, pstdev

import numpy as np
import pytest
import torch
from helpers import (
    agent_of,
    nudge,
    plain_logprobs,
    plain_model,
    relative_error,
    scripted,
    take_gradient,
)

import trca
from common import Sample
from common.model import Policy
from trca import Args


def says(letter):
    return lambda t: t.action and letter in t.action


# Five operators of each kind. An action hits those whose letters it holds.
LETTERS = trca.Rubric(
    evidence={x: says(x) for x in "abcde"},
    execution={x: says(x) for x in "fghij"},
    invalidity={x: says(x) for x in "vwxyz"},
    context=["observation"],
)


def episode_of(chat, actions, success=False):
    return scripted(chat, [f"so! {action}" for action in actions.split()], success)


def rewards(chat, actions, **settings):
    """With no discount, a return is its step's reward."""
    steps = trca.episode_credit(episode_of(chat, actions), 0, LETTERS, Args(gamma=0, **settings))
    return [step.discounted for step in steps]


def test_a_first_hit_a_repeat_and_an_invalid_step_by_hand(chat):
    assert rewards(chat, "a a z") == pytest.approx([0.20, 0.04, -0.04])
    assert rewards(chat, "a a z", rubric_lambda=0) == pytest.approx([0.2, 0.2, -0.2])
    assert rewards(chat, "a a z", rubric_lambda=1) == pytest.approx([0.2, 0, 0])


def test_a_group_by_hand(chat):
    """The example of docs/trca.md."""
    group = [episode_of(chat, "a f", True), episode_of(chat, "a z"), episode_of(chat, "z a")]
    credits = trca.assign_credit(group, LETTERS, Args())
    table = [[(s.discounted, s.episode_advantage, s.step_advantage) for s in e] for e in credits]
    expected = [
        [(0.2 + 0.95 * 1.2, 1.41, 1.41), (1.2, 1.41, 1)],
        [(0.2 - 0.95 * 0.04, -0.71, -0.70), (-0.04, -0.71, -1)],
        [(-0.04 + 0.95 * 0.2, -0.71, -0.72), (0.2, -0.71, 0)],  # the last has another coverage
    ]
    assert np.array(table) == pytest.approx(np.array(expected), abs=0.005)


def test_breakthrough_pays_once_an_episode_and_invalidity_is_no_part_of_it(chat):
    group = [episode_of(chat, "a z ab a f z f")] * 2
    for steps in trca.assign_credit(group, LETTERS, Args()):
        assert [s.breakthrough for s in steps] == pytest.approx([0.2, 0, 0.2, 0, 0.2, 0, 0])


def test_a_kinds_operators_share_its_budget():
    rubric = replace(LETTERS, evidence={"a": None}, execution={}, budget=0.5)
    assert rubric.weights() == {"a": 0.5} | dict.fromkeys("vwxyz", -0.1)


def z_score(value, values):
    return (value - fmean(values)) / pstdev(values) if pstdev(values) > 1e-8 else 0


def plain_advantages(plays, outcomes, mix, gamma, method, scale=0):
    """The paper's equations for LETTERS, where the page at turn t is "page t"."""
    rows = []
    for actions, won in zip(plays, outcomes, strict=True):
        r, keys = [], []
        for t, action in enumerate(actions):
            good, covered = (set(x) & set("abcdefghij") for x in (action, "".join(actions[:t])))
            r_f = (len(good) - len(set(action) & set("vwxyz"))) / 5
            r.append(((1 - mix) * r_f + mix * len(good - covered) / 5) * (method == "trca"))
            keys.append((t, covered if method == "trca" else None))
        r[-1] += won
        for t, key in enumerate(keys):
            rows.append((won, key, sum(gamma**k * x for k, x in enumerate(r[t:]))))
    a_s = (lambda value, values: scale * (value - fmean(values))) if scale else z_score
    return [
        z_score(won, outcomes)
        + a_s(g, [other for _, its, other in rows if its == key]) * (method != "grpo")
        for won, key, g in rows
    ]


@pytest.mark.parametrize("scale", [0, 5])
@pytest.mark.parametrize("method", ["trca", "gigpo", "grpo"])
def test_advantages_are_those_of_the_equations_in_plain_loops(chat, method, scale):
    rng = random.Random(0)
    for _ in range(15):
        plays = [rng.choices(["a", "af", "z", "fz", "q"], k=rng.randint(1, 5)) for _ in range(6)]
        outcomes = [rng.random() < 0.3 for _ in plays]
        mix, gamma = rng.choice([0, 0.8, 1]), rng.choice([0.5, 0.95, 1])
        group = [episode_of(chat, " ".join(p), y) for p, y in zip(plays, outcomes, strict=True)]
        args = Args(advantage=method, rubric_lambda=mix, gamma=gamma, step_scale=scale)
        actual = [s.advantage for own in trca.assign_credit(group, LETTERS, args) for s in own]
        expected = plain_advantages(plays, outcomes, mix, gamma, method, scale)
        assert actual == pytest.approx(expected)


def test_only_without_the_division_does_a_rare_gain_outweigh_many_small_penalties(chat):
    """An action gains 0.2 in one group of four, and costs 0.04 in the others."""
    groups = [[episode_of(chat, tried), episode_of(chat, "q")] for tried in "azzz"]
    for scale, total in [(0, 1 - 3), (5, 5 * (0.1 - 3 * 0.02))]:
        credits = [trca.assign_credit(group, LETTERS, Args(step_scale=scale)) for group in groups]
        assert sum(tried[0].advantage for tried, _ in credits) == pytest.approx(total)


def test_grpo_ranks_failures_by_their_partial_credit_only_if_it_is_graded(chat):
    group = [scripted(chat, ["so! q"], False, reward=reward) for reward in (0.2, 0.6)]
    for graded, expected in [(False, [0, 0]), (True, [-1, 1])]:
        credits = trca.assign_credit(group, LETTERS, Args(advantage="grpo", graded=graded))
        assert [step.advantage for (step,) in credits] == pytest.approx(expected)


def test_rounding_and_lone_steps_give_no_advantage():
    values, keys = [0.1 + 0.2, 0.3, 7.0, 1.0, 3.0], ["same", "same", "alone", "pair", "pair"]
    assert trca.step_advantages(values, keys).tolist() == [0, 0, 0, -1, 1]
    assert trca.step_advantages(values, keys, 5).tolist() == [0, 0, 0, -5, 5]


def test_a_rollout_may_be_its_own_peer(chat):
    (steps,) = trca.assign_credit([episode_of(chat, "z q")], replace(LETTERS, context=[]), Args())
    assert [step.advantage for step in steps] == pytest.approx([-1, 1])


def test_missing_evidence_gives_0_even_under_negation_but_a_misspelt_fact_is_an_error(chat):
    (t,) = trca.transitions(episode_of(chat, "a"))
    t = replace(t, after=trca.Facts({"price": None, "chosen": {}}))
    operators = {
        "cheap": lambda t: t.after.price < 9,
        "not cheap": lambda t: not t.after.price < 9,
        "not red": lambda t: t.after.chosen["colour"] != "red",
        "nothing chosen": lambda t: not t.after.chosen,
    }
    rubric = trca.Rubric(evidence=operators, execution={}, invalidity={}, context=[])
    assert trca.judge(rubric, t) == ["nothing chosen"]
    with pytest.raises(AttributeError, match="no fact 'prize', only price, chosen"):
        trca.judge(replace(rubric, execution={"typo": lambda t: t.after.prize}), t)


def test_rises_asks_for_a_record(chat):
    longer = trca.rises(lambda t: len(t.action) - 1)
    steps = trca.transitions(episode_of(chat, "a bb bb a cccc ddd"))
    assert [longer(t) for t in steps] == [False, True, False, False, True, False]


def test_once_hits_at_the_first_pass_however_the_test_rises(chat):
    long = trca.once(lambda t: len(t.action) - 1)
    steps = trca.transitions(episode_of(chat, "a bb a cccc"))
    assert [long(t) for t in steps] == [False, True, False, False]


def targets_of(groups, chat, args):
    steps = [
        pair
        for group in groups
        for episode, own in zip(group, trca.assign_credit(group, LETTERS, args), strict=True)
        for pair in zip(episode.turns, own, strict=True)
    ]
    return trca.build_targets(steps, chat, args.train_on)


def test_only_an_actions_tokens_are_trained_unless_whole_replies_are_asked_for(chat):
    episode = scripted(chat, ["I think! café", "no action", "nothing after! "], True)
    (target,) = targets_of([[episode]], chat, Args())
    first = episode.turns[0]
    assert chat.decode(target.ids) == "café" and target.weight == 1 / len(target.ids)
    assert target.prompt_ids + target.ids + chat.end_of_turn == first.prompt_ids + first.reply.ids
    whole = targets_of([[episode]], chat, Args(train_on="reply"))
    assert [target.ids for target in whole] == [turn.reply.ids for turn in episode.turns]


@pytest.mark.parametrize("method", ["trca", "gigpo", "grpo"])
def test_a_group_of_failures_has_a_policy_gradient_only_under_trca(model_folder, chat, method):
    group = [episode_of(chat, "a f"), episode_of(chat, "z a"), episode_of(chat, "a z")]
    args, policy = Args(advantage=method, entropy_coef=0, kl_coef=0), Policy(model_folder("llama"))
    trca.accumulate(targets_of([group], chat, args), agent_of(policy), args)
    assert policy.gradient_norm() > 0.01 if method == "trca" else policy.gradient_norm() == 0


@pytest.mark.parametrize("micro_batch_tokens", [1, 10_000])
@pytest.mark.parametrize("name", ["qwen2", "gemma2"])
def test_loss_and_gradient_are_those_of_plain_forwards(
    model_folder, chat, name, micro_batch_tokens
):
    args = Args(
        temperature=0.7, kl_coef=0.3, entropy_coef=0.2, micro_batch_tokens=micro_batch_tokens
    )
    folder, rng = model_folder(name), random.Random(0)
    policy, model, start = Policy(folder), plain_model(folder), plain_model(folder)
    reference = policy.reference()
    nudge(policy.model.parameters())
    nudge(model.parameters())
    tasks = [([["abc", "ffff"], ["abc", "zz", "f"], ["z"]], [True, False, False])]
    tasks += [([["aaaaaaa", "z"], ["zzz", "a"]], [False, False])]
    groups, losses, ratios, skipped = [], [], [], len(chat.encode("so! "))
    for plays, outcomes in tasks:
        groups += [[episode_of(chat, " ".join(p), y) for p, y in zip(plays, outcomes, strict=True)]]
        turns = [turn for episode in groups[-1] for turn in episode.turns]
        for turn, a in zip(
            turns, plain_advantages(plays, outcomes, 0.8, 0.95, "trca"), strict=True
        ):
            reply = Sample(prompt_ids=turn.prompt_ids, ids=turn.reply.ids)
            distribution, logp = plain_logprobs(model, reply, 0.7)
            turn.reply.logprobs[:] = [x + rng.uniform(-0.4, 0.4) for x in logp.tolist()]
            rho = (logp - torch.tensor(turn.reply.logprobs)).exp()
            ratio = (plain_logprobs(start, reply, 0.7)[1].detach() - logp).exp()
            loss = -torch.min(rho * a, rho.clip(0.8, 1.28) * a) + 0.3 * (ratio - ratio.log() - 1)
            loss = loss - 0.2 * torch.distributions.Categorical(logits=distribution).entropy()
            losses.append(loss[skipped:-1])
            ratios += rho[skipped:-1].tolist() * (a > 0)
    assert any(1.2 < rho < 1.28 for rho in ratios) and max(ratios) > 1.28
    expected = torch.cat(losses).mean()
    expected.backward()
    metrics = trca.accumulate(targets_of(groups, chat, args), agent_of(policy, reference), args)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert relative_error(take_gradient(policy.model), take_gradient(model)) < 1e-5


def test_the_diagnostics_by_hand(chat):
    groups = [[episode_of(chat, "a f", True), episode_of(chat, "a q")], [episode_of(chat, "z")]]
    credits = [trca.assign_credit(group, LETTERS, Args()) for group in groups]
    metrics = trca.credit_metrics(groups, credits, LETTERS)
    assert {name: value for name, value in metrics.items() if value} == pytest.approx(
        {
            "failed_rollouts": 2 / 3,
            "failed_steps_with_signal": 2 / 3,
            "steps_with_advantage": 4 / 5,
            "step_group_size": 9 / 5,  # the second task's first page is the same, but no peer
            "singleton_steps": 1 / 5,
            "hits/a": 2 / 5,
            "hits/f": 1 / 5,
            "hits/z": 1 / 5,
        }
    )
