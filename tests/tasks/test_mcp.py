"""--env mcp, against a server that is written with the SDK, and npm's server-memory."""

import json
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
from helpers import ROOT, command, eventually, everything, lines, running, say, stored_text
from scripts import one_script
from speaking import FLAGS, speak_for_the_model

from cleanagent.commands.building.tool_list import read_tools
from common import Environments, Step, UserError, succeeded
from common.run import Run
from common.run.warm.demonstrations import demonstrate

pytestmark = pytest.mark.skipif(not find_spec("mcp"), reason="needs the mcp extra")
SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
WORDS = "tea jam figs rice oats salt milk eggs kale nuts peas corn".split()
CHECK = """
def check(task, folder, call, reply):
    return (folder / "notes.db").exists() and call("notes") == "tea" and reply == "Done."

def always(**_):
    return True
"""


def adding(*texts):
    return [{"name": "add", "arguments": {"text": text}} for text in texts]


def entity(name):
    entities = [{"name": name, "entityType": "food", "observations": []}]
    return {"name": "create_entities", "arguments": {"entities": entities}}


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    before = set(psutil.Process().children())
    yield
    assert not list(temporary.glob("cleanagent-mcp-*"))
    assert eventually(lambda: set(psutil.Process().children()) <= before, 10)


@pytest.fixture
def given(tmp_path):
    """Return --data and --env-args. By default, the only task is to add two notes."""

    def given(*rows, **settings):
        rows = rows or [{"prompt": "Note tea and jam.", "calls": adding("tea", "jam")}]
        (data := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        settings = {"command": [*SERVER, "{folder}/notes.db"]} | settings
        return {"data": str(data), "env_args": json.dumps(settings)}

    return given


@pytest.fixture
def memory():
    if not (folder := os.environ.get("MCP_MEMORY")):
        pytest.skip("set MCP_MEMORY to the folder of npm's @modelcontextprotocol/server-memory")
    return Path(folder).resolve()


def play(envs, *scripts):
    """Play the only task once for each list of replies."""
    (task,) = [task for tasks in envs.splits.values() for task in tasks]
    episodes = envs.start([task] * len(scripts), [0] * len(scripts))
    for episode, replies in zip(episodes, scripts, strict=True):
        for reply in replies:
            say(envs, [episode], [reply])
    return envs.finish(episodes)


def answers(episode):
    return [message["content"] for turn in episode.turns for message in turn.step.messages]


def test_success_is_the_state_that_the_reference_calls_leave(given):
    with Environments("mcp", **given(tools=["add", "notes"])) as envs:
        episodes = play(
            envs,
            ["add jam\nadd tea", "Done."],
            ["notes", "Done."],
            ["add tea\nadd jam\nadd figs", "Done."],
            ["add", '<tool_call>{"name": "misbehave", "arguments": {"how": "die"}}</tool_call>'],
        )
    assert [*map(succeeded, episodes)] == [True, False, False, False]
    assert "tea" not in answers(episodes[1])[0] and [*episodes[0].tools] == ["add", "notes"]
    assert [turn.step.valid for turn in episodes[3].turns] == [False, False]
    assert answers(episodes[3])[1] == "Error: there is no tool misbehave."
    assert "not isolated" in envs.description


def test_a_state_in_memory_is_compared_by_calls_that_read_it(given):
    row = {"prompt": "Remember.", "calls": [{"name": "remember", "arguments": {"text": "tea"}}]}
    with pytest.raises(UserError, match="doing nothing would pass"):
        Environments("mcp", **given(row))
    with Environments("mcp", **given(row, state=[{"name": "remember"}])) as envs:
        assert [*map(succeeded, play(envs, ["remember tea", "Done."], ["Done."]))] == [True, False]


def test_a_check_is_a_function_that_doing_nothing_must_not_pass(given, tmp_path):
    (file := tmp_path / "checks.py").write_text(CHECK)
    with Environments("mcp", **given(check=f"{file}:check")) as envs:
        episodes = play(envs, ["add tea", "Done."], ["add tea", "No."])
    assert [*map(succeeded, episodes)] == [True, False]
    with pytest.raises(UserError, match="doing nothing passes"):
        Environments("mcp", **given(check=f"{file}:always"))


def test_an_episode_starts_from_the_template_and_its_row_and_can_be_rewound(given, tmp_path):
    (template := tmp_path / "template").mkdir()
    (template / "a.txt").write_text("A")
    row = {"prompt": "Go.", "files": {"in/b.txt": "B"}, "setup": adding("x"), "calls": adding("y")}
    with Environments("mcp", **given(row, template=str(template))) as envs:
        (first,) = play(envs, ["read a.txt\nread /episode/in/b.txt\nnotes"])
        assert answers(first) == ["/episode/a.txt: A", "/episode/in/b.txt: B", "x"]
        fault = Step(messages=[{"role": "tool", "content": "Error 503"}], facts={"fault": 503})
        episodes = envs.reset([first])
        say(envs, episodes, ["add z\nadd y"], lambda _, call: fault if call.index == 0 else None)
        episodes = envs.reset(episodes)
        say(envs, episodes, ["Done."])
    assert succeeded(episodes[0]) and os.listdir(template) == ["a.txt"]


def test_a_server_that_carries_state_over_is_refused(given, tmp_path):
    settings = given(command=[*SERVER, str(tmp_path / "live.db")], state=[{"name": "notes"}])
    with pytest.raises(UserError, match="carries state from one episode into the next"):
        Environments("mcp", **settings)


def test_a_clock_in_the_results_has_to_be_declared(given):
    with pytest.raises(UserError, match="add answered differently"):
        Environments("mcp", **given(env={"CLOCK": "1"}))
    with Environments("mcp", **given(env={"CLOCK": "1"}, replays=False)) as envs:
        assert envs.no_replay


@pytest.mark.parametrize("how", ["die", "hang"])
def test_a_server_that_dies_or_hangs_is_an_outage(given, how):
    with Environments("mcp", **given()) as envs:
        episodes = envs.start(envs.splits["train"] + envs.splits["test"], [0])
        envs.timeout = 5
        say(envs, episodes, [f"misbehave {how}"])
        assert episodes[0].end == "outage" and not episodes[0].turns
        envs.timeout = 60
        assert succeeded(play(envs, ["add tea\nadd jam", "Done."])[0])
    assert eventually(lambda: not running(SERVER[1]))


def test_a_server_gets_no_secret_and_no_home_and_leaves_no_child(given, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-ours")
    with Environments("mcp", **given(env={"NOTES": "{folder}/x"})) as envs:
        (said,) = answers(play(envs, ["misbehave child"])[0])
    assert "sk-ours" not in said and "'NOTES': '/episode/x'" in said and "'HOME': '/home'" in said
    assert eventually(lambda: not running("import time; time.sleep(600)"), 10)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({}, {"command": "python server.py"}, "command: Input should be a valid list"),
        ({}, {"command": ["no-such-program"]}, "there is no program no-such-program"),
        ({}, {"command": [sys.executable, "-c", "exit('no licence')"]}, "stopped.*no licence"),
        ({}, {"template": "missing"}, "is not a folder"),
        ({}, {"tools": ["ad"]}, "there is no tool ad, only add"),
        ({}, {"tools": ["notes"]}, "calls add, which the model is not offered"),
        ({"prompt": None}, {}, "tasks.jsonl.*prompt: Field required"),
        ({"calls": []}, {}, "no reference `calls`"),
        ({"calls": [{"name": "add"}]}, {}, "the call add of .* fails"),
        ({"files": {"../x": ""}}, {}, "outside the episode's folder"),
    ],
)
def test_bad_input_is_named(given, row, settings, message):
    with pytest.raises(UserError, match=message):
        Environments("mcp", **given({"prompt": "Go.", "calls": adding("a")} | row, **settings))


