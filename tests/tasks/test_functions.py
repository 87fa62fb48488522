"""Classes and reward functions in TRL's shape."""

import json
import random
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, everything, lines
from speaking import FLAGS, speak_for_the_model

import cope
import trca
from common import Environments, Move, Rewards, UserError, score, succeeded
from common.envs.check import check
from common.tasks.rows import Rows

STOCK = f"{ROOT}/examples/stock.py:Stock"
ROWS = [{"item": "nut", "have": have, "want": have + 3} for have in range(40)]
GAME = '''
import asyncio, random

class Dice:
    def __init__(self, sides=1000):
        self.sides = sides

    def reset(self, **row):
        self.total = 0
        return f" You have {random.randint(1, self.sides)}."

    def roll(self) -> int:
        """Roll a die."""
        self.total += 1
        return random.randint(1, self.sides)

    def phone(self) -> str:
        """Call a friend."""
        raise ConnectionRefusedError("no line")

class Waiting(Dice):
    async def meet(self) -> str:
        """Wait for another episode."""
        await asyncio.wait_for(BARRIER.wait(), 5)
        return "met"

    async def get_reward(self):
        return 0.5

class Undescribed(Dice):
    def peek(self): ...

BARRIER, SEEN = asyncio.Barrier(2), []

def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b

def rolls(environments, **_):
    return [env.total for env in environments]

def exact(completions, answer, **given):
    SEEN.append(given | {"completions": completions})
    texts = [c if isinstance(c, str) else c[-1]["content"] for c in completions]
    return [float(text == right) for text, right in zip(texts, answer)]

def abstains(prompts, **_):
    return [None] * len(prompts)
'''


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play(envs, *replies, task=None, seed=0):
    (episode,) = envs.start([task or envs.tasks("train")[0]], [seed])
    for reply in replies:
        envs.step([Move(episode, reply)])
    return envs.finish([episode])[0]


def results(episode):
    return [message["content"] for turn in episode.turns for message in turn.step.messages]


@pytest.fixture
def stock(tmp_path):
    with Environments(STOCK, data=write(tmp_path / "rows.jsonl", ROWS)) as envs:
        yield envs


@pytest.fixture
def game(tmp_path):
    (tmp_path / "game.py").write_text(textwrap.dedent(GAME))

    def make(name, rows=None, **keywords):
        data = rows and write(tmp_path / "rows.jsonl", rows)
        return Environments(f"{tmp_path}/game.py:{name}", data=data, env_args=json.dumps(keywords))

    return make


@pytest.mark.parametrize(
    "reply",
    [
        call("order", item="nut", quantity=3),
        '{"name": "order", "arguments": "{\\"item\\": \\"nut\\", \\"quantity\\": 3}"}',
        "<function=order><parameter=item>nut</parameter><parameter=quantity>3</parameter></function>",
        call("get_stock", item="nut") + call("order", item="nut", quantity=3),
        "order nut 3",
    ],
)
def test_public_methods_are_tools_in_any_models_form(stock, reply):
    episode = play(stock, reply, "Done.")
    assert [*episode.tools] == ["get_stock", "order"]
    assert episode.tools["order"]["parameters"]["properties"]["quantity"]["type"] == "integer"
    assert results(episode)[-1] == "ordered" and episode.end == "done" and succeeded(episode)
    assert not succeeded(play(stock, "Done."))


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        (call("get_stock", item="egg"), "unknown item egg"),
        (call("order", item="nut"), "missing 1 required"),
        (call("get_reward"), "no tool get_reward"),
        (call("__init__"), "no tool __init__"),
        ('<tool_call>{"name": "order", "arguments": {"quantity": 5 - 2}}', "cannot be read"),
    ],
)
def test_a_mistake_goes_back_to_the_model(stock, reply, error):
    episode = play(stock, reply, call("order", item="nut", quantity=3), "Done.")
    assert results(episode)[0].startswith("{'error': ") and error in results(episode)[0]
    assert not episode.turns[0].step.valid and succeeded(episode)


def test_a_win_at_the_turn_limit_is_a_success_and_no_graded_return(stock):
    episodes = [play(stock, call("order", item="nut", quantity=n)) for n in (3, 4)]
    (rewards := Rewards()).read(episodes)
    assert episodes[0].end == "turn_limit" and rewards.reading == "binary"
    assert [*map(succeeded, episodes)] == [True, False]


