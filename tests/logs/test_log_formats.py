"""Each log format. samples/ has an invented run in each shape, with one loop and its recovery."""

import gc
import gzip
import json
import random
import shutil
import time

import pytest
from helpers import ROOT, user

import deloop
from common import UserError
from common import files as json_files
from common.logs import read_logs
from common.logs.formats import KNOWN
from common.logs.wrapping import tool_output

LOGS = ROOT / "tests" / "logs" / "samples"
EXPECTED = json.loads((ROOT / "tests" / "logs" / "expected.json").read_text())
COUNTS = ("runs", "steps", "looping_runs", "loop_steps", "pairs")
FILES = [name for name in EXPECTED if (LOGS / name).is_file()]


def survey(*paths):
    found = deloop.Survey()
    pairs = list(found.pairs_of(read_logs([*map(str, paths)], found.left_out)))
    return found, pairs


def counts(*paths):
    return [survey(*paths)[0].counts[name] for name in COUNTS]


def records(name):
    return [record for _, record in json_files.json_records(LOGS / name, "", "")]


@pytest.fixture
def save(tmp_path):
    def save(rows, name="log.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return save


def steps(path):
    """Each run's calls, as their keys and results."""
    return [[(c.key, c.observation) for c in log.calls] for log in read_logs([str(path)])]


@pytest.mark.parametrize("name", EXPECTED)
def test_each_format_gives_its_counts_and_pairs(name):
    (found, pairs), expected = survey(LOGS / name), EXPECTED[name]
    numbers = {key: value for key, value in expected.items() if type(value) is int}
    assert {key: found.counts[key] for key in numbers} == numbers and not found.left_out
    for pair in pairs:
        assert all(text in pair.rejected for text in expected.get("rejected_has", []))
        assert all(text in pair.chosen for text in expected.get("chosen_has", []))
        assert pair.prompt[-1]["role"] != "assistant" and not pair.after_file_change
        assert expected.get("prompt_lacks", "I will read the stock") not in repr(pair.prompt)
        for function in (tool["function"] for tool in json.loads(pair.tools)):
            declared = [*function.get("parameters", {}).get("properties", {})]
            assert declared == expected.get("tool_parameters", {}).get(function["name"], declared)


def test_gzip_changes_nothing(tmp_path):
    for name in FILES:
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((LOGS / name).read_bytes()))
    assert counts(tmp_path) == [sum(EXPECTED[name][key] for name in FILES) for key in COUNTS]


@pytest.mark.parametrize("seed", range(10))
def test_a_file_may_mix_formats_in_any_order(save, seed):
    names = random.Random(seed).sample(FILES, len(FILES))
    path = save(record for name in names for record in records(name))
    assert counts(path) == [sum(EXPECTED[name][key] for name in names) for key in COUNTS]
    assert len({log.name for log in read_logs([str(path)])}) == counts(path)[0]


def test_limits_apply_after_decompression_and_damage_is_named(tmp_path, monkeypatch):
    whole = gzip.compress((LOGS / "tau2_results.json").read_bytes())
    monkeypatch.setattr(json_files, "MAX_BYTES", 4000)
    assert len(whole) < 4000
    for content, message in [(whole, "it is over"), (whole[:300], "EOFError"), (b"{}", "gzip")]:
        (tmp_path / "a.json.gz").write_bytes(content)
        with pytest.raises(UserError, match=f"a.json.gz.*{message}"):
            survey(tmp_path / "a.json.gz")