def test_server_memory_is_refused_while_it_keeps_its_file_beside_its_code(given, memory, tmp_path):
    shutil.copytree(memory, own := tmp_path / "server-memory")
    (tmp_path / "node_modules").symlink_to(memory.parent.parent)
    row = {"prompt": "Note tea.", "calls": [entity("tea")]}
    settings = given(row, command=["node", f"{own}/dist/index.js"], state=[{"name": "read_graph"}])
    with pytest.raises(UserError, match="carries state from one episode into the next"):
        Environments("mcp", **settings)


@pytest.fixture
def flags(given, chat, model_folder, monkeypatch):
    """Return the flags for a set of tasks, on which the model now wins about half of the time."""

    def flags(call=lambda word: adding(word)[0], read="notes", **settings):
        def choices(episode):
            word = episode.start.messages[0]["content"].split()[1]
            wrong, right = (json.dumps(call(text)) for text in ("soap", word))
            return {0: [right, wrong], 3: [read]}.get(len(episode.turns), ["Done."])

        speak_for_the_model(monkeypatch, chat, choices)
        rows = [{"prompt": f"Note {word}", "calls": [call(word)]} for word in WORDS]
        made = given(*rows, tools=[call("")["name"], read], **settings)
        env = ["--env", "mcp", "--data", made["data"], "--model", model_folder("llama")]
        return [*env, *FLAGS, "--env-args", made["env_args"]]

    return flags


