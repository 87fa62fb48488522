"""Reading agents' logs and files of pairs."""

import json
import re

import pytest
from helpers import lines, user
from scripts import SCRIPTS

import deloop
from common import UserError
from common import files as json_files
from common.logs import read_logs, read_pairs

# One run in every format: a call, the same again with its arguments turned round, then another.
STEPS = [
    ("find", '{"a": 1, "b": "x y"}', "nothing"),
    ("find", '{ "b":"x y","a":1 }', "nothing"),
    ("open", '{"a": 2}', "done"),
]
SCHEMA = {"name": "find", "parameters": {"type": "object"}}


def openai(steps=STEPS):
    messages = [{"role": "developer", "content": "Help."}, user([{"type": "text", "text": "Go"}])]
    for name, arguments, result in steps:
        call = {
            "id": "same",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }
        messages += [{"role": "assistant", "content": None, "tool_calls": [call]}]
        messages += [{"role": "tool", "tool_call_id": "same", "content": result}]
    return {"messages": messages, "tools": [{"type": "function", "function": SCHEMA}]}


def legacy():
    messages = [{"role": "system", "content": "Help."}, user("Go")]
    for name, arguments, result in STEPS:
        messages += [{"role": "assistant", "function_call": {"name": name, "arguments": arguments}}]
        messages += [{"role": "function", "name": name, "content": result}]
    return {"messages": messages, "functions": [SCHEMA]}


def anthropic():
    messages = [user("Go")]
    for i, (name, arguments, result) in enumerate(STEPS):
        use = {"type": "tool_use", "id": f"t{i}", "name": name, "input": json.loads(arguments)}
        content = [{"type": "text", "text": result}] if i % 2 else result
        messages += [{"role": "assistant", "content": [{"type": "thinking", "thinking": "."}, use]}]
        messages += [user([{"type": "tool_result", "tool_use_id": f"t{i}", "content": content}])]
    tools = [{"name": "find", "input_schema": SCHEMA["parameters"]}]
    return {"system": [{"type": "text", "text": "Help."}], "messages": messages, "tools": tools}


def sharegpt(speaker="function_call", form="{}"):
    turns = [("human", "Go")]
    for name, arguments, result in STEPS:
        call = f'{{"name": "{name}", "arguments": {arguments}}}'
        turns += [(speaker, form.format(call)), ("observation", result)]
    conversations = [{"from": speaker, "value": value} for speaker, value in turns]
    return {"system": "Help.", "conversations": conversations, "tools": json.dumps([SCHEMA])}


def shell(reply, result="{}"):
    messages = [user("Go")]
    for command in ["ls -a", "ls -a\n", "pwd"]:
        messages += [{"role": "assistant", **reply(command)}, user(result.format("nothing"))]
    return messages


def fenced(language):
    return lambda command: {"content": f"So:\n```{language}\n{command}\n```"}


CHATS = {
    "OpenAI": openai(),
    "legacy OpenAI": legacy(),
    "Anthropic": anthropic(),
    "ShareGPT": sharegpt(),
    "Hermes": sharegpt("gpt", "<tool_call>\n{}\n</tool_call>"),
}
SHELLS = {
    "SWE-agent": {"history": shell(lambda command: {"content": command, "action": command})},
    "SWE-agent without a history": {
        "trajectory": [
            {"action": command, "response": command, "observation": ""}
            for command in ["ls -a", "ls -a", "pwd"]
        ]
    },
    "mini-swe-agent": shell(fenced("mswea_bash_command")),
    "its first version": shell(fenced("bash"), "<returncode>0</returncode>{}"),
    "its parsed actions": {
        "messages": [
            *shell(lambda c: {"content": c, "extra": {"actions": [{"command": c}]}}),
            {"role": "exit", "content": ""},
        ]
    },
}


def survey(tmp_path, content, ignore=()):
    path = tmp_path / "log.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return survey_of(path, ignore)


def survey_of(path, ignore=()):
    found = deloop.Survey(ignore)
    pairs = list(found.pairs_of(read_logs([str(path)])))
    names = ("runs", "steps", "looping_runs", "loop_steps", "pairs")
    return [found.counts[name] for name in names], pairs


