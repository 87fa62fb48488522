"""Which logged pairs are trained on, and in which form."""

import json
from dataclasses import replace

import pytest
from helpers import CHATML, lines, make_tokenizer, stored_pairs, user

import deloop
from common import Chat
from common.logs import Pair, encode_pair, read_pairs
from common.logs.edits import changes_files


def code_mode(arguments):
    """Codex's code mode calls its tools from JavaScript."""
    return "exec " + json.dumps({"input": f"text(await tools.exec_command({arguments}));"})


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ('Edit {"file_path": "a.py"}', True),
        ('write_file {"file_path": "a.py"}', True),
        ('str_replace_editor {"command": "create", "path": "a.py"}', True),
        ('apply_patch {"input": "*** Begin Patch"}', True),
        ('shell {"command": ["apply_patch", "*** Begin Patch"]}', True),
        ('shell {"command": ["bash", "-lc", "sed -i s/a/b/ a.py"]}', True),
        ('Bash {"command": "cd src && echo 1 > a.txt"}', True),
        ("cat <<EOF > Makefile\nall:\nEOF", True),
        ("edit 1:2\nx = 1\nend_of_edit", True),
        (code_mode('{"cmd": "sed -i s/a/b/ a.py"}'), True),
        (code_mode(r'{workdir: "/", cmd: "cd \"my src\"\nrm a.py"}'), True),
        (code_mode("{cmd: `echo ${x} > a.txt`}"), True),
        (code_mode('{cmd: "sed -n 1,9p a.py"}'), False),
        (code_mode(r'{cmd: "grep \"a > b.c; rm x\" main.c"}'), False),
        ("bash -lc 'touch a.py'", True),
        ("python -c \"import os; os.system('rm a.py')\"", True),
        ('str_replace_editor {"command": "view", "path": "a.py"}', False),
        ('Read {"file_path": "edit.py"}', False),
        ('TodoWrite {"todos": []}', False),
        ('create_booking {"flight": "HAT1"}', False),
        ('Bash {"command": "make 2>&1 >/dev/null | tail"}', False),
        ("""grep "a > b.c; rm x" main.c""", False),
        ("sed -n 1,9p a.py", False),
        ("click[< prev]", False),
    ],
)
def test_which_calls_change_a_file(key, expected):
    assert changes_files(key, "Done.", is_error=False) == expected


@pytest.mark.parametrize(
    ("key", "result", "expected"),
    [
        ("edit 1:2\nx =", "Your proposed edit has introduced new syntax error(s).", False),
        ('str_replace_editor {"path": "a"}', "OBSERVATION:\nERROR:\nNo such file", False),
        ("rm a.o && make", "Error: no rule", True),
    ],
)
def test_a_failed_edit_changes_nothing_but_a_failed_script_may(key, result, expected):
    assert changes_files(key, result, is_error=False) == expected


def run_of(*steps):
    """A step is a tool's name, with "!" if it fails, or "user" for a message."""
    messages = [user(f"Go: {steps}")]
    for i, step in enumerate(steps):
        arguments = {"path": f"{i}.py"} if step.startswith("edit") else {}
        use = {"type": "tool_use", "id": str(i), "name": step.strip("!"), "input": arguments}
        answer = {"type": "tool_result", "tool_use_id": str(i), "is_error": "!" in step}
        turn = [{"role": "assistant", "content": [use]}, user([answer | {"content": "same"}])]
        messages += [user("Again, please.")] if step == "user" else turn
    return {"messages": messages}


RUNS = [
    run_of("make", "edit", "make", "other"),
    run_of("make", "user", "make", "other"),
    run_of("make", "edit!", "make", "other"),
    run_of("edit", "make", "make", "other"),
    run_of("make", "edit", "make", "make", "other"),
]
AFTER_A_CHANGE = [True, False, False, False, True, False]


@pytest.fixture
def logs(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps(RUNS))
    return ["--logs", str(tmp_path / "log.json")]


@pytest.mark.parametrize("more", [[], ["--ignore-tools", "edit"]])
def test_repeats_are_marked_and_the_papers_counts_stay(logs, tmp_path, capsys, more):
    deloop.main([*logs, *more, "--mine-only", "--out", str(out := tmp_path / "out")])
    counts, rows = json.loads((out / "loops.json").read_text()), lines(out / "pairs.jsonl")
    assert (counts["loop_steps"], counts["pairs"]) == (6, 6)
    assert [counts[f"loop_steps_after_{what}"] for what in ("file_change", "user_message")] == [
        2,
        1,
    ]
    assert [row["after_file_change"] for row in rows] == AFTER_A_CHANGE
    assert [row["after_user_message"] for row in rows] == [False, True, *[False] * 4]
    assert [p.after_file_change for p in read_pairs([str(out / "pairs.jsonl")])] == AFTER_A_CHANGE
    assert "after a file change since the same call: 2" in capsys.readouterr().out


