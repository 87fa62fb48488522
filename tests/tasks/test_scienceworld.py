import contextlib
import json
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

import psutil
import pytest
from helpers import ROOT, demonstrator, everything, played, refused_early, saying
from scripts import ANY_BATCH, SCRIPTS

from common import Environments, UserError
from common.tasks.scienceworld import ScienceWorld

pytestmark = pytest.mark.skipif(not find_spec("scienceworld"), reason="needs its extra, and Java")
NAMES = ["boil", "find-plant", "lifespan-longest-lived", "test-conductivity", "power-component"]
ENV = ["--env", "scienceworld", "--env-args", json.dumps({"names": NAMES[2:3]})]
FLAGS = [*SCRIPTS["cope"].flags, *ENV, *"--eval-tasks 2 --max-turns 3".split()]
FLAGS += "--tasks-per-update 1 --group-size 2".split()


def jvms(parent):
    return [child for child in parent.children(recursive=True) if child.name() == "java"]


@pytest.fixture(scope="module")
def env():
    with contextlib.closing(ScienceWorld(NAMES)) as env:
        yield env


def test_the_splits_are_the_packages_and_begin_with_every_task(env):
    assert [len(env.tasks(split)) for split in ("train", "dev", "test")] == [686, 343, 346]
    assert {task.partition("/")[0] for task in env.tasks("test")[:5]} == set(NAMES)


@pytest.mark.parametrize("place", range(len(NAMES)))
def test_the_gold_path_wins_and_doing_nothing_loses(env, place):
    task = env.tasks("test")[place]
    gold = played(env, task, demonstrator(1), max_turns=200)
    assert gold.end == "done" and gold.turns[-1].step.success
    assert sum(turn.step.reward for turn in gold.turns) == pytest.approx(1)
    idle = played(env, task, saying(*["<action>wait1</action>"] * 3))
    assert not any(turn.step.success for turn in idle.turns)


def test_a_wrong_focus_ends_the_episode_with_nothing(env):
    replies = ["no tags", *(f"<action>{a}</action>" for a in ("xyzzy", "teleport to outside"))]
    episode = played(
        env, "lifespan-longest-lived/0", saying(*replies, "<action>focus on air</action>")
    )
    steps = [turn.step for turn in episode.turns]
    assert [step.valid for step in steps] == [False, False, True, True]
    assert steps[2].reward > 0 and sum(step.reward for step in steps) == 0
    assert steps[3].done and not steps[3].success


def test_the_packages_limit_on_moves_ends_the_episode_on_the_same_turn(env):
    episode = played(env, "boil/0", saying(*["<action>wait</action>"] * 30))
    assert episode.end == "done" and not episode.turns[-1].step.success
    env.game.reset()
    assert [env.game.step("wait")[2] for _ in episode.turns] == [t.step.done for t in episode.turns]


def test_easy_can_be_combined_and_an_unknown_simplification_is_named(env, monkeypatch):
    monkeypatch.setattr(env, "simplifications", "easy, openContainers")
    for task, electrical in [("find-plant/0", False), ("power-component/0", True)]:
        assert played(env, task, demonstrator(1)).turns[-1].step.success
        used = env.game.get_simplifications_used()
        assert "openContainers" in used and "teleportAction" in used
        assert ("noElectricalAction" not in used) == electrical
    with pytest.raises(UserError, match="Unknown simplification: 'eazy'.*openDoors"):
        Environments("scienceworld", env_args='{"simplifications": "eazy"}')


def test_an_unknown_task_is_named():
    with pytest.raises(UserError, match="boil, melt"):
        ScienceWorld(["fry"])


def test_agent_reflex_refuses_to_rewind_it(tmp_path, capsys, monkeypatch):
    said = refused_early(SCRIPTS["agent_reflex"], ENV, tmp_path, capsys, monkeypatch)
    assert "order that changes" in said


def test_cope_completes_an_update_and_leaves_no_jvm(model_folder, tmp_path):
    before = jvms(psutil.Process())
    flags = [*FLAGS, "--model", model_folder("llama"), "--updates", "1", "--out", str(tmp_path)]
    SCRIPTS["cope"].module.main([*flags, *ANY_BATCH])
    (metrics,) = everything(tmp_path)["metrics"]
    assert metrics["errors"] == 0 and metrics["grad_norm"] > 0
    assert jvms(psutil.Process()) == before


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_jvm_outlives_a_run_that_is_stopped(model_folder, tmp_path, how):
    flags = [*FLAGS, "--model", model_folder("llama"), "--updates", "9999", "--out", tmp_path]
    with subprocess.Popen(
        [sys.executable, ROOT / "cope.py", *flags],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as run:
        while len(started := jvms(psutil.Process(run.pid))) < 2:
            assert run.poll() is None
            time.sleep(0.1)
        run.send_signal(how)
    _, alive = psutil.wait_procs(started, timeout=20)
    assert not [jvm for jvm in alive if jvm.status() != psutil.STATUS_ZOMBIE]


def test_copes_paper_run_has_23_tasks_and_asks_for_a_thought():
    options = json.loads(SCRIPTS["cope"].module.PRESETS["paper scienceworld"]["env_args"])
    with contextlib.closing(ScienceWorld(**options)) as env:
        assert len(env.names) == 23
        system = env.reset("boil/0", seed=0).messages[0]["content"]
        assert "<think>" in system
        assert not env.step(env.parse("<action>teleport to kitchen</action>")).valid
    with pytest.raises(UserError, match="string of ids from 1-1"):
        ScienceWorld(without="boil")
