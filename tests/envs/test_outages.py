"""What is not the policy's fault loses nothing: an outage, a full disk, a second process."""

import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest
from helpers import ROOT, TOY_ENVS, everything, lines
from safetensors import SafetensorError
from scripts import one_script

from common import Environments
from common.envs import outages
from common.errors import is_outage
from common.model import Policy
from common.run import Run
from common.run.warm.demonstrations import demonstrations


@pytest.fixture
def schedule(tmp_path):
    (file := tmp_path / "schedule").write_text("never 0 0")
    return file


def calls_made(kind):
    return sys.modules["user_env_toy_envs"].Flaky.calls[kind]


def calls_until_update(update, kind, run_on, monkeypatch, *given, **keywords):
    """Make an undisturbed run. Return it, and how many calls it made up to that update's end."""
    counts, log = {}, Run.log
    with monkeypatch.context() as patch:
        patch.setattr(Run, "log", lambda *a: counts.update({a[1]: calls_made(kind)}) or log(*a))
        calm = everything(run_on("Flaky", *given, name="calm", **keywords))
    return calm, counts[update]


@pytest.mark.parametrize(("kind", "status"), [("reset", 0), ("step", 0), ("step", 503)])
def test_a_short_outage_changes_nothing(run_on, schedule, kind, status, capsys, monkeypatch):
    keywords = {"folder": str(schedule.parent), "status": status}
    calm, calls = calls_until_update(2, kind, run_on, monkeypatch, **keywords)
    schedule.write_text(f"{kind} {calls - 1} {calls + 2}")  # the last two calls, and one more
    run = everything(run_on("Flaky", **keywords))
    assert (run["episodes"], run["eval"]) == (calm["episodes"], calm["eval"])
    for row, expected in zip(run["metrics"], calm["metrics"], strict=True):
        assert row == pytest.approx(expected, abs=1e-4)  # a smaller batch rounds otherwise
    assert "the client gave up" in capsys.readouterr().out


@pytest.mark.parametrize(("kind", "status"), [("reset", 0), ("step", 503)])
def test_a_long_outage_saves_and_prints_the_command_that_resumes(
    script, run_on, schedule, kind, status, tmp_path, capsys, monkeypatch
):
    more = "--updates 3" + " --episodes-at-once 4" * (script.module.__name__ == "deloop")
    keywords = {"folder": str(schedule.parent), "status": status}
    calm, calls = calls_until_update(3, kind, run_on, monkeypatch, more, **keywords)
    schedule.write_text(f"{kind} {calls - 1} 1000000")
    with pytest.raises(SystemExit, match="2"):
        run_on("Flaky", more, **keywords)
    said = capsys.readouterr().err
    assert "the environment is down" in said and "the client gave up" in said
    _, file, *flags = said.rpartition("Continue with: ")[2].split()
    assert os.path.samefile(file, script.module.__file__)
    schedule.write_text(f"{kind} 0 1000000")
    with pytest.raises(SystemExit, match="2"):  # a resume knows what used to work
        script.module.main(flags)
    assert "the environment is down" in capsys.readouterr().err
    schedule.write_text("never 0 0")
    script.module.main(flags)
    assert everything(tmp_path / "run") == calm


@one_script
def test_an_outage_in_the_last_evaluation_stores_no_result(
    script, run_on, schedule, tmp_path, monkeypatch
):
    keywords = {"folder": str(schedule.parent), "status": 503}
    calm, calls = calls_until_update(2, "step", run_on, monkeypatch, **keywords)
    schedule.write_text(f"step {calls + 1} 1000000")
    with pytest.raises(SystemExit, match="2"):
        run_on("Flaky", **keywords)
    assert "after" not in json.loads((tmp_path / "run" / "eval.json").read_text())
    schedule.write_text("never 0 0")
    script.module.main(["--resume", "--out", str(tmp_path / "run")])
    assert everything(tmp_path / "run") == calm


@one_script
def test_a_crash_that_the_policy_causes_is_no_outage(run_on, capsys):
    run = everything(run_on("Uneven", payoffs=[1, 0, "crash"]))
    assert {e["end"] for e in run["episodes"]} == {"done", "error"}
    assert "Trying again" not in capsys.readouterr().out


