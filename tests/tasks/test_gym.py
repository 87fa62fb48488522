import json
import random
import re
from importlib.util import find_spec

import pytest
from helpers import TOY_ENVS, everything, played, say, saying
from scripts import SCRIPTS

from common import Environments, UserError
from common.tasks.gym import Gym

needs_gem = pytest.mark.skipif(not find_spec("gem"), reason="needs the gem extra")
GUESS = {"make": "gem:make", "id": "game:GuessTheNumber-v0-easy"}


def pages(options, tasks, texts):
    """What each episode is shown, when they take turns."""
    with Environments("gym", env_args=json.dumps(options)) as envs:
        episodes = envs.start(tasks, range(len(tasks)))
        for text in texts:
            say(envs, episodes, [text] * len(tasks))
    assert not [episode.extra for episode in episodes if episode.extra]
    return [episode.messages() for episode in episodes]


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({"make": f"{TOY_ENVS}:Dice"}, ["roll"] * 3),
        pytest.param(
            {"make": "gem:make", "id": "game:Game2048-v0-hard"},
            [r"\boxed{up}", r"\boxed{left}", r"\boxed{down}"],
            marks=needs_gem,
        ),
    ],
    ids=["dice", "gem"],
)
def test_episodes_that_use_the_global_generator_do_not_disturb_each_other_or_us(options, texts):
    Gym(**options)  # importing a package may draw numbers
    ours = random.getstate()
    first, other, second = pages(options, ["1", "2", "1"], texts)
    assert first == second == pages(options, ["1"], texts)[0] != other
    assert random.getstate() == ours


@pytest.mark.parametrize(
    ("action", "reply", "sent"),
    [
        ({}, "<think>roll</think> stop now\n", "stop now"),
        ({"action": r"<a>(.*)</a>"}, "I will <a>stop</a>", "stop"),
        ({"action": r"st\w+"}, "I will stop", "stop"),
        ({"action": r"st\w+"}, "no", ""),
    ],
)
def test_the_action_is_cut_out_of_the_reply(action, reply, sent):
    (turn,) = played(Gym(f"{TOY_ENVS}:Dice", **action), "0", saying(reply)).turns
    assert turn.step.messages[0]["content"] == f"You said {sent}.\nGo on."
    assert (reply[slice(*turn.action.span)] if turn.action else "") == sent
    assert turn.step.valid == bool(sent)


@pytest.mark.parametrize(("win", "text", "won"), [(1, "stop", 0), (0.5, "stop", 1), (0, "cut", 0)])
def test_a_success_is_an_ending_with_enough_reward(win, text, won):
    (turn,) = played(Gym(f"{TOY_ENVS}:Dice", win=win), "0", saying(text)).turns
    assert (turn.step.done, turn.step.success) == (True, won)


class Scripted:
    """Gives the `info` and the spaces that a test asks for."""

    def __init__(self, first=None, later=None, **spaces):
        self.first, self.later = first or {}, later or {}
        vars(self).update(spaces)

    def reset(self, seed=None):
        return "Go.", self.first

    def step(self, action):
        return "So.", 0, False, False, self.later


@pytest.mark.parametrize(
    ("options", "valid"),
    [
        ({}, [True, True]),
        ({"later": {"is_action_valid": False}}, [False, False]),
        ({"later": {"invalid_move": True}}, [False, False]),
        ({"later": {"invalid_move": False}, "action_space": []}, [True, True]),
        ({"first": {"admissible_commands": ["Up"]}}, [True, False]),
        ({"action_space": ["up"], "observation_space": ["Go."]}, [True, False]),
        ({"action_space": [], "observation_space": []}, [True, True]),  # placeholders
    ],
)
def test_an_action_is_valid_if_the_environment_accepts_it(options, valid):
    env = Gym(f"{__file__}:Scripted", **options)
    assert [played(env, "0", saying(text)).turns[0].step.valid for text in ("up", "hm")] == valid


