"""benchmarks/study.py, on an experiment of a few seconds."""

import json
import re
from importlib import import_module

import pytest
from helpers import ROOT
from scripts import SCRIPTS

from benchmarks import study
from benchmarks.study_parts import claims, figures, headlines, lessons, tuning
from benchmarks.study_parts.experiments import EXPERIMENTS, SAME_START, Experiment, words_of
from common.run import parse_args


def arm(before, after, **curves):
    phases = {"before": before, "after": after}
    phases = {k: {"success": v, "greedy_success": v / 2} for k, v in phases.items()}
    return {"eval": phases, "curves": curves}


def test_a_table_has_every_seed():
    experiment = Experiment(3, {"ours": "", "theirs": ""})
    after = {0: (0.5, 0.4), 1: (0.7, 0.5), 2: (0.9, 0.6)}
    seeds = {s: {"ours": arm(0.1, a), "theirs": arm(0.1, b)} for s, (a, b) in after.items()}
    assert figures.table(experiment, seeds).splitlines()[2:] == [
        "| start | 10.0, 10.0, 10.0 | 10.0 | 5.0 |",
        "| ours | 50.0, 70.0, 90.0 | 70.0 | 35.0 |",
        "| theirs | 40.0, 50.0, 60.0 | 50.0 | 25.0 |",
    ]
    assert figures.table(experiment, {1: seeds[1]}).splitlines()[3] == "| ours | 70.0 | 35.0 |"


def test_a_seed_that_was_resumed_is_not_timed():
    def took(minutes, threads=1):
        return {"minutes": minutes, "threads": threads, "gigabytes": minutes / 10}

    seeds = {0: {"a": took(3), "b": took(5)}, 1: {"a": took(90), "b": {}}, 2: {"a": took(12)}}
    assert "10 core-minutes and 1.2 GB" in figures.cost(seeds)
    assert "11 core-minutes" in figures.cost({0: {"a": took(3, threads=2), "b": took(5)}})
    assert figures.cost({1: seeds[1]}) == ""


def test_a_claim_can_be_about_the_training_curve():
    seed = {"ROFT": arm(0, 1, success=[0.2, 0.8, 0.8]), "GRPO": arm(0, 1, success=[0.2, None, 0.6])}
    claim = claims.Claim("Sooner", "yes", "", "roft-smol", "ROFT", "GRPO", "mean_success")
    assert "| +20.0 |" in claims.table([claim], {"roft-smol": {0: seed}})


@pytest.mark.parametrize(
    ("after", "effect", "said"),
    [
        ([], "5", "0 |  | not run"),
        ([0.9], "5", "1 | +40.0 | one seed only"),
        # The half-width is 4.303 x a deviation of 10 / sqrt(3).
        ([0.6, 0.7, 0.8], "", "3 | +20.0 ± 24.8 | no clear gain"),
        ([0.6, 0.7, 0.8], "44", "3 | +20.0 ± 24.8 | no clear gain, and the paper's 44 is possible"),
        ([0.6, 0.7, 0.8], "45", "3 | +20.0 ± 24.8 | no clear gain, and **below the paper's 45**"),
        ([0.7, 0.8, 0.9], "6", "3 | +30.0 ± 24.8 | **held**, and the paper's 6 is possible"),
        ([0.7, 0.8, 0.9], "5", "3 | +30.0 ± 24.8 | **held**, and above the paper's 5"),
        ([0.1, 0.2, 0.3], "", "3 | -30.0 ± 24.8 | **reversed**"),
    ],
)
def test_a_claim_is_judged_by_the_interval_of_its_paired_differences(after, effect, said):
    seeds = {i: {"ROFT": arm(0.1, a), "GRPO": arm(0.1, 0.5)} for i, a in enumerate(after)}
    claim = claims.Claim("It wins", "yes", effect, "roft-smol", "ROFT", "GRPO")
    assert claims.table([claim], {"roft-smol": seeds}).endswith(f" | {said} |\n")


def test_each_arm_is_tested_with_the_flags_that_did_best_for_it_on_dev_tasks(tmp_path, monkeypatch):
    dev = {  # by seed: one lucky seed does not decide
        "ours --lr 1": (0.9, 0.1), "ours --lr 2": (0.6, 0.6),
        "theirs --lr 1": (0.4, 0.4), "theirs --lr 2": (0.3, 0.3),
    }  # fmt: skip
    ran = []

    def finished(words, out, threads):
        ran.append(" ".join(words))
        on_dev = "dev" in words
        return arm(0, dev[" ".join(words[:3])][int(words[-1]) % 2] if on_dev else 1, success=[0])

    experiment = Experiment(1, {"ours": "ours", "theirs": "theirs"}, grid=("--lr 1", "--lr 2"))
    monkeypatch.setattr(study, "EXPERIMENTS", {"quick": experiment})
    monkeypatch.setattr(study, "finished", finished)
    monkeypatch.setattr(claims, "CLAIMS", [])
    study.run(runs=tmp_path, results=tmp_path)
    tried = [f"{trial} --eval-split dev --seed {seed}" for trial in dev for seed in (100, 101)]
    assert sorted(ran[:-2]) == sorted(tried)
    assert ran[-2:] == ["ours --lr 2 --seed 0", "theirs --lr 1 --seed 0"]
    assert "`--lr 1` (theirs) and `--lr 2` (ours)." in study.tables(tmp_path)["quick"]
    study.run(seeds=(1,), runs=tmp_path, results=tmp_path)
    assert len(ran) == len(tried) + 4 and list(figures.load(tmp_path / "quick")) == [0, 1]

    study.EXPERIMENTS["no grid"] = Experiment(1, {"ours": "ours"})
    study.run(seeds=(100,), runs=tmp_path, results=tmp_path)
    assert ran[len(tried) + 4 :] == ["ours --seed 100"]


