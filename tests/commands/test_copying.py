"""The installed command, and a script or its functions in someone else's code."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from site import getsitepackages

import pytest
from helpers import ROOT, TOY_ENVS, command, everything, plain_model, relative_error, write_example
from scripts import SCRIPTS
from torch.nn.utils import parameters_to_vector

import cleanagent
import cope


def run(*words, cwd, **variables):
    env = os.environ | variables
    done = subprocess.run([*map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_each_script_trains_and_resumes_as_one_file_beside_a_foreign_common(
    script, model_folder, tmp_path
):
    name = script.module.__name__
    command("copy", name, mine := tmp_path / "mine")
    assert [path.name for path in mine.iterdir()] == [f"{name}.py"]
    (mine / "common").mkdir()
    (mine / "common" / "__init__.py").write_text("raise ImportError('this name is taken')")
    flags = [*script.flags, "--model", model_folder("llama"), "--dev-tasks", "2"]
    default = [*flags, "--env", script.module.Args.env, "--model", "tiny", "--warm-start", "1"]
    runs = [[*flags, "--out=run"], "--resume --out run --updates 3".split()]
    runs += [[*default, "--eval-only", "--out=b"], ["--help"]]
    each = f"import {name}\nfor flags in {runs!r}: {name}.main(flags)"  # one start-up
    assert "--resume" in run(sys.executable, "-c", each, cwd=mine, PYTHONPATH=str(ROOT))
    script.module.main([*flags, "--updates", "3", "--out", str(tmp_path / "ours")])
    assert everything(mine / "run") == everything(tmp_path / "ours")
    assert (mine / "b" / "report.html").exists()


@pytest.mark.slow
def test_a_copy_with_its_own_folder_needs_nothing_of_ours(model_folder, tmp_path):
    command("copy", "cope", tmp_path, "--folder", "support")
    for name in ("common", "cleanagent"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('this name is taken')")
    flags = [*SCRIPTS["cope"].flags, "--env", "searchqa", "--model", model_folder("llama")]
    run(sys.executable, "cope.py", *flags, "--out", "run", cwd=tmp_path)
    assert "after" in json.loads((tmp_path / "run" / "eval.json").read_text())


def test_a_copy_differs_only_in_its_imports_and_names_its_version(script, tmp_path, capsys):
    assert set(cleanagent.SCRIPTS) == set(SCRIPTS)
    name, version = script.module.__name__, f"cleanagent-rl {cleanagent.__version__}"
    command("copy", name.replace("_", "-"), tmp_path)
    (file,) = tmp_path.iterdir()
    copied = file.read_text().replace(" cleanagent.common", " common").splitlines()
    (note,) = (line for line in copied if version in line)
    assert note.startswith("# ") and version in capsys.readouterr().out
    assert [line for line in copied if line != note] == (ROOT / file.name).read_text().splitlines()
    assert not re.search(r"(?m)^\s*(from|import) common\b", file.read_text())


def test_a_second_script_shares_the_folder_which_has_all_of_common(tmp_path):
    for name in ("cope", "agent-reflex"):
        command("copy", name, tmp_path, "--folder", "support")
    assert "\nfrom support.run import" in (tmp_path / "agent_reflex.py").read_text()
    ours = {path.relative_to(ROOT / "common") for path in files(ROOT / "common")}
    theirs = {path.relative_to(tmp_path / "support") for path in files(tmp_path / "support")}
    assert theirs == {path for path in ours if path.suffix != ".pyc"} | {Path("LICENSE")}


@pytest.mark.parametrize("theirs", ["cope.py", "common/mine.py", "common.py", "common/records.py"])
def test_copy_overwrites_and_shadows_nothing(tmp_path, capsys, theirs):
    (tmp_path / theirs).parent.mkdir(exist_ok=True)
    (tmp_path / theirs).write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        command("copy", "cope", tmp_path, "--folder", "common")
    assert "nothing was copied" in capsys.readouterr().err
    assert files(tmp_path) == {tmp_path / theirs: b"mine"}


@pytest.mark.parametrize("folder", ["my-code", "../up", "class", "cope", "numpy"])
def test_copy_refuses_a_folder_that_the_script_could_not_import(tmp_path, capsys, folder):
    with pytest.raises(SystemExit, match="2"):
        command("copy", "cope", tmp_path, "--folder", folder)
    assert "--folder" in capsys.readouterr().err and not files(tmp_path)


@pytest.mark.slow
def test_the_docs_plain_loop_trains_a_model(tmp_path, monkeypatch, capsys):
    lock, loop = (
        write_example("environments.md", tmp_path, "lock.py"),
        write_example("copying.md", tmp_path),
    )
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
            assert archive.read(f"cleanagent/{name}.py") == (ROOT / f"{name}.py").read_bytes()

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
    shutil.copy(TOY_ENVS, tmp_path / "commands.py")  # the name of one of our folders
    (tmp_path / "mine.py").write_text("from commands import TaughtCoin")
    assert "No problem" in run(installed, "check", "mine.py:TaughtCoin", cwd=tmp_path)
    assert "Report: " in run(installed, "report", *tmp_path.glob("runs/*"), cwd=tmp_path)
    assert wheel.name.startswith(f"cleanagent_rl-{cleanagent.__version__}-")
    run(installed, "copy", "cope", "mine", cwd=tmp_path)
    (tmp_path / "mine" / "common.py").write_text("raise ImportError('this name is taken')")
    assert "Report: " in run(python, "cope.py", *flags, cwd=tmp_path / "mine")
