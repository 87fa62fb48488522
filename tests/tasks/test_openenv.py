"""--env openenv, against servers that OpenEnv's own `create_app` makes."""

import json
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import command, eventually, everything, lines, say, torchrun
from scripts import one_script
from speaking import FLAGS, speak_for_the_model

from common import Environments, UserError
from common.run import Run

pytestmark = pytest.mark.skipif(not find_spec("openenv"), reason="needs the openenv extra")


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]

    def start(self):
        file = Path(__file__).with_name("openenv_server.py")
        self.process = subprocess.Popen([sys.executable, file, str(self.port)])
        assert eventually(self.listens, 180)

    def listens(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def settings(self, path, **more):
        return json.dumps({"url": f"http://127.0.0.1:{self.port}/{path}", **more})

    def envs(self, path, **more):
        return Environments("openenv", env_args=self.settings(path, **more))


@pytest.fixture(scope="module")
def server():
    (server := Server()).start()
    yield server
    server.kill()


@pytest.fixture
def flags(script, server, model_folder, tmp_path):
    def flags(path, out):
        env = ["--env", "openenv", "--env-args", server.settings(path), "--max-turns", "4"]
        return [*script.flags, *env, "--model", model_folder("llama"), "--out", str(tmp_path / out)]

    return flags


def conversation(envs, *replies):
    (episode,) = envs.start(["4"], [0])
    for reply in replies:
        say(envs, [episode], [reply])
    return episode, [(t.step.messages[0]["content"], t.step.valid) for t in episode.turns]


def test_a_text_action_is_the_reply_and_hidden_fields_stay_hidden(server):
    with server.envs("one") as envs:
        episode, answers = conversation(envs, "", "cheat", "<think>1</think>0", "1")
    how = "Reply with your message and nothing else."
    assert episode.start.messages == [{"role": "user", "content": f"Guess my digit.\n\n{how}"}]
    assert answers == [
        (how, False),
        ("Error: no cheating", False),
        ("Higher.", True),
        ("Yes.", True),
    ]
    assert (episode.end, episode.turns[-1].step.reward) == ("done", 1)
    assert envs.description.endswith("showing text") and not envs.no_replay


def test_settings_choose_the_prompt_the_fields_and_the_arguments_of_a_reset(server):
    more = {"prompt": "Play.", "show": ["text", "metadata.digit"], "reset": {"greeting": "Hi."}}
    with server.envs("one", **more) as envs:
        episode, _ = conversation(envs)
    assert episode.start.messages[0]["content"] == "Play.\n\ntext: Hi.\nmetadata.digit: 4"


def test_a_transcript_is_not_repeated(server):
    with server.envs("transcript") as envs:
        assert conversation(envs, "a", "b")[1] == [("You said a.", True), ("You said b.", True)]
    assert "its seeds look alike" in envs.description


def test_a_structured_action_is_a_tool_and_a_rejected_one_goes_back_to_the_model(server):
    with server.envs("walk") as envs:
        replies = ["act right 2", "act up", "act right 6", "run {}", "act right"]
        episode, answers = conversation(envs, *replies)
    assert [*episode.tools["act"]["parameters"]["properties"]] == ["way", "steps"]
    assert answers[0] == ('at: 2\nwalls: [{"at": 9}]', True)
    assert "way: Input should be 'left' or 'right'" in answers[1][0]
    assert [valid for _, valid in answers] == [True, False, False, False, True]
    # Nonsense costs as much as a move. The win shows that the dropped session was restored.
    assert [turn.step.reward for turn in episode.turns] == [-0.1] * 4 + [1]


def test_an_mcp_style_server_offers_its_own_tools(server):
    with server.envs("adder") as envs:
        episode, answers = conversation(envs, "submit 1", "submit many", "submit 5")
    assert episode.start.messages[0]["content"].startswith("What is 4 + 1?\n\nUse the tools")
    assert [*episode.tools] == ["submit"] and episode.end == "done"
    assert (answers[0], answers[1][1], answers[2]) == (("Wrong.", True), False, ("Right.", True))


def test_a_server_that_ignores_seeds_is_noticed_though_its_openings_are_equal(server):
    with server.envs("unseeded") as envs:
        assert envs.no_replay and "ignores seeds" in envs.description


@pytest.mark.parametrize(("path", "more", "limit"), [("one", {}, 1), ("many", {"sessions": 5}, 5)])
def test_the_limit_on_sessions_is_found(server, path, more, limit):
    with server.envs(path, **more) as envs:
        assert envs.wave == limit


def test_a_full_server_is_an_outage(server, monkeypatch):
    monkeypatch.setattr("common.tasks.openenv.PATIENCE", 1)
    with server.envs("one") as envs, server.envs("one") as other:
        other.start(["1"], [0])
        (episode,) = envs.start(["1"], [0])
    assert episode.end == "outage" and "stays full" in episode.extra["error"]


@pytest.mark.parametrize(
    ("path", "more", "message"),
    [
        ("missing", {}, "no OpenEnv server answers"),
        ("one", {"url": "127.0.0.1"}, "url should be like"),
        ("one", {"sessions": 0}, "sessions must be"),
        ("one", {"show": "text"}, "show is wrong"),
        ("one", {"show": ["txet"]}, "show names txet"),
        ("one", {"reset": {"greeting": 5}}, "refuses a reset"),
    ],
)
def test_bad_settings_are_named(server, path, more, message):
    with pytest.raises(UserError, match=message):
        server.envs(path, **more)


def test_check_and_play_keep_to_one_session(server, model_folder, tmp_path, capsys):
    settings = ["--env-args", server.settings("one")]
    command("check", "openenv", *settings, "--tasks", 2, "--max-turns", 2)
    assert "No problem was found." in capsys.readouterr().out
    more = "--tasks 4 --max-turns 2 --max-reply-tokens 4 --device cpu".split()
    model = ["--model", model_folder("llama"), "--out", tmp_path]
    command("play", "--env", "openenv", *settings, *model, *more)
    assert [row["error"] for row in lines(tmp_path / "episodes.jsonl")] == [None] * 4


def test_each_script_trains_and_the_limit_changes_no_episode(
    script, flags, chat, tmp_path, monkeypatch, capsys
):
    speak_for_the_model(monkeypatch, chat, lambda episode: ["0", "1", "2", "cheat"])
    runs = []
    for path in ("one", "many"):
        script.module.main([*flags(path, path), *FLAGS, "--max-turns", "4"])
        runs.append(everything(tmp_path / path))
    assert runs[0]["episodes"] == runs[1]["episodes"] and runs[0]["weights"] == runs[1]["weights"]
    assert any(row["grad_norm"] > 0 for row in runs[0]["metrics"])
    assert not any(row["error"] for row in runs[0]["episodes"])
    assert "Trying again" not in capsys.readouterr().out


@one_script
@pytest.mark.parametrize("path", ["one", "three"])
def test_two_ranks_share_the_sessions(script, flags, path, tmp_path):
    done = torchrun(script.module.__file__, *flags(path, "two"))
    script.module.main(flags("many", "alone"))
    assert everything(tmp_path / "two")["episodes"] == everything(tmp_path / "alone")["episodes"]
    assert "Trying again" not in done.stdout


def test_a_step_never_reaches_a_session_of_a_restarted_server(server):
    with server.envs("one") as envs:
        episodes = envs.start(["4"], [0])
        server.kill()
        server.start()
        say(envs, episodes, ["1"])
    assert episodes[0].end == "outage"


@one_script
def test_a_killed_server_loses_no_work(script, server, flags, tmp_path, monkeypatch, capsys):
    script.module.main(flags("three", "calm"))
    step, log = Environments.step, Run.log

    def kill_in_a_turn(*arguments):
        server.kill()
        step(*arguments)

    def log_and_arm(*arguments):
        log(*arguments)
        patch.setattr(Environments, "step", kill_in_a_turn)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(Run, "log", log_and_arm)
        script.module.main(flags("three", "run"))
    server.start()
    assert "Finished work is kept, up to update 1" in capsys.readouterr().err
    script.module.main(["--resume", "--out", str(tmp_path / "run")])
    assert everything(tmp_path / "run") == everything(tmp_path / "calm")