def test_a_task_that_always_loses_its_connection_is_left_out(run_on):
    run = everything(run_on("Unreachable", "--updates 3"))
    assert len(run["metrics"]) == 3 and run["eval"]["after"]["errors"] == 0
    assert {e["task"] for e in run["episodes"] if e["end"] == "outage"} == {"train-1"}


@one_script
def test_many_such_tasks_are_an_outage(run_on, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_on("Unreachable", ends=["-1", "-2"])
    assert "the environment is down" in capsys.readouterr().err


def test_a_mistake_in_reset_is_reported_at_once(run_on, capsys, monkeypatch):
    monkeypatch.setattr(outages, "WAITS", (0.01, 600))
    with pytest.raises(SystemExit, match="2"):
        run_on("Mistyped")
    said = capsys.readouterr().err
    assert "`reset` fails on every task" in said and "TypeError" in said and "down" not in said


def test_a_task_that_cannot_be_reset_is_not_trained_on_and_still_counts(run_on, capsys):
    run = everything(run_on("Holed", "--updates 3"))
    for phase in ("before", "after"):
        assert run["eval"][phase]["n"] == 4 and run["eval"][phase]["errors"] >= 1
    assert {e["task"][-2:] for e in run["episodes"] if e["end"] == "outage"} == {"-1"}
    assert "its files are missing" in capsys.readouterr().out


@one_script
def test_a_broken_task_that_is_alone_in_its_batch_is_no_outage(run_on):
    out = run_on("Holed", "--tasks-per-update 1 --updates 6")
    assert sorted(row["errors"] for row in lines(out / "metrics.jsonl")[:5]) == [0, 0, 0, 0, 4]


def test_the_warm_start_waits_too(schedule):
    def shown():
        with Environments(
            f"{TOY_ENVS}:Flaky", env_args=json.dumps({"folder": str(schedule.parent)})
        ) as envs:
            envs.make.func.demonstrate, envs.demonstrates = lambda *_: "a", True
            return demonstrations(envs, 8, skill=1, max_turns=4, seed=0)

    calm = shown()
    schedule.write_text("step 3 9")
    assert shown() == calm and len(calm) == 8


def test_an_http_clients_own_error_is_an_outage():
    with socket.socket() as closed, pytest.raises(OSError) as raised:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        urllib.request.urlopen(f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert is_outage(raised.value) and not isinstance(raised.value, ConnectionError)
    invented_host = socket.gaierror(socket.EAI_NONAME, "not known")
    assert not any(map(is_outage, [invented_host, BrokenPipeError(), TimeoutError(), ValueError()]))


@one_script
@pytest.mark.parametrize(
    "error",
    [OSError(28, os.strerror(28)), SafetensorError(f"I/O error: {os.strerror(28)} (os error 28)")],
)
def test_a_full_disk_is_named_and_the_run_goes_on(
    script, run_on, error, tmp_path, monkeypatch, capsys
):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(Policy, "save", fail)
        run_on("Coin")
    assert "the disk is full" in (said := capsys.readouterr().err) and "--resume --out" in said
    script.module.main(["--resume", "--out", str(tmp_path / "run")])
    assert everything(tmp_path / "run") == everything(run_on("Coin", name="whole"))


@one_script
def test_only_one_process_has_a_run_folder_and_a_killed_one_frees_it(script, run_on, capsys):
    out = run_on("Coin")
    resume = ["--resume", "--out", str(out), "--updates"]
    command = [sys.executable, "cope.py", *resume, "9999", "--save-every", "9999"]
    options = {"env": os.environ | {"PYTHONUNBUFFERED": "1"}, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL, **options) as other:
        try:
            assert any(line.startswith(b"Resuming") for line in other.stdout)
            with pytest.raises(SystemExit, match="2"):
                script.module.main([*resume, "3"])
        finally:
            other.kill()
    assert "in use by another process" in capsys.readouterr().err
    script.module.main([*resume, "3"])
    assert [row["update"] for row in lines(out / "metrics.jsonl")] == [1, 2, 3]
