"""What report.html teaches: captions, marked tokens, and a task before and after."""

import html
import json
import re
import shutil

import pytest
from helpers import RELEASED, command, lines
from scripts import one_script

from common.report.before_after import before_after
from common.report.curves import UNKNOWN, curves
from common.report.view import tables


def test_every_curve_has_a_caption_and_a_group_is_marked(script, model_folder, tmp_path):
    script.module.main([*script.flags, "--model", model_folder("llama"), "--out", str(tmp_path)])
    page = html.unescape((tmp_path / "report.html").read_text())
    rows = lines(tmp_path / "metrics.jsonl")
    logged = {name for row in rows for name, value in row.items() if value is not None}
    captions = dict(re.findall(r"<figure>\s*<b>(.*?)</b>.*?<figcaption>(.*?)<", page, re.DOTALL))
    assert captions.keys() == logged - {"update"}
    assert [name for name, caption in captions.items() if caption == UNKNOWN] == []
    assert "<mark class=" in page and "<dt>" in page
    assert "Before: return" in page and "After: return" in page


def test_a_curve_is_scaled_and_skips_updates_that_lack_its_number():
    rows = [{"update": 1, "mine": 2}, {"update": 2, "mine": None}, {"update": 3, "mine": 6}]
    (curve,) = curves([*rows, {"update": 5, "mine": 3}], {})
    assert (curve["low"], curve["high"], curve["caption"]) == (2, 6, UNKNOWN)
    assert curve["points"] == [(0, 100), (50, 0), (100, 75)]


def test_the_task_shown_is_the_first_that_changed_even_for_the_worse(tmp_path):
    returns = {"before": [1, 1, 0, 0], "train": [0, 0, 0, 0], "after": [1, 0, 1, 1]}
    rows = [
        {"phase": phase, "task": f"t{i}", "seed": 0, "end": "done", "rewards": [0, reward]}
        | {"messages": [phase]}
        for phase, own in returns.items()
        for i, reward in enumerate(own)
    ]
    (path := tmp_path / "episodes.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    assert before_after(path, "after") == {
        "task": "t1", "n": 4, "better": 2, "worse": 1,
        "sides": {"Before: return 1 (done)": ["before"], "After: return 0 (done)": ["after"]},
    }  # fmt: skip
    assert before_after(path, "before") is None


def test_the_viewer_draws_the_same_page_from_the_folders_files_alone(run_on, tmp_path, capsys):
    out = run_on("Uneven")
    page, said = (out / "report.html").read_text(), capsys.readouterr().out
    (alone := tmp_path / "alone").mkdir()
    for name in ("report.json", "eval.json", "metrics.jsonl", "episodes.jsonl"):
        shutil.copy(out / name, alone)
    command("report", alone)
    assert (alone / "report.html").read_text() == page
    assert capsys.readouterr().out.rpartition("Report: ")[0] in said


@one_script
def test_a_run_that_was_killed_in_a_line_can_be_drawn(script, run_on, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(script.module, "advise", interrupt)
    with pytest.raises(SystemExit, match="130"):
        run_on("Coin")
    for name in ("metrics.jsonl", "episodes.jsonl"):
        with (tmp_path / "run" / name).open("a") as file:
            file.write('{"phase": "before", "upd')
    command("report", tmp_path / "run")
    page = (tmp_path / "run" / "report.html").read_text()
    assert "<h1>CoPE" in page and "update 1</text>" in page and UNKNOWN not in page


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_run_is_drawn_and_keeps_its_own_page(script, version, tmp_path):
    shutil.unpack_archive(RELEASED / f"released_runs_{version}.tar.xz", tmp_path, filter="data")
    out = tmp_path / script.module.__name__
    old = (out / "report.html").read_bytes()
    command("report", out)
    page = (out / "report-redrawn.html").read_text()
    success = json.loads((out / "eval.json").read_text())["after"]["success"]
    assert f"<td>{success:.1%}</td>" in page and "<svg" in page and "<mark class=" in page
    assert (out / "report.html").read_bytes() == old
    assert ("<td>loop_rate</td>" in page) == (out.name == "deloop")


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has no eval.json"), ('{"before', "is damaged"), ("[]", "is damaged")],
)
def test_a_folder_that_cannot_be_drawn_is_named(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "eval.json").write_text(content)
    with pytest.raises(SystemExit, match="2"):
        command("report", tmp_path)
    assert message in capsys.readouterr().err and not (tmp_path / "report.html").exists()


def test_any_dict_of_results_becomes_a_table():
    def result(rate):
        return {"success": rate, "mine": 0.5, "by size": {"big": {"mine": rate / 2, "n": 7}}}

    about = {"labels": {"mine": "my share"}, "percentages": ["mine"]}
    assert tables({"before": result(0.2), "after": result(0.4)}, about) == [
        [["", "before", "after"], ["success", "20.0%", "40.0%"], ["my share", "50.0%", "50.0%"]],
        [["by size", "before", "after"], ["big (n = 7): my share", "10.0%", "20.0%"]],
    ]
