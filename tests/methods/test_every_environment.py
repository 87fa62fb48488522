"""Every script on every built-in environment."""

import random
from dataclasses import replace

import pytest
from helpers import everything

from common import Environments, Reply

pytestmark = pytest.mark.slow


@pytest.fixture
def competent(chat, monkeypatch):
    """The demonstrator's replies in place of the model's, which would need minutes to learn them.

    Some episodes begin by saying one thing three times, so that there are loops.
    """
    step, rng = Environments.step, random.Random(0)

    def speak(envs, moves, *rest, **more):
        episodes = [move.episode for move in moves]
        seeds = [rng.random() for _ in episodes]

        def reply(env, i):
            if episodes[i].seed % 2 and len(episodes[i].turns) in (1, 2):
                return episodes[i].turns[0].text
            return env.demonstrate(random.Random(seeds[i]), 0.5)

        texts = list(envs.each(episodes, reply).values())
        encoded = map(chat.encode_reply, texts)
        replies = [Reply(ids=ids, logprobs=[-6.0] * len(ids), finish="stop") for ids in encoded]
        spoken = zip(moves, texts, replies, strict=True)
        step(envs, [replace(move, text=text, reply=r) for move, text, r in spoken], *rest, **more)

    monkeypatch.setattr(Environments, "step", speak)


@pytest.mark.parametrize("env", ["webshop", "searchqa", "codegym", "swe", "tools"])
def test_a_script_trains_and_evaluates(script, env, competent, model_folder, tmp_path):
    flags = [*script.flags, "--env", env, "--model", model_folder("llama")]
    flags += "--updates 1 --max-turns 9 --max-reply-tokens 1 --max-logprob-gap 99".split()
    flags += ["--group-size", "6"] * (script.module.__name__ == "agent_reflex")  # for pairs
    script.module.main([*flags, "--eval-tasks", "2", "--out", str(tmp_path)])
    run = everything(tmp_path)
    assert run["metrics"][0]["grad_norm"] > 0 and (tmp_path / "report.html").exists()
    assert not [episode["error"] for episode in run["episodes"] if episode["error"]]
    assert any(sum(episode["rewards"]) >= 1 for episode in run["episodes"])
