"""The DAPO of docs/common.md: a changed copy of cope.py, with no edit to common/."""

import importlib.util
import math
import re
import sys

import pytest
import torch
from helpers import ROOT, TOY_ENVS, everything
from scripts import SCRIPTS

PAGE = (ROOT / "docs" / "common.md").read_text("utf-8")


@pytest.fixture
def dapo(tmp_path, monkeypatch):
    source = (ROOT / "cope.py").read_text("utf-8")
    (diff,) = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    (path := tmp_path / "dapo.py").write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location("dapo", path)
    monkeypatch.setitem(sys.modules, "dapo", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("rho", "advantage", "gradient"), [(1.25, 1, -1.25), (1.3, 1, 0), (0.75, -1, 0)]
)
def test_only_the_upper_clip_is_higher(dapo, rho, advantage, gradient):
    logp = torch.tensor([math.log(rho)], requires_grad=True)
    token = dict.fromkeys(["old_logp", "ref_logp", "aux_weight"], torch.zeros(1))
    token |= {"policy_weight": torch.ones(1), "advantage": torch.tensor([advantage])}
    dapo.token_loss(logp, torch.zeros(1), token, dapo.Args(kl_coef=0))[0].backward()
    assert logp.grad.item() == pytest.approx(gradient)


def test_it_samples_until_it_has_mixed_groups_and_resumes(
    dapo, model_folder, tmp_path, monkeypatch
):
    trained, build = [], dapo.build_targets
    monkeypatch.setattr(dapo, "build_targets", lambda g, *a: trained.append(g) or build(g, *a))
    monkeypatch.setattr(dapo, "show_targets", lambda *_: None)
    (command,) = re.findall(r"python dapo.py (.*)", PAGE)
    flags = [*command.split(), *SCRIPTS["cope"].flags, "--model", model_folder("llama")]
    flags += ["--env", f"{TOY_ENVS}:Graded", "--max-batches", "20"]  # two tasks in three are tied
    dapo.main([*flags, "--updates", "3", "--out", str(tmp_path / "whole")])
    whole = everything(tmp_path / "whole")
    assert len(trained) == 3 * 2 and all(len(set(dapo.outcomes(g))) == 2 for g in trained)
    assert 3 * 8 < sum(row["phase"] == "train" for row in whole["episodes"]) < 3 * 8 * 20
    page = (tmp_path / "whole" / "report.html").read_text()
    assert "<h1>DAPO" in page and "Departs" not in page

    dapo.main([*flags, "--out", str(tmp_path / "parts")])
    dapo.main(["--resume", "--updates", "3", "--out", str(tmp_path / "parts")])
    assert everything(tmp_path / "parts") == whole
