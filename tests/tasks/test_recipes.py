"""The recipes of docs/environments.md, with the real packages."""

import json
import re

import pytest
from helpers import write_example

from common import Environments, Move, score

TASKSET = """
import verifiers.v1 as vf

class Data(vf.TaskData):
    answer: str

class Double(vf.Task[Data]):
    @vf.reward
    async def exact(self, trace) -> float:
        return float(trace.last_reply == self.data.answer)

class MyTaskset(vf.Taskset[Double, vf.TasksetConfig]):
    def load(self):
        return [Double(Data(prompt=f"Double {n}", answer=str(2 * n))) for n in range(30)]
"""


def group(folder, name, /, data=None, **keywords):
    """Start two episodes of one task."""
    file = write_example("environments.md", folder, f"{name.lower()}.py")
    envs = Environments(f"{file}:{name}", data=data, env_args=json.dumps(keywords))
    episodes = envs.start(envs.tasks("train")[:1] * 2, [5, 5])
    assert episodes[0].start.messages == episodes[1].start.messages != []
    return envs, episodes


def test_reasoning_gym(tmp_path):
    pytest.importorskip("reasoning_gym")
    envs, (right, wrong) = group(tmp_path, "Puzzles", name="leg_counting", reward_funcs="grade")
    answer = envs.busy[id(right)].env.env.entry["answer"]
    envs.step([Move(right, f"Let me count.\n{answer}"), Move(wrong, "many")])
    assert score(right) == 1 and score(wrong) < 0.1


def test_textarena(tmp_path):
    pytest.importorskip("textarena")
    envs, (searching, idle) = group(tmp_path, "Arena", game="GuessTheNumber-v0")
    low, high = map(int, re.search(r"between (\d+) and (\d+)", idle.unseen[0]["content"]).groups())
    for _ in range(6):
        guess = (low + high) // 2
        envs.step([Move(searching, f"move [{guess}]")])
        seen = searching.unseen[0]["content"]
        low, high = (guess + 1, high) if "higher" in seen else (low, guess - 1)
    envs.finish([searching])
    envs.step([Move(idle, "No.")])
    assert (score(searching), score(idle)) == (1, 0)


def test_verifiers(tmp_path):
    pytest.importorskip("verifiers")
    (tmp_path / "my_taskset.py").write_text(TASKSET)
    (rows := tmp_path / "rows.jsonl").write_text("".join(f'{{"idx": {n}}}\n' for n in range(30)))
    envs, (right, wrong) = group(tmp_path, "Taskset", str(rows), reward_funcs="grade")
    number = int(right.unseen[0]["content"].split()[1])
    envs.step([Move(right, str(2 * number)), Move(wrong, "-1")])
    assert (score(right), score(wrong)) == (1, 0)
