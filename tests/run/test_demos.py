"""--demos and --start-from: where the starting model comes from."""

import json
import math
import random
import shutil

import pytest
from helpers import TOY_ENVS, everything, refused_early, user
from scripts import SCRIPTS, one_script

import cope
from common import Environments, UserError
from common.logs import Reader
from common.model import load_chat
from common.run import warm as warm_start
from common.run.warm.logged import Logged, failed

PARROT = f"{TOY_ENVS}:Parrot"


def chat_of(number, *replies):
    replies = replies or [f"say {number}", "say 0"]
    messages = [user(f"Say {number}")]
    for reply in replies:
        messages += [{"role": "assistant", "content": reply}, user("Say 0")]
    return messages


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def demos(tmp_path):
    rows = [{"task": f"n{n}", "messages": chat_of(n), "reward": 1} for n in range(100, 106)]
    rows += [
        {"messages": chat_of(110, "Hello", "say 110", "say 0"), "success": True},
        {"task": "n111", "messages": chat_of(111, "say 999"), "reward": 0},
        {"task": "n112", "messages": chat_of(112, "say 998"), "success": False, "reward": 1},
        {"task": "n200", "messages": chat_of(200), "reward": 1},
        {"task": "n300", "messages": chat_of(300), "reward": 1},
        {"messages": chat_of(301), "reward": 1},  # only its opening shows that it is held out
        {"task_id": 7, "messages": chat_of(302), "reward": 1},
    ]
    return write(tmp_path / "demos.jsonl", rows)


@pytest.fixture
def taught(monkeypatch):
    """The examples that the warm start is given."""
    seen, sft = [], warm_start.sft

    def spy(policy, examples, *rest):
        seen.extend(sample for own in examples for sample in own)
        sft(policy, examples, *rest)

    monkeypatch.setattr(warm_start, "sft", spy)
    return seen


def start(script, out, *flags):
    quick = [*script.flags, "--env", PARROT, "--model", "tiny", "--max-turns", "3", "--eval-only"]
    script.module.main([*quick, "--warm-start", "2", *map(str, flags), "--out", str(out)])
    return json.loads((out / "checkpoint" / "state.json").read_text())["start"]


def test_it_trains_on_successes_of_training_tasks_only(
    script, demos, taught, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    chat = load_chat(start(script, tmp_path / "run", "--demos", demos))
    for text in (capsys.readouterr().out, (tmp_path / "run" / "report.html").read_text()):
        assert "Took 7 of 13 episodes" in text and "refuses 1 of 15 replies" in text
        assert "4 of dev or test tasks" in text and "2 that failed" in text
    cue = chat.prompt([], [user("")])[-1]  # a script's own drills are not chats
    taught = [sample for sample in taught if sample.prompt_ids[-1] == cue]
    replies = {line for sample in taught for line in chat.decode(sample.ids).split("\n")}
    assert replies == {"Hello", "say 0", "say 110", *(f"say {n}" for n in range(100, 106))}
    forecasts = [s for s in taught if "Forecast your next" in chat.decode(s.prompt_ids)]
    assert len(forecasts) == (7 if script.module is cope else 0)


def rewards(*values):
    return [{"reward": value} for value in values]


def verdicts(*values):
    return [{"success": value} for value in values]


@pytest.mark.parametrize(
    ("outcomes", "kept"),
    [
        ([{}, {}], [0, 1]),
        (rewards(None, None), [0, 1]),
        ([*rewards(1, 0.9), {}], [0]),
        (rewards(0, 0), []),
        (rewards(1, 0, math.nan, math.inf), [0]),
        (rewards(math.nan, math.nan), []),
        (rewards("1", "0", " 1.0", "error", {"tests": 0}), [0, 2]),
        (rewards(-100, 1, 0, 0, 0), [1]),
        (rewards(1, 0, 0, 0, -1, -1), [0]),
        (rewards(-100, 0, 0), []),
        (rewards(-1000, 10, 0, -1, -1), [1]),
        (rewards(-1000, 10, 2, 2, 2), [1]),
        (rewards(10, 10, 10, 0), [0, 1, 2]),
        (rewards(-1, -9, -2, -8), [0, 2]),
        (rewards(-1, -1), []),
        (verdicts("True", "False", "no", "unknown", math.nan, -1, 0.5, 1), [0, 7]),
        (verdicts(True, False, None), [0]),
        ([{"success": True}, {}], [0]),
        ([{"reward": 0, "success": True}, {"reward": 0}], [0]),
        ([{"reward": 9, "success": True}, *rewards(5, 2, 1, 1)], [0]),
    ],
)
def test_which_outcomes_are_imitated(tmp_path, outcomes, kept):
    path = write(tmp_path / "a.jsonl", [row | {"messages": chat_of(100)} for row in outcomes])
    logs = [*Reader("--demos", {}, for_loops=False).read([path])]
    assert [i for i, has_failed in enumerate(failed(logs)) if not has_failed] == kept


def test_no_held_out_task_is_ever_taken(tmp_path):
    rng = random.Random(0)
    with Environments(PARROT) as envs:
        pool = [task for tasks in envs.splits.values() for task in tasks]
        for _ in range(10):
            tasks = rng.sample(pool, 20)
            names = [rng.choice([{}, {"task": task}, {"task_id": "other"}]) for task in tasks]
            rows = [n | {"messages": chat_of(t[1:])} for t, n in zip(tasks, names, strict=True)]
            taken = Logged([write(tmp_path / "some.jsonl", rows)], envs, 100, 0).episodes
            numbers = sorted(f"n{episode.turns[0].action.key}" for episode in taken)
            assert numbers == sorted({*tasks} & {*envs.tasks("train")})


def test_calls_that_were_logged_as_tool_calls_are_taught_as_text(tmp_path):
    call = {"id": "1", "function": {"name": "say", "arguments": '{"number": 100}'}}
    messages = [user("Say 100"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    with Environments(PARROT, env_args='{"tools": true}') as envs:
        (episode,) = Logged([write(tmp_path / "a.jsonl", [messages])], envs, 9, 0).episodes
    assert episode.turns[0].action.key == "100" and "<tool_call>" in episode.turns[0].text
    assert episode.start.messages[0]["tools"][0]["function"]["name"] == "say"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"messages": chat_of(100), "reward": 0}], "no episode to train on.*1 that failed"),
        (
            [{"messages": chat_of(100), "won": "no"}, {"messages": chat_of(101)}],
            "1 with no outcome",
        ),
        ([{"messages": chat_of(300)}], "no episode to train on.*1 of dev or test"),
        ([{"messages": chat_of(100, "click[a]")}], r"refuses every reply, such as 'click\[a\]'"),
        ([{"text": "a"}], "--demos.*no known format"),
    ],
)
def test_demos_that_cannot_teach_are_refused(tmp_path, rows, message):
    with Environments(PARROT) as envs, pytest.raises(UserError, match=message):
        Logged([write(tmp_path / "a.jsonl", rows)], envs, 9, 0)


