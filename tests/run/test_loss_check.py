"""An edited loss: its two usual mistakes get a short message before a model loads."""

import importlib.util
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import everything, refused_early
from scripts import one_script

RULE_ENDS = '\n    """\n'  # the end of token_loss's docstring


def edited(script, folder, monkeypatch, line):
    """The script, with a line of code at the start of its token_loss. Also that line's number."""
    head, found, tail = Path(script.module.__file__).read_text().partition("def token_loss(")
    docstring, end, body = tail.partition(RULE_ENDS)
    before = head + found + docstring + end
    (path := folder / "edited.py").write_text(f"{before}    {line}\n{body}")
    spec = importlib.util.spec_from_file_location("edited", path)
    monkeypatch.setitem(sys.modules, "edited", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return replace(script, module=module), before.count("\n") + 1


@pytest.mark.parametrize(
    "loss",
    ["entropy.mean()", "logp.sum() / len(logp)", "logp.sum() ** 2", "logp.sum() + 1", "logp"],
)
def test_a_loss_that_is_no_sum_over_tokens_is_refused(script, loss, tmp_path, capsys, monkeypatch):
    mine, _ = edited(script, tmp_path, monkeypatch, f"return {loss}, {{}}")
    said = refused_early(mine, script.flags, tmp_path / "run", capsys, monkeypatch)
    assert "not a sum over tokens" in said and ".mean()" in said


@one_script
def test_a_small_mean_beside_the_real_terms_is_found(script, tmp_path, capsys, monkeypatch):
    mine, _ = edited(script, tmp_path, monkeypatch, "entropy = entropy + 1e-3 * entropy.mean()")
    assert "entropy is not a sum" in refused_early(
        mine, script.flags, tmp_path / "run", capsys, monkeypatch
    )


def test_an_if_on_a_tensor_is_named_by_its_line(script, tmp_path, capsys, monkeypatch):
    mine, number = edited(script, tmp_path, monkeypatch, "if entropy.min() < -1: logp = 2 * logp")
    flags = [*script.flags, "--compile"]
    torch.compiler.set_stance("default")
    said = refused_early(mine, flags, tmp_path / "run", capsys, monkeypatch)
    assert f"line {number} of {tmp_path / 'edited.py'}" in said and "if entropy.min()" in said
    assert "--no-compile" in said and len(said.splitlines()) <= 4


@one_script
def test_a_new_summed_term_does_not_depend_on_micro_batches(
    script, model_folder, tmp_path, monkeypatch
):
    mine, _ = edited(script, tmp_path, monkeypatch, "entropy = entropy + logp**2")
    flags, rows = [*script.flags, "--model", model_folder("llama"), "--updates", "1"], []
    for name, module, tokens in [("a", mine, "1"), ("b", mine, "9999"), ("c", script, "9999")]:
        module.module.main([*flags, "--micro-batch-tokens", tokens, "--out", str(tmp_path / name)])
        rows.append(everything(tmp_path / name)["metrics"][0]["loss"])
    assert rows[0] == pytest.approx(rows[1], rel=1e-4) != rows[2]