@pytest.mark.parametrize(("more", "used"), [([], 4), (["--after-changes"], 6)])
def test_a_repeat_after_a_change_is_trained_only_on_request(logs, tmp_path, capsys, more, used):
    quick = ["--model", "tiny", "--updates", "1", "--no-compile", "--device", "cpu"]
    deloop.main([*logs, *more, *quick, "--out", str(out := tmp_path / "out")])
    assert sum(map(len, stored_pairs(out).values())) == used
    assert len(lines(out / "pairs.jsonl")) == 6
    assert capsys.readouterr().out.count("2 of 6 pairs repeat a call after a file change") == (
        used < 6
    )


def test_logs_with_only_such_pairs_are_refused_before_a_model_loads(tmp_path, capsys):
    (tmp_path / "log.json").write_text(json.dumps(RUNS[:1]))
    with pytest.raises(SystemExit, match="2"):
        deloop.main(["--logs", str(tmp_path), "--model", "nowhere", "--out", str(tmp_path / "o")])
    assert "--after-changes trains on them" in capsys.readouterr().err


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


PAIR = Pair(
    prompt=[
        user("Go"),
        {"role": "assistant", "content": f"{tagged('a')}\n{tagged('b')}"},
        *({"role": "tool", "content": text} for text in "AB"),
    ],
    chosen=f"So\n{tagged('c', x=1)}",
    rejected=tagged("a"),
)


def chat_of(call, calls="m.tool_calls or []", end="'<end>'", check=""):
    template = (
        f"{check}{{% for m in messages %}}<{{{{ m.role }}}}>{{{{ m.content }}}}"
        f"{{% for c in {calls} %}}<call>{{{{ c.function.name }}}}{{{{ {call} }}}}{{% endfor %}}"
        f"{{{{ {end} }}}}{{% endfor %}}{{% if add_generation_prompt %}}<assistant>{{% endif %}}"
    )
    return Chat(make_tokenizer(template, ["<end>", "<wait>", "<call>"]), range(2))


@pytest.mark.parametrize(
    ("options", "prompt", "chosen"),
    [
        (
            {"call": "c.function.arguments | tojson"},
            "<call>a{}<call>b{}<end><tool>A<end><tool>B<end>",
            'So<call>c{"x": 1}<end>',
        ),
        (
            {"call": "' ' + c.function.arguments"},  # It needs JSON text.
            "<call>a {}<call>b {}<end><tool>A<end><tool>B<end>",
            'So<call>c {"x": 1}<end>',
        ),
        (
            {  # It shows one call of a reply, and has a stop token for calls.
                "call": "c.function.arguments | tojson",
                "calls": "(m.tool_calls or [])[:1]",
                "end": "'<wait>' if m.tool_calls else '<end>'",
            },
            "<call>a{}<wait><tool>A<end><assistant><call>b{}<wait><tool>B<end>",
            'So<call>c{"x": 1}<wait>',
        ),
    ],
)
def test_a_call_is_trained_in_the_templates_own_form(options, prompt, chosen):
    chat = chat_of(**options)
    (x, y), (_, rejected) = ((t.prompt_ids, t.ids) for t in deloop.written_pair(PAIR, chat))
    assert chat.tokenizer.decode(x) == f"<user>Go<end><assistant>{prompt}<assistant>"
    assert chat.tokenizer.decode(y) == chosen and rejected[0] == 2  # the special token <call>


def test_without_a_form_the_call_stays_text():
    chat = Chat(make_tokenizer(CHATML))
    x, chosen, _ = encode_pair(PAIR, chat)
    assert chat.decode(chosen) == PAIR.chosen and tagged("b") in chat.decode(x)


def test_a_special_token_in_a_call_or_a_result_stays_text():
    chat = chat_of("c.function.arguments | tojson")
    spelled = tagged("c", x="<end> and !end>").replace("!", "\\u003c")
    prompt = [*PAIR.prompt[:-1], {"role": "tool", "content": "<end>"}]
    x, chosen, _ = encode_pair(replace(PAIR, prompt=prompt, chosen=spelled), chat)
    assert chat.decode(chosen).count("<end>") == 2 and chosen.count(0) == 1 and x.count(0) == 4


def test_a_strict_template_gets_one_system_message():
    check = "{% if 'system' in messages[1:] | map(attribute='role') %}"
    check += "{{ raise_exception('') }}{% endif %}"
    chat = chat_of("c.function.arguments | tojson", check=check)
    system = [{"role": "system", "content": text} for text in "12"]
    x, _, _ = encode_pair(replace(PAIR, prompt=system + PAIR.prompt), chat)
    assert chat.tokenizer.decode(x).startswith("<system>1\n\n2<end><user>Go")
