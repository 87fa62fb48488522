"""EnvScaler's files: a made-up environment in their format."""

import json

import pyarrow.parquet
import pytest
from helpers import played, say, saying

from common import Environments, UserError
from common.tasks.tools import Tools
from common.tasks.tools.envscaler import EnvScaler

SOURCE = """
import os
class Shelf:
    def __init__(self):
        self.books = {}
    def lend(self, title, days=7):
        print("lending")
        if title == "secret":
            return os.environ.get("OPENAI_API_KEY")
        if title == "all":
            return bytearray(10**10)
        self.books[title]["days"] = days
        return {"success": True}
"""
PARAMETERS = {"title": {"type": "string"}, "days": {"type": ["integer", "null"]}}
SCHEMA = {"name": "lend", "parameters": {"properties": PARAMETERS, "required": ["title"]}}
SHELF = {
    "env_id": "env_1",
    "env_class_code": SOURCE,
    "environment_introduction": "A bibliothèque.",
    "constraints_rules": ["Lend for days."],
    "tools": [{"type": "function", "function": SCHEMA}],
}
CHECKS = [
    'final_state["books"]["Emma"]["days"] == 3',
    'final_state["books"]["Kim"] == initial_state["books"]["Kim"]',
    '"Emma" in final_state["books"]',
]


def task(name="t", checks=CHECKS, **more):
    functions = [{"check_func": f"def check_func(final_state):\n    return {c}"} for c in checks]
    return {
        "task_id": name,
        "env_id": "env_1",
        "env_class_name": "Shelf",
        "init_config": {"books": {"Emma": {"days": 0}, "Kim": {"days": 0}}},
        "task": "Lend Emma for 3 days.",
        "checklist_with_func": functions,
    } | more


def folder(path, tasks, shelves=None, encoding="utf-8"):
    text = json.dumps(shelves or {"env_1": SHELF}, indent=2, ensure_ascii=False)
    (path / "envs.json").write_text(text, encoding=encoding)
    (path / "tasks.json").write_text(json.dumps(tasks), encoding=encoding)
    return str(path)


@pytest.mark.parametrize("store", [dict, json.dumps])
def test_tasks_may_be_in_parquet(tmp_path, store):
    rows = [task("a"), task("b", init_config={"books": {"Ulysses": {"days": 2}}})]
    folder(tmp_path, rows)
    tasks = EnvScaler(tmp_path).by_id
    rows = [row | {"init_config": store(row["init_config"])} for row in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "tasks.parquet")
    (tmp_path / "tasks.json").unlink()
    assert EnvScaler(tmp_path).by_id == tasks


def lend(**arguments):
    return f"<tool_call>\n{json.dumps({'name': 'lend', 'arguments': arguments})}\n</tool_call>"


def test_the_reward_is_the_share_of_checks_that_return_true(tmp_path):
    odd = task("odd", ["1 / 0", "1", "final_state.clear() is None", CHECKS[2]])
    env = Tools(folder(tmp_path, [task(), odd, task("none", [])]))
    assert "2 tasks in 1 environments; 1 more" in env.description
    for calls, share in [
        ([lend(title="Emma", days=3)], 1),
        ([], 0.6667),
        ([lend(title="Kim")], 0.3333),
    ]:
        episode = played(env, "t", saying(*calls, "It is lent."))
        assert (episode.turns[-1].step.reward, episode.turns[-1].step.success) == (
            share,
            share == 1,
        )
    assert episode.turns[0].step.messages == [{"role": "tool", "content": "{'success': True}"}]
    assert "- Lend for days." in episode.start.messages[0]["content"]
    assert played(env, "odd", saying("Done.")).turns[-1].step.reward == 0.5


def test_a_bad_call_is_answered_but_a_tool_that_raises_is_a_crash(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-tools")
    texts = [lend(days=1), lend(title=5), lend(title="secret"), lend(title="?"), lend(title="all")]
    with Environments("tools", data=folder(tmp_path, [task()])) as envs:
        assert not envs.demonstrates and envs.services == ["env_1"]
        episodes = envs.start(["t"] * 5, [0] * 5)
        say(envs, episodes, texts)
    assert [e.unseen[0]["content"] for e in episodes[:3]] == [
        "Error: lend takes title days.",
        "Error: title must be of type string.",
        "None",
    ]
    assert [e.end for e in episodes] == [None] * 3 + ["error"] * 2
    assert "KeyError" in episodes[3].extra["error"] and "MemoryError" in episodes[4].extra["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_people_save_them_give_the_same_tasks(tmp_path, encoding):
    tasks = [task(f"t{i}") for i in range(30)]
    (first := tmp_path / "first").mkdir()
    (other := tmp_path / "other").mkdir()
    clean = Tools(folder(first, tasks))
    folder(other, tasks[:5], [SHELF], encoding)
    (other / "more.jsonl").write_text("".join(json.dumps(t) + "\r\n\r\n" for t in tasks[::-1]))
    (other / "._tasks.json").write_bytes(b"\0\5")
    saved = Tools(str(other))
    assert all(saved.tasks(s) == clean.tasks(s) != [] for s in ("train", "dev", "test"))
    assert saved.reset("t0", seed=0) == clean.reset("t0", seed=0)


@pytest.mark.parametrize(
    ("tasks", "shelf", "message"),
    [
        ([task(env_id="env_2")], SHELF, "no file has t's env_2"),
        ([task(checks=[])], SHELF, "no EnvScaler task with a checklist"),
        ([task(), task(task="Another.")], SHELF, "entry 2 of .*another task is also t"),
        ([task(init_config=[1])], SHELF, "init_config should be a dict"),
        ([task()], SHELF | {"tools": [{"name": "lend"}]}, "envs.json .*function"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, tasks, shelf, message):
    with pytest.raises(UserError, match=message):
        Tools(folder(tmp_path, tasks, {"env_1": shelf}))
