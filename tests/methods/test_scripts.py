"""What holds for every script."""

import ast
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import ROOT, everything
from scripts import ANY_BATCH, SCRIPTS

# The parts in which papers differ. Any other name means the same code wherever it appears.
OWN = {
    "__all__", "Args", "PRESETS", "Target", "build_targets", "token_loss", "token_columns",
    "accumulate", "train", "main", "ABOUT", "advise", "check_flags", "sampler_gaps",
}  # fmt: skip
# DeLoop has no groups, and compresses the history. ROFT has no groups in training. Agent-Reflex
# injects faults and rewinds.
ALSO_OWN = {
    "deloop": {"SMALL", "rollout", "new_batch", "evaluate", "demonstration_prompt"},
    "trca": {"rollout"},  # see test_trcas_rollout_differs_only_in_its_prompt
    "roft": {"SMALL", "new_batch", "evaluate"},
    "agent_reflex": {"SMALL", "rollout", "new_batch", "evaluate", "Plan"},
}


def definitions(module):
    """Top-level names and their source, with decorators and comments."""
    source = Path(module.__file__).read_text()
    for node in ast.parse(source).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
        if name := getattr(target, "name", None) or getattr(target, "id", None):
            first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            yield name, "\n".join(source.split("\n")[first - 1 : node.end_lineno])


def test_every_script_is_in_the_table_that_the_tests_run_over():
    assert set(SCRIPTS) == {file.stem for file in ROOT.glob("*.py")}


def test_what_scripts_repeat_is_identical():
    versions = defaultdict(list)
    for title, script in SCRIPTS.items():
        for name, source in definitions(script.module):
            versions[name] += [] if name in ALSO_OWN.get(title, ()) else [source]
    assert len(versions["fused_backward"]) == len(SCRIPTS)
    assert {name for name, sources in versions.items() if len(set(sources)) > 1} == OWN


def test_trcas_rollout_differs_only_in_its_prompt():
    ours, theirs = (dict(definitions(SCRIPTS[s].module))["rollout"] for s in ("trca", "cope"))
    pairs = zip(ours.splitlines(), theirs.splitlines(), strict=True)
    assert [a.split()[0] for a, b in pairs if a != b] == ["prompt"]


def test_a_script_goes_from_its_equations_to_train_and_then_to_the_rest(script):
    order = ["Args", "token_loss", "Target", "train", "rollout", "fused_backward", "ABOUT"]
    order += ["PRESETS", "main"]
    assert all(hasattr(script.module, name) for name in script.module.__all__)
    assert [name for name, _ in definitions(script.module) if name in order] == order


@pytest.mark.parametrize("lora", [False, True])
def test_four_updates_equal_two_and_a_resume(script, model_folder, tmp_path, lora, monkeypatch):
    monkeypatch.setattr("common.run.tensors.FILE_ELEMENTS", 5000)  # so there are several files
    more = ["--lora-rank", "4", *script.other_way.split()] if lora else []
    flags, whole, parts = [*script.flags, *more], tmp_path / "whole", tmp_path / "parts"
    flags += ["--model", model_folder("llama"), "--dev-tasks", "8"]
    script.module.main([*flags, "--out", str(whole), "--updates", "4"])
    script.module.main([*flags, "--out", str(parts)])
    assert everything(parts)["weights"] != everything(whole)["weights"]
    script.module.main(["--resume", "--out", str(parts), "--updates", "4"])
    assert everything(parts) == everything(whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "data", "kinds"),
    [
        ("alfworld", "alfworld_sample", "pick,look,clean,heat,cool,pick two"),
        ("searchqa", "musique_data", "musique"),
    ],
    ids=["ALFWorld", "MuSiQue"],
)
@pytest.mark.parametrize("script", ["cope", "trca"], indirect=True)
def test_an_update_and_an_evaluation_on_real_data(script, request, tmp_path, env, data, kinds):
    flags = [*script.flags, "--env", env, "--data", str(request.getfixturevalue(data))]
    # TRCA trains only on actions, so the warm start must be long enough to teach their form.
    flags += "--model tiny --warm-start 80 --warm-batch 2 --warm-skill 1 --max-turns 3".split()
    flags += "--max-reply-tokens 32 --updates 1 --lr 1e-4".split()
    flags += ANY_BATCH if script is SCRIPTS["cope"] else ["--group-size", "8"]
    script.module.main([*flags, "--out", str(tmp_path)])
    run = everything(tmp_path)
    (metrics,), after = run["metrics"], run["eval"]["after"]
    assert metrics["errors"] == after["errors"] == 0 and metrics["grad_norm"] > 0
    assert sum(kind["n"] for kind in after["categories"].values()) == after["n"] == 4
    assert set(after["categories"]) <= set(kinds.split(","))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the report of GNU's OpenMP")
def test_torch_starts_with_threads_that_hardly_spin(script):
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    source = Path(script.module.__file__).read_text()
    imports = source[: source.index("\nimport torch\n")] + "\nimport torch"
    done = subprocess.run(
        [sys.executable, "-c", imports],
        env=env | {"OMP_DISPLAY_ENV": "verbose"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert "GOMP_SPINCOUNT = '1000'" in done.stderr
