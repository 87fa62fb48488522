"""What report.html teaches: captions, worked numbers, and a task before and after."""

import html
import json
import re
from unittest.mock import MagicMock

from helpers import lines, scripted

import cope
import trca
from common import credit_report, forecast_report
from common.report.before_after import before_after
from common.report.curves import UNKNOWN, curves
from common.run.report import z_score


def test_every_curve_has_a_caption_and_the_group_is_worked(script, model_folder, tmp_path):
    script.module.main([*script.flags, "--model", model_folder("llama"), "--out", str(tmp_path)])
    page = html.unescape((tmp_path / "report.html").read_text())
    rows = lines(tmp_path / "metrics.jsonl")
    logged = {name for row in rows for name, value in row.items() if value is not None}
    captions = dict(re.findall(r"<figure>\s*<b>(.*?)</b>.*?<figcaption>(.*?)<", page, re.DOTALL))
    assert captions.keys() == logged - {"update"}
    assert [name for name, caption in captions.items() if caption == UNKNOWN] == []
    (worked,) = re.findall(r"<ol>(.*?)</ol>", page, re.DOTALL)
    assert "weight" in worked and "but this run uses" not in worked
    assert "Before: return" in page and "After: return" in page


def test_a_curve_is_scaled_and_skips_updates_that_lack_its_number():
    rows = [{"update": 1, "mine": 2}, {"update": 2, "mine": None}, {"update": 3, "mine": 6}]
    (curve,) = curves([*rows, {"update": 5, "mine": 3}], {})
    assert (curve["low"], curve["high"], curve["caption"]) == (2, 6, UNKNOWN)
    assert curve["points"] == [(0, 100), (50, 0), (100, 75)]


def test_copes_worked_numbers(chat):
    group, args = [scripted(chat, ["! a", "! b"], won) for won in (0, 1, 0, 0)], cope.Args()
    text = " ".join(forecast_report.worked(group, cope.build_targets(group, 1, chat, args), args))
    assert "Episode 2 has" in text and "(1 - 0.25) / 0.433 = 1.73." in text
    assert "1 / (4 rollouts × 2 turns) = 0.125" in text and "weight × A = 0.217" in text
    assert "weight 1. With lambda = 0.01, each is pushed up by 0.01." in text


def test_trcas_worked_numbers(chat):
    group = [scripted(chat, [first, "! c"], False) for first in ("! bad", "! good")]
    good = {"good": lambda t: t.action == "good"}
    rubric, args = trca.Rubric(evidence=good, execution={}, invalidity={}, context=[]), trca.Args()
    run = MagicMock(chat=chat, args=args, groups_to_show=iter)
    credit_report.show(
        run, 1, [group], [trca.assign_credit(group, rubric, args)], lambda *_: (0, 2)
    )
    text = " ".join(run.show.call_args.args[3])
    assert "step 1 of episode 2" in text and "0.2 × 1 + 0.8 × 1 + 0.95 × 0 = 1." in text
    assert "G = 0, 0, 1, so A_S = (1 - 0.333) / 0.471 = 1.41." in text
    assert "1 / 8" in text and "weight × A = 0.177" in text


def test_an_edited_advantage_is_not_passed_off_as_a_z_score():
    assert z_score(1, [1, 0], used=0.5) == "(1 - 0.5) / 0.5 = 1, but this run uses 0.5"


def test_the_task_shown_is_the_first_that_changed_even_for_the_worse(tmp_path):
    returns = {"before": [1, 1, 0, 0], "train": [0, 0, 0, 0], "after": [1, 0, 1, 1]}
    rows = [
        {"phase": phase, "task": f"t{i}", "seed": 0, "end": "done", "rewards": [0, reward]}
        | {"messages": [phase]}
        for phase, own in returns.items()
        for i, reward in enumerate(own)
    ]
    (path := tmp_path / "episodes.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert before_after(path, "after") == {
        "task": "t1", "n": 4, "better": 2, "worse": 1,
        "sides": {"Before: return 1 (done)": ["before"], "After: return 0 (done)": ["after"]},
    }  # fmt: skip
    assert before_after(path, "before") is None
