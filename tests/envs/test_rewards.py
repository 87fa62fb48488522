"""Crashes count as failures, and any reward teaches."""

import json
import random
import re
from dataclasses import replace
from statistics import fmean

import pytest
from helpers import ROOT, everything, lines, scripted, strict_json
from scripts import SCRIPTS, one_script

import agent_reflex
import cope
import deloop
import trca
from cleanagent.commands.results import record
from common import Environments, Move, Reply, Rewards, outcomes, score, succeeded
from common.envs.check import check
from common.logs import Log

LOCKS = ROOT / "tests" / "locks.py"
WIN, LATE, EARLY = "123", "129", "9"  # keys that are pressed on the code 123


def group_of(lock, presses, chat, rewards=None):
    with Environments(f"{LOCKS}:{lock}") as envs:
        group = envs.start(["123"] * len(presses), [0] * len(presses))
        if lock == "Hang":  # on a busy machine, any other must not be taken for hung
            envs.timeout = 2
        for t in range(3):
            live = [i for i, episode in enumerate(group) if episode.end is None]
            texts = [f"press {presses[i][t]}" for i in live]
            ids = map(chat.encode_reply, texts)
            replies = [Reply(ids=i, logprobs=[-1.0] * len(i), finish="stop") for i in ids]
            turns = zip(live, texts, replies, strict=True)
            envs.step([Move(group[i], text, [5], reply) for i, text, reply in turns])
    (rewards or Rewards()).read(group)
    return [replace(episode, extra=episode.extra | {"kind": "clean"}) for episode in group]


def advantages(group, chat):
    """Of each episode's last turn, in each script that has them."""
    policy = [t for t in cope.build_targets(group, 1, chat, cope.Args()) if t.kind == "policy"]
    credits = trca.assign_credit(group, trca.GENERIC, trca.Args())
    return [
        list({target.episode: target.advantage for target in policy}.values()),
        [steps[-1].episode_advantage for steps in credits],
        agent_reflex.mixed_advantages(group, separate=False),
    ]


@pytest.mark.parametrize(
    "lock", "Lock Crash Nan Hang StepCost Graded Negative Points CostlyCrash SaysWon".split()
)
def test_the_win_ranks_first_however_the_lock_pays(lock, chat):
    group = group_of(lock, [WIN, LATE, EARLY, EARLY], chat)
    for won, *lost in advantages(group, chat):
        assert len(lost) == 3 and won > max(lost) and won > 0 > lost[-1]
    assert succeeded(group[0]) and not succeeded(group[-1])
    assert [len(episode.turns) for episode in group] == [3, 3, 1, 1]


@pytest.mark.parametrize(
    ("lock", "reading"),
    [("Lock", "binary"), ("Crash", "binary"), ("SaysWon", "verdict"), ("Negative", "return")],
)
def test_the_reading_follows_the_environment_and_check_says_it(lock, reading, chat, capsys):
    group_of(lock, [WIN, LATE, EARLY], chat, rewards := Rewards())
    assert rewards.reading == reading
    if lock != "Crash":
        check(f"{LOCKS}:{lock}")
        words = {"binary": "a return of 1", "verdict": "says so", "return": "no success rate"}
        assert words[reading] in capsys.readouterr().out


def test_a_point_is_no_success_where_the_environment_names_its_wins(chat):
    assert [*map(succeeded, group_of("SaysWon", [WIN, "19", EARLY], chat))] == [True, False, False]


def test_with_returns_a_success_is_above_its_groups_mean(chat):
    group = group_of("Points", [WIN, LATE, "19", EARLY], chat)
    assert [*map(score, group)] == [30, 20, 10, 0]
    assert [*map(succeeded, group)] == [True, True, False, False]
    assert outcomes(group) == pytest.approx([1, 2 / 3, 1 / 3, 0])
    tied = group_of("StepCost", [WIN, WIN], chat)
    assert outcomes(tied) == [0, 0] and not any(map(succeeded, tied))


