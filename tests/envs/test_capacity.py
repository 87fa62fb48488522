"""An environment with a `capacity` is played in waves, and nothing else changes."""

import json

import pytest

from common import Environments, UserError, probe
from common.envs.outages import is_down
from common.run.warm.demonstrations import demonstrations

SOURCE = """
import threading
from toy_envs import TaughtCoin

holders, lock = set(), threading.Lock()

class Seats(TaughtCoin):
    def __init__(self, capacity):
        super().__init__()
        self.capacity = capacity

    def reset(self, task, *, seed):
        with lock:
            holders.add(self)
            assert len(holders) <= self.capacity, "no seat"
        return super().reset(task, seed=seed)

    def step(self, action):
        assert self in holders
        return super().step(action)

    def release(self):
        holders.discard(self)

    close = release
"""


@pytest.fixture
def seats(tmp_path):
    (file := tmp_path / "seats.py").write_text(SOURCE)
    return f"{file}:Seats"


def test_a_run_gives_the_same_with_any_capacity(script, seats, model_folder, tmp_path):
    runs = []
    for capacity in (3, 100):
        env = ["--env", seats, "--env-args", json.dumps({"capacity": capacity})]
        out = tmp_path / str(capacity)
        flags = [*script.flags, *env, "--model", model_folder("llama"), "--out", str(out)]
        if script.module.__name__ == "deloop":  # Two turns hold no loop to train on.
            flags.append("--eval-only")
        script.module.main(flags)
        runs.append((out / "episodes.jsonl").read_text())
    assert runs[0] == runs[1] and "no seat" not in runs[0]


def test_all_that_plays_without_a_model_keeps_to_one_seat(seats):
    with Environments(seats, env_args='{"capacity": 1}') as envs:
        opened = envs.start(envs.tasks("test"), range(5))
        assert [e.start.messages[0]["content"] for e in opened] == envs.tasks("test")
        shown = demonstrations(envs, 5, skill=1, max_turns=3, seed=0)
        probed = probe(envs, envs.tasks("train"), 3)
        assert [episode.end for episode in shown + probed] == ["done"] * 25
        envs.start(["train-0"], [0])
        assert not is_down(envs, probed)


@pytest.mark.parametrize(("capacity", "own", "wave"), [(1, 1, 1), (3, 1, 2), (8, 4, 8)])
def test_each_of_two_ranks_has_its_share(seats, capacity, own, wave):
    with Environments(seats, env_args=json.dumps({"capacity": capacity}), ranks=2) as envs:
        assert (envs.at_once, envs.wave) == (own, wave)


def test_a_capacity_is_a_count(seats):
    with pytest.raises(UserError, match="`capacity` must be an int above 0"):
        Environments(seats, env_args='{"capacity": 0}')