@pytest.mark.skipif(not find_spec("gymnasium"), reason="needs the gym extra")
def test_gymnasiums_text_space_says_what_is_valid():
    text = pytest.importorskip("gymnasium.spaces").Text
    spaces = {"action_space": text(2, charset="01"), "observation_space": text(9, charset="Go.")}
    episode = played(Gym(f"{__file__}:Scripted", **spaces), "0", saying("10", "2", "101"))
    assert [turn.step.valid for turn in episode.turns] == [True, False, False]


@needs_gem
@pytest.mark.parametrize(
    ("game", "good", "refused"),
    [
        ("GuessTheNumber-v0-hard", "1", "999"), ("Mastermind-v0-easy", "1 2", "1 2 3 4 5"),
        ("TowerofHanoi-v0-easy", "A C", "B C"), ("Minesweeper-v0-easy", "flag 0 0", "reveal 99 99"),
    ],
)  # fmt: skip
def test_a_move_that_a_gem_game_refuses_or_cannot_read_is_invalid(game, good, refused):
    env = Gym("gem:make", f"game:{game}")
    replies = [rf"So \boxed{{{good}}}", rf"\boxed{{{refused}}}", r"\boxed{?}", "I wonder."]
    steps = [played(env, "0", saying(reply)).turns[0].step for reply in replies]
    assert [step.valid for step in steps] == [True, False, False, False]
    assert [step.reward for step in steps[1:]] == [0, -0.1, -0.1]


@needs_gem
def test_gems_questions_need_an_answer_and_its_eval_sets_are_not_trained_on(monkeypatch):
    monkeypatch.setattr("gem.make", lambda id: Scripted())  # The real ones download a data set.
    env = Gym("gem:make", "math:GSM8K")
    episode = played(env, "0", saying(r"\boxed{\frac{1}{2}}", "<answer>2</answer>", "It is 2."))
    assert [turn.step.valid for turn in episode.turns] == [True, True, False]
    assert env.tasks("train")
    held = Gym("gem:make", "eval:MATH500")
    assert held.tasks("test") and held.tasks("train") == held.tasks("dev") == []


def test_a_missing_package_is_named():
    with pytest.raises(UserError, match="pip install gymnasium"):
        Gym("no_such_package:make")


@pytest.mark.skipif(not find_spec("gymnasium"), reason="needs the gym extra")
def test_an_environment_of_gymnasiums_that_is_not_text_is_refused():
    with pytest.raises(TypeError, match="must be text"):
        Gym(id="CartPole-v1").reset("0", seed=0)


@needs_gem
def test_halving_wins_gems_game_and_saying_nothing_loses():
    env = Gym(**GUESS)
    for task in env.tasks("test")[:20]:
        low, high, step = 1, 10, env.reset(task, seed=0)
        while not step.done:
            guess = (low + high) // 2
            step = env.step(env.parse(rf"I think \boxed{{{guess}}}."))
            higher = re.search("is higher", step.messages[0]["content"])
            low, high = (guess + 1, high) if higher else (low, guess - 1)
        assert step.success and step.reward == 1
        assert played(env, task, saying("")).turns[0].step.success is False


@needs_gem
def test_a_win_counts_although_its_reward_came_in_pieces():
    env = Gym("gem:make", "game:Mastermind-v0-easy")
    env.reset("0", seed=0)
    code = env.env.game_code
    guesses = [[code[0], max({*range(1, 7)} - {*code})], code]
    episode = played(env, "0", saying(*(rf"\boxed{{{' '.join(map(str, g))}}}" for g in guesses)))
    assert [turn.step.success for turn in episode.turns] == [False, True]
    assert episode.turns[1].step.reward < 1


@needs_gem
def test_cope_runs_on_gem(model_folder, tmp_path):
    flags = [*SCRIPTS["cope"].flags, "--env", "gym", "--env-args", json.dumps(GUESS)]
    SCRIPTS["cope"].module.main([*flags, "--model", model_folder("llama"), "--out", str(tmp_path)])
    assert [row["errors"] for row in everything(tmp_path)["metrics"]] == [0, 0]
