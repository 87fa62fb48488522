"""A secret in the settings reaches no terminal, no file and no tracker."""

import json
import sys
from types import ModuleType, SimpleNamespace

import pytest
from helpers import TOY_ENVS, lines, stored_text
from scripts import SCRIPTS, one_script

from common.redaction import masked, redact

KEY, NEW = "sk-live-4f9a7c21", "sk-live-77e0b3d5"


@pytest.mark.parametrize(
    "given",
    [
        *({name: KEY} for name in "api_key apiKey APIKEY HF_TOKEN key clientSecret".split()),
        *({name: KEY} for name in "password db-passwd authtoken credentials".split()),
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"api_keys": [KEY]},
        {"secrets": {"shop": KEY}},
        {"retriever": f"http://me:{KEY}@localhost:8000/retrieve"},
        {"servers": [f"https://localhost/retrieve?top=3&access_token={KEY}"]},
        {"command": ["server", "--api-key", KEY, "--verbose"]},
        {"dsn": f"host=localhost password={KEY}"},
    ],
    ids=str,
)
def test_a_secret_is_masked_and_then_struck_out_of_any_text(given):
    assert KEY not in json.dumps(masked(given)) and masked(masked(given)) == masked(given)
    assert redact(f"401 for {KEY}.") == "401 for [redacted]."


def test_other_settings_stay_as_they_are():
    given = {"max_tokens": 5, "tokenizer": "gpt2", "keyword": "red", "monkey": "x", "key_file": "a"}
    given |= {"url": "http://localhost:8000/v1?top=3", "author": "me@example.com", "api_key": ""}
    given |= {"primary_key": "customer_id", "eos_token": "<|im_end|>"}
    given |= {"command": ["server", "--key-file", "a.pem", "--port", "80"]}
    assert masked(given) == given


def test_a_secret_is_struck_out_of_a_url_that_quotes_it():
    masked({"api_key": "Zx9+ab/CD=="})
    assert redact("GET /?k=Zx9%2Bab%2FCD%3D%3D") == "GET /?k=[redacted]"


def test_a_plain_word_under_a_secrets_name_stays_in_the_episodes():
    masked({"key": "question"})
    assert redact("a question", everywhere=False) == "a question"


def test_a_key_is_nowhere_and_a_resume_takes_it_again(script, run_on, capsys, monkeypatch):
    out = run_on("Keyed", api_key=KEY)
    resume = ["--resume", "--out", str(out), "--updates"]
    with pytest.raises(SystemExit, match="2"):
        script.module.main([*resume, "3"])
    script.module.main([*resume, "3", "--env-args", json.dumps({"api_key": NEW})])
    assert set(sys.modules["user_env_toy_envs"].Keyed.keys) == {NEW}
    monkeypatch.setenv("CLEANAGENT_API_KEY", KEY)
    script.module.main([*resume, "4"])
    assert set(sys.modules["user_env_toy_envs"].Keyed.keys) == {KEY}
    said, stored = "".join(capsys.readouterr()), stored_text(out)
    assert "CLEANAGENT_API_KEY" in said and "403 for [redacted]" in stored
    assert "sk-live" not in said + stored and len(lines(out / "metrics.jsonl")) == 4


@one_script
def test_the_tracker_gets_no_key_not_even_in_the_command_line(run_on, monkeypatch):
    sent, wandb = [], ModuleType("wandb")
    tracker = SimpleNamespace(
        id="a", log=lambda *_, **__: None, summary={}, finish=lambda **_: None
    )
    tracker.define_metric = lambda *_, **__: None
    wandb.init = lambda **given: sent.append([given, list(sys.argv)]) or tracker
    wandb.__spec__ = pytest.__spec__
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(sys, "argv", ["cope.py", "--env-args", KEY])
    run_on("Keyed", "--track", api_key=KEY)
    assert "[redacted]" in str(sent) and KEY not in str(sent)


@pytest.mark.parametrize(
    "flags",
    [
        ["--env", f"{TOY_ENVS}:Keyed", "--env-args", f'{{"api_key": "{KEY}",}}'],
        ["--env", f"{TOY_ENVS}:Coin", "--env-args", f'{{"api_key": "{KEY}"}}'],
        ["--analyser", "big", "--analyser-url", f"http://me:{KEY}@127.0.0.1:1/v1"],
        ["--analyser", "big", "--analyser-url", f"http://127.0.0.1:1/v1?key={KEY}"],
    ],
    ids=["not JSON", "not taken", "password", "query"],
)
def test_a_refusal_does_not_repeat_it(flags, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        SCRIPTS["agent_reflex"].module.main([*flags, "--out", str(tmp_path / "run")])
    assert KEY not in "".join(capsys.readouterr()) and not (tmp_path / "run").exists()