@pytest.mark.parametrize("seed", range(40))
def test_a_crash_never_ranks_above_an_episode_that_ended_properly(chat, seed):
    rng, group = random.Random(seed), group_of("Crash", [WIN, WIN, WIN, LATE, EARLY], chat)
    scale, verdicts = rng.choice([0.01, 1, 100]), rng.random() < 0.3
    for episode in group:
        episode.extra.pop("return", None)
        for t, turn in enumerate(episode.turns):
            if not turn.step.crashed:
                won = rng.random() < 0.5 if verdicts else None
                step = replace(turn.step, reward=scale * rng.uniform(-2, 1), success=won)
                episode.turns[t] = replace(turn, step=step)
    Rewards().read(group)
    for values in [*advantages(group, chat), [*map(score, group)]]:
        assert max(values[3:]) <= min(values[:3])
        assert verdicts or max(values[3:]) < min(values[:3])


def test_trca_trains_the_action_that_crashed_and_deloop_never_prefers_it(chat):
    _, crashed = group = group_of("Crash", [WIN, LATE], chat)
    credits = trca.assign_credit(group, trca.GENERIC, trca.Args())[1]
    last = trca.build_targets([*zip(crashed.turns, credits, strict=True)], chat, "action")[-1]
    assert chat.decode(last.ids) == "press 9" and last.advantage < 0
    assert [call.key for call in deloop.find_loops(Log.of(crashed), ()).calls] == ["1", "2"]


def test_a_crash_is_a_failure_among_all_the_tasks(run_on, capsys):
    crashing = everything(run_on("Uneven", "--eval-tasks 5", payoffs=[1, 1, "crash"]))
    said = capsys.readouterr().out
    failing = everything(run_on("Uneven", "--eval-tasks 5", "plain", payoffs=[1, 1, 0]))
    assert 0 < crashing["eval"]["before"]["success"] == failing["eval"]["before"]["success"] < 1
    for phase in ("before", "after"):
        result = crashing["eval"][phase]
        assert result["task_ids"] == [f"test-{i}" for i in range(5)] and result["n"] == 5
    assert crashing["eval"]["before"]["errors"] > 0
    assert re.search(r"\d+ episodes crashed.*ValueError: no such key", said)


@pytest.mark.parametrize("script", ["cope"], indirect=True)
def test_cope_learns_from_a_crash_what_it_learns_from_a_failure(run_on):
    crashing = everything(run_on("Uneven", payoffs=[1, 1, "crash"]))
    assert crashing["metrics"][0]["grad_norm"] > 0
    failing = everything(run_on("Uneven", name="plain", payoffs=[1, 1, 0]))
    assert crashing["weights"] == failing["weights"]


def numbers_in(out):
    rows = [*lines(out / "metrics.jsonl"), json.loads((out / "eval.json").read_text())]
    return json.dumps(rows + everything(out)["retrospections"])


def test_returns_give_a_mean_return_and_no_success_rate(run_on, capsys):
    out = run_on("Uneven", payoffs=[-0.5, -3, -7])
    run, said = everything(out), capsys.readouterr().out
    assert not re.search(r'(success|ci95)":', numbers_in(out)) and "% success" not in said
    before = [e for e in run["episodes"] if e["phase"] == "before" and e.get("kind") != "noisy"]
    assert run["eval"]["before"]["score"] == fmean(sum(e["rewards"]) for e in before)
    assert "above their group's mean return" in said and run["metrics"][0]["grad_norm"] > 0


def test_a_later_return_that_is_not_0_or_1_withdraws_the_success_rate(script, run_on, capsys):
    out = run_on("Uneven", payoffs=[10, 20, 0], plain="test")
    assert "this environment has no success rate" in capsys.readouterr().out
    script.module.main(["--resume", "--out", str(out), "--updates", "3"])
    assert not re.search(r'(success|ci95)":', numbers_in(out))
    assert len(lines(out / "metrics.jsonl")) == 3


