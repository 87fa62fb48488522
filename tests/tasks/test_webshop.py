"""WebShop on its built-in tasks, and on a few products in the official files' format."""

import json
import os
import random
import subprocess
import sys

import pytest
from helpers import ROOT
from webshop_files import FILES, product, write_files

from common import UserError
from common.tasks.webshop import WebShop


def do(env, text):
    return env.step(env.parse(text))


def demonstrate(env, task, skill):
    env.reset(task, seed=0)
    rng = random.Random(task)
    for _ in range(15):
        step = do(env, env.demonstrate(rng, skill))
        assert step.valid
        if step.done:
            break
    return step


@pytest.mark.parametrize(
    ("text", "key", "written"),
    [
        ("search[Red Hat]", "search[red hat]", "search[Red Hat]"),
        ("Thought: not click[a].\nAction: click[B]", "click[b]", "click[B]"),
        ("first\nclick[a]\nclick[b]", "click[a]", "click[a]"),
        ("click[a]\n</think>click[b]", "click[b]", "click[b]"),
        ("<think>\nclick[a]\n</think>\n\nclick[b]", "click[b]", "click[b]"),
        ("<action>search[a]</action> [done]", "search[a]", "search[a]"),
        ("click[a [b]", "click[a [b]", "click[a [b]"),
        ("<action>click[size [xl]]</action>", "click[size [xl]]", "click[size [xl]]"),
    ],
)
def test_the_action_of_a_reply(text, key, written):
    action = WebShop().parse(text)
    assert (action.key, text[slice(*action.span)]) == (key, written)


@pytest.mark.parametrize(
    "text", ["", "buy it", "click[]", "search[red", "I could click[a] now", "<think>\nclick[a]"]
)
def test_a_reply_without_an_action_is_refused_and_changes_nothing(text):
    env = WebShop()
    start, step = env.reset("train-0", seed=0), do(env, text)
    assert (step.valid, step.done) == (False, False) and step.facts.items() <= start.facts.items()


def test_no_reply_crashes_the_shop():
    env, rng = WebShop(), random.Random(0)
    pieces = [
        "search[",
        "click[",
        "]",
        "]",
        "s",
        "hat",
        " ",
        "\n",
        "< prev",
        "next >",
        "b1",
        "é",
        "'",
    ]
    for task in env.tasks("train")[:30]:
        env.reset(task, seed=0)
        assert do(env, "search[s]").messages[0]["content"] == "No results."
        for _ in range(100):
            step = do(env, rng.choice(pieces[:2]) + "".join(rng.choices(pieces, k=2)) + "]")
            assert step.messages[0]["content"] and not step.done
            assert env.parse(env.demonstrate(rng, 0.5))


def test_the_expert_always_wins_and_bad_habits_often_lose():
    env = WebShop()
    tasks = env.tasks("dev")[:100]
    assert all(demonstrate(env, task, 1).success for task in tasks)
    assert 15 < sum(bool(demonstrate(env, task, 0.4).success) for task in tasks) < 45


def test_held_out_tasks_ask_for_things_that_training_never_does():
    env, wanted = WebShop(), {}
    for split in ("train", "dev", "test"):
        wanted[split] = {env.source.open(t)[1].product.title for t in env.tasks(split)[:500]}
    assert [len(titles) for titles in wanted.values()] == [70, 10, 20]
    assert len(set.union(*wanted.values())) == 100


def test_after_a_vague_search_neither_place_nor_code_tells_the_right_item():
    env, places, codes = WebShop(), [], []
    for task in env.tasks("train")[:400]:
        shop, goal = env.source.open(task)
        places.append(shop.search(goal.product.query).index(goal.product))
        codes.append(goal.product.asin)
    assert max(map(places.count, places)) < 0.35 * 400
    assert max(map(codes.count, codes)) < 0.15 * 400


def test_a_task_is_the_same_in_another_process():
    code = (
        "import runpy, sys, types; sys.modules['common'] = types.ModuleType('common');"
        "sys.modules['common'].__path__ = ['common'];"  # without its __init__, which loads torch
        "from common.tasks.webshop import WebShop;"
        "e = WebShop(); e.reset('test-7', seed=5);"
        "print(e.goal.instruction, [(p.asin, p.title, p.options) for p in e.shop.products])"
    )
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in ("1", "2")
    }
    assert len(outputs) == 1


@pytest.fixture
def shop(tmp_path, request):
    """At the start of the goal that asks for a large shirt in 228black."""
    env = WebShop(write_files(tmp_path), pages=getattr(request, "param", None))
    wanted = [("color", "228black"), ("size", "l")]
    env.reset(str([goal.options for goal in env.source.goals].index(wanted)), seed=0)
    return env


@pytest.mark.parametrize(
    ("clicks", "reward"),
    [
        (["b01", "228black", "l"], 1),
        (["b01", "228black", "l", "features", "< prev"], 1),
        (["b01", "228black", "l", "s"], 4 / 5),
        (["b01", "228black", "l", "< prev", "b01"], 3 / 5),
        (["b02", "228black", "l"], 3 / 5),  # too expensive, and not slim
        (["b03"], 0),  # the wrong kind of thing
    ],
)
def test_rewards_worked_by_hand(shop, clicks, reward):
    do(shop, "search[shirts lamp]")
    assert all(do(shop, f"click[{label}]").valid for label in clicks)
    step = do(shop, "click[Buy Now]")
    assert (step.done, step.reward, step.success) == (True, pytest.approx(reward), reward == 1)
    assert not any(character.isdigit() for character in step.messages[0]["content"])


