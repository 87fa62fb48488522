"""trca.py as a user runs it."""

import json
import re

import pytest
from helpers import ROOT, TOY_ENVS, everything, lines, scripted
from scripts import SCRIPTS

import trca
from common import UserError
from common.run import Run, parse_args

STATEFUL = f"{TOY_ENVS.with_name('locks.py')}:Stateful"
RUBRIC = """
EVIDENCE = {"long": lambda t: len(t.action) > 5}
EXECUTION = {"first": lambda t: t.before.observation == t.task.observation}
INVALIDITY = {}
"""


@pytest.fixture
def run(model_folder, tmp_path):
    def run(*more, rubric=None, name="run"):
        flags = [*SCRIPTS["trca"].flags, "--model", model_folder("llama"), *more]
        if rubric is not None:
            (tmp_path / "rubric.py").write_bytes(rubric.encode())
            flags += ["--rubrics", str(tmp_path / "rubric.py")]
        trca.main([*flags, "--out", str(tmp_path / name)])
        return tmp_path / name

    return run


def test_a_run_logs_the_diagnostics_and_shows_each_steps_numbers(run, capsys):
    out = run("--temperature", "0.6")
    first, second = lines(out / "metrics.jsonl")
    assert set(first) >= {
        "loss", "kl", "entropy", "success", "failed_rollouts", "groups_without_success",
        "failed_steps_with_signal", "step_group_size", "singleton_steps", "hits/accepted",
    }  # fmt: skip
    assert first["logprob_gap"] < 1e-4 and second["logprob_gap"] < 1e-4
    assert first["kl"] < 1e-7 < second["kl"]
    assert capsys.readouterr().out.count("gets the generic rubric") == 1
    step = r"new_observation, accepted\nrF 0.2, rB 0.2, G \S+, A_E \S+, A_S \S+, advantage "
    assert re.search(step, page := (out / "report.html").read_text())
    assert trca.ABOUT.group_rule in page


@pytest.mark.parametrize(
    ("groups", "shown"),
    [("tied mixed failed failed", 3), ("failed mixed", 1), ("tied mixed mixed tied", 2)],
)
def test_the_report_shows_a_group_that_only_the_rubric_can_learn_from(
    chat, tmp_path, groups, shown
):
    plays = {
        "tied": [("! on", False), ("! on", False)],
        "mixed": [("! on", True), ("! on", False)],
        "failed": [("! on", False), ("no action", False)],
    }
    args = trca.Args(out=str(tmp_path / "run"))
    with Run(args, trca.ABOUT, trca.PRESETS) as run:
        for update, kind in enumerate(groups.split(), 1):
            group = [scripted(chat, [text, "! end"], won) for text, won in plays[kind]]
            credits = trca.assign_credit(group, trca.GENERIC, args)
            trca.show_credit(run, update, [group], [credits], chat, args)
        assert run.state["group"]["title"] == f"Update {shown}"


def test_a_users_rubric_teaches_where_nothing_succeeds_however_the_file_was_saved(run, capsys):
    flags = ["--env", f"{TOY_ENVS}:Hopeless", "--entropy-coef", "0", "--kl-coef", "0"]
    out = run(*flags, rubric=RUBRIC)
    first = lines(out / "metrics.jsonl")[0]
    assert (first["groups_without_success"], first["hits/first"]) == (1, 1)
    assert 0 < first["hits/long"] < 1 and first["grad_norm"] > 0
    assert "generic" not in capsys.readouterr().out
    windows = run(*flags, rubric="\ufeff" + RUBRIC.replace("\n", "\r\n"), name="windows")
    assert everything(windows) == everything(out)

    grpo = run(*flags, "--advantage", "grpo", rubric=RUBRIC, name="grpo")
    assert lines(grpo / "metrics.jsonl")[0]["grad_norm"] == 0
    assert "No policy gradient" in capsys.readouterr().out


def test_the_rubric_file_in_the_docs_works(run):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trca.md").read_text(), re.DOTALL)
    out = run("--env", f"{TOY_ENVS}:Corridor", "--max-turns", "2", rubric=example)
    assert "hits/further" in lines(out / "metrics.jsonl")[0]


