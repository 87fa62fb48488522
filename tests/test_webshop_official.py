"""WebShop on the benchmark's small set, against recordings of the original."""

import json

import pytest

import cope
from benchmarks.webshop_fidelity import compare
from common.envs.webshop import WebShop


@pytest.fixture(scope="module")
def agreement(webshop_data):
    return {name: held / tried for name, (held, tried) in compare(webshop_data).items()}


def test_pages_are_the_originals_wherever_search_returns_the_same_items(agreement):
    assert agreement["same page"] == 1
    assert agreement["results page with the same items in the same order"] > 0.4


def test_rewards_are_the_originals_but_for_the_tagger(agreement):
    assert agreement["same reward, given spaCy's nouns"] == agreement["same success"] == 1
    assert agreement["same reward"] >= 0.95


def test_search_finds_lucenes_top_hit(agreement):
    assert agreement["same top search hit"] >= 0.95


def test_every_goal_can_be_met(agreement):
    assert agreement["exact purchase scores 1"] == 1


def test_the_splits_are_the_official_ones(webshop_data):
    env = WebShop(str(webshop_data))
    assert env.tasks("test") + env.tasks("dev") + env.tasks("train") == list(map(str, range(6910)))
    assert (len(env.tasks("test")), len(env.tasks("dev"))) == (500, 1000)


def test_cope_trains_and_evaluates_on_it(webshop_data, tmp_path):
    flags = "--model tiny --warm-start 2 --warm-batch 5 --updates 1 --tasks-per-update 2"
    flags += " --group-size 2 --eval-tasks 3 --max-turns 4 --no-compile"
    cope.main([*flags.split(), "--data", str(webshop_data), "--out", str(tmp_path)])
    result = json.loads((tmp_path / "eval.json").read_text())
    assert "small set (1,000 products, 6,910 synthetic goals)" in result["data"]
    assert result["before"]["task_ids"] == result["after"]["task_ids"] == ["0", "1", "2"]
