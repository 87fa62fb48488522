import pytest
from helpers import WORLDS

import cope
from common import Environments, WarmStart, parse_args

FLAGS = "--model tiny --warm-start 3 --warm-batch 5 --device cpu"


def settings(more=""):
    return parse_args(cope.Args, cope.PRESETS, f"{FLAGS} {more}".split())


def start(more=""):
    args = settings(more)
    return cope.starting_model(Environments(args.env), args)


def test_every_baseline_and_ablation_gets_the_same_cached_start(monkeypatch):
    first = start()
    monkeypatch.setattr(WarmStart, "clone", lambda *_: pytest.fail("it trained again"))
    assert start("--aux none") == start("--aux echo --horizon 0 --invalid-filter") == first


def test_what_changes_the_weights_changes_the_folder():
    changes = ["", "--no-teach-forecast", "--seed 1", "--warm-lr 1e-3", "--warm-skill 1"]
    assert len({start(change) for change in changes}) == len(changes)


def test_a_warm_model_keeps_its_preset_and_is_not_warmed_again():
    args = parse_args(cope.Args, cope.PRESETS, ["--model", start(), "--device", "cpu"])
    assert (args.preset, args.warm_start) == ("tiny", 0)


def test_demonstrations_come_from_training_tasks_only():
    envs = Environments("webshop")
    tasks = {episode.task for episode in WarmStart(settings(), envs).episodes}
    assert len(tasks) == 15 and tasks <= set(envs.tasks("train"))


def test_without_a_demonstrator_it_is_skipped_with_a_notice(capsys):
    assert "tiny-" in start(f"--env {WORLDS}:Coin")
    assert "No warm start" in capsys.readouterr().out
