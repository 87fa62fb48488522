"""`pip install .` suits what Colab has, and the notebook goes from that line to a report."""

import html
import json
import tomllib

import pytest
from helpers import ROOT
from packaging.requirements import Requirement
from packaging.version import Version

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
REQUIRED = {r.name: r.specifier for r in map(Requirement, PROJECT["dependencies"])}
# From github.com/googlecolab/backend-info, as of 19 August 2026. Colab's torchvision loads only
# beside this torch, and the notebook's kernel may have imported the other two before the install.
KEPT = {"torch": "2.11.0+cu128", "numpy": "2.1.3", "matplotlib": "3.10.0"}
PYTHON, PEFT = "3.13.15", "0.20.0"


@pytest.mark.parametrize("name", KEPT)
def test_the_install_keeps_what_colab_depends_on(name):
    assert Version(KEPT[name]) in REQUIRED[name]


def test_the_install_accepts_colabs_python():
    assert PYTHON in Requirement(f"python{PROJECT['requires-python']}").specifier


def test_the_install_replaces_a_peft_that_refuses_colabs_torchao():
    assert not list(REQUIRED["peft"].filter([PEFT, "0.21.0"]))


@pytest.mark.slow
def test_the_notebook_installs_trains_a_real_model_and_shows_the_report(tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    notebook = nbformat.read(ROOT / "docs" / "colab.ipynb", 4)
    cells = {cell.id: cell for cell in notebook.cells}
    aside = f'--no-deps --target site "{ROOT}"'  # so that pip leaves this environment alone
    cells["install"].source = cells["install"].source.replace('"{SOURCE}"', aside)
    smaller = (
        " --device cpu --no-compile --warm-start 1 --warm-batch 2 --format-steps 0 --updates 1"
        " --tasks-per-update 1 --group-size 2 --eval-tasks 1 --dev-tasks 0 --max-turns 1"
        " --max-reply-tokens 4"
    )
    cells["flags"].source += f"\nFLAGS += {smaller!r}"
    try:
        nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    finally:  # a shell command that fails raises nothing, and only its output tells why
        print(*(o.get("text", "") for name in ("install", "train") for o in cells[name].outputs))

    (run,) = tmp_path.glob("runs/*")
    assert "SmolLM2-135M" in json.loads((run / "args.json").read_text())["args"]["model"]
    assert (run / "model" / "config.json").exists()
    (shown,) = cells["report"].outputs
    assert html.escape((run / "report.html").read_text("utf-8")) in shown.data["text/html"]
