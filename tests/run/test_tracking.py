"""`--track`, against a stand-in for Weights & Biases."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
from scripts import one_script

from common.run import Checkpoints


@pytest.fixture
def wandb(monkeypatch):
    """`runs` holds the x of each run's points, by id.

    As in W&B, an id is reused only on a resume, and a row with an earlier `step` is dropped.
    """
    wandb = ModuleType("wandb")
    wandb.__spec__, wandb.Error = pytest.__spec__, type("Error", (Exception,), {})
    wandb.runs, wandb.logged_in = {}, True

    def init(id=None, resume=None, **_):
        if not wandb.logged_in:
            raise wandb.Error("No API key configured.")
        id = id if resume == "allow" else f"run-{len(wandb.runs)}"
        points, axes = wandb.runs.setdefault(id, []), {}

        def log(row, step=None):
            if step is None or step > len(points):
                points.append(row[axes["*"]] if axes else step or len(points))

        def define_metric(name, step_metric):
            axes[name] = step_metric

        return SimpleNamespace(
            id=id, log=log, define_metric=define_metric, summary={}, finish=lambda **_: None
        )

    wandb.init = init
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def test_without_a_login_a_run_is_refused_before_the_warm_start(
    script, wandb, tmp_path, capsys, monkeypatch
):
    wandb.logged_in = False
    monkeypatch.setattr(script.module, "warm_start", None)
    with pytest.raises(SystemExit, match="2"):
        script.module.main([*script.flags, "--track", "--out", str(tmp_path / "run")])
    said = capsys.readouterr().err
    assert "No API key" in said and "wandb login" in said and not (tmp_path / "run").exists()


@one_script
def test_a_resume_continues_the_same_run(script, run_on, wandb):
    out = run_on("Coin", "--track")
    script.module.main(["--resume", "--out", str(out), "--updates", "3"])
    run_on("Coin", "--track", name="another")
    assert wandb.runs == {"run-0": [1, 2, 3], "run-1": [1, 2]}


@one_script
def test_updates_that_a_resume_repeats_are_logged(script, run_on, wandb, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Checkpoints, "save", lambda _: 1 / 0)
        run_on("Coin", "--track")
    script.module.main(["--resume", "--out", str(tmp_path / "run")])
    assert wandb.runs == {"run-0": [1, 2, 1, 2]}


@one_script
def test_tracking_that_begins_on_a_resume_is_continued_too(script, run_on, wandb):
    again = ["--resume", "--out", str(run_on("Coin"))]
    script.module.main([*again, "--track"])  # it makes no update, so it saves no checkpoint
    script.module.main([*again, "--updates", "3"])
    assert wandb.runs == {"run-0": [3]}
