"""`cleanagent compare`, on run folders with known numbers."""

import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from helpers import RELEASED, command
from scripts import SCRIPTS

from cleanagent.commands.results import STUDENT


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "2000")

    def make(name, before, after, script="cope", start="a", tasks=("x", "y"), **settings):
        args = asdict(SCRIPTS[script].module.Args(out=name, **settings))
        run = {"format": 2, "script": script, "args": args, "commit": None}
        phases = {"before": before, "after": after}
        results = {k: {"success": v, "n": 2, "task_ids": tasks} for k, v in phases.items()}
        files = {
            "args.json": run | {"hardware": {"threads": 1}},
            "eval.json": {"data": "shop", "split": "test", **results},
            "checkpoint/state.json": {"fingerprint": f"{start}{args['seed']}"},
            "metrics.jsonl": {"update": 1, "success": after},
        }
        (tmp_path / name / "checkpoint").mkdir(parents=True)
        for file, content in files.items():
            (tmp_path / name / file).write_text(json.dumps(content))
        return name

    return make


def compare(capsys, *words):
    """Return the table's rows by name, and all that was printed."""
    command("compare", *words)
    said = capsys.readouterr().out
    rows = [re.split(r"\s*│\s*", line)[1:-1] for line in said.splitlines() if "│" in line]
    return {name: cells for name, *cells in rows}, said


def test_seeds_are_grouped_and_differences_are_paired(make, capsys, tmp_path):
    runs = [make(f"c{s}", 0.1, after, seed=s) for s, after in enumerate([0.5, 0.7, 0.9])]
    runs += [
        make(f"g{s}", 0.1, after, seed=s, aux="none", compile=bool(s))
        for s, after in [(2, 0.6), (0, 0.4), (1, 0.5)]
    ]
    rows, said = compare(capsys, *runs)
    # The gaps are 10, 20 and 30, so their standard error is 10 / sqrt(3), and t is 4.303.
    assert rows == {
        "cope.py --aux none": [
            "0, 1, 2", "10.0", "50.0", "40.0, 50.0, 60.0", "+40.0 ± 24.8", "the baseline"
        ],
        "cope.py --aux forecast": [
            "0, 1, 2", "10.0", "70.0", "50.0, 70.0, 90.0", "+60.0 ± 49.7", "+20.0 ± 24.8"
        ],
    }  # fmt: skip
    assert "warning" not in said and (tmp_path / "compare.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.parametrize("seeds", STUDENT)
def test_the_quantiles_are_those_of_students_distribution(seeds):
    x = torch.linspace(0, STUDENT[seeds], 10_000, dtype=torch.float64)
    density = torch.distributions.StudentT(seeds - 1.0).log_prob(x).exp()
    assert float(torch.trapezoid(density, x)) == pytest.approx(0.475, abs=1e-4)


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({"start": "b"}, "does not share the baseline's start (seeds 0)"),
        ({"tasks": ["x", "z"]}, "not evaluated on the same tasks"),
        ({"seed": 1}, "has seeds [0, 1], so they are not paired"),
    ],
)
def test_it_says_when_a_comparison_is_not_fair(make, capsys, other, warning):
    rows, said = compare(capsys, make("a", 0, 0.5), make("b", 0, 1, script="trca", **other))
    assert len(rows) == 2 and warning in said and said.count("warning") == 1


def test_a_name_is_text_and_unfinished_runs_are_named(make, capsys, tmp_path):
    (tmp_path / "empty").mkdir()
    runs = [make("a", 0, 1, model="[bold]$\\x$"), make("b", 0, 1), "empty"]
    rows, said = compare(capsys, *runs)
    assert "cope.py --model [bold]$\\x$" in rows and "Left out empty" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a", "twin"], "a and twin have the same settings and seed"),
        (["a", "nowhere"], "there is no folder nowhere"),
        (["a", "damaged"], "damaged"),
        (["a", "--metric", "joy"], "--metric takes what these runs have: n, success"),
        ([], "one or more finished runs"),
    ],
)
def test_bad_input_is_named(make, capsys, tmp_path, words, message):
    make("a", 0, 1), make("twin", 0, 1), make("damaged", 0, 1, seed=1)
    (tmp_path / "damaged" / "eval.json").write_text("{")
    with pytest.raises(SystemExit, match="2"):
        command("compare", *words)
    assert message in capsys.readouterr().err


def test_it_reads_runs_of_format_1(make, capsys, tmp_path):
    shutil.unpack_archive(RELEASED / "released_runs_1.tar.xz", tmp_path, filter="data")
    folders = [file.parent for file in tmp_path.rglob("args.json")]
    rows, _ = compare(capsys, *folders)
    assert {name.split()[0] for name in rows} == {f"{script}.py" for script in SCRIPTS}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_run_from_before_a_setting_existed_is_grouped_with_a_new_seed(make, capsys, name):
    file = Path(make("old", 0.1, 0.5, name, seed=0)) / "args.json"
    stored = json.loads(file.read_text())
    newer = "thinking eval_max_turns eval_temperature forecast_per history_turns separate_tasks"
    newer += " step_scale graded own_step"
    stored["args"] = {k: v for k, v in stored["args"].items() if k not in newer.split()}
    file.write_text(json.dumps(stored))
    rows, _ = compare(capsys, "old", make("new", 0.1, 0.7, name, seed=1))
    assert list(rows) == [f"{name}.py"]