def test_replies_with_no_action_change_no_weight_and_the_run_says_so(run, capsys):
    flags = ["--env", "searchqa", "--max-turns", "1"]
    idle, start = run(*flags), run(*flags, "--updates", "0", name="start")
    assert everything(idle)["weights"] == everything(start)["weights"]
    assert "Nothing to train on" in capsys.readouterr().out
    # Every turn costs the same, so a first turn's return is lower than a second's: an advantage.
    rubric = 'EVIDENCE, EXECUTION, INVALIDITY, CONTEXT = {}, {}, {"any": lambda t: True}, []'
    flags += ["--max-turns", "2"]
    ranked = run(*flags, rubric=rubric, name="ranked")
    assert everything(ranked)["weights"] == everything(start)["weights"]
    whole = run(*flags, "--train-on", "reply", rubric=rubric, name="whole")
    assert everything(whole)["weights"] != everything(start)["weights"]


def test_an_environment_that_is_down_is_not_blamed_on_the_model(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("--env", f"{TOY_ENVS}:DownInTraining")
    printed, error = capsys.readouterr()
    assert "no server" in error and "--warm-start," not in printed


@pytest.mark.parametrize(
    ("rubric", "message"),
    [
        ("EVIDENCE = {", "SyntaxError"),
        ("import nowhere", "No module named 'nowhere'"),
        ("", "EVIDENCE must be a dict of names and functions"),
        (RUBRIC + "INVALIDITY = [print]", "INVALIDITY must be a dict"),
        (RUBRIC + "INVALIDITY = {'x': 1}", "INVALIDITY must be a dict"),
        (RUBRIC + "INVALIDITY = {1: print}", "INVALIDITY must be a dict"),
        (RUBRIC + "INVALIDITY = EVIDENCE", "a name of its own"),
        ("EVIDENCE = EXECUTION = INVALIDITY = {}", "it needs operators"),
        (RUBRIC + "CONTEXT = 'page'", "CONTEXT must be a list"),
        (RUBRIC + "CONTEXT = ['page']", "CONTEXT has ['page']"),
        (RUBRIC + "BUDGET = -1", "BUDGET above 0"),
        (RUBRIC + "INVALIDITY = {'x': lambda t: t.after.pge}", "no fact 'pge', only observation"),
        (RUBRIC + "INVALIDITY = {'x': lambda t: t.success}", "operator x failed"),
        (RUBRIC + "INVALIDITY = {'x': lambda: True}", "operator x failed"),
    ],
)
def test_a_broken_rubric_is_named_before_the_model_loads(run, tmp_path, capsys, rubric, message):
    with pytest.raises(SystemExit, match="2"):
        run("--model", "./no/such/folder", rubric=rubric)
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_an_operator_that_fails_only_later_is_named_and_the_run_can_go_on(run, tmp_path, capsys):
    late = "lambda t: t.task.observation == 'train-4' and 1 / 0"
    with pytest.raises(SystemExit, match="2"):
        run("--tasks-per-update", "5", rubric=RUBRIC + f"INVALIDITY = {{'late': {late}}}")
    assert "operator late failed: ZeroDivisionError" in capsys.readouterr().err
    (tmp_path / "rubric.py").write_text(RUBRIC)
    trca.main(["--resume", "--out", str(tmp_path / "run")])
    assert len(lines(tmp_path / "run" / "metrics.jsonl")) == 2


def reading(expression):
    operators = f"EVIDENCE = {{'item': {expression}}}\nEXECUTION = INVALIDITY = {{}}"
    return f"from trca import rises\nKEY = 'battery'\n{operators}"


@pytest.mark.parametrize(
    ("operator", "key", "early"),
    [
        ("lambda t: t.after.state['lfet'] < 3", "lfet", True),
        ("rises(lambda t: t.accepted and t.before.state['lefts'])", "lefts", True),
        ("lambda t: not t.after.state[KEY]", "battery", False),
    ],
)
def test_a_key_that_no_step_has_is_an_error(run, tmp_path, capsys, operator, key, early):
    model = ["--model", "./no/such/folder"] * early
    with pytest.raises(SystemExit, match="2"):
        run("--env", STATEFUL, *model, rubric=reading(operator))
    assert f"--rubrics reads the key {key!r}, which no fact" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "operator",
    [
        "lambda t: not t.after.state['open']",  # only a win has it, and the model never wins
        "lambda t: t.after.state[t.action]",
        "rises(lambda t: t.after.key)",  # only a step with an action has this fact
        "lambda t: t.after.state.get('battery')",
    ],
)
def test_a_key_that_some_steps_may_have_gives_0_on_the_others(run, operator):
    out = run("--env", STATEFUL, "--max-turns", "3", rubric=reading(operator))
    assert [row["hits/item"] for row in lines(out / "metrics.jsonl")] == [0, 0]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--rubrics missing.py", "cannot load --rubrics missing.py"),
        ("--rubric-lambda 1.5", "--rubric-lambda must be a number from 0 to 1"),
        ("--gamma nan", "--gamma must be a number from 0 to 1"),
    ],
)
def test_bad_flags_get_one_line(run, capsys, more, message):
    with pytest.raises(SystemExit, match="2"):
        run(*more.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_an_environments_turn_limit_beats_the_presets_and_a_flag_beats_both():
    def turns(text):
        return parse_args(trca.Args, trca.PRESETS, ["--device", "cpu", *text.split()]).max_turns

    assert [turns(""), turns("--env alfworld"), turns("--env alfworld --max-turns 8")] == [8, 25, 8]


@pytest.mark.parametrize(
    ("data", "own"),
    [
        ("nq-open-oracle.jsonl.gz", True), ("sets/NQ", True), ("sets/nq/test.jsonl", True),
        ("inquiries.json", False), ("nq/musique", False), ("nq/sets/musique.json", False),
    ],
)  # fmt: skip
def test_natural_questions_is_known_by_its_name_and_has_settings_of_its_own(data, own):
    flags = ["--device", "cpu", "--env", "searchqa", "--data", data]
    args = parse_args(trca.Args, trca.PRESETS, flags)
    assert (args.warm_start, args.tasks_per_update) == ((100, 8) if own else (60, 4))


def test_the_loop_penalty_trains(run):
    flags = ["--rubrics", str(ROOT / "examples/loop_penalty.py"), "--rubric-lambda", "0"]
    out = run("--env", f"{TOY_ENVS}:Uneven", "--max-turns", "4", *flags, "--gamma", "0")
    assert all(row["hits/loop"] > 0 and row["grad_norm"] for row in lines(out / "metrics.jsonl"))


@pytest.mark.slow
@pytest.mark.long
def test_the_tiny_model_learns_to_shop_from_groups_without_success(tmp_path):
    trca.main(["--env", "webshop", "--model", "tiny", "--out", str(tmp_path)])
    result = json.loads((tmp_path / "eval.json").read_text())
    first = [row["groups_without_success"] for row in lines(tmp_path / "metrics.jsonl")[:3]]
    assert sum(first) / 3 >= 0.5
    assert result["after"]["success"] - result["before"]["success"] >= 0.3


def test_a_short_history_has_the_task_and_the_last_steps_without_their_thoughts(chat):
    episode = scripted(chat, ["hm! a", "so! b", "no action", "oh! d"], False)
    assert chat.tokenizer.decode(trca.next_prompt(episode, chat, 2)) == (
        "<|im_start|>user\npage 0\n\nObservation 3: page 2\nYour action 3 was: none\n"
        "Observation 4: page 3\nYour action 4 was: d\nObservation 5: page 4<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert chat.decode(trca.next_prompt(episode, chat, 9)).count("page") == 5


def test_with_a_short_history_replies_are_trained_after_the_prompts_they_had(run, monkeypatch):
    prompts, build = [], trca.build_targets

    def spy(steps, chat, train_on):
        prompts.extend(chat.decode(turn.prompt_ids) for turn, _ in steps)
        return build(steps, chat, train_on)

    monkeypatch.setattr(trca, "build_targets", spy)
    rows = lines(run("--history-turns", "1") / "metrics.jsonl")
    assert {prompt.count("Your action") for prompt in prompts} == {0, 1}
    assert all(row["logprob_gap"] < 1e-4 and row["grad_norm"] > 0 for row in rows)


def test_a_rare_key_is_no_typo_of_another_facts_name(chat, tmp_path):
    (file := tmp_path / "rubric.py").write_text(reading("lambda t: t.after.state['door']"))
    episode, rubric = scripted(chat, ["! a"], False), trca.read_rubric(str(file))
    episode.turns[0].step.facts.update(doors=2, state={"lamp": 1})
    trca.check_keys(str(file), rubric, [episode], only_typos=True)
    episode.turns[0].step.facts["state"]["doors"] = 1
    with pytest.raises(UserError, match="'door'.*has: doors, lamp"):
        trca.check_keys(str(file), rubric, [episode], only_typos=True)
