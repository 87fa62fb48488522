"""A collapse loses nothing, and noise is not taken for one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TOY_ENVS, everything, nudge, stored_pairs, torchrun
from scripts import SCRIPTS, one_script

import cope
import deloop
import roft
from common.run import Checkpoints, tensors
from common.run.checkpoints import CLEAR, is_worse
from common.run.folder import Folder
from common.run.interrupts import Interrupts


@pytest.fixture(scope="module")
def taught(model_folder, tmp_path_factory):
    """A model that solves most of Doors."""
    out = tmp_path_factory.mktemp("taught") / "run"
    flags = [*SCRIPTS["cope"].flags, "--env", f"{TOY_ENVS}:Doors", "--model", model_folder("llama")]
    flags += "--warm-start 120 --warm-lr 1e-2 --warm-skill 0.9 --updates 0".split()
    cope.main([*flags, "--max-reply-tokens", "8", "--out", str(out)])
    return out / "model"


def wreck(monkeypatch, at, size=1.0):
    """The weights are ruined after that update, as by too high a learning rate."""
    updates = Checkpoints.updates

    def wrecking(saver, *given):
        for update in updates(saver, *given):
            yield update
            if update == at:
                nudge(saver.policy.weights().values(), size)

    monkeypatch.setattr(Checkpoints, "updates", wrecking)


def flags_for(script, taught, tmp_path):
    more = {
        "agent_reflex": "--stages orpo --no-opd --fault-rate 0",
        "deloop": f"--pairs {tmp_path}/p",
    }
    side = {role: [{"role": role, "content": "wait"}] for role in ("user", "assistant")}
    pair = {"prompt": side["user"], "chosen": side["assistant"], "rejected": side["assistant"]}
    (tmp_path / "p").write_text(json.dumps(pair))
    common = f"--model {taught} --dev-tasks 16 --eval-tasks 8 --max-reply-tokens 8 --lr 1e-5"
    return f"{common} --updates 3 {more.get(script.module.__name__, '')}"


def test_after_a_collapse_the_model_is_the_best_and_both_are_reported(
    script, run_on, taught, tmp_path, monkeypatch, capsys
):
    flags = flags_for(script, taught, tmp_path)
    wreck(monkeypatch, at=3)
    out = run_on("Doors", flags)
    result = everything(out)["eval"]
    assert result["last"]["success"] == 0 and result["after"]["success"] >= 0.5
    assert result["rolled_back_to"] in (
        "the start",
        "update 1",
        "update 2",
        "the end of fine-tuning",
    )
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert "Training collapsed" in text and "last weights" in text
    again = run_on("Doors", f"{flags} --model {out}/model --eval-only", "again")
    assert json.loads((again / "eval.json").read_text())["before"] == result["after"]
    whole = everything(out)
    script.module.main(["--resume", "--out", str(out)])
    assert everything(out) == whole


@one_script
def test_the_start_can_be_the_best_and_no_test_task_chooses(
    script, run_on, taught, tmp_path, monkeypatch
):
    tried = []

    def spy(rollout, *given, trial=cope.episode_trial):
        return trial(lambda *a: tried.extend(e.task for e in a[3]) or rollout(*a), *given)

    monkeypatch.setattr(cope, "episode_trial", spy)
    run = everything(run_on("Doors", f"{flags_for(script, taught, tmp_path)} --lr 0.3"))
    assert run["eval"]["rolled_back_to"] == "the start"
    assert run["weights"] == (taught / "model.safetensors").read_bytes()
    assert {task.partition("-")[0] for task in tried} == {"dev"}


@pytest.mark.slow
@one_script
def test_two_ranks_roll_back_together(script, taught, tmp_path):
    flags = [
        *script.flags,
        "--env",
        f"{TOY_ENVS}:Doors",
        *flags_for(script, taught, tmp_path).split(),
    ]
    torchrun(script.module.__file__, *flags, "--lr", "0.3", "--out", tmp_path / "run")
    assert everything(tmp_path / "run")["weights"] == (taught / "model.safetensors").read_bytes()


@one_script
def test_a_healthy_run_is_the_same_with_and_without_the_checks(script, run_on, taught, tmp_path):
    flags = f"{flags_for(script, taught, tmp_path)} --lr 1e-3"
    assert everything(run_on("Doors", flags)) == everything(
        run_on("Doors", f"{flags} --dev-tasks 0", "unchecked")
    )


@one_script
def test_weights_that_are_not_finite_still_leave_the_best(
    script, run_on, taught, tmp_path, monkeypatch, capsys
):
    wreck(monkeypatch, at=1, size=torch.nan)
    with pytest.raises(SystemExit, match="2"):
        run_on("Doors", flags_for(script, taught, tmp_path))
    assert "best weights on dev tasks, from the start" in capsys.readouterr().err
    saved = tmp_path / "run" / "model" / "model.safetensors"
    assert saved.read_bytes() == (taught / "model.safetensors").read_bytes()


@pytest.mark.parametrize("script", ["roft"], indirect=True)
def test_rofts_stop_does_not_save_the_collapsed_model(run_on, monkeypatch):
    start = everything(run_on("Coin", "--updates 0", "start"))
    monkeypatch.setattr(roft, "collapsed", lambda *_: True)
    run = everything(run_on("Coin", "--updates 9 --dev-tasks 32"))
    assert len(run["metrics"]) == 2 and run["metrics"][0]["grad_norm"] > 0
    assert run["weights"] == start["weights"]


@pytest.mark.parametrize(("lr", "collapses"), [("1e-3", False), ("0.1", True)])
def test_dpo_on_pairs_alone_is_rolled_back_when_it_loses_the_chosen_reply(
    taught, tmp_path, lr, collapses
):
    def pair(i):
        turns = {"prompt": ("user", f"{i} go left"), "chosen": ("assistant", "left")}
        turns["rejected"] = "assistant", "left wait"
        return {k: [{"role": r, "content": c}] for k, (r, c) in turns.items()} | {"run": str(i + 1)}

    (tmp_path / "pairs").write_text(json.dumps([pair(i) for i in range(30)]))
    flags = f"--pairs {tmp_path}/pairs --env none --model {taught} --lr {lr} --lora-rank 0"
    deloop.main(f"{flags} --updates 6 --no-compile --out {tmp_path}/run".split())
    result = json.loads((tmp_path / "run" / "eval.json").read_text())
    assert ("last" in result) == collapses
    assert result["after"]["chosen_logp"] > result["before"]["chosen_logp"] - 2
    splits = stored_pairs(tmp_path / "run")
    assert [len(splits[name]) for name in ("train", "dev", "held_out")] == [26, 1, 3]


def rollbacks(curve, monkeypatch, tmp_path, runs=400):
    """The share of simulated runs that are rolled back, if these are their true success rates."""
    policy, rng = SimpleNamespace(rate=0), np.random.default_rng(0)
    folder = Folder(str(tmp_path), resume=False)
    stored = {folder.tensors(99): curve[-1]}
    monkeypatch.setattr(tensors, "save", lambda path, *_: stored.update({path: policy.rate}))
    monkeypatch.setattr(tensors, "load", lambda path, *_: setattr(policy, "rate", stored[path]))

    def trial(_):
        return [[float(won), 1.0] for won in rng.random(cope.Args.dev_tasks) < policy.rate]

    count = 0
    for _ in range(runs):
        policy.rate = curve[0]
        run = SimpleNamespace(folder=folder, args=cope.Args, state={}, commit=int)
        run.follow_rewards, run.updates_done, run.steps_done = int, 99, 0
        run.interrupts = Interrupts()
        saver = Checkpoints(run, SimpleNamespace(policy=policy, chat=None))
        saver.keep_best(trial)  # checks the start
        for update, rate in enumerate(curve[1:], 1):
            saver.position, policy.rate = update, rate
            saver.check(trial)
        count += saver.has_collapsed()
    return count / runs


@pytest.mark.parametrize(
    ("curve", "low", "high"),
    [
        ([0.12, 0.15, 0.3, 0.5], 0, 0),
        ([0.35] * 4, 0, 0.01),
        ([0.1, 0.5, 0.8, *[0.8] * 6], 0, 0.01),
        ([0.33, 0.1, 0, 0], 0.99, 1),
        ([0.7, 0.8, 0.6, 0.3], 0.99, 1),
    ],
    ids=["rising", "flat", "plateau", "collapse", "late fall"],
)
def test_noise_is_not_taken_for_a_collapse(curve, low, high, monkeypatch, tmp_path):
    assert low <= rollbacks(curve, monkeypatch, tmp_path) <= high


def test_one_or_two_rows_that_flip_are_no_collapse():
    assert not is_worse([[0, 1]] * 2, [[1, 1]] * 2, CLEAR)


def test_a_collapse_from_no_successes_shows_in_the_valid_actions():
    able, babbling = [[0, 0.9]] * 32, [[0, 0.1]] * 32
    assert is_worse(babbling, able, CLEAR) and not is_worse(able, babbling, 0)
    assert not is_worse([[1, 0.1]] * 32, able, 0)