@one_script
def test_with_no_source_the_notice_names_both(script, tmp_path, capsys):
    assert "tiny-" in start(script, tmp_path)
    assert "no `demonstrate` method, and no --demos" in capsys.readouterr().out


def test_scripts_share_a_start_where_their_examples_are_equal(demos, model_folder, tmp_path):
    own = {"cope": ["--no-teach-forecast"], "deloop": ["--memory", "full"]}
    flags = ["--demos", demos, "--model", model_folder("llama"), "--warm-batch", 4]
    flags += ["--warm-lr", 0.001, "--preset", "laptop"]
    names = ["cope", "trca", "deloop", "agent_reflex"]
    starts = {start(SCRIPTS[n], tmp_path / n, *flags, *own.get(n, [])) for n in names}
    assert len(starts) == 1 and "warm-" in starts.pop()


def test_start_from_takes_another_scripts_start(script, demos, tmp_path):
    first = start(SCRIPTS["cope"], tmp_path / "a", "--demos", demos)
    assert start(script, tmp_path / "b", "--start-from", tmp_path / "a") == first
    assert json.loads((tmp_path / "b" / "args.json").read_text())["args"]["preset"] == "tiny"


@one_script
def test_start_from_names_what_is_missing(script, demos, tmp_path, capsys, monkeypatch):
    shutil.rmtree(start(script, tmp_path / "a", "--demos", demos))
    for run, message in (("a", "is gone"), ("nowhere", "is not a run folder")):
        flags = ["--start-from", str(tmp_path / run)]
        assert message in refused_early(script, flags, tmp_path / "b", capsys, monkeypatch)


@one_script
def test_a_resume_rebuilds_a_deleted_start_from_the_demos(script, demos, tmp_path):
    flags = [*script.flags, "--env", PARROT, "--model", "tiny", "--demos", demos]
    flags += "--warm-start 20 --max-turns 3 --aux sft --no-success-filter --out".split()
    cope.main([*flags, str(tmp_path / "whole")])
    cope.main([*flags, str(tmp_path / "parts"), "--updates", "1"])
    shutil.rmtree(json.loads((tmp_path / "parts/checkpoint/state.json").read_text())["start"])
    cope.main(["--resume", "--out", str(tmp_path / "parts"), "--updates", "2"])
    assert everything(tmp_path / "parts") == everything(tmp_path / "whole")
