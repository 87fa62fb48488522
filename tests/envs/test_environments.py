import json
import subprocess
import sys
import threading
import time

import pytest
from helpers import ROOT, TOY_ENVS, eventually, say

from common import Environments, UserError


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", "the grader is confused"),
        ("exit", "SystemExit"),
        ("parse", "a key and a span"),
        ("nan", "the reward is nan"),
        ("sleep", "--env-timeout"),
        ("spin", "--env-timeout"),
    ],
)
def test_a_failure_costs_only_its_own_episode(fault, cause):
    with Environments(f"{TOY_ENVS}:Faulty", env_args=json.dumps({"fault": fault})) as envs:
        episodes = envs.start(["a", "b"], [0, 0])
        broken = envs.busy[id(episodes[0])]
        if cause == "--env-timeout":  # on a busy machine, any other must not be taken for hung
            envs.timeout = 2
        say(envs, episodes, ["bad", "fine"])
        envs.timeout = 60
        say(envs, episodes[1:], ["fine"])
        assert [(e.end, len(e.turns)) for e in episodes] == [("error", 1), ("done", 2)]
        assert cause in episodes[0].extra["error"]
        envs.start(["a", "b"], [0, 0])
        assert broken not in envs.busy.values()


def test_an_endless_loop_is_stopped():
    envs = Environments(f"{TOY_ENVS}:Faulty", env_args='{"fault": "spin"}')
    before = set(threading.enumerate())
    episodes, envs.timeout = envs.start(["a"], [0]), 0.2
    say(envs, episodes, ["bad"])
    assert eventually(lambda: set(threading.enumerate()) <= before)


def test_episodes_step_at_the_same_time():
    envs, barrier = Environments(f"{TOY_ENVS}:Coin"), threading.Barrier(4, timeout=60)
    results = envs.each(envs.start(["a"] * 4, [0] * 4), lambda env, i: barrier.wait())
    assert sorted(results.values()) == [0, 1, 2, 3]


def test_a_serial_environment_may_use_global_state_and_its_own_thread():
    envs = Environments(f"{TOY_ENVS}:OldFashioned")
    episodes = envs.start(["a"] * 4, [7] * 4)
    assert len({episode.start.messages[0]["content"] for episode in episodes}) == 1
    say(envs, episodes, ["x"] * 4)
    assert [episode.end for episode in episodes] == [None] * 4
    assert episodes[0].turns[0].shown != episodes[0].turns[0].step.messages  # one list, reused


def test_an_instance_that_cannot_be_made_costs_its_episode():
    envs = Environments(f"{TOY_ENVS}:Coin")
    envs.make = lambda: 1 / 0
    assert [episode.end for episode in envs.start(["a", "b"], [0, 0])] == [None, "outage"]


def test_instances_are_reused_and_closed_even_after_ctrl_c():
    closed = []
    with pytest.raises(KeyboardInterrupt), Environments(f"{TOY_ENVS}:Coin") as envs:
        envs.make.func.close = lambda self: closed.append(self)
        for count in (3, 2, 3):
            envs.start(["a"] * count, [0] * count)
        raise KeyboardInterrupt
    assert len(closed) == len(set(closed)) == 3


def test_splits_that_overlap_are_refused():
    with pytest.raises(UserError, match="'same' is both trained on and held out"):
        Environments(f"{TOY_ENVS}:Leaky")


def test_calls_that_queue_for_one_core_are_late_but_not_hung():
    core = threading.Lock()

    def work(env, i):
        with core:
            time.sleep(0.1)

    with Environments(f"{TOY_ENVS}:Coin", timeout=2) as envs:
        assert len(envs.each(envs.start(["t"] * 25, [0] * 25), work)) == 25


def test_search_does_not_start_jax_which_would_take_the_gpu_and_leaves_it_importable(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax" / "__init__.py").write_text("print('started')")
    file = str(ROOT / "common" / "tasks" / "bm25.py")
    code = f"import runpy; runpy.run_path({file!r}); print(1); import jax"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.split() == ["1", "started"]