def test_tuning_skips_an_arm_that_is_not_trained_and_is_not_won_by_a_collapse():
    def looping(rate, failures):
        phase = {"loop_rate": rate, "failure_rate_loop_free": failures}
        return {"eval": {"before": phase}, "curves": {}}

    arms = {"ours": "ours", "blocker": "ours --eval-only"}
    experiment = Experiment(
        1, arms, grid=("1", "2", "3"), tuning_seeds=(100,), tuned_by="loop_free_success"
    )
    dev = {"ours, 1": looping(1, None), "ours, 2": looping(0.3, 0.1), "ours, 3": looping(0, 0.9)}
    assert tuning.trials(experiment).arms.keys() == dev.keys()
    assert figures.loop_free(dev["ours, 2"]["eval"]["before"]) == {"loop_free_success": 0.7 * 0.9}
    assert tuning.tuned(experiment, {100: dev}).arms == arms | {"ours": "ours 2"}


def test_an_episodes_length_is_relative_to_the_starts():
    seed = arm(0.1, 0.9)
    seed["eval"]["before"] |= {"steps": 5, "reply_tokens": 200}
    seed["eval"]["after"] |= {"steps": 4, "reply_tokens": 100}
    ours = figures.rows(Experiment(1, {"ours": ""}), {"ours": seed})["ours"]
    assert (ours["relative_turns"], ours["relative_tokens"]) == (0.8, 0.5)


def test_every_claim_compares_two_rows_of_its_experiments():
    for claim in claims.CLAIMS:
        experiment = EXPERIMENTS[claim.experiment]
        shown = figures.rows(experiment, dict.fromkeys(experiment.arms, arm(0, 1)))
        assert {claim.above, claim.below} <= shown.keys()


