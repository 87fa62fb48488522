import ast
import contextlib
import json
from importlib.util import find_spec

import pytest
from helpers import played, refused_early, saying

from common.envs import LIMITS
from common.run import parse_args
from common.tasks.bfcl import BFCL, CATEGORIES, MAX_STEPS

pytestmark = pytest.mark.skipif(not find_spec("bfcl_eval"), reason="needs bfcl-eval")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def gold(env, task, together=False):
    """The gold calls, which are Python, as a model would write them."""
    env.reset(task, seed=0)
    replies = []
    for turn in env.answers[task]["ground_truth"]:
        written = []
        for node in (ast.parse(code, mode="eval").body for code in turn):
            names = env.schemas[node.func.id]["parameters"]["properties"]
            given = dict(zip(names, node.args, strict=False)) | {
                k.arg: k.value for k in node.keywords
            }
            values = {key: ast.literal_eval(value) for key, value in given.items()}
            reply = {"name": node.func.id, "arguments": values}
            written.append(f"<tool_call>\n{json.dumps(reply)}\n</tool_call>")
        replies += ["\n".join(written)] * bool(written) if together else written
        replies.append("Done.")
    return replies


def wins(env, task, replies):
    episode = played(env, task, saying(*replies), max_turns=200)
    assert episode.end == "done"
    return episode.turns[-1].step.success


@pytest.fixture
def env(request):
    with contextlib.closing(BFCL(getattr(request, "param", "base"))) as env:
        yield env


@pytest.mark.parametrize("env", CATEGORIES, indirect=True)
def test_gold_calls_win_every_task_and_doing_nothing_wins_none(env):
    tasks = env.tasks("test")
    assert len(tasks) == 200
    for i, task in enumerate(tasks if "base" in env.description else tasks[:20]):
        assert wins(env, task, gold(env, task, together=i % 2)), task
        assert not wins(env, task, ["Done."] * 20), task


def test_a_call_too_many_and_an_unfinished_episode_lose(env):
    replies = gold(env, task := "multi_turn_base_0")
    assert not wins(env, task, [call("mkdir", dir_name="extra"), *replies])
    assert not wins(env, task, [call("pwd")] * 21) and wins(env, task, [call("pwd")] * 3 + replies)
    played(env, task, saying(*replies[:4]))
    assert env.grade().success is False


@pytest.mark.parametrize("broken", ['<tool_call>\n{"name": "pwd", "arguments": {', "<tool_call>"])
def test_a_malformed_call_ends_the_turn_with_no_retry(env, broken):
    replies = gold(env, task := "multi_turn_base_0")
    (turn,) = played(env, task, saying(broken)).turns
    assert turn.step.messages == env.entries[task]["question"][1] and not turn.step.valid
    assert not wins(env, task, [broken, *replies])
    assert wins(env, task, [*replies[:-1], broken])


def test_a_malformed_call_beside_a_good_one_is_skipped(env):
    reply = '<tool_call>\n{"name": "ls", "arguments": {]}\n</tool_call>\n' + call("pwd")
    (turn,) = played(env, "multi_turn_base_0", saying(reply)).turns
    assert ["current_working_directory" in m["content"] for m in turn.step.messages] == [True]


def test_a_task_that_is_stopped_in_its_last_request_is_still_graded(env):
    replies = gold(env, task := "multi_turn_base_0")
    assert wins(env, task, [*replies[:-1], *[call("pwd")] * (MAX_STEPS + 1)])


def test_a_tool_keeps_its_response_schema(env):
    tools = played(env, "multi_turn_base_0", saying()).tools
    assert list(tools["cat"]["response"]["properties"]) == ["file_content"]


@pytest.mark.parametrize("env", CATEGORIES, indirect=True)
def test_our_turn_limit_is_never_reached_before_bfcls(env):
    requests = max(len(entry["question"]) for entry in env.entries.values())
    assert LIMITS["bfcl"]["max_turns"] >= requests * (MAX_STEPS + 1)


def test_the_paper_preset_allows_bfcls_4096_tokens(script):
    flags = ["--preset", "paper", "--env", "bfcl", "--eval-only"]
    args = parse_args(script.module.Args, script.module.PRESETS, flags).for_evaluation()
    assert (args.max_reply_tokens, args.max_context, args.max_turns) == (4096, 32768, 168)


@pytest.mark.parametrize("env", ["miss_func"], indirect=True)
def test_a_withheld_tool_arrives_in_its_turn(env):
    task = "multi_turn_miss_func_0"
    ((turn, (name, *_)),) = env.entries[task]["missed_function"].items()
    episode = played(env, task, saying(*["Done."] * int(turn)))
    assert f'"name": "{name}"' not in json.dumps(episode.start.messages)
    assert f'"name": "{name}"' in episode.unseen[0]["content"]
    assert '"dict"' not in json.dumps(episode.start.messages)


def test_nothing_that_a_model_writes_is_run_as_code(env, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    replies = [
        call("open", file=str(tmp_path / "ran"), mode="w"),
        call("cd", **{f"folder={code}, x": 1}),
        call("echo", content=f"'+str({code})+'\""),
    ]
    episode = played(env, "multi_turn_base_0", saying(*replies))
    assert [turn.step.valid for turn in episode.turns] == [False, False, True]
    assert not (tmp_path / "ran").exists()


def test_every_script_evaluates_on_it_and_refuses_to_train(
    script, model_folder, tmp_path, capsys, monkeypatch
):
    flags = [*script.flags, "--env", "bfcl", "--model", model_folder("llama"), "--eval-tasks", "1"]
    flags += ["--max-context", "30000"]  # The default is lowered to this model's few positions.
    script.module.main([*flags, "--eval-only", "--max-turns", "2", "--out", str(tmp_path / "a")])
    assert json.loads((tmp_path / "a" / "eval.json").read_text())["before"]["n"] == 1
    said = refused_early(script, flags, tmp_path / "b", capsys, monkeypatch)
    assert "only test tasks" in said and "--eval-only" in said
