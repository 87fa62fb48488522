"""That benchmarks/speed.py compares like with like. Nothing here depends on a time."""

import math
import types
from dataclasses import replace
from importlib.util import find_spec

import pytest
from helpers import relative_error

import cope
import deloop
import roft
from benchmarks import speed
from benchmarks.speed_parts import loss, measure, mining, phases
from benchmarks.speed_parts.our_step import count_work, our_step

needs_trl = pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
TRL = {"attention": "sdpa", "micro_batch": 2}


@pytest.fixture
def args(model_folder):
    return cope.Args(
        aux="none", tasks_per_update=2, group_size=6, minibatches=1, kl_coef=0, entropy_coef=0,
        max_turns=2, max_reply_tokens=4, model=model_folder("llama"), device="cpu", dtype="float32",
        reduction="token_mean",
    )  # fmt: skip


def test_contenders_take_turns_and_report_medians():
    order, figures = [], iter([9, 1, 2, 5, 3, 7])

    def contender(name):
        return lambda: lambda: order.append(name) or {"seconds": next(figures)}

    medians = measure.alternate({name: contender(name) for name in "ab"}, 3, "cpu")
    assert order == list("ababab")
    assert [medians["a"][key] for key in ("seconds", "fastest", "slowest")] == [3, 2, 9]


def test_a_phase_includes_the_phases_that_it_calls(monkeypatch):
    monkeypatch.setattr(phases, "clock", lambda: len(ticks))
    script, ticks = types.ModuleType("script"), []
    script.rollout = lambda: ticks.extend("ab")
    script.evaluate = lambda: (script.rollout(), ticks.append("c"))
    script.main = lambda _: (script.evaluate(), script.rollout(), ticks.append("d"))
    expected = {"evaluate_seconds": 3, "rollout_seconds": 2, "other_seconds": 1, "seconds": 6}
    assert phases.timed_run(script, []) == expected


def test_the_work_is_counted_in_distinct_tokens(args):
    played = []
    our_step(args, played)()
    rows = [episode.history()[:-1] for group in played for episode in group]
    prefixes = {tuple(row[:n]) for row in rows for n in range(1, len(row) + 1)}
    work = count_work(played)
    assert (work["tokens"], work["pairs"]) == (len(prefixes), sum(map(len, prefixes)))
    assert work["sampled"] == 2 * 6 * 2 * 4


def test_the_fused_and_the_eager_loss_are_the_same_loss(args, monkeypatch):
    monkeypatch.setattr(loss, "VOCABULARY", 500)
    assert loss.fused(args)()["loss"] == pytest.approx(loss.eager(args)()["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("liger_kernel"), reason="needs Liger")
def test_every_contender_for_the_loss_finds_the_same_gradient(args, device, monkeypatch):
    monkeypatch.setattr(loss, "VOCABULARY", 512)
    args, inputs, made = replace(args, device=device, entropy_coef=0.5), loss.inputs, []
    monkeypatch.setattr(loss, "inputs", lambda args: made.append(inputs(args)) or made[-1])
    for contender in (loss.eager, loss.fused, loss.liger):
        contender(args)()
    for output, _ in made[1:]:
        assert relative_error(output.hidden.grad, made[0][0].hidden.grad) < 1e-3
        assert relative_error(output.head.grad, made[0][0].head.grad) < 1e-3


@needs_trl
@pytest.mark.slow
@pytest.mark.long
def test_trl_finds_our_gradient_on_our_tokens_and_another_loss_is_refused(args):
    figures, ratios = speed.step_part(args, 1, TRL)
    assert figures["trl"]["grad_norm"] == pytest.approx(figures["ours"]["grad_norm"], rel=1e-3)
    assert ratios["grpo_step"] == figures["trl"]["seconds"] / figures["ours"]["seconds"]
    with pytest.raises(speed.UserError, match="other work"):
        speed.step_part(replace(args, entropy_coef=1), 1, TRL)


@needs_trl
@pytest.mark.slow
@pytest.mark.long
def test_trl_finds_our_dpo_and_ipo_losses_and_another_beta_is_refused(args, monkeypatch):
    figures, _ = speed.dpo_part(args, 1, TRL)
    assert abs(figures["ours"]["loss"] - math.log(2)) > 1e-4
    for ours, trl in (("ours", "trl"), ("ours_ipo", "trl_ipo")):
        assert figures[ours]["loss"] == pytest.approx(figures[trl]["loss"], rel=1e-5)
    ours = deloop.accumulate
    monkeypatch.setattr(deloop, "accumulate", lambda *a: ours(*a[:-1], replace(a[-1], beta=0.06)))
    with pytest.raises(speed.UserError, match="other work"):
        speed.dpo_part(args, 1, TRL)


@needs_trl
@pytest.mark.slow
@pytest.mark.long
def test_trl_finds_our_sft_loss_and_a_sum_for_the_mean_is_refused(args, monkeypatch):
    figures, _ = speed.sft_part(args, 1, TRL)
    assert figures["ours"]["loss"] == pytest.approx(figures["trl"]["loss"], rel=1e-5)
    monkeypatch.setattr(roft, "normalised", list)
    with pytest.raises(speed.UserError, match="other work"):
        speed.sft_part(args, 1, TRL)


@pytest.mark.slow
def test_the_generated_logs_are_mined_whole():
    figures = mining.mine(200)
    assert figures["runs"] == 200 and 20 < figures["pairs"] < 80
