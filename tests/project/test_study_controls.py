"""The tasks, baselines and controls that only the study uses."""

import random
import re
from types import SimpleNamespace

import pytest
from helpers import agent_of

import deloop
import trca
from benchmarks import deloop_baseline, roft_control
from benchmarks.study_parts.basket import Basket
from common import Environments, Episode, Reply, succeeded
from common.run.warm.demonstrations import demonstrations
from common.tasks.swe.generated import repository


def shop(task, hasty_purchase=None):
    """Play as the expert, but buy one of the three items without choosing its options."""
    env, rng = Basket(), random.Random(task)
    steps = [env.reset(task, seed=0)]
    while not steps[-1].done:
        hasty = len(env.scores) == hasty_purchase and env.page.kind == "item"
        steps.append(env.step(env.parse("click[buy now]" if hasty else env.demonstrate(rng, 1))))
    return steps


def test_a_basket_has_three_requests_and_succeeds_only_if_all_are_met():
    for task in Basket().tasks("dev")[:10]:
        steps = shop(task)
        messages = [message for step in steps for message in step.messages]
        assert [message["role"] for message in messages].count("system") == 1
        assert len({m["content"] for m in messages if "Find a" in m["content"]}) == 3
        assert steps[-1].success and sum(step.reward for step in steps) == 1
        for purchase in range(3):
            last = shop(task, purchase)[-1]
            assert not last.success and 2 / 3 < last.reward < 1


def test_the_loop_penalty_is_trained_on_deloops_prompts(chat, monkeypatch):
    def sample(prompts, **options):
        ids = chat.encode_reply("read oak")
        return [Reply(ids=ids, logprobs=[0.0] * len(ids), finish="stop") for _ in prompts]

    def prompts(script, args):
        agent = agent_of(chat=chat, sampler=SimpleNamespace(sample=sample, release=lambda: None))
        with Environments.from_args(args) as envs:
            (episode,) = script.rollout(agent, envs, args, [Episode(task="dev-0", seed=0)])
        return [turn.prompt_ids for turn in episode.turns]

    args = deloop_baseline.Args(max_turns=5)
    compressed = prompts(deloop, deloop.Args(**deloop.SMALL | {"max_turns": 5}))
    assert len(compressed) == 5 and prompts(trca, args) != compressed
    monkeypatch.setattr(trca, "next_prompt", deloop_baseline.next_prompt)
    assert prompts(trca, args) == compressed


@pytest.mark.parametrize("explain", ["this", "another"])
def test_a_scripted_explanation_is_true_of_the_attempt_that_it_is_about(chat, explain):
    args = roft_control.Args(explain=explain, retrospections=2)
    with Environments.from_args(args) as envs:
        attempts = demonstrations(envs, 5, skill=0.4, max_turns=8, seed=0)
    assert set(map(succeeded, attempts)) == {True, False}
    written = roft_control.retrospect(attempts, agent_of(chat=chat), args, "Explain.")
    assert len(written) == 10
    for r in written:
        subject = attempts[(r.attempt + (explain == "another")) % 5]
        repo = repository(subject.task)
        right, wrong = re.findall(r"`(.*?)`", r.text)[:2]
        head = f"def {repo.broken.name}({', '.join(repo.broken.variables.values())}):\n    return "
        assert f"{head}{right}\n" in repo.fixed.decode()
        assert f"{head}{wrong}\n" in repo.files[repo.file].decode()
        assert ("passed" in r.text) == succeeded(subject) != ("failed" in r.text)
        assert repository(attempts[r.attempt].task).task().issue in r.h[1]["content"]
        assert chat.decode(r.target.ids).startswith(r.text)
