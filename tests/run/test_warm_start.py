from unittest.mock import MagicMock, patch

import pytest

import cope
from common import Environments
from common.run import parse_args
from common.run import warm as warm_start
from common.run.warm.demonstrations import demonstrations, kept_demonstrations
from common.tasks.webshop import WebShop

FLAGS = "--model tiny --warm-start 3 --warm-batch 5 --device cpu"


class Started(Exception):
    pass


def start(more=""):
    """Run cope.py up to where it would load its starting model, and return that folder."""

    def stop(folder, *_, **__):
        raise Started(folder)

    with patch.object(cope, "load_agent", stop), pytest.raises(Started) as started:
        cope.main(f"{FLAGS} --no-compile {more}".split())
    return started.value.args[0]


def test_every_baseline_and_ablation_gets_the_same_cached_start(monkeypatch):
    first = start()
    monkeypatch.setattr(warm_start, "sft", lambda *_: pytest.fail("it trained again"))
    assert start("--aux none") == start("--aux echo --horizon 0 --invalid-filter") == first


def test_what_changes_the_weights_changes_the_folder():
    changes = ["", "--no-teach-forecast", "--seed 1", "--warm-lr 1e-3", "--warm-skill 1"]
    assert len({start(change) for change in changes}) == len(changes)


def test_a_warm_model_keeps_its_preset_and_is_not_warmed_again():
    args = parse_args(cope.Args, cope.PRESETS, ["--model", start(), "--device", "cpu"])
    assert (args.preset, args.warm_start) == ("tiny", 0)


def test_demonstrations_come_from_training_tasks_only():
    envs = Environments("webshop")
    tasks = {episode.task for episode in demonstrations(envs, 15, skill=1, max_turns=2, seed=0)}
    assert len(tasks) == 15 and tasks <= set(envs.tasks("train"))


def test_demonstrations_are_played_once_for_each_key_of_an_environment(monkeypatch):
    options = {"skill": 0.5, "max_turns": 6, "seed": 0, "intercept": None}
    with Environments("webshop") as envs:
        monkeypatch.setattr(envs, "start", starts := MagicMock(side_effect=envs.start))

        def plays(**more):
            starts.reset_mock()
            episodes = kept_demonstrations(envs, 4, **options | more)
            return starts.called, [episode.as_row() for episode in episodes]

        played, rows = plays()
        assert played and plays() == (True, rows)
        monkeypatch.setattr(WebShop, "demonstration_key", "1", raising=False)
        assert [plays(), plays()] == [(True, rows), (False, rows)]
        assert plays(seed=1)[0] and plays(skill=1.0)[0] and plays(intercept=lambda *_: None)[0]
        monkeypatch.setattr(WebShop, "demonstration_key", "2")
        assert plays() == (True, rows)


def test_the_built_in_bugs_are_demonstrated_once_for_each_form_of_the_tools(monkeypatch):
    options = {"skill": 1.0, "max_turns": 8, "seed": 0, "intercept": None}
    with Environments("swe") as envs:
        as_text = kept_demonstrations(envs, 2, **options)
        with monkeypatch.context() as cached:
            cached.setattr(envs, "start", lambda *_: pytest.fail("it played again"))
            assert kept_demonstrations(envs, 2, **options) == as_text
        envs.native_tools = True
        native = kept_demonstrations(envs, 2, **options)
    assert "tools" in native[0].start.messages[0] and "tools" not in as_text[0].start.messages[0]
    assert all(episode.turns[-1].step.success for episode in as_text + native)