@one_script
def test_the_success_of_rows_that_were_logged_before_that_is_never_drawn(script, run_on):
    out = run_on("Uneven", "--tasks-per-update 1", payoffs=[1, 0, 0])
    stored = json.loads((out / "args.json").read_text())
    stored["args"]["env_args"] = '{"payoffs": [2, 3, 4]}'
    (out / "args.json").write_text(json.dumps(stored))
    for updates in ("3", "4"):
        script.module.main(["--resume", "--out", str(out), "--updates", updates])
    assert [row["update"] for row in lines(out / "metrics.jsonl")] == [1, 2, 3, 4]
    assert ["success" in row for row in lines(out / "metrics.jsonl")] == [True, True, False, False]
    assert "success" not in (out / "eval.json").read_text() + json.dumps(record(out))
    drawn = re.findall(r"<figure>\s*<b>(.*?)</b>", (out / "report.html").read_text())
    assert "score" in drawn and not [name for name in drawn if "success" in name]


def test_no_json_file_holds_nan(script, run_on):
    more = "--noisy-share 0" * (script is SCRIPTS["agent_reflex"])
    out = run_on("Holed", more)
    for file in out.rglob("*.json"):
        strict_json(file.read_text())
    rows = [strict_json(row) for f in out.rglob("*.jsonl") for row in f.read_text().splitlines()]
    assert rows


@pytest.fixture(scope="module")
def weak_start(tmp_path_factory):
    out = tmp_path_factory.mktemp("locks") / "start"
    cope.main(["--env", f"{LOCKS}:Lock", *FAST, "--model", "tiny", *WEAK, "--out", str(out)])
    return out


FAST, WEAK = ["--no-compile", "--dtype", "float32"], ["--warm-skill", "0.65", "--updates", "0"]


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("lock", "Crash Nan Hang StepCost Graded Negative Points".split())
def test_each_lock_teaches_the_plain_one(weak_start, lock, tmp_path):
    def run(env, model, name, *more):
        flags = ["--env", f"{LOCKS}:{env}", "--model", str(model / "model"), *FAST, *more]
        cope.main([*flags, "--out", str(tmp_path / name)])
        return json.loads((tmp_path / name / "eval.json").read_text())

    start = json.loads((weak_start / "eval.json").read_text())["before"]["success"]
    told = run(lock, weak_start, "run", "--updates", "12", "--env-timeout", "0.5")
    truth = run("Lock", tmp_path / "run", "truth", "--eval-only")["before"]["success"]
    print(f"{lock}: {start:.1%} to {truth:.1%}")
    assert 0.2 < start < 0.45 and truth > start + 0.2
    assert told["before"].get("success", start) == start
    assert told["after"].get("success", truth) == truth


def test_trca_gives_a_crash_no_credit_for_escaping_later_penalties(chat):
    group = [scripted(chat, ["nonsense"] * 4, None, reward=0) for _ in range(2)]
    (crashed,) = group_of("Crash", [EARLY], chat)
    *proper, (crash,) = trca.assign_credit(
        [*group, replace(crashed, start=group[0].start)], trca.GENERIC, trca.Args()
    )
    assert crash.advantage < min(steps[0].advantage for steps in proper)
    assert crash.step_advantage <= min(steps[0].step_advantage for steps in proper)


def test_an_evaluations_crash_has_the_same_return_whatever_training_has_met(chat):
    rewards = Rewards()
    group_of("CostlyCrash", [WIN], chat, rewards)
    (before,) = group_of("CostlyCrash", [EARLY], chat, rewards)
    rewards.read([scripted(chat, ["a"], None, reward=-50)])
    (after,) = group_of("CostlyCrash", [EARLY], chat, rewards)
    assert score(before) == score(after) == -4


def test_a_win_that_pays_nothing_still_beats_a_crash(chat):
    group = [scripted(chat, ["a"], None, reward=0), *group_of("Crash", [EARLY], chat)]
    assert outcomes(group)[0] > outcomes(group)[1]


@one_script
def test_a_first_verdict_that_comes_late_is_believed(run_on):
    result = everything(run_on("LateVerdict", "--dev-tasks 8"))
    assert result["eval"]["before"]["success"] == result["eval"]["after"]["success"] == 0
    train = [e for e in result["episodes"] if (e["phase"], e["update"]) == ("train", 1)]
    assert result["metrics"][0]["success"] == fmean(sum(e["rewards"]) == -3 for e in train) > 0