def test_a_lost_connection_is_an_outage(game):
    assert play(game("Dice", reward_funcs="rolls"), call("phone")).end == "outage"


def test_global_randomness_follows_the_seed_alone(game):
    envs, before = game("Dice", reward_funcs=["rolls"], sides=10**9), random.getstate()
    together = envs.start(["2000"] * 3, [1, 2, 1])
    envs.step([Move(episode, call("roll")) for episode in together])
    first, other, same = (episode.messages() for episode in together)
    assert first == same != other and random.getstate() == before
    assert play(envs, call("roll"), seed=1).messages() == first


def test_coroutines_wait_together_and_rewards_add_up(game):
    envs = game("Waiting", reward_funcs=["rolls", "abstains"], reward_weights=[2, 7])
    episodes = envs.start(["2000"] * 2, [0, 1])
    for reply in (call("meet"), call("roll"), "Done."):
        envs.step([Move(episode, reply) for episode in episodes])
    assert [(results(e)[0], score(e)) for e in episodes] == [("met", 2.5)] * 2


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_reward_function_and_rows_are_an_environment(game, as_chat):
    def prompt(text):
        return [{"role": "user", "content": [{"type": "text", "text": text}]}] if as_chat else text

    envs = game("exact", [{"prompt": prompt(f"Say {n}."), "answer": f"{n}"} for n in range(30)])
    number = play(envs).start.messages[0]["content"][4:-1]
    right, wrong = play(envs, number), play(envs, call("add", a=1, b=2))
    assert (score(right), right.turns[0].action.key, right.end) == (1, number, "done")
    assert (score(wrong), wrong.end) == (0, "done")


def test_a_reward_function_sees_the_rollout_as_trl_gives_it(game):
    rows = [{"prompt": [{"role": "user", "content": f"{n}?"}], "answer": "3"} for n in range(30)]
    envs = game("exact", rows, tools=["add"])
    played = play(envs, "Hm. " + call("add", a=1, b=2), "3")
    played.turns.pop()
    (rewound,) = envs.reset([played])
    envs.step([Move(rewound, "3")])
    first, second = envs.make.args[0].module.SEEN
    function = {"name": "add", "arguments": {"a": 1, "b": 2}}
    calls = [{"type": "function", "function": function}]
    assert score(rewound) == 1 and first["completions"] == second["completions"]
    assert first["completions"] == [
        [
            {"role": "assistant", "content": "Hm.", "tool_calls": calls},
            {"role": "tool", "name": "add", "content": "3"},
            {"role": "assistant", "content": "3"},
        ]
    ]


@pytest.mark.parametrize(
    ("name", "rows", "keywords", "cause"),
    [
        ("Dice", None, {}, r'no reward.*"reward_funcs": \["rolls", "exact", "abstains"\]'),
        ("Dice", None, {"reward_funcs": "role"}, "has no function role"),
        ("Dice", None, {"reward_funcs": "rolls", "side": 1}, "unexpected keyword"),
        ("Dice", None, {"reward_funcs": "rolls", "reward_weights": [1, 2]}, "must list 1"),
        ("Undescribed", None, {"reward_funcs": "rolls"}, "the tool peek cannot be described"),
        ("exact", None, {}, "give --data"),
        ("exact", [{"prompt": "a"}, {"question": "b"}], {}, "line 2 of .*prompt"),
        ("exact", [{"prompt": "a"}, 5], {}, "line 2 of .*should be a dict"),
        (
            "exact",
            [{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}],
            {},
            "only text",
        ),
    ],
)
def test_a_mistake_in_the_setup_is_named_at_once(game, name, rows, keywords, cause):
    with pytest.raises(UserError, match=cause):
        game(name, rows, **keywords)


def test_columns_that_reset_cannot_take_are_named(tmp_path):
    with pytest.raises(UserError, match="do not fit `reset`.*want"):
        Environments(STOCK, data=write(tmp_path / "rows.jsonl", [{"item": "a", "have": 1}]))