@pytest.mark.parametrize("name", CHATS)
def test_every_chat_format_gives_the_same_pair(tmp_path, name):
    counts, (pair,) = survey(tmp_path, CHATS[name])
    assert counts == [1, 3, 1, 1, 1]
    first = '<tool_call>\n{"name": "find", "arguments": {"a": 1, "b": "x y"}}\n</tool_call>'
    assert [tuple(message.values()) for message in pair.prompt] == [
        *(("system", "Help."), ("user", "Go"), ("assistant", first), ("tool", "nothing"))
    ]
    assert pair.rejected == first.replace('"a": 1, "b": "x y"', '"b": "x y", "a": 1')
    assert pair.chosen == '<tool_call>\n{"name": "open", "arguments": {"a": 2}}\n</tool_call>'
    assert json.loads(pair.tools) == [{"type": "function", "function": SCHEMA}]


@pytest.mark.parametrize("name", SHELLS)
def test_commands_in_the_text_are_calls_and_the_users_messages_their_results(tmp_path, name):
    counts, (pair,) = survey(tmp_path, SHELLS[name])
    assert counts == [1, 3, 1, 1, 1] and "pwd" in pair.chosen and "ls -a" in pair.rejected
    assert survey(tmp_path, SHELLS[name], ignore=["ls"])[0] == [1, 1, 0, 0, 0]


def test_spaces_inside_a_value_and_broken_arguments_are_kept(tmp_path):
    steps = [("find", arguments, "") for arguments in ('{"b": "x y"}', '{"b": "x  y"}', "{b", "{b")]
    assert survey(tmp_path, openai(steps))[0] == [1, 4, 1, 1, 0]


def test_parallel_calls_get_their_own_results_and_a_missing_one_is_no_empty_one(tmp_path):
    def calls(*names):
        made = [{"id": name, "function": {"name": name, "arguments": ""}} for name in names]
        return {"role": "assistant", "content": "Both.", "tool_calls": made}

    def result(name, text):
        return {"role": "tool", "tool_call_id": name, "content": text}

    messages = [user("Go"), calls("a", "b"), result("b", "B"), result("a", "")]
    messages += [calls("a"), user("Well?"), calls("b", "c"), result("b", "B"), result("c", "C")]
    assert survey(tmp_path, messages)[0] == [1, 5, 1, 1, 0]  # c was written before b's result came
    _, (pair,) = survey(tmp_path, [*messages, calls("d", "a"), result("d", "D")])
    (log,) = read_logs([str(tmp_path)])
    assert [call.observation for call in log.calls] == ["", "B", None, "B", "C", "D", None]
    assert re.findall(r'"name": "(.)"', pair.rejected + pair.chosen) == ["b", "d"]


def test_a_reply_with_several_commands_is_never_preferred_to_itself(tmp_path):
    actions = [{"command": "ls"}, {"command": "date"}]
    reply = {"role": "assistant", "content": "ls; date", "extra": {"actions": actions}}
    messages = [message for time in "123" for message in (reply, user("a.py"), user(time))]
    assert survey(tmp_path, messages)[0] == [1, 6, 1, 2, 0]


def test_tagged_calls_may_be_parallel_broken_or_only_thought_of(tmp_path):
    a, b = (f'<tool_call>{{"name": "{name}"}}</tool_call>' for name in "ab")
    one, two = (f"<tool_response>{n}</tool_response>" for n in (1, 2))
    replies = [a + b.replace("}", ",}"), f"<think>or {b}?</think>{a}", b]
    messages = [
        message
        for reply, results in zip(replies, [f"{one}\n{two}", one, two], strict=True)
        for message in ({"role": "assistant", "content": reply}, user(results))
    ]
    counts, (pair,) = survey(tmp_path, messages)
    assert counts == [1, 4, 1, 1, 1] and "think" not in pair.rejected and '"b"' in pair.chosen


def test_two_different_screenshots_are_no_loop(tmp_path):
    def shots(*images):
        return openai([("look", "{}", [{"type": "image", "source": data}]) for data in images])

    assert survey(tmp_path, [shots("x", "y"), shots("x", "x")])[0] == [2, 4, 1, 1, 0]


def test_a_demonstrations_calls_are_not_the_agents(tmp_path):
    shown = [message | {"is_demo": True} for message in SHELLS["SWE-agent"]["history"]]
    assert survey(tmp_path, {"history": shown + shown[:1] + openai()["messages"]})[0][:2] == [1, 3]


