"""How `make` sets up .venv, with stand-ins for Pythons of several versions."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")

PYTHON = """#!{python}
import shutil, sys, types
from pathlib import Path

here = Path(__file__).parent
has = {{name: not (here / f"no-{{name}}").exists() for name in ("pip", "ensurepip")}}
sys.modules.update({{name: types.ModuleType(name) if has[name] else None for name in has}})
sys.version_info = (3, {minor}, 0)
match sys.argv[1:]:
    case ["-c", code]:
        exec(code)
    case ["-m", "venv", *options, folder]:  # like venv, it keeps an interpreter that is there
        if "--clear" in options:
            shutil.rmtree(folder, ignore_errors=True)
        Path(folder, "bin").mkdir(parents=True, exist_ok=True)
        if not Path(folder, "bin", "python").exists():
            shutil.copy(__file__, Path(folder, "bin", "python"))
        if "--without-pip" in options or not has["ensurepip"]:
            Path(folder, "bin", "no-pip").touch()
            sys.exit(None if "--without-pip" in options else "ensurepip is not available")
    case ["-m", "pip", *_] if not has["pip"]:
        sys.exit("No module named pip")
    case ["-m", "pip", "--python", python, "install", *_, "pip"]:
        Path(python).with_name("no-pip").unlink()
    case ["-m", "pip", *_]:
        sys.exit(None if {minor} in (11, 12) else "No matching distribution found")
    case ["cope.py", *_]:
        print("trained with 3.{minor}")
"""


@pytest.fixture
def make(tmp_path):
    shutil.copy(ROOT / "Makefile", tmp_path)
    (tmp_path / "requirements.txt").touch()
    for name, minor in {
        "python3": 10,
        "python3.11": 11,
        "python3.12": 12,
        "python3.99": 99,
    }.items():
        (tmp_path / name).write_text(PYTHON.format(python=sys.executable, minor=minor))
        (tmp_path / name).chmod(0o755)

    def make(*words):
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}  # without an outer make's settings
        done = subprocess.run(["make", *words], cwd=tmp_path, env=env, capture_output=True)
        return (done.stdout + done.stderr).decode()

    return make


def test_an_old_python_is_refused_before_anything_is_made(make, tmp_path):
    assert "Python 3.10, and 3.11 or later is needed" in make("run")
    assert not (tmp_path / ".venv").exists()
    assert "trained with 3.11" in make("run", "PYTHON=python3.11")


def test_a_venv_that_an_old_python_left_is_replaced(make, tmp_path):
    subprocess.run([tmp_path / "python3", "-m", "venv", tmp_path / ".venv"], check=True)
    assert "trained with 3.11" in make("run", "PYTHON=python3.11")


def test_so_is_one_in_which_pip_failed(make):
    assert "No matching distribution" in make("run", "PYTHON=python3.99")
    assert "trained with 3.12" in make("run", "PYTHON=python3.12")


@pytest.mark.parametrize("more", [[], ["PYTHON=python3.12"]])
def test_a_venv_that_works_is_kept(make, tmp_path, more):
    subprocess.run([tmp_path / "python3.12", "-m", "venv", tmp_path / ".venv"], check=True)
    (tmp_path / ".venv" / "mine").touch()
    assert "trained with 3.12" in make("run", *more)
    assert (tmp_path / ".venv" / "mine").exists()


def test_without_ensurepip_the_machines_pip_is_used(make, tmp_path):
    (tmp_path / "no-ensurepip").touch()
    assert "trained with 3.12" in make("run", "PYTHON=python3.12")


def test_without_pip_too_the_missing_package_is_named(make, tmp_path):
    (tmp_path / "no-ensurepip").touch()
    (tmp_path / "no-pip").touch()
    assert "apt install python3.12-venv" in make("run", "PYTHON=python3.12")
    (tmp_path / "no-ensurepip").unlink()
    assert "trained with 3.12" in make("run", "PYTHON=python3.12")
