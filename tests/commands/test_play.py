"""`cleanagent play`, by a person, a local model, and a model behind a loopback endpoint."""

import io
import json
import re
import threading
from collections import Counter

import pytest
from helpers import TOY_ENVS, chat_server, command, lines, stored_text

import cope
from common import Environments, UserError
from common.logs import read_logs
from common.run.warm.logged import Logged

PARROT, KEY = f"{TOY_ENVS}:Parrot", "sk-test-0123456789abcdef"


def teacher(question):
    """It is wrong on the numbers that are divisible by 5."""
    number = int(re.findall(r"Say (\d+)", question)[-1])
    return f"say {number + (number > 0 and number % 5 == 0)}"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with chat_server(teacher) as mock:
        yield mock


@pytest.fixture
def play(server, tmp_path):
    def play(*flags, out="play"):
        remote = ["--model", "sage", "--url", server.url]
        command("play", "--env", PARROT, *remote, *flags, "--out", tmp_path / out)
        return lines(tmp_path / out / "episodes.jsonl")

    return play


def refusal(capsys, play, *flags):
    with pytest.raises(SystemExit, match="2"):
        play(*flags)
    printed = capsys.readouterr()
    assert KEY not in printed.out + printed.err and "Traceback" not in printed.err
    return printed.err


def test_a_person_sees_the_prompt_the_action_and_the_reward(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("what?\nI think\\\nsay 300\nsay 0\nsay 301\n"))
    flags = ["--split", "test", "--tasks", 2, "--env-args", '{"tools": true}', "--out", tmp_path]
    command("play", "--env", PARROT, *flags)
    said = capsys.readouterr().out
    expected = ["Say 300", '"name": "say"', "did not parse", "Pardon?", "action: '300'; reward: 0"]
    expected += ["action: '0'; reward: 1", "Say 301", "Success: 100.0%, or 1 of 1 (95% interval"]
    assert re.search(".*".join(map(re.escape, expected)), said, re.DOTALL)
    (row,) = lines(tmp_path / "episodes.jsonl")  # the second was stopped halfway
    assert row["messages"][3] == {"role": "assistant", "content": "I think\nsay 300"}


def test_a_local_model_plays_as_it_does_in_a_scripts_evaluation(model_folder, tmp_path):
    flags = ["--env", f"{TOY_ENVS}:Coin", "--model", model_folder("llama"), "--device", "cpu"]
    flags += ["--max-reply-tokens", "6"]
    command("play", *flags, "--split", "test", "--out", tmp_path / "play")
    cope.main([*flags, "--warm-start", "0", "--eval-only", "--out", str(tmp_path / "run")])
    played, evaluated = (lines(tmp_path / name / "episodes.jsonl") for name in ("play", "run"))
    assert [row["messages"] for row in played] == [row["messages"] for row in evaluated] != []


def test_an_endpoints_folder_feeds_demos_and_logs(play, server, tmp_path, capsys):
    assert len(play()) == 40 and server.keys == {f"Bearer {KEY}"}
    assert "Success: 80.0%, or 32 of 40 (95% interval 65.2% to 89.5%)" in capsys.readouterr().out
    assert len([*read_logs([str(tmp_path / "play")])]) == 40
    with Environments(PARROT) as envs:
        assert len(Logged([str(tmp_path / "play")], envs, 100, 0).episodes) == 32
        play("--split", "dev", out="dev")
        with pytest.raises(UserError, match="no episode to train on"):
            Logged([str(tmp_path / "dev")], envs, 100, 0)


def test_requests_are_concurrent(play, server):
    all_in = threading.Barrier(4, timeout=20)
    server.answer = lambda question: [all_in.wait(), "say 1"][1]
    assert len(play("--tasks", 4, "--concurrency", 4)) == 4


@pytest.mark.parametrize("with_tools", [True, False])
def test_what_a_provider_attaches_to_a_reply_goes_back_to_it(play, server, tmp_path, with_tools):
    signature = {"extra_content": {"google": {"thought_signature": "c2lnbmVk"}}}
    wanted = signature | {"reasoning_content": "", "reasoning_details": [{"data": "c2VhbGVk"}]}
    function = {"name": "say", "arguments": '{"number": "201"}'}
    call = {"id": "c1", "type": "function", "function": function} | signature
    said = {"content": None, "tool_calls": [call]} if with_tools else {"content": "say 201"}
    sent = said | {"tool_calls": [call | {"index": 0}]} if with_tools else said
    server.answer = lambda question: sent | wanted | {"reasoning": "Hm.", "annotations": []}
    play("--env-args", json.dumps({"tools": with_tools}), "--split", "dev", "--tasks", 2)
    assert server.bodies[-1]["messages"][1] == {"role": "assistant"} | said | wanted
    assert "c2lnbmVk" not in stored_text(tmp_path / "play")


