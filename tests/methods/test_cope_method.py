"""The signal: which tokens are trained, and with what weight."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import scripted

import cope
from common import draw_batch
from common.metrics import wilson_interval
from cope import Args

WIN = ["hm! search[Red]", "so! click[a]", "no action", "oh! click[bad]", "ok! click[buy now]"]


def of_kind(targets, kind):
    return [target for target in targets if target.kind == kind]


def test_advantages_of_a_worked_example():
    third = 1 / math.sqrt(3)
    assert cope.group_advantages([1, 0, 0, 0]) == pytest.approx([3 * third, -third, -third, -third])


@pytest.mark.parametrize("rewards", [[1], [0] * 8, [1] * 8, [9.9] * 6, np.float32([9.9] * 6)])
def test_equal_rewards_give_exactly_no_advantage(rewards):
    assert not cope.group_advantages(rewards).any()


def test_advantages_have_mean_0_and_deviation_1():
    rng = random.Random(0)
    for _ in range(50):
        advantages = cope.group_advantages([0, 1, *rng.choices([0, 1], k=rng.randrange(20))])
        assert (advantages.mean(), advantages.std()) == pytest.approx((0, 1))


def test_a_long_episode_has_one_vote_and_one_share(chat):
    group = [scripted(chat, WIN[:2], True), scripted(chat, WIN * 6, False)]
    targets = cope.build_targets(group, 1, chat, Args(aux="none"))
    for i, advantage in enumerate([1, -1]):
        own = [target for target in targets if target.episode == i]
        assert {target.advantage for target in own} == {advantage}
        assert [target.weight for target in own] == pytest.approx([0.5 / len(own)] * len(own))


def test_a_graded_score_is_not_trained_on(chat):
    group = [scripted(chat, WIN, False, reward=reward) for reward in (0.9, 0.1, -1.0)]
    targets = cope.build_targets(group, 1, chat, Args())
    assert {(target.kind, target.advantage) for target in targets} == {("policy", 0)}


@pytest.mark.parametrize(("reward", "won"), [(1.0, True), (0.99, False), (-1.0, False)])
def test_without_a_verdict_success_is_a_full_score(chat, reward, won):
    assert cope.succeeded(scripted(chat, WIN, None, reward=reward)) is won


@pytest.mark.parametrize(
    ("success_filter", "group_norm", "weights"),
    [
        (True, True, [0.5, 0, 0, 0.5]),
        (True, False, [1, 0, 0, 1]),
        (False, True, [0.25] * 4),
        (False, False, [1] * 4),
    ],
)
def test_the_filter_and_the_normalisation_are_independent(
    chat, success_filter, group_norm, weights
):
    group = [scripted(chat, WIN[:1], won) for won in (True, False, False, True)]
    args = Args(success_filter=success_filter, group_norm=group_norm)
    forecasts = of_kind(cope.build_targets(group, 1, chat, args), "forecast")
    assert {t.episode: t.weight for t in forecasts} == {i: w for i, w in enumerate(weights) if w}


def test_a_group_of_successes_has_no_advantage_but_is_forecast(chat):
    targets = cope.build_targets([scripted(chat, WIN, True)] * 2, 1, chat, Args())
    assert not any(target.advantage for target in targets)
    assert len(of_kind(targets, "forecast")) == 2 * len(WIN)


@pytest.mark.parametrize(
    ("horizon", "invalid_filter", "chunks"),
    [
        (2, False, ["S A X", "A X B", "X B", "X B", "B"]),
        (2, True, ["S A B", "A B", "B", "B", "B"]),
        (0, False, ["S", "A", "X", "X", "B"]),
        (0, True, ["S", "A", "B", "B", "B"]),
    ],
)
def test_forecasts_are_bare_actions_as_written(chat, horizon, invalid_filter, chunks):
    actions = {"S": "search[Red]", "A": "click[a]", "X": "click[bad]", "B": "click[buy now]"}
    args = Args(horizon=horizon, invalid_filter=invalid_filter)
    targets = cope.build_targets([scripted(chat, WIN, True, invalid=[3])], 1, chat, args)
    assert [chat.tokenizer.decode(t.ids) for t in of_kind(targets, "forecast")] == [
        "\n".join(actions[name] for name in chunk.split()) + "<|im_end|>" for chunk in chunks
    ]


def test_a_forecast_sees_the_history_and_nothing_later(chat):
    episode = scripted(chat, WIN, True)
    target = cope.forecast_targets(episode, 1, chat, Args())[1]
    assert chat.tokenizer.decode(target.prompt_ids) == (
        "<|im_start|>user\npage 0<|im_end|>\n<|im_start|>assistant\nhm! search[Red]<|im_end|>\n"
        "<|im_start|>user\npage 1\n\nForecast your next 3 actions, one per line.<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_sft_imitates_whole_replies_of_successes(chat):
    group = [scripted(chat, WIN, True), scripted(chat, WIN[:2], False)]
    targets = of_kind(cope.build_targets(group, 1, chat, Args(aux="sft")), "sft")
    assert [chat.decode(target.ids) for target in targets] == WIN
    assert [target.prompt_ids for target in targets] == [t.prompt_ids for t in group[0].turns]


def test_echo_trains_on_observations_of_failures_too_but_not_on_refusals(chat):
    episode = scripted(chat, WIN, False, invalid=[3])
    targets = of_kind(cope.build_targets([episode], 1, chat, Args(aux="echo")), "echo")
    assert [chat.decode(target.ids) for target in targets] == ["page 1", "page 2", "page 5"]
    assert sum(target.weight * len(target.ids) for target in targets) == pytest.approx(1)
    seen = targets[0].prompt_ids + targets[0].ids
    assert episode.turns[1].prompt_ids[: len(seen)] == seen


def loss_and_gradient(logp, **columns):
    names = ("old_logp", "ref_logp", "advantage", "policy_weight", "aux_weight")
    token = {name: torch.tensor([float(columns.get(name, 0))]) for name in names}
    logp = torch.tensor([float(logp)], requires_grad=True)
    loss, _ = cope.token_loss(logp, torch.zeros(1), token, Args(kl_coef=0, entropy_coef=0))
    return loss.item(), torch.autograd.grad(loss, logp)[0].item()


@pytest.mark.parametrize(
    ("rho", "advantage", "loss", "gradient"),
    [(1.1, 2, -2.2, -2.2), (1.5, 2, -2.4, 0), (1.5, -2, 3, 3), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0)],
)
def test_clipping_stops_only_moves_that_went_far_enough(rho, advantage, loss, gradient):
    got = loss_and_gradient(math.log(rho) - 3, old_logp=-3, advantage=advantage, policy_weight=1)
    assert got == pytest.approx((loss, gradient), abs=1e-5)


@pytest.mark.parametrize(("logp", "old_logp"), [(-100, 0), (-1, -101)])
def test_a_huge_log_ratio_at_a_masked_token_does_no_harm(logp, old_logp):
    got = loss_and_gradient(logp, old_logp=old_logp, aux_weight=1)
    assert got == pytest.approx((-0.01 * logp, -0.01))


def test_the_interval_matches_published_values():
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe
    assert wilson_interval(0, 20) == pytest.approx([0, 0.1611], abs=1e-4)


def test_every_task_is_drawn_once_an_epoch():
    tasks = list("abcdefg")
    drawn = [t for u in range(1, 8) for t in draw_batch(tasks, u, size=2, seed=0)]
    assert sorted(drawn[:7]) == sorted(drawn[7:]) == tasks
    assert drawn[:7] != drawn[7:]
    assert drawn[:7] != draw_batch(tasks, 1, size=7, seed=1)


def test_tool_calls_are_forecast_a_turn_each_and_talk_alone_is_not_forecast(chat):
    episode = scripted(chat, ["! hello", "! call a", "! thanks", "! bye"], True)
    answered = replace(episode.turns[1].step, messages=[{"role": "tool", "content": "result"}])
    episode.turns[1] = replace(episode.turns[1], step=answered)
    args = Args(env="tau2", horizon=1, forecast_per="turn")
    targets = cope.forecast_targets(episode, 0.5, chat, args)
    found = [(t.turn, chat.decode(t.ids), t.weight) for t in targets]
    assert found == [(0, "hello", 0.5), (0, "call a", 0.5), (1, "call a", 0.5), (1, "thanks", 0.5)]
    assert chat.tokenizer.decode(targets[1].prompt_ids + targets[1].ids) == (
        "<|im_start|>user\npage 0\n\nForecast your next 2 actions, one per turn.<|im_end|>\n"
        "<|im_start|>assistant\nhello<|im_end|>\n<|im_start|>user\nNext.<|im_end|>\n"
        "<|im_start|>assistant\ncall a<|im_end|>"
    )


def test_talk_is_judged_after_refused_calls_are_filtered_out(chat):
    episode = scripted(chat, ["! refused call", "! sorry", "! call a"], True)
    for t, valid in {0: False, 2: True}.items():
        step = replace(
            episode.turns[t].step, messages=[{"role": "tool", "content": ""}], valid=valid
        )
        episode.turns[t] = replace(episode.turns[t], step=step)
    args = Args(env="tau2", horizon=0, forecast_per="turn", invalid_filter=True)
    targets = cope.forecast_targets(episode, 1, chat, args)
    assert [(t.turn, chat.decode(t.ids)) for t in targets] == [(2, "call a")]


def test_an_environment_without_tools_can_forecast_a_turn_each(chat):
    episode = scripted(chat, ["! search", "! buy"], True)
    targets = cope.forecast_targets(episode, 1, chat, Args(horizon=1, forecast_per="turn"))
    assert [chat.decode(t.ids) for t in targets] == ["search", "buy", "buy"]