def test_a_column_that_a_row_lacks_is_none(game):
    envs = game("exact", [{"prompt": "a", "answer": "b"}, *({"prompt": f"{n}"} for n in range(30))])
    episodes = [play(envs, "b", task=task) for tasks in envs.splits.values() for task in tasks]
    assert sum(map(score, episodes)) == 1 and {episode.end for episode in episodes} == {"done"}


def test_a_rows_split_depends_on_that_row_alone(tmp_path):
    rows = [{"prompt": f"Say {n}."} | ({"hint": "a"} if n % 2 == 0 else {}) for n in range(2000)]
    write(file := tmp_path / "rows.jsonl", rows)
    splits = Rows(file).splits
    assert [round(len(tasks) / 200) for tasks in splits.values()] == [8, 1, 1]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert Rows(tmp_path / "rows.parquet").splits == splits
    saved = "\r\n".join(json.dumps(row) for row in rows[::-1] + rows[:500])
    file.write_text(saved, "utf-8-sig")
    assert Rows(file).splits == splits


def test_named_splits_are_kept_and_a_row_in_two_is_held_out(tmp_path):
    write(tmp_path / "rows" / "train.jsonl", ROWS[:30])
    write(tmp_path / "rows" / "validation.jsonl", ROWS[30:35])
    write(tmp_path / "rows" / "test.jsonl", ROWS[35:] + ROWS[:1])
    rows = Rows(tmp_path / "rows")
    have = {split: {rows[task]["have"] for task in tasks} for split, tasks in rows.splits.items()}
    assert have == {"train": {*range(1, 30)}, "dev": {*range(30, 35)}, "test": {0, *range(35, 40)}}


@pytest.mark.parametrize("count", range(2, 12))
def test_a_small_file_still_has_a_task_to_train_on_and_one_to_test(tmp_path, count):
    write(file := tmp_path / "rows.jsonl", [{"prompt": f"{count} {n}"} for n in range(count)])
    assert Rows(file).splits["train"] and Rows(file).splits["test"]


def test_copies_of_one_prompt_are_the_tasks_of_a_game(game):
    envs = game("Dice", [{"prompt": "Play."}] * 200, reward_funcs="rolls")
    assert sum(map(len, envs.splits.values())) == 200 and len(envs.tasks("test")) > 5
    assert play(envs).start.messages[0]["content"].startswith("Play. You have ")


def test_check_calls_the_tools(game, tmp_path, capsys):
    check(STOCK, data=str(ROOT / "examples" / "stock.jsonl"))
    assert "reward is not checked" in capsys.readouterr().out
    check(f"{ROOT}/examples/badges.py:Badges")
    with pytest.raises(SystemExit):
        check(STOCK, data=write(tmp_path / "rows.jsonl", ROWS), replies=("Done.",))
    assert "reward never varies" in capsys.readouterr().out


def test_the_readmes_example_is_the_file():
    shown = (ROOT / "examples" / "stock.py").read_text()
    assert f"```python\n{shown}```" in (ROOT / "README.md").read_text()
    assert len(lines(ROOT / "examples" / "stock.jsonl")) > 1000


def test_a_forecast_keeps_a_calls_tags_and_a_closing_message_is_not_malformed(stock):
    order = call("order", item="nut", quantity=3)
    episode = play(stock, f"I order.\n{order}", "Done.")
    assert cope.action_chunk(episode, 0, 2, invalid_filter=False) == [order]
    closing = trca.transitions(episode)[-1]
    assert closing.action is None and not trca.verdict(trca.INVALID["malformed"], closing)


def test_each_script_trains_on_the_example(script, chat, model_folder, tmp_path, monkeypatch):
    def choices(episode):
        if "ordered" in results(episode):
            return ["Done."]
        return ["order nut 3", "order nut 4"] if episode.turns else ["get_stock nut"]

    speak_for_the_model(monkeypatch, chat, choices)
    flags = ["--env", STOCK, "--data", write(tmp_path / "rows.jsonl", ROWS), *FLAGS]
    flags += ["--model", model_folder("llama"), "--out", str(tmp_path / "run")]
    script.module.main([*script.flags, *flags])
    run = everything(tmp_path / "run")
    assert any(row["grad_norm"] > 0 for row in run["metrics"])
    assert {sum(row["rewards"]) for row in run["episodes"]} == {0, 1}
    assert not any(row["error"] for row in run["episodes"])