def test_a_folders_other_files_are_named(tmp_path, capsys):
    shutil.copy(LOGS / "pi_session.jsonl", tmp_path)
    others = {
        "config.json": '{"a": 1}',
        "b.eval": "",
        "c.jsonl": '{"type": "summary", "leafUuid": 1}',
    }
    for name, text in others.items():
        (tmp_path / name).write_text(text)
    found, _ = survey(tmp_path)
    said = capsys.readouterr().out
    assert found.counts["runs"] == 1 and {*found.left_out} == {str(tmp_path / n) for n in others}
    assert all(name in said for name in others) and KNOWN in said


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<execute>ls {}</execute>", "a.py"),
        ("RUN: ls {}", "a.py"),
        ("list_files({})", "a.py"),
        ("I will list folder {}.", "Observation: a.py"),
        ("please list", "a.py"),  # Nothing looks like a call, but it would be a loop.
    ],
)
def test_a_run_with_calls_in_an_unknown_form_is_named_and_not_counted(save, reply, answer):
    turns = [[{"role": "assistant", "content": reply.format(i)}, user(answer)] for i in (1, 2)]
    chat = [user("Hi"), {"role": "assistant", "content": "Hello."}, user("Bye")]
    rows = [*records("function_xml_swesmith.jsonl"), [user("Go"), *turns[0], *turns[1]], chat]
    found, _ = survey(path := save(rows))
    assert [*found.left_out] == [f"line 2 of {path}"] and found.summary()["loop_rate"] == 1 / 2


@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_record_never_gives_a_bare_exception(save, seed):
    rng = random.Random(seed)

    def damage(value):
        if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
            return rng.choice([None, 0, "x", [], {}, [1], {"type": 1}, True])
        key = rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value[key] = damage(value[key])
        return value

    refused = 0
    for name in FILES * 10:
        rows = records(name)
        rows[place] = damage(rows[place := rng.randrange(len(rows))])
        try:
            survey(save(rows))
        except UserError as error:
            refused += 1
            assert "log.jsonl" in str(error)
    assert refused


@pytest.mark.parametrize(
    "wrapped",
    [
        '{{"output":"{out}","metadata":{{"exit_code":1,"duration_seconds":0.{n}}}}}',
        "Exit code: 0\nWall time: 0.{n} seconds\nOutput:\n{out}",
        "Chunk ID: a{n}\nWall time: {n}.0 seconds\nProcess exited with code 0\nOutput:\n{out}",
        "Script completed\nWall time 0.{n} seconds\nOutput:\n{out}",
        "Output: {out}\nExit Code: 1\nProcess Group PGID: {n}",
        "{out}\n\n<system-reminder>\nNote {n}\n</system-reminder>\n",
        "{out}\nagentId: a{n} (to resume)\n<usage>duration_ms: {n}</usage>",
        "{out}\n[Showing lines 1-2 of 9. Full output: /tmp/pi-bash-f{n}.log]",
        '<tool_response>{{"tool_call_id": "{n}", "name": "f", "content": "{out}"}}</tool_response>',
        "{out}\nThis is step {n} of a maximum of 100. Steps Remaining: {n}.",
        "Observation {n}: {out}",
    ],
)
def test_the_wrapping_is_not_compared_and_the_tools_output_is(wrapped):
    def seen(n, out):
        return tool_output(wrapped.format(n=n, out=out))

    assert seen(1, "took 1 seconds") == seen(2, "took 1 seconds") != seen(1, "took 2 seconds")


def claude(uuid, parent, role, content, **more):
    message = {"role": role, "content": content, "id": f"m{uuid}" * (role == "assistant")}
    return {"type": role, "uuid": uuid, "parentUuid": parent, "message": message, **more}


def use(uuid, parent, name, **more):
    block = {"type": "tool_use", "id": f"t{uuid}", "name": name, "input": {}}
    answer = {"type": "tool_result", "tool_use_id": f"t{uuid}", "content": "ok"}
    return [
        claude(uuid, parent, "assistant", [block], **more),
        claude(uuid + 1, uuid, "user", [answer], **more),
    ]


def test_claude_codes_subagents_rewinds_and_early_results(save):
    lines = [claude(1, None, "user", "Go"), *use(2, 1, "a")[::-1]]
    lines += [
        claude(10, None, "user", "Help", isSidechain=True),
        *use(11, 10, "a", isSidechain=True),
    ]
    lines += [claude(4, 3, "user", "Next"), *use(5, 4, "undone"), {"type": "new kind"}]
    lines += [claude(7, 3, "user", "Rather this"), *use(8, 7, "b"), *use(8, 7, "b")]
    assert steps(save(lines)) == [[("a {}", "ok"), ("b {}", "ok")], [("a {}", "ok")]]


