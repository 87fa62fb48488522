"""What report.html teaches: captions, marked tokens, and a task before and after."""

import html
import json
import re

from helpers import lines

from common.report.before_after import before_after
from common.report.curves import UNKNOWN, curves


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
