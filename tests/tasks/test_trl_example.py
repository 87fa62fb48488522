"""A class from TRL's own examples trains as it is."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import everything
from speaking import FLAGS, speak_for_the_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (os.environ.get("TRL") and find_spec("trl")),
        reason="needs trl, and TRL set to a clone of its repository",
    ),
]


def test_each_script_trains_on_2048(script, chat, model_folder, tmp_path, monkeypatch):
    (file,) = Path(os.environ["TRL"]).glob("examples/**/grpo_2048.py")
    moves = [f"move {direction}" for direction in ("up", "down", "left", "right")]
    speak_for_the_model(monkeypatch, chat, lambda episode: moves)
    env = [
        "--env",
        f"{file}:Game2048Env",
        "--env-args",
        json.dumps({"reward_funcs": "reward_score"}),
    ]
    more = ["--model", model_folder("llama"), "--out", str(tmp_path)]
    script.module.main([*script.flags, *env, *FLAGS, *more])
    run = everything(tmp_path)
    assert any(row["grad_norm"] > 0 for row in run["metrics"])
    assert not any(row["error"] for row in run["episodes"])
    assert len({sum(row["rewards"]) for row in run["episodes"]}) > 1