def ways_to_save(records):
    indented = json.dumps(records, indent=1, ensure_ascii=False)
    rows = [json.dumps(record, sort_keys=True, ensure_ascii=False) for record in records]
    texts = [indented, json.dumps(records, sort_keys=True), "\n".join(rows)]
    texts += ["\n" + "\n \n".join(rows) + "\n\n"]
    for text in texts:
        yield text.encode()
        yield text.replace("\n", "\r\n").encode("utf-8-sig")
    yield indented.encode("utf-16")


@pytest.mark.parametrize(
    ("records", "counts"),
    [
        ([*CHATS.values(), *SHELLS.values()], [10, 30, 10, 10, 10]),
        ([SHELLS["mini-swe-agent"]] * 2, [2, 6, 2, 2, 2]),
        (SHELLS["mini-swe-agent"], [1, 3, 1, 1, 1]),
        ([openai([("f", '{"é": "\u2028"}', "\u2028\x85")] * 2)], [1, 2, 1, 1, 0]),
    ],
)
def test_how_a_log_was_saved_changes_no_count(tmp_path, records, counts):
    for content in ways_to_save(records):
        assert survey(tmp_path, content)[0] == counts


def test_a_last_line_that_was_cut_is_a_warning_and_any_other_an_error(tmp_path, capsys):
    row = json.dumps(openai([("f", "{}", "é")] * 2), ensure_ascii=False).encode() + b"\n"
    cut = row[: row.index("é".encode()) + 1]
    assert survey(tmp_path, row * 2 + cut)[0] == [2, 4, 2, 2, 0]
    assert re.search("warning: line 3 of .*log.json is cut off", capsys.readouterr().out)
    with pytest.raises(UserError, match="line 2 of .*log.json"):
        survey(tmp_path, row + cut + b"\n" + row)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no entries"),
        (b"a,b\n1,2\n", "JSONDecodeError"),
        (b"[" * 100_000, "nested more than"),
        (json.dumps([openai()] * 2, indent=1).encode()[:-9], "JSONDecodeError"),
        ([openai(), {"steps": []}], "entry 2 of .* no known format has the keys steps"),
        ([openai(), 7], "entry 2 of .* should be a dict"),
        ([{"messages": "Go"}], "entry 1 of .* should be a list"),
        ([{"messages": [{"role": "model", "content": ""}]}], "entry 1 of .* role 'model'"),
        ([{"messages": [{"role": "user", "parts": []}]}], "entry 1 of .* no content"),
        ([{"messages": [user([{"type": "functionCall"}])]}], "entry 1 of .* 'functionCall'"),
        (
            [[{"role": "assistant", "content": "Run f."}, {"role": "tool", "content": "x"}]],
            "entry 1 of .* follows no call",
        ),
        ([shell(fenced("bash"))], "no tool call with a result"),
        ([openai()["messages"][:3]], "no tool call with a result"),
    ],
)
def test_a_log_that_is_not_understood_is_an_error_and_leaves_nothing(
    tmp_path, capsys, content, message
):
    path = tmp_path / "my.log"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(SystemExit, match="2"):
        deloop.main(["--logs", str(path), "--mine-only", "--out", str(tmp_path / "out")])
    printed = capsys.readouterr()
    assert re.search(message, printed.err) and "my.log" in printed.err
    assert "Loop rate" not in printed.out and not (tmp_path / "out").exists()


def test_a_file_past_the_limit_is_refused_unless_it_is_json_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_BYTES", 2000)
    assert survey(tmp_path, (json.dumps(openai()) + "\n").encode() * 9)[0][0] == 9
    with pytest.raises(UserError, match="must be JSON Lines"):
        survey(tmp_path, [openai()] * 9)


