"""The installed command, and a script or its functions in someone else's code."""

import json
import runpy
import subprocess
import sys
import venv
import zipfile
from site import getsitepackages

import pytest
from helpers import ROOT, TOY_ENVS, command, plain_model, relative_error, write_example
from scripts import SCRIPTS
from torch.nn.utils import parameters_to_vector

import cleanagent
import cope
from cleanagent import copying
from common.envs import KNOWN


def run(*words, cwd):
    done = subprocess.run([*map(str, words)], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_each_script_runs_and_resumes_from_its_own_copy(script, model_folder, tmp_path):
    name = script.module.__name__
    command("copy", name, tmp_path, "--folder", "support")
    (tmp_path / "common.py").write_text("raise ImportError('this name is taken')")
    flags = [*script.flags, "--model", model_folder("llama"), "--dev-tasks", "2", "--out", "run"]
    default = [*flags, "--env", script.module.Args.env, "--model", "tiny", "--warm-start", "1"]
    runs = [flags, "--resume --out run --updates 3".split(), [*default, "--eval-only", "--out=b"]]
    each = (
        f"import {name}\nfor flags in {[*runs, ['--help']]!r}: {name}.main(flags)"  # one start-up
    )
    assert "--resume" in run(sys.executable, "-c", each, cwd=tmp_path)
    assert "after" in json.loads((tmp_path / "run" / "eval.json").read_text())
    assert (tmp_path / "b" / "report.html").exists()


def test_copy_changes_one_line_and_a_second_script_shares_the_folder(tmp_path):
    assert set(cleanagent.SCRIPTS) == set(SCRIPTS)
    for name in ("cope", "agent-reflex"):
        command("copy", name, tmp_path / "new", "--folder", "support")
    ours, theirs = ((f / "cope.py").read_text().splitlines() for f in (ROOT, tmp_path / "new"))
    assert [b for a, b in zip(ours, theirs, strict=True) if a != b] == ["from support import ("]
    for path in ("LICENSE", "forecast_report.py", "stages.py", "tasks/webshop", "tasks/tools"):
        assert (tmp_path / "new" / "support" / path).exists()


def test_a_copy_has_no_other_method_and_no_other_environment(tmp_path):
    command("copy", "cope", tmp_path)
    found = {path.stem for path in (tmp_path / "common").rglob("*")}
    assert {"webshop", "from_chat", "vllm_sampler"} <= found
    assert not found & {*KNOWN, "logs", "stages", "credit_report", "small_talk"} - {"webshop"}


@pytest.mark.parametrize("env", KNOWN)
def test_a_copied_environment_has_all_its_files(env):
    own, copied = ROOT / "common" / "tasks" / env, copying.support_files(ROOT / "cope.py", [env])
    wanted = set(own.glob("*.py")) or {own.with_suffix(".py")}
    assert wanted <= copied
    assert (own.with_name("confine.py") in copied) == (own.with_name("isolation.py") in copied)


def test_a_missing_environment_names_the_flag_that_adds_it(tmp_path):
    command("copy", "cope", tmp_path, "--folder", "support")
    for path in (tmp_path / "cope.py", tmp_path / "support" / "metrics.py"):
        path.write_text(path.read_text() + "# my edit\n")
    words = [sys.executable, "cope.py", "--env", "searchqa", "--no-compile"]
    said = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "cleanagent copy SCRIPT DIR --folder support --env searchqa" in said
    before = files(tmp_path)
    command("copy", "cope", tmp_path, "--folder", "support", "--env", "searchqa")
    assert files(tmp_path).items() > before.items()
    assert (tmp_path / "support" / "tasks" / "searchqa" / "engines.py").exists()


def test_demos_names_the_flag_that_adds_it_and_then_works(tmp_path):
    (tmp_path / "demos.json").write_text('[{"role": "user", "content": "Hello"}]')
    words = [sys.executable, "cope.py", "--model", "tiny", "--demos", "demos.json", "--no-compile"]
    for more, message in [([], "copy SCRIPT DIR --demos"), (["--demos"], "Took 0 of 1 episodes")]:
        command("copy", "cope", tmp_path, *more)
        assert message in subprocess.run(words, cwd=tmp_path, capture_output=True, text=True).stderr


@pytest.mark.parametrize("theirs", ["cope.py", "common/mine.py", "common.py", "common/records.py"])
def test_copy_overwrites_and_shadows_nothing(tmp_path, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("mine")
    with pytest.raises(SystemExit, match="nothing was copied"):
        command("copy", "cope", tmp_path)
    assert files(tmp_path) == {tmp_path / theirs: b"mine"}


@pytest.mark.parametrize("folder", ["my-code", "../up", "class", "cope", "numpy"])
def test_copy_refuses_a_folder_that_the_script_could_not_import(tmp_path, folder):
    with pytest.raises(SystemExit, match="--folder"):
        command("copy", "cope", tmp_path, "--folder", folder)


@pytest.mark.slow
def test_the_docs_plain_loop_trains_a_model(tmp_path, monkeypatch, capsys):
    lock, loop = write_example("environments.md", tmp_path), write_example("copying.md", tmp_path)
    flags = f"--env {lock}:Lock --model tiny --warm-start 80 --warm-batch 16 --warm-skill 0.9"
    flags += " --updates 0 --eval-tasks 1 --dtype float32 --no-compile"
    cope.main([*flags.split(), "--out", str(tmp_path / "start")])
    start = tmp_path / "start" / "model"
    monkeypatch.setattr(sys, "argv", ["loop.py", str(start)])
    monkeypatch.syspath_prepend(tmp_path)
    capsys.readouterr()
    trained = runpy.run_path(str(loop))["model"]
    wins = [int(line.split()[0]) for line in capsys.readouterr().out.splitlines()]
    assert len(wins) == 20 and any(0 < count < 8 for count in wins)
    before, after = (parameters_to_vector(m.parameters()) for m in (plain_model(start), trained))
    assert relative_error(after.detach(), before.detach()) > 1e-3


@pytest.mark.slow
def test_a_wheel_runs_the_same_scripts_from_anywhere(model_folder, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0] for name in archive.namelist()}
        assert {top for top in tops if not top.endswith(".dist-info")} == {"cleanagent"}
        assert not [name for name in archive.namelist() if name.endswith(".pyc")]
        for name in SCRIPTS:
            assert (
                archive.read(f"cleanagent/scripts/{name}.py") == (ROOT / f"{name}.py").read_bytes()
            )

    venv.create(fresh := tmp_path / "fresh")  # it borrows the dependencies, which take minutes
    (packages,) = fresh.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(getsitepackages()))
    python, installed = fresh / "bin" / "python", fresh / "bin" / "cleanagent"
    run(python, "-m", "pip", "install", "--no-index", wheel, cwd=tmp_path)
    spec = "import importlib.util as u; print(u.find_spec('common'), u.find_spec('cope'))"
    assert run(python, "-c", spec, cwd=tmp_path) == "None None\n"
    flags = [*SCRIPTS["cope"].flags, "--env", "webshop", "--model", model_folder("llama")]
    assert "Report: " in run(installed, "cope", *flags, cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/cope-*/report.html"))) == 1
    assert "No problem" in run(installed, "check", f"{TOY_ENVS}:TaughtCoin", cwd=tmp_path)
    run(installed, "copy", "roft", "mine", cwd=tmp_path)
    assert (tmp_path / "mine" / "common" / "report" / "report.html").exists()