def test_short_pages(shop):
    def page(text):
        return do(shop, text).messages[0]["content"]

    assert page("search[shirt]") == "1: $12 Linen Shirt\n2: $900 Silk Shirt"
    assert page("search[linen shirt]") == "The same results."
    assert page("search[silk shirt]") == "1: $900 Silk Shirt\n2: $12 Linen Shirt"
    assert page("click[3]") == "Invalid action."
    assert page("click[2]") == "$12.5 Linen Shirt\ncolor: 228black; red | white\nsize: s; l"
    assert page("click[l]") == "Chosen: l. Not chosen: color"
    assert page("click[description]") == "Café quality."
    assert page("click[< prev]").endswith("color: 228black; red | white\nsize: l chosen")
    assert page("click[228black]") == "Chosen: l; 228black"
    assert page("click[< prev]") == "1: $900 Silk Shirt\n2: $12 Linen Shirt"
    assert page("click[next >]") == page("search[zebra]") == "No results."


def test_facts_hold_no_more_of_a_title_than_a_short_page_shows(tmp_path, monkeypatch):
    title = " ".join(f"shirt{i}" for i in range(20))
    monkeypatch.setitem(FILES, "items_shuffle_1000.json", [product("B01", title, "$12.50")])
    env = WebShop(write_files(tmp_path))
    env.reset("0", seed=0)
    results, item = do(env, "search[shirt19]"), do(env, "click[1]")
    assert results.facts["listed"] == [("shirt0 shirt1 shirt2 shirt3 shirt4 shirt5", "$12")]
    assert results.messages[0]["content"].endswith("shirt5")
    assert f"{item.facts['title']}\n" in item.messages[0]["content"]
    assert item.facts["title"].endswith("shirt11")


@pytest.mark.parametrize("goals", ["synthetic", "human"])
def test_the_demonstrator_never_searches_for_a_products_hidden_kind(tmp_path, monkeypatch, goals):
    hidden = product("B01", "Linen Shirt", "$12.50", query="secret shirts")
    monkeypatch.setitem(FILES, "items_shuffle_1000.json", [hidden])
    env = WebShop(write_files(tmp_path), goals=goals)
    request = env.reset("0", seed=0).facts["instruction"].lower()
    for skill in (0, 1):
        query = env.demonstrate(random.Random(0), skill).removeprefix("search[")[:-1]
        assert query and all(word in request for word in query.lower().split())


@pytest.mark.parametrize("shop", ["compact"], indirect=True)
def test_compact_pages(shop):
    def page(text):
        return do(shop, text).messages[0]["content"]

    assert page("search[shirt]") == "$12.5 Linen Shirt B01\n$900.0 to $1200.0 Silk Shirt B02"
    assert page("click[b01]") == "$12.5 Linen Shirt\ncolor: [228black] [red | white]\nsize: [s] [l]"
    assert page("click[l]") == "$12.5 Linen Shirt\ncolor: [228black] [red | white]\nsize: l chosen"
    assert page("click[b02]") == "Invalid action."
    assert page("click[description]") == "Café quality."
    assert page("search[the]") == page("search[zebra]") == "No results."


def test_the_full_set_has_the_goals_that_people_wrote(tmp_path):
    write_files(tmp_path)
    for name in ("items_shuffle", "items_ins_v2"):
        (tmp_path / f"{name}_1000.json").rename(tmp_path / f"{name}.json")
    env = WebShop(str(tmp_path))
    assert env.description == "WebShop, full set (3 products, 1 human goals), short pages"
    assert demonstrate(env, "0", 1).success
    assert env.goal.instruction.startswith("i want a black shirt, and price lower than")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_an_editor_saves_them_read_the_same(tmp_path, encoding):
    def write(content):
        text = json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False)
        return (text + "\n\n").replace("\n", "\r\n").encode(encoding)

    clean, saved = WebShop(write_files(tmp_path / "a")), WebShop(write_files(tmp_path / "b", write))
    assert saved.source.goals == clean.source.goals
    assert saved.source.shop.products == clean.source.shop.products


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("items_shuffle_1000.json", None, "items_shuffle_1000.json not found"),
        ("items_shuffle_1000.json", "<html>Quota exceeded</html>", "items_shuffle_1000.json .JSON"),
        ("items_shuffle_1000.json", '[{"asin": "B01", "na', "items_shuffle_1000.json .JSON"),
        ("items_shuffle_1000.json", "[" * 100_000, "items_shuffle_1000.json .*100 levels"),
        ("items_shuffle_1000.json", "[]", "no entries"),
        ("items_shuffle_1000.json", "{}", "should be a list"),
        ("items_shuffle_1000.json", '[{"asin": "B01"}]', "product 1 of .*small_description"),
        ("items_shuffle_1000.json", json.dumps([product("B01", 7, "$1")]), "name should be a str"),
        ("items_shuffle_1000.json", json.dumps([product("B01", "A", "12")]), "pricing"),
        ("items_ins_v2_1000.json", '{"B01": 3}', "B01 in .*items_ins_v2_1000.json"),
        ("items_ins_v2_1000.json", '{"B77": {}}', "has no goal"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    write_files(tmp_path)
    if content is None:
        (tmp_path / name).unlink()
    else:
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        WebShop(str(tmp_path))