@pytest.mark.slow
@pytest.mark.parametrize("server", ["sdk", "memory"])
def test_each_script_trains(script, server, flags, request, tmp_path):
    if server == "memory":
        node = ["node", str(request.getfixturevalue("memory") / "dist" / "index.js")]
        variables = {"MEMORY_FILE_PATH": "{folder}/memory.jsonl"}
        words = flags(entity, "read_graph", command=node, env=variables)
    else:
        words = flags()
    more = ["--eval-tasks", "1", "--out", str(tmp_path / "run")]
    script.module.main([*script.flags, *words, *more])
    run = everything(tmp_path / "run")
    assert any(row["grad_norm"] > 0 for row in run["metrics"])
    assert not any(row["error"] for row in run["episodes"])
    assert {row["verdict"] for row in run["episodes"] if "verdict" in row} == {True, False}
    if script.module.__name__ == "agent_reflex":
        assert any("fault" in turn for row in run["episodes"] for turn in row["turns"])


@pytest.mark.slow
def test_check_and_play(given, model_folder, tmp_path, capsys):
    made = given(*[{"prompt": f"Note {w}", "calls": adding(w)} for w in WORDS[:2]], tools=["add"])
    words = ["--data", made["data"], "--env-args", made["env_args"], "--max-turns", 2]
    command("check", "mcp", *words, "--tasks", 1)
    assert "No problem was found." in capsys.readouterr().out
    more = ["--model", model_folder("llama"), "--max-reply-tokens", 4, "--out", tmp_path / "play"]
    command("play", "--env", "mcp", *words, *more, "--tasks", 2, "--device", "cpu")
    assert [row["error"] for row in lines(tmp_path / "play" / "episodes.jsonl")] == [None] * 2


@pytest.mark.slow
@one_script
def test_a_killed_server_loses_no_work(script, flags, tmp_path, monkeypatch, capsys):
    down, out = tmp_path / "down", tmp_path / "run"
    secrets = {"command": [*SERVER, "notes.db", "--api-key", "sk-first-1234"]}
    secrets["env"] = {"DOWN_IF": str(down), "NOTES_TOKEN": "sk-second-1234"}
    words = [*script.flags, "--eval-tasks", "1", *flags(**secrets)]
    script.module.main([*words, "--out", str(tmp_path / "calm")])
    step, log = Environments.step, Run.log

    def kill_in_a_turn(*arguments):
        down.touch()
        for child in psutil.Process().children():
            if SERVER[1] in child.cmdline():
                child.kill()
        step(*arguments)

    def log_and_arm(*arguments):
        log(*arguments)
        patch.setattr(Environments, "step", kill_in_a_turn)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(Run, "log", log_and_arm)
        script.module.main([*words, "--out", str(out)])
    down.unlink()
    said = "".join(capsys.readouterr())
    assert "the disk is not mounted" in said and "kept, up to update 1" in said
    script.module.main(["--resume", "--out", str(out), *words[-2:]])
    assert everything(out) == everything(tmp_path / "calm")
    assert "-1234" not in said + stored_text(out)


def test_build_lists_a_live_servers_tools_and_calls_none(tmp_path):
    database = str(tmp_path / "notes.db")
    with patch("mcp.ClientSession.call_tool") as call:
        tools = read_tools(json.dumps({"command": [*SERVER, database]}))
    assert {tool.name: tool.writes for tool in tools[:3]} == {
        "add": True,
        "notes": False,  # by its hint
        "remember": None,
    }
    assert tools[0].signature() == "def add(db, text):"
    assert not call.called and eventually(lambda: not running(database))
    with pytest.raises(ConnectionError, match="the disk is not mounted"):
        read_tools(json.dumps({"command": [*SERVER, database], "env": {"DOWN_IF": database}}))


def test_the_studys_episodes_share_a_server_and_no_state(memory):
    env = f"{ROOT}/benchmarks/study_parts/memory_server.py:Memory"
    with Environments(env, data=str(memory.parents[2])) as envs:
        tasks = [*envs.tasks("train")[:3], *envs.tasks("test")[:3]]
        episodes = envs.start(tasks * 2, [0] * 12)
        (server,) = set(envs.each(episodes, lambda env, i: env.server).values())
        experts, idlers = episodes[:6], episodes[6:]
        demonstrate(envs, experts, 1, max_turns=2)
        say(envs, idlers, ["Done."] * 6)
        server.close()
        assert all(map(succeeded, experts)) and not any(map(succeeded, idlers))
        assert len({tool for episode in experts for tool in episode.tools}) == 6