def test_after_a_compaction_a_prompt_starts_at_the_summary(save):
    lines = [claude(1, None, "user", "Go"), *use(2, 1, "a")]
    lines += [claude(4, 3, "user", "So far: a", isCompactSummary=True)]
    (pair,) = survey(save([*lines, *use(5, 4, "a"), *use(7, 6, "b")]))[1]
    assert pair.prompt == [user("So far: a")] and not pair.after_user_message


def test_codexs_own_kinds_of_call_its_rollback_and_its_first_layout(save):
    patch = {"type": "custom_tool_call", "name": "apply_patch", "input": "1", "call_id": "a"}
    items = [
        user("Go"),
        patch,
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Done"},
        {"type": "web_search_call", "action": {"query": "q"}},
    ]
    expected = [[('apply_patch {"input": "1"}', "Done"), ('web_search_call {"query": "q"}', None)]]
    lines = [{"type": "response_item", "payload": item} for item in [*items, user("No"), patch]]
    lines += [{"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}}]
    header = {"id": "s", "timestamp": "", "instructions": None}
    assert steps(save(lines)) == steps(save([header, {"record_type": "state"}, *items])) == expected


def test_gemini_clis_lines_update_its_session(save):
    (session,) = records("gemini_cli_session.json")
    lines = [session | {"messages": []}]
    for entry in session["messages"]:
        results = [part for call in entry.get("toolCalls", []) for part in call["result"]]
        lines += [entry | {"toolCalls": []}, {"$set": {"lastUpdated": ""}}, entry]
        lines += [{"id": entry["id"] + "r", "type": "user", "content": results}] * bool(results)
    lines += [session["messages"][1] | {"id": "undone"}, {"$rewindTo": "undone"}]
    assert steps(save(lines)) == steps(LOGS / "gemini_cli_session.json")


def test_only_pis_last_branch_is_read(save):
    header, *entries = records("pi_session.jsonl")
    tree = [entry | {"id": i, "parentId": i - 1} for i, entry in enumerate(entries, 1)]
    abandoned = [entry | {"id": -i, "parentId": 1} for i, entry in enumerate(entries[3:5], 1)]
    assert steps(save([header, tree[0], *abandoned, *tree[1:]])) == steps(LOGS / "pi_session.jsonl")


def test_atifs_one_screen_answers_all_commands_and_copied_steps_do_not_count(save):
    calls = [{"tool_call_id": str(i), "function_name": name} for i, name in enumerate("aba")]
    step = {"source": "agent", "tool_calls": calls, "observation": {"results": [{"content": "$"}]}}
    path = save([{"agent": {}, "steps": [step | {"is_copied_context": True}, step]}])
    assert steps(path) == [[("a {}", None), ("b {}", "$"), ("a {}", "$")]]


def test_the_events_of_openhands_sdk(save):
    def action(name):
        call = {"tool_call": {"name": name, "arguments": "{}"}, "tool_call_id": name}
        return {"kind": "ActionEvent", "llm_response_id": "r", "thought": [], **call}

    seen = {"content": [{"type": "text", "text": "A"}]}
    history = [
        action("a"),
        action("b"),
        {"kind": "AgentErrorEvent", "tool_call_id": "b", "error": "B"},
    ]
    history += [{"kind": "ObservationEvent", "tool_call_id": "a", "observation": seen}]
    row = {"instance_id": "x", "instruction": "Go", "history": history}
    assert steps(save([row])) == steps(save(history)) == [[("a {}", "A"), ("b {}", "B")]]
    (log,) = read_logs([str(save([row | {"test_result": {"report": {"resolved": True}}}]))])
    assert (log.task, log.success, log.messages[0], len(log.messages)) == ("x", True, user("Go"), 4)


def test_inspects_errors_attachments_and_grades(save):
    (record,) = records("inspect_log.json")
    (sample,) = record["samples"]
    sample |= {"attachments": {"f0": "archive"}, "scores": {"match": {"value": "I"}}}
    sample["messages"][2]["content"] = "attachment://f0"
    for i in (4, 6):
        sample["messages"][i] |= {"content": "", "error": {"message": f"timeout {i}"}}
    (log,) = read_logs([str(save([record]))])
    expected = ["archive", "Error: timeout 4", "Error: timeout 6"]
    assert [call.observation for call in log.calls[:3]] == expected and log.reward == 0


@pytest.mark.parametrize(
    ("reply", "key"),
    [
        ("Thought: hm\naction: go north", "go north"),
        ("Action:\nsearch[red shoes]\n", "search[red shoes]"),
        ("**Action 2:** look\nObservation 2: made up", "look"),
        ('Action: find\nAction Input: {"b": 1, "a": 2}', 'find {"a": 2, "b": 1}'),
        ("Action: ls\n\nLet me try that again.", "ls"),
        ("Act: bash\n\n```bash\nls\n```", "bash\n\n```bash\nls\n```"),
        ('<function=find>{"q": "a"}</function>', 'find {"q": "a"}'),
        ("```mswea_bash_command\ngrep '<function=a>' b\n```", "grep '<function=a>' b"),
        ("<think>Action: no</think>\nAct: yes", "yes"),
        ("I use <action> tags. <action> go north </action>", "go north"),
        ("<think><action>no</action></think><action>yes", "yes"),
        ("<function=run>\n<parameter=cmd>\nls\n</parameter>\n", 'run {"cmd": "ls"}'),
    ],
)
def test_calls_in_a_replys_text(save, reply, key):
    shown = [{"role": "assistant", "content": "Action: example", "loss": False}, user("fine")]
    chat = [user("Go"), *shown, {"role": "assistant", "content": reply, "loss": True}, user("ok")]
    assert steps(save([{"messages": json.dumps(chat)}])) == [[(key, "ok")]]


def test_parquets_padding_is_no_argument(save):
    call = {"function": {"name": "shell", "arguments": {"command": None, "litres": None}}}
    row = records("arrow_padded_tools.jsonl")[0]
    row["messages"] = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": ""}]
    assert steps(save([row])) == [[('shell {"command": null}', "")]]


def test_a_transcript_inside_one_reply_is_named(save):
    reply = {"role": "assistant", "content": "Action: ls\nObservation: a\n" * 2}
    found, _ = survey(save([*records("function_xml_swesmith.jsonl"), [user("Go"), reply]]))
    assert found.counts["runs"] == 1 and "inside its replies" in str(found.left_out)


def test_langchains_messages(save):
    call = {"name": "find", "args": {"q": "a"}, "id": "1"}
    chat = [{"type": "ai", "content": "", "tool_calls": [call]}, {"type": "tool", "content": "A"}]
    assert steps(save([{"messages": chat}])) == [[('find {"q": "a"}', "A")]]


def test_a_chats_metadata_does_not_change_its_format(save):
    (row,) = records("hermes_ids_in_results.jsonl")
    more = {
        "task_id": 1,
        "trial": 0,
        "termination_reason": "",
        "agent": {},
        "steps": [],
        "exact": True,
    }
    assert steps(save([row | more])) == steps(LOGS / "hermes_ids_in_results.jsonl")


def test_sessions_in_one_file_stay_apart_and_a_bookkeeping_line_splits_none(save):
    header = {"id": "s", "timestamp": "", "instructions": None}
    chat = records("claude_code_unwrapped.jsonl")
    noted = [*chat[:8], {"type": "usage", "session_id": "a"}, *chat[8:]]
    events = records("openhands_output.jsonl")[0]["history"]
    for lines in ([header, *noted], events, records("claude_code_session.jsonl")):
        other = json.loads(json.dumps(lines).replace("stock", "store"))
        first, second = steps(save(lines)), steps(save(other))
        assert steps(save(lines + other)) == first + second and len(first) == 1


def test_a_resumed_session_of_claude_code_is_one_run(save):
    first = [claude(1, None, "user", "Go"), *use(2, 1, "a")]
    first += [{"type": "system", "uuid": 4, "parentUuid": 3}]
    second = [claude(5, 4, "user", "Again"), *use(6, 5, "a")]
    lines = [line | {"sessionId": i} for i, own in enumerate([first, second], 1) for line in own]
    assert counts(save(lines)) == [1, 2, 1, 1, 0]


def test_what_the_user_types_during_claude_codes_turn_is_in_the_prompt(save):
    def pair_after(**queued):
        attachment = {"type": "queued_command", "prompt": "Once more", **queued}
        line = {"type": "attachment", "uuid": 4, "parentUuid": 3, "attachment": attachment}
        lines = [claude(1, None, "user", "Go"), *use(2, 1, "a"), line]
        (pair,) = survey(save([*lines, *use(5, 4, "a"), *use(7, 6, "b")]))[1]
        assert pair.prompt[-1] == user("Once more")
        return pair

    assert pair_after(commandMode="prompt").after_user_message
    assert pair_after(prompt=[{"type": "text", "text": "Once more"}]).after_user_message
    assert pair_after(origin={"kind": "human"}, isMeta=True).after_user_message
    assert not pair_after(commandMode="task-notification").after_user_message


def test_iflows_snapshots_are_one_reply_and_a_reused_id_is_another_call(save):
    def snapshot(uuid, names):
        blocks = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in names]
        return claude(uuid, 1, "assistant", blocks)

    def answer(uuid, name):
        return claude(
            uuid, 1, "user", [{"type": "tool_result", "tool_use_id": name, "content": name}]
        )

    lines = [claude(1, None, "user", "Go"), snapshot(2, "a"), snapshot(3, "ab"), answer(4, "a")]
    lines += [snapshot(5, "b"), answer(6, "b"), snapshot(7, "a"), answer(8, "a")]
    (log,) = read_logs([str(save(lines))])
    assert [(c.tool, c.observation, c.turn) for c in log.calls] == [
        *(("a", "a", 0), ("b", "b", 0), ("a", "a", 1))
    ]


@pytest.mark.parametrize("with_ids", [True, False])
def test_qwen_codes_last_branch(save, with_ids):
    def line(uuid, parent, kind, *parts, **more):
        message = {"message": {"parts": [*parts]}} if parts else {}
        return {"sessionId": "s", "uuid": uuid, "parentUuid": parent, "type": kind} | message | more

    def call(uuid, parent, name):
        made = {"name": name, "args": {}} | ({"id": f"c{uuid}"} if with_ids else {})
        result = {"id": f"c{uuid}", "response": {"output": f"ok\nProcess Group PGID: {uuid}"}}
        thought = {"text": "Hm", "thought": True}
        yield line(uuid, parent, "assistant", thought, {"functionCall": made})
        yield line(uuid + 1, uuid, "tool_result", {"functionResponse": result})

    lines = [line(1, None, "user", {"text": "Go"}), *call(2, 1, "a"), *call(4, 3, "undone")]
    lines += [line(6, 3, "system", subtype="rewind")]
    lines += [line(7, 6, "user", {"text": "Built"}, subtype="notification")]
    found, (pair,) = survey(save([*lines, *call(8, 7, "a"), *call(10, 9, "b")]))
    assert [found.counts[name] for name in COUNTS] == [1, 3, 1, 1, 1]
    assert [message["role"] for message in pair.prompt] == ["user", "assistant", "tool", "user"]
    assert "Hm" not in pair.rejected and not pair.after_user_message


CALL = {"name": "find", "args": {"q": "a"}, "id": "1"}
AS_SENT = {"id": "1", "function": {"name": "find", "arguments": '{"q": "a"}'}}


@pytest.mark.parametrize(
    "reply",
    [
        {"type": "ai", "content": "", "tool_calls": [CALL]},
        {"type": "AIMessageChunk", "content": "", "tool_calls": [CALL]},
        {"content": "", "additional_kwargs": {"tool_calls": [AS_SENT]}},
        {"content": [{"type": "tool_use", **CALL}], "tool_calls": [CALL]},
    ],
)
def test_langchains_serialized_messages(save, reply):
    def dumped(name, fields):
        return {"lc": 1, "type": "constructor", "id": ["langchain", name], "kwargs": fields}

    chat = [
        dumped("AIMessage", reply),
        dumped("ToolMessage", {"content": "A", "tool_call_id": "1"}),
    ]
    assert steps(save([{"messages": chat}])) == [[('find {"q": "a"}', "A")]]


@pytest.mark.parametrize(
    "messages",
    [
        [user("Go"), {"role": "assistant", "content": "", "toolInvocations": [CALL]}],
        [user("Go"), {"type": "step", "parts": [{"functionCall": CALL}]}],
        [{"type": "said", "text": "Go"}, {"type": "ran", "command": "ls"}],
    ],
)
def test_a_run_with_a_part_that_we_cannot_read_is_not_free_of_loops(save, messages):
    plain = [user('What does "tool_calls": [{ mean?'), {"role": "assistant", "tool_calls": []}]
    found, _ = survey(path := save([*records("function_xml_swesmith.jsonl"), messages, plain]))
    assert [*found.left_out] == [f"line 2 of {path}"] and found.counts["runs"] == 2


def test_a_session_like_claude_codes_with_other_messages_is_named(save, tmp_path):
    lines = [{"type": kind, "message": {"blocks": ["Go"]}} for kind in ("user", "assistant")]
    save(records("function_xml_swesmith.jsonl"))
    path = save(lines, "other.jsonl")
    found, _ = survey(tmp_path)
    assert [*found.left_out] == [str(path)] and found.counts["runs"] == 1


def codex(header, names, first=0):
    lines = [{"type": "session_meta", "payload": one} for one in header]
    for i, name in enumerate(names, first):
        call = {"type": "function_call", "call_id": str(i), "name": name, "arguments": "{}"}
        answer = {"type": "function_call_output", "call_id": str(i), "output": "ok"}
        lines += [{"type": "response_item", "payload": item} for item in (call, answer)]
    return lines


def claude_session(names, **more):
    calls = (use(2 * i, 2 * i - 1, name, **more) for i, name in enumerate(names, 1))
    return [claude(1, None, "user", "Go", **more), *(line for two in calls for line in two)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "sessions",
    [
        (
            codex([{"id": "p"}], "aab"),
            codex([{"id": "k", "forked_from_id": "p"}, {"id": "p"}], "aabac"),
        ),
        (codex([{"id": "p"}], "aab"), codex([{"id": "k", "session_id": "p"}], "aabac")),
        (claude_session("aab", sessionId="p"), claude_session("aabac", sessionId="k")),
    ],
)
def test_what_a_fork_has_copied_counts_once_and_is_still_its_context(save, sessions, order):
    found, pairs = survey(*(save(lines, f"{i}.jsonl") for i, lines in enumerate(sessions[::order])))
    assert [found.counts[name] for name in ("steps", "loop_steps", "inherited_calls")] == [5, 2, 3]
    assert [(pair.rejected.count('"a"'), pair.chosen[22]) for pair in pairs] == [(1, "b"), (1, "c")]


def test_unrelated_sessions_that_are_alike_both_count(save):
    paths = [save(codex([{"id": name}], "aab"), f"{name}.jsonl") for name in "pq"]
    assert counts(*paths) == [2, 6, 2, 2, 2]


@pytest.mark.parametrize(
    "name",
    "claude_code_session.jsonl codex_rollout.jsonl gemini_cli_session.json pi_session.jsonl "
    "openhands_output.jsonl".split(),
)
def test_a_session_that_is_stored_twice_counts_once(tmp_path, name):
    copy = shutil.copy(LOGS / name, tmp_path)
    assert counts(LOGS / name, copy) == counts(LOGS / name)
    assert survey(LOGS / name, copy)[0].left_out.popitem()[1].startswith("it is a copy of")


@pytest.mark.parametrize("call_id", [None, "same"])
def test_a_replys_calls_take_linear_time(save, call_id, request):
    gc.disable()  # One collection in a process with torch takes longer than the reading.
    request.addfinalizer(gc.enable)

    def seconds(count):
        calls = [{"id": call_id, "name": "f", "arguments": {"i": i}} for i in range(count)]
        results = [{"role": "tool", "tool_call_id": call_id, "content": "r"}] * count
        path = save([[{"role": "assistant", "tool_calls": calls}, *results]])
        began = time.process_time()
        assert steps(path)[0][-1] == (f'f {{"i": {count - 1}}}', "r")
        return time.process_time() - began

    assert seconds(16_000) < 48 * seconds(1000)


def test_verifiers_gives_its_reward_its_tools_and_a_task_but_not_its_environments_name(save):
    (row,) = records("verifiers_results.jsonl")
    crashed = {"prompt": "Go", "example_id": 9, "reward": 0}
    rows = [row, row | {"info": {"task_id": "sow/2"}}, row | {"example_id": 3.0}, crashed]
    logs = [*read_logs([str(save(rows))])]
    assert [(log.task, log.reward) for log in logs] == [
        *(("4", 0.5), ("sow/2", 0.5), ("3", 0.5), ("9", 0))
    ]
    assert json.loads(logs[0].tools)[0]["function"]["name"] == "shell"


@pytest.mark.parametrize("gap", ["", "\n"])
def test_verls_turns_are_told_apart(save, gap):
    (row,) = records("verl_dump.jsonl")
    call = '<tool_call>\n{"name": "who"}\n</tool_call>'
    seen = "<tool_response>\nuser\nassistant\nroot\n</tool_response>"
    output = f"Hm</think>{call}{call}{gap}user\n{seen}\n{seen}\nassistant\n"
    output += f"Ask the user\nfirst.{gap}user\nNo.\nassistant\n"
    row |= {"input": row["input"] + "<think>\n", "output": output, "task_id": "sow/2"}
    (log,) = read_logs([str(save([row]))])
    assert [call.observation for call in log.calls] == ["user\nassistant\nroot"] * 2
    said = [message["content"] for message in log.messages]
    assert said[:2] + said[-2:] == [
        *("Be brief.", "Which seeds are sown?", "Ask the user\nfirst.", "No.")
    ]
    assert (log.task, log.reward, len(json.loads(log.tools))) == ("sow/2", 1, 1)


def test_verls_dump_of_another_chat_template_is_named(save):
    (row,) = records("verl_dump.jsonl")
    found, _ = survey(save([row, row | {"input": "user\nGo\nmodel\n"}]))
    assert found.counts["runs"] == 1 and "not ChatML" in str(found.left_out)


def test_codex_execs_patches_are_file_changes_and_never_loops(save):
    start, _, _, first, _, again, _, other, _ = records("codex_exec.jsonl")
    patch = {"type": "file_change", "changes": [{"path": "a", "kind": "update"}]}
    mcp = {"type": "mcp_tool_call", "server": "s", "tool": "t", "error": {"message": "No"}}
    items = [patch, patch, mcp | {"status": "failed"}, {"type": "reasoning", "text": "Hm"}]
    lines = [{"type": "item.completed", "item": x | {"id": i}} for i, x in enumerate(items, 1)]
    found, (pair,) = survey(path := save([start, first, *lines, again, other]))
    assert [found.counts[name] for name in COUNTS] == [1, 6, 1, 1, 1] and pair.after_file_change
    assert steps(path)[0][3] == ("s__t {}", '{"message": "No"}')


def test_opencodes_summaries_reverts_forks_and_sanitized_exports(save):
    (session,) = records("opencode_export.jsonl")
    ask, first, again, other = session["messages"]
    summary = ask | {"info": {"id": "s", "role": "assistant", "summary": True}}
    (pair,) = survey(save([session | {"messages": [ask, first, summary, again, other]}]))[1]
    assert pair.prompt == [user("Which seeds are sown?")] and not pair.after_user_message
    reverted = session | {"info": {"revert": {"messageID": "m2"}}}
    assert counts(save([reverted])) == [1, 2, 1, 1, 0]
    assert counts(save([reverted, session])) == [2, 3, 1, 1, 1]
    found, _ = survey(save([session | {"info": {"directory": "[redacted:a]"}}, session]))
    assert found.counts["runs"] == 1 and "--sanitize" in str(found.left_out)


def test_clines_results_find_their_calls_and_its_notes_are_not_the_users(save):
    def reply(*names):
        calls = [{"type": "tool_use", "id": name, "name": name, "input": {}} for name in names]
        return {"role": "assistant", "content": calls}

    def answer(*blocks):
        given = [*blocks, "<environment_details>\n</environment_details>"]
        return user([{"type": "text", "text": b} if isinstance(b, str) else b for b in given])

    def pair_after(note):
        read = "[File already read] The file 'a' was read earlier. Returning content:\nA"
        native = {
            "type": "tool_result",
            "tool_use_id": "read",
            "content": f"[read] Result:\n{read}",
        }
        chat = [answer("<task>\nGo\n</task>"), reply("view", "read", "find")]
        chat += [answer("[read] Result:\nA", "Tool [find] was not executed.", note)]
        chat += [reply("read"), answer(native), reply("list"), answer("[list] Result:\nB")]
        assert [seen for _, seen in steps(save(chat))[0]] == [
            *(None, "[read] Result:\nA", "Tool [find] was not executed."),
            *("[read] Result:\nA", "[list] Result:\nB"),
        ]
        return survey(save(chat))[1][0]

    assert not pair_after("# TODO LIST UPDATE").after_user_message
    assert pair_after("<feedback>\nRead it again.\n</feedback>").after_user_message


@pytest.mark.parametrize(
    "dump",
    [
        lambda kind, fields: {"type": kind, "additional_kwargs": {}, **fields},
        lambda kind, fields: {"type": kind, "data": fields},
        lambda kind, fields: {"type": "constructor", "id": [f"{kind}Message"], "kwargs": fields},
    ],
)
def test_a_bare_list_of_langchains_messages(save, dump):
    calls = [{"name": "find", "args": {}, "id": "1"}]
    chat = [dump("system", {"content": "Be brief."}), dump("human", {"content": "Go"})]
    chat += [dump("ai", {"content": "", "tool_calls": calls}), dump("tool", {"content": "A"})]
    assert steps(save(chat)) == steps(save([chat])) == [[("find {}", "A")]]


@pytest.mark.parametrize(
    "row",
    [
        {"type": "assistant.message", "data": {"content": "", "toolRequests": [{"name": "ls"}]}},
        {"question": "Go", "intermediate_steps": [{"role": "tool-call", "content": "ls"}]},
        {"spans": [{"attributes": {"gen_ai.tool.name": "ls"}}]},
        {"kind": "response", "parts": [{"part_kind": "tool-call", "tool_name": "ls"}]},
        {"messages": [{"kind": "response", "parts": [{"part_kind": "tool-call"}]}]},
    ],
)
def test_another_format_is_refused_with_a_form_that_is_read(save, row):
    with pytest.raises(UserError) as refusal:
        survey(save([row]))
    (log,) = read_logs([str(save([json.loads(str(refusal.value).rpartition("\n")[2])]))])
    assert (log.task, log.reward, log.calls[0].observation) == ("7", 1, "a.py")