def test_the_docs_tables_are_those_of_the_stored_figures():
    stored = study.tables(study.RESULTS)
    pages = [page.read_text("utf-8") for page in study.PAGES]
    assert all(figures.fill(page, stored) == page for page in pages)
    shown = re.findall(r"<!-- study: (\S+)", "".join(pages))
    assert sorted(shown) == sorted(stored)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_arm_is_a_command_that_its_script_takes(name, tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint" / "state.json").write_text('{"start": "tiny"}')
    places = {"first": str(tmp_path), "setup": str(tmp_path), "data": "c"}
    experiment = EXPERIMENTS[name]
    arms = experiment.arms | tuning.trials(experiment).arms
    for command in filter(None, [experiment.setup, *arms.values()]):
        file, *flags = words_of(command, places)
        module = import_module(file.removesuffix(".py").replace("/", "."))
        assert parse_args(module.Args, module.PRESETS, [*flags, "--seed", "3"]).seed == 3


@pytest.mark.slow
@pytest.mark.long
def test_a_study_that_stopped_goes_on_and_repeats_nothing(
    model_folder, tmp_path, monkeypatch, capsys
):
    command = " ".join(["cope.py", *SCRIPTS["cope"].flags, f"--model {model_folder('llama')}"])
    arms = {"one": command, "two": f"{command} --typo"}
    monkeypatch.setattr(study, "EXPERIMENTS", {"quick": Experiment(1, arms)})
    monkeypatch.setattr(claims, "CLAIMS", [])
    places = {"runs": tmp_path / "runs", "results": tmp_path / "results"}
    with pytest.raises(SystemExit, match="1"):
        study.run(**places)
    assert not list(tmp_path.glob("results/*/*"))
    first = (folder := tmp_path / "runs" / "quick" / "0") / "one" / "eval.json"
    written, arms["two"] = first.stat().st_mtime_ns, f"{command} --aux none"
    study.run(**places)
    kept = figures.load(tmp_path / "results" / "quick")[0]
    assert first.stat().st_mtime_ns == written and len(kept["two"]["curves"]["success"]) == 2
    assert (
        kept["one"]["eval"]["after"]["success"] == json.loads(first.read_text())["after"]["success"]
    )

    study.plot((folder / "one", folder / "two"), ("loss", "aux_grad_ratio"), tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        study.plot((folder / "one",), ("sucess",), tmp_path / "b.png")
    assert "grad_norm" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.long
def test_an_arm_that_skips_the_starts_evaluation_ends_as_a_whole_run_does(
    model_folder, tmp_path, monkeypatch
):
    command = " ".join(["cope.py", *SCRIPTS["cope"].flags, "--lr 0.01 --eval-tasks 6"])
    arms = {
        "whole": f"{command} --model {model_folder('llama')}",
        "short": f"{command} {SAME_START}",
    }
    monkeypatch.setattr(study, "EXPERIMENTS", {"quick": Experiment(1, arms)})
    monkeypatch.setattr(claims, "CLAIMS", [])
    study.run(runs=tmp_path / "runs", results=tmp_path / "results")
    whole, short = figures.load(tmp_path / "results" / "quick")[0].values()
    assert short["eval"] == whole["eval"] and whole["eval"]["before"] != whole["eval"]["after"]


@pytest.mark.slow
@pytest.mark.long
def test_an_arm_can_start_from_the_model_that_a_setup_made(model_folder, tmp_path, monkeypatch):
    command = " ".join(["cope.py", *SCRIPTS["cope"].flags, "--eval-only"])
    taught = f"--env {ROOT}/tests/toy_envs.py:TaughtCoin --warm-start 2"
    setup = f"{command} {taught} --model {model_folder('llama')}"
    experiment = Experiment(1, {"arm": command + " --start-from {setup}"}, setup=setup)
    monkeypatch.setattr(study, "EXPERIMENTS", {"quick": experiment})
    study.run_seed("quick", 0, tmp_path, tmp_path / "results", tmp_path, 1)
    states = [tmp_path / "quick/0" / name / "checkpoint/state.json" for name in ("setup", "arm")]
    made, used = (json.loads(state.read_text())["start"] for state in states)
    assert used == made != str(model_folder("llama"))
    assert list(figures.load(tmp_path / "results" / "quick")[0]) == ["arm"]


def test_unseen_noise_is_the_mean_over_its_kinds():
    seed = arm(0.1, 0.9)
    seed["eval"]["after"]["noise"] = {"tool: fault": {"success": 0.2}, "user": {"success": 0.6}}
    shown = figures.rows(Experiment(1, {"ours": ""}), {"ours": seed})
    assert (shown["ours"]["unseen_fault"], shown["ours"]["unseen_noise"]) == (0.2, 0.4)
    assert "unseen_noise" not in shown["start"]


def test_the_readme_gives_the_speed_against_trls_best_setting():
    page = (ROOT / "docs" / "performance.md").read_text("utf-8")
    ratios = re.findall(r"^\| `grpo_step(?:_kv_cache)?` \|.*?\| \**([\d.]+)", page, re.M)
    assert len(ratios) == 2
    assert f"[{min(ratios, key=float)} times as fast]" in (ROOT / "README.md").read_text("utf-8")


def test_a_headline_sets_the_method_beside_its_start_and_baseline():
    seeds = {i: {"ROFT": arm(0.1, a), "GRPO": arm(0.1, 0.4)} for i, a in enumerate([0.5, 0.6, 0.7])}
    (line,) = headlines.table({"roft-smol": seeds}).splitlines()[2:]
    assert line.endswith("| 3 | 10 (5) | 40 (20), GRPO | 60 (30) | +20.0 ± 24.8 |")


def test_a_commands_folders_are_filled_in_and_its_json_stays_whole():
    command = """a.py --data {data}/x --env-args '{"thought": true}'"""
    words = words_of(command, {"data": "my files"})
    assert words == ["a.py", "--data", "my files/x", "--env-args", '{"thought": true}']


def test_a_lesson_gives_its_two_commands_and_the_range_of_their_seeds():
    def seed(ours, minutes):
        after = dict.fromkeys(EXPERIMENTS["trca-rare"].arms, 0.2) | {"TRCA": ours}
        return {
            name: arm(0.1, value) | {"command": f"a.py --as {name}", **minutes}
            for name, value in after.items()
        }

    seeds = {0: seed(0.4, {"minutes": 1}), 1: seed(0.9, {"minutes": 2}), 2: seed(0.5, {})}
    lines = lessons.block("trca-rare", ["TRCA", "GRPO"], seeds).splitlines()
    assert lines[1:3] == ["python a.py --as TRCA  # TRCA", "python a.py --as GRPO  # GRPO"]
    assert lines[7:] == [
        "| start | 10 (10 to 10) | 5 (5 to 5) |",
        "| TRCA | 60 (40 to 90) | 30 (20 to 45) |",
        "| GRPO | 20 (20 to 20) | 10 (10 to 10) |",
        "",
        "In these seeds, the two commands took up to 4.0 minutes in all, on one core.",
    ]


def test_each_lessons_line_to_change_is_in_its_script_once():
    page = (ROOT / "docs" / "lessons.md").read_text("utf-8")
    changes = re.findall(r"In `(\w+\.py)`, replace `(.*?)` with", page)
    assert len(changes) == len(lessons.LESSONS)
    for script, line in changes:
        assert (ROOT / script).read_text("utf-8").count(line) == 1
