"""A limit that ends many episodes is named, and the warm start is not blamed for it."""

import pytest
from helpers import ROOT, everything, stored_text
from scripts import one_script

import cope
from common import Chat
from common.run.health import remedy


def test_the_table_and_a_warning_name_the_limits(run_on, capsys):
    out = run_on("Wordy", "--max-context 100 --eval-only", size=200)
    for text in (capsys.readouterr().out, (out / "report.html").read_text()):
        assert text.count("ended at --max-context") == 2 and "Raise --max-reply-tokens" in text
        assert "replies cut at --max-reply-tokens" in text


@pytest.mark.parametrize("script", ["cope", "trca"], indirect=True)
def test_a_run_that_only_meets_the_limit_does_not_blame_the_warm_start(script, run_on, capsys):
    more = "--advantage grpo" * (script.module is not cope)
    run_on("Wordy", f"{more} --max-context 100 --updates 30 --tasks-per-update 5", size=200)
    said = capsys.readouterr().out.partition("Before training")[2]
    assert "--max-context" in said.partition("Stopped after")[2] and "warm" not in said


def test_the_advice_follows_what_ended_the_episodes():
    weak = {"n": 10, "errors": 0, "turn_limit_rate": 1, "valid_action_rate": 0.1}
    assert "--warm-start" in remedy(weak) and "--max-turns" not in remedy(weak)
    assert "--max-turns" in remedy(weak | {"valid_action_rate": 1})
    for change, cause in [({"errors": 5}, "crashed"), ({"truncated_rate": 0.5}, "--max-reply")]:
        assert cause in remedy(weak | change) and "warm" not in remedy(weak | change)


@one_script
def test_a_huge_observation_is_never_tokenized_or_stored(run_on, monkeypatch):
    encode, sizes = Chat.encode, []
    monkeypatch.setattr(Chat, "encode", lambda c, text: sizes.append(len(text)) or encode(c, text))
    out = run_on("Wordy", size=200_000)
    assert max(sizes) < 2000
    assert everything(out)["eval"]["after"]["context_limit_rate"] == 1
    assert "cut from 1,000,000 characters" in (stored := stored_text(out)) and len(stored) < 10**6


def test_demonstrations_that_meet_one_are_refused_before_the_model_is_built(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("common.run.warm.build_tiny", None)
    flags = ["--env", f"{ROOT}/tests/locks.py:Huge", "--model", "tiny", "--no-compile"]
    with pytest.raises(SystemExit, match="2"):
        cope.main([*flags, "--out", str(tmp_path / "run")])
    assert "cannot fit --max-context, of up to 1,050,000 characters" in capsys.readouterr().err
