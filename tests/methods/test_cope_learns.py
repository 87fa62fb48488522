"""From the command line to a better policy."""

import json

import pytest
from helpers import ROOT, TOY_ENVS

import cope


def run(flags, out):
    cope.main([*flags.split(), "--out", str(out)])
    metrics = [json.loads(row) for row in (out / "metrics.jsonl").read_text().splitlines()]
    result = json.loads((out / "eval.json").read_text())
    return result["before"], result["after"], metrics


@pytest.mark.parametrize("aux", ["forecast", "none", "sft", "echo"])
def test_every_loss_learns_a_two_turn_game(tmp_path, aux):
    flags = f"--env {TOY_ENVS}:Doors --model tiny --warm-start 150 --warm-batch 16 --updates 16"
    flags += " --dtype float32"  # so short a run depends on rounding, and `auto` on the CPU
    before, after, _ = run(
        f"{flags} --lr 3e-4 --max-reply-tokens 4 --no-compile --aux {aux}", tmp_path
    )
    assert before["success"] < 0.4 and after["success"] > 0.7
    assert after["greedy_success"] > before["greedy_success"]


@pytest.mark.slow
def test_the_notebook_runs_and_its_tiny_model_learns_to_shop(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    stored, fresh = (nbformat.read(ROOT / "docs" / "signals.ipynb", 4) for _ in range(2))
    fresh.cells.append(nbformat.v4.new_code_cell("print(json.dumps(result))"))
    nbclient.NotebookClient(fresh, resources={"metadata": {"path": ROOT / "docs"}}).execute()

    def printed(cells):
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        return "".join(output.text for output in outputs if output.get("name") == "stdout")

    training = next(i for i, cell in enumerate(stored.cells) if "cope.main" in cell.source)
    assert printed(fresh.cells[:training]) == printed(stored.cells[:training]) != ""
    result = json.loads(printed(fresh.cells[-1:]))
    for name in ("success", "greedy_success"):
        assert result["after"][name] - result["before"][name] >= 0.4


@pytest.mark.slow
def test_a_pretrained_model_is_scored_as_it_was_sampled(tmp_path):
    flags = "--preset laptop --dtype float32 --warm-start 0 --updates 2 --tasks-per-update 1"
    flags += " --group-size 2 --eval-tasks 2 --max-turns 2 --max-reply-tokens 8"
    flags += " --aux sft --no-success-filter"  # a signal, though nothing succeeds
    *_, metrics = run(flags, tmp_path)
    assert all(row["logprob_gap"] < 1e-3 and row["grad_norm"] > 0 for row in metrics)