def test_mining_a_folder_loads_no_model_and_writes_pairs_that_read_back(tmp_path, capsys):
    files = {"a.json": openai(), "b/c.traj": SHELLS["SWE-agent"], "b/._c.traj": 0, "notes.txt": 0}
    for name, content in (files | {"chat.json": [user("Hello")]}).items():
        (tmp_path / "logs" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "logs" / name).write_text(json.dumps(content))
    flags = ["--logs", f"{tmp_path}/logs", f"{tmp_path}/logs/a.json", "--model", "nowhere"]
    deloop.main([*flags, "--mine-only", "--out", str(tmp_path / "out")])
    printed, loops = capsys.readouterr().out, json.loads((tmp_path / "out/loops.json").read_text())
    assert "66.7%" in printed and re.search("Left out .*notes.txt: its name", printed)
    assert (loops["runs"], loops["looping_tools"]) == (3, {"find": 1, "ls": 1})
    assert read_pairs([f"{tmp_path}/out/pairs.jsonl"]) == survey_of(tmp_path / "logs")[1]
    assert lines(tmp_path / "out/pairs.jsonl")[1]["chosen"] == [
        {"role": "assistant", "content": "pwd"}
    ]


def test_pairs_from_elsewhere(tmp_path):
    path, messages = tmp_path / "pairs.jsonl", openai()["messages"]
    row = {"prompt": messages[:4], "chosen": messages[6:7], "rejected": messages[4:5]}
    path.write_text(json.dumps(row))
    (pair,), (_, (mined,)) = read_pairs([str(path)]), survey(tmp_path, openai())
    assert (pair.prompt, pair.chosen, pair.rejected) == (mined.prompt, mined.chosen, mined.rejected)
    for wrong in ({"prompt": "text"}, {"chosen": messages[4:]}, {"rejected": [user("x")]}):
        path.write_text(f"{json.dumps(row)}\n{json.dumps(row | wrong)}")
        with pytest.raises(UserError, match=f"--pairs: .*line 2 of .*{next(iter(wrong))}"):
            read_pairs([str(path)])


@pytest.mark.parametrize(
    ("name", "counts"),
    [  # counted by a separate implementation
        ("tau-bench/gpt-4o-airline.trials-0-1.json", [100, 572, 9, 17, 13]),
        ("swe-agent/pydicom__pydicom-1458.traj", [1, 12, 1, 1, 1]),
        ("swe-agent/marshmallow-1867.function_calling.traj", [1, 11, 0, 0, 0]),
    ],
)
def test_real_logs_however_they_are_saved(logs_data, tmp_path, name, counts):
    assert survey_of(logs_data / name)[0] == counts
    content = json.loads((logs_data / name).read_text())
    for saved in ways_to_save(content if isinstance(content, list) else [content]):
        assert survey(tmp_path, saved)[0] == counts


@pytest.mark.parametrize(
    ("name", "sign"),
    [
        ("swe-agent/function_calling_simple.traj", '"tool_calls"'),
        ("mini-swe-agent/github_issue.traj.json", '"role": "assistant"'),
        ("sharegpt/glaive_toolcall_en_demo.first50.json", '"from": "function_call"'),
    ],
)
def test_every_call_of_the_other_real_logs_is_found(logs_data, name, sign):
    text = json.dumps(json.loads((logs_data / name).read_text()))
    calls = [call for log in read_logs([str(logs_data / name)]) for call in log.calls]
    assert len(calls) == text.count(sign) > 0 and None not in [call.observation for call in calls]


def test_a_runs_evaluation_episodes_give_no_pair(model_folder, tmp_path, capsys):
    flags = [*SCRIPTS["deloop"].flags, "--model", model_folder("llama")]
    deloop.main([*flags, "--out", str(tmp_path / "run")])
    deloop.main(["--logs", str(tmp_path / "run"), "--mine-only", "--out", str(tmp_path / "mined")])
    assert json.loads((tmp_path / "mined" / "loops.json").read_text())["runs"] == 10
    assert lines(tmp_path / "mined" / "pairs.jsonl")[0]["run"].startswith("line 5 of")
    assert "Left out 8 evaluation episodes" in capsys.readouterr().out


def test_parquets_padding_is_no_parameter(tmp_path):
    properties = {"a": {"type": "integer", "default": None, "enum": None}, "path": None}
    padded = SCHEMA | {"parameters": {"properties": properties, "required": None}}
    (tmp_path / "log.json").write_text(json.dumps(openai() | {"tools": [padded]}))
    (log,) = read_logs([str(tmp_path / "log.json")])
    declared = {"properties": {"a": {"type": "integer", "default": None}}}
    assert json.loads(log.tools)[0]["function"]["parameters"] == declared
