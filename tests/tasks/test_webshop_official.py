"""WebShop on the benchmark's small set, against recordings of the original."""

import json
import random
import re

import pytest
from helpers import demonstrator, played, saying

import cope
from benchmarks.webshop_fidelity import compare
from common.tasks.webshop import WebShop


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


def demonstrations(data, skill, count):
    env = WebShop(str(data))
    return [played(env, task, demonstrator(skill, task), 6) for task in env.tasks("dev")[:count]]


@pytest.mark.parametrize(("skill", "least", "most"), [(1, 0.93, 1), (0.85, 0.55, 0.75)])
def test_the_expert_wins_and_bad_habits_lose_with_only_the_requests_words(
    webshop_data, skill, least, most
):
    episodes = demonstrations(webshop_data, skill, 400)
    assert least <= sum(bool(e.turns[-1].step.success) for e in episodes) / len(episodes) <= most
    for episode in episodes:
        request = set(re.findall(r"\w+", episode.start.facts["instruction"].lower()))
        for turn in episode.turns:
            verb, *words = re.findall(r"\w+", turn.action.key)
            assert turn.step.valid and (verb == "click" or set(words) <= request)


def test_short_pages_depend_on_the_actions_and_not_on_the_goal(webshop_data):
    env = WebShop(str(webshop_data))
    for episode in demonstrations(webshop_data, 0.6, 50):
        other = random.Random(episode.task).choice(env.tasks("train"))
        again = played(env, other, saying(*(turn.text for turn in episode.turns)))
        assert again.messages()[2:] == episode.messages()[2:]


def test_a_rank_on_a_later_page_opens_the_product_that_the_original_lists_there(webshop_data):
    short, original = WebShop(str(webshop_data)), WebShop(str(webshop_data), pages="original")
    steps = saying("search[shirt]", "click[next >]", "click[12]")
    _, listed, opened = played(short, "0", steps).turns
    _, same, refused = played(original, "0", steps).turns
    assert listed.step.messages[0]["content"].startswith("11: $") and not refused.step.valid
    assert opened.step.facts["product"] == original.page.listed[1].asin
    assert opened.step.facts["product"] in same.step.messages[0]["content"]


def test_cope_trains_and_evaluates_on_it(webshop_data, tmp_path):
    flags = "--model tiny --warm-start 2 --warm-batch 5 --updates 1 --tasks-per-update 2"
    flags += " --group-size 2 --eval-tasks 3 --max-turns 4 --no-compile"
    cope.main([*flags.split(), "--data", str(webshop_data), "--out", str(tmp_path)])
    result = json.loads((tmp_path / "eval.json").read_text())
    assert "small set (1,000 products, 6,910 synthetic goals)" in result["data"]
    assert result["before"]["task_ids"] == result["after"]["task_ids"] == ["0", "1", "2"]