def test_tools_are_offered_and_answered_in_the_apis_own_form(play, server):
    def call(question):
        arguments = json.dumps({"number": teacher(question)[4:]})
        function = {"name": "say", "arguments": arguments}
        return {"tool_calls": [{"id": "c1", "type": "function", "function": function}]}

    server.answer = call
    (row,) = play("--env-args", '{"tools": true}', "--split", "dev", "--tasks", 2)[1:]
    assert row["rewards"] == [0, 1] and row["messages"][1]["content"].startswith("<tool_call>")
    asked, called, answered = server.bodies[-1]["messages"]
    assert server.bodies[-1]["tools"][0]["function"]["name"] == "say" and "tools" not in asked
    assert called["tool_calls"][0]["id"] == answered["tool_call_id"] == "c1"


@pytest.mark.parametrize("trouble", [(429, "{}"), (503, "busy"), "", " \n", {"content": None}])
def test_passing_trouble_is_retried(play, server, trouble):
    expected, tries = play("--tasks", 6, out="clean"), Counter()

    def answer(question):
        tries[question] += 1
        return trouble if tries[question] < 3 else teacher(question)

    server.answer = answer
    assert play("--tasks", 6) == expected


CUT = json.dumps({"choices": [{"message": {"content": None}, "finish_reason": "length"}]})


@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        ((401, json.dumps({"error": {"message": f"bad {KEY}"}})), "refused the key (401): bad"),
        ((429, json.dumps({"error": {"message": "no quota"}})), "(429): no quota"),
        ((400, "too rude"), "(400): too rude"),
        ((200, "<html>"), "no chat completion"),
        ("", "an empty reply 3 times"),
        ((200, CUT), '(finish_reason "length"). Raise --max-reply-tokens'),
    ],
)
def test_lasting_trouble_loses_no_finished_episode(
    play, server, tmp_path, capsys, trouble, message
):
    expected = play("--tasks", 12, "--concurrency", 4, out="clean")
    late = {row["messages"][0]["content"] for row in expected[4:]}
    server.answer = lambda question: trouble if question[:7] in late else teacher(question)
    said = refusal(capsys, play, "--tasks", 12, "--concurrency", 4)
    assert message in said and f"repeat the command with --out {tmp_path / 'play'}" in said
    assert lines(tmp_path / "play" / "episodes.jsonl") == expected[:4]

    with (tmp_path / "play" / "episodes.jsonl").open("a") as file:
        file.write('{"phase": "pl')  # as a kill would leave it
    server.answer, server.asked[:] = teacher, []
    assert play("--tasks", 12, "--concurrency", 4) == expected
    assert {question[:7] for question in server.asked} == late
    assert KEY not in stored_text(tmp_path)


def test_a_server_that_is_down_leaves_no_folder(play, server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("common.endpoint.RETRIES", 0)
    server.shutdown()
    server.server_close()
    said = refusal(capsys, play)
    assert "cannot be reached" in said and "refused" in said and not (tmp_path / "play").exists()


def test_a_key_that_the_server_repeats_is_not_stored(play, server, tmp_path):
    server.answer = lambda question: f"{KEY} say 1"
    assert play("--tasks", 1) and KEY not in stored_text(tmp_path)


def test_more_tasks_extend_a_play_and_other_settings_are_refused(play, capsys):
    first, more = play("--tasks", 5), play("--tasks", 45)
    assert (
        more[:5] == first and len({(row["task"], row["seed"]) for row in more}) == len(more) == 45
    )
    assert len({row["task"] for row in more}) == 40
    assert "was played with --seed 0" in refusal(capsys, play, "--seed", 1)


def test_a_folder_that_is_not_a_play_is_left_alone(play, tmp_path, capsys):
    (tmp_path / "play").mkdir()
    (tmp_path / "play" / "episodes.jsonl").write_text("mine")
    assert "Choose another --out" in refusal(capsys, play)
    assert [file.read_text() for file in (tmp_path / "play").iterdir()] == ["mine"]
