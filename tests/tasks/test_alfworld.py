"""The ALFWorld adapter. The slow tests need the real package and its games."""

import json
import random
import re
import shutil
import subprocess
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import demonstrator, eventually, played, say, saying

import trca
from common import Environments, UserError
from common.tasks import alfworld
from common.tasks.alfworld import AlfWorld
from common.tasks.alfworld.engine import Engine, new_game, play
from common.tasks.alfworld.notes import Goal, Notes


@pytest.mark.parametrize(
    ("text", "key", "spanned"),
    [
        ("So. <action>\nGo to  desk 1\n</action>", "go to desk 1", "Go to  desk 1"),
        ("<think><action>a</action></think><action>look</action>", "look", "look"),
        ("In <action> tags: <action>look</action>", "look", "look"),
        ("Thought: hm\nAction: look \nmore", "look", "look"),
        ("<action>put cd 1 in/on safe 1</action>", "move cd 1 to safe 1", "put cd 1 in/on safe 1"),
        ("Action: I will look.\nAction: <action>look</action>", "look", "look"),
        pytest.param("<action>" + " " * 99_999 + "a" + " " * 99_999, None, None, id="spaces"),
        ("<action>look", None, None),
        ("<action> </action>", None, None),
    ],
)
def test_the_action_is_the_content_of_a_whole_block(text, key, spanned):
    action = AlfWorld.parse(None, text)
    assert (action and action.key, action and text[slice(*action.span)]) == (key, spanned)


@pytest.mark.parametrize(
    ("sentence", "parts"),
    [
        ("put a mug in desk.", ("mug", 1, None, None, "desk")),
        ("put some apple on shelf.", ("apple", 1, None, None, "shelf")),
        ("put a hot cup in cabinet.", ("cup", 1, "heat", "microwave", "cabinet")),
        ("cool some pan and put it in sink.", ("pan", 1, "cool", "fridge", "sink")),
        ("find two cd and put them in safe.", ("cd", 2, None, None, "safe")),
        ("examine the book with the desklamp.", ("book", 1, None, None, "desklamp")),
        ("Warm an egg, please.", ()),
    ],
)
def test_the_goal_is_read_from_its_sentence(sentence, parts):
    assert Goal.read(f"You see a bed 1.\n\nYour task is to: {sentence}") == Goal(*parts)


def test_notes_follow_the_commands():
    notes = Notes().after("go to fridge 1", "You arrive at loc 8. The fridge 1 is closed.")
    assert notes == Notes(location="fridge 1", closed=True)
    notes = notes.after("open fridge 1", "In it, you see a egg 2, and a cup 1.")
    for command in ("take egg 2 from", "clean egg 2 with", "heat egg 2 with", "cool egg 2 with"):
        notes = notes.after(f"{command} fridge 1", "")
    assert (notes.holding, notes.treated) == ("egg 2", {"egg 2": ["clean", "cool"]})
    notes = notes.after("move egg 2 to desk 1", "")
    assert (notes.holding, notes.placed, notes.searched) == (
        None,
        {"egg 2": "desk 1"},
        ["fridge 1"],
    )
    assert notes.seen == {"egg 2": "desk 1", "cup 1": "fridge 1"}
    assert notes.after("take egg 2 from desk 1", "").placed == {}


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(alfworld, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install alfworld=="):
        Environments("alfworld")


def test_missing_and_damaged_games_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr(alfworld, "find_spec", lambda name: True)
    with pytest.raises(UserError, match="no solvable game.tw-pddl.*alfworld-download"):
        AlfWorld(str(tmp_path))
    game = tmp_path / "json_2.1.1/train/pick_and_place_simple-Mug/trial_1/game.tw-pddl"
    game.parent.mkdir(parents=True)
    game.write_text('{"grammar": ')
    with pytest.raises(UserError, match="cannot read .*trial_1/game.tw-pddl"):
        AlfWorld(str(tmp_path))
    with pytest.raises(UserError, match="valid_seen or valid_unseen"):
        AlfWorld(str(tmp_path), test="train")


def reword(file):
    """From the games' first wording to that of alfworld 0.4.2."""
    game, package = json.loads(file.read_text()), Path(find_spec("alfworld").origin).parent / "data"
    (goal,) = re.findall(r'Your task is to: (.*)\."', game["grammar"])
    game["grammar"] = (package / "alfred.twl2").read_text().replace("UNKNOWN GOAL", goal)
    file.write_text(json.dumps(game | {"pddl_domain": (package / "alfred.pddl").read_text()}))


@pytest.mark.slow
@pytest.mark.parametrize("wording", ["put X in/on Y", "move X to Y"])
def test_every_verified_plan_wins_and_earns_rubric_credit(
    alfworld_data, alfworld_sample, tmp_path, wording
):
    plans = json.loads((alfworld_data / "verified_plans.json").read_text())
    shutil.copytree(alfworld_sample, tmp_path, dirs_exist_ok=True)
    for name in plans if wording == "move X to Y" else []:
        reword(tmp_path / name)
    env, kinds = AlfWorld(str(tmp_path)), Counter()
    assert wording in env.description
    for name, entry in plans.items():
        task = "/".join(name.split("/")[1:-1])
        episode = played(env, task, saying(*(f"<action>{c}</action>" for c in entry["plan"])))
        assert trca.succeeded(episode) and all(turn.step.valid for turn in episode.turns), task
        steps = trca.episode_credit(episode, 1, trca.ALFWORLD, trca.Args())
        assert "delivered" in steps[-1].hits and min(s.foundational for s in steps) >= 0, task
        kinds[episode.start.facts["category"]] += 1
    assert list(kinds.values()) == [3] * 6


@pytest.mark.slow
def test_the_splits_are_the_benchmarks_and_their_first_tasks_are_mixed(alfworld_data):
    env, unseen = AlfWorld(), AlfWorld(str(alfworld_data / "json_2.1.1"), test="valid_unseen")
    assert [len(env.tasks(split)) for split in ("train", "dev", "test")] == [200, 134, 140]
    assert (unseen.tasks("test"), unseen.tasks("dev")) == (env.tasks("dev"), env.tasks("test"))
    assert len({alfworld.task_type(task) for task in env.tasks("test")[:30]}) == 6
    for file in alfworld_data.rglob("game.tw-pddl"):  # a folder's name holds the goal too
        kind, target, _, destination, _ = file.parent.parent.name.lower().split("-")
        goal = Goal.read(re.search(r"Your task is to: [^\"]*", file.read_text())[0].strip("\\"))
        assert (goal.target, goal.destination) == (target, destination)
        assert goal.count == 1 + ("two" in kind)
        assert goal.treatment == next((t for t in ("clean", "heat", "cool") if t in kind), None)


@pytest.mark.slow
def test_the_patched_engine_answers_as_textworld_does(alfworld_data):
    plans = json.loads((alfworld_data / "verified_plans.json").read_text())
    libraries, rng = Engine.start(), random.Random(0)
    for name in sorted(plans)[::4]:
        plain, patched = new_game(), libraries.fork()  # this process is never patched
        state = play(plain, "load", str(alfworld_data / name))
        assert patched.ask("load", str(alfworld_data / name)) == state
        plan = plans[name]["plan"]
        for wanted in [*plan, *[""] * 10]:  # and then at random
            allowed = {alfworld.canonical(c): c for c in state["admissible_commands"]}
            command = (
                allowed[alfworld.canonical(wanted)] if wanted else rng.choice([*allowed.values()])
            )
            state = play(plain, "step", command)
            assert patched.ask("step", command) == state


def engines():
    listing = subprocess.run(["ps", "-eww", "-o", "pid,args"], capture_output=True, text=True)
    return {row.split()[0] for row in listing.stdout.splitlines() if "alfworld/engine.py" in row}


@pytest.mark.slow
def test_a_game_loads_once_for_its_episodes_which_stay_apart_and_leave_no_process(
    alfworld_data, monkeypatch
):
    before, asked, ask = engines(), [], Engine.ask
    monkeypatch.setattr(Engine, "ask", lambda e, verb, x: asked.append(verb) or ask(e, verb, x))
    with Environments("alfworld", data=str(alfworld_data / "json_2.1.1")) as envs:
        task = envs.tasks("train")[0]
        for _ in range(2):
            episodes = envs.start([task] * 4, [0] * 4)
            places = re.findall(r"a (\w+ \d+)", episodes[0].start.messages[1]["content"])[-3:]
            for commands in ([f"go to {place}" for place in places] + ["fly"], ["look"] * 4):
                say(envs, episodes, [f"Action: {c}" for c in commands])
            views = [episode.turns[-1].step.messages[0]["content"] for episode in episodes]
            assert all(p in view for p, view in zip([*places, "middle of"], views, strict=True))
        assert asked.count("load") == 1 and len(engines() - before) >= 6
    assert eventually(lambda: not engines() - before)


@pytest.mark.slow
def test_a_game_that_textworld_refuses_ends_only_its_own_episodes(alfworld_data, tmp_path):
    tasks = AlfWorld().tasks("train")[:2]
    for task in tasks:
        shutil.copytree(alfworld_data / "json_2.1.1" / task, tmp_path / task)
    file = tmp_path / tasks[0] / "game.tw-pddl"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pddl_problem": "(define"}))
    with Environments("alfworld", data=str(tmp_path)) as envs:
        broken, again, sound = envs.start([tasks[0], *tasks], [0] * 3)
    assert [broken.end, again.end, sound.end] == ["outage", "outage", None]
    assert "TextWorld failed" in broken.extra["error"]


@pytest.mark.slow
def test_the_demonstrator_is_as_good_as_its_skill(alfworld_data):
    env = AlfWorld()
    for task in env.tasks("dev")[:3]:
        assert trca.succeeded(played(env, task, demonstrator(1)))
        assert not trca.succeeded(played(env, task, demonstrator(0), max_turns=10))


def test_valid_train_is_a_test_split_only_where_it_is_not_trained_on(monkeypatch, tmp_path):
    def add_game(folder):
        (game := tmp_path / folder / "pick_and_place_simple-x/trial").mkdir(parents=True)
        (game / "game.tw-pddl").write_text(json.dumps({"solvable": True, "grammar": ""}))

    monkeypatch.setattr(alfworld, "find_spec", lambda name: True)
    monkeypatch.setattr(Engine, "start", lambda: None)
    for folder in ("valid_train", "valid_seen", "valid_unseen"):
        add_game(folder)
    with pytest.raises(UserError, match="no train folder, so those games are trained on"):
        AlfWorld(str(tmp_path), test="valid_train")
    add_game("train")
    env = AlfWorld(str(tmp_path), test="valid_train", thought=True)
    folders = [env.tasks(split)[0].split("/")[0] for split in ("train", "dev", "test")]
    assert folders == ["train", "valid_unseen", "valid_train"] and "<think>" in env.system


@pytest.mark.slow
def test_short_pages_name_the_same_things_and_give_the_same_facts(alfworld_data):
    task = AlfWorld().tasks("dev")[0]
    full, short = (played(AlfWorld(pages=p), task, demonstrator(1)) for p in ("full", "short"))
    assert trca.succeeded(short) and short.turns[0].text.startswith("Action: go to ")
    for a, b in zip(full.turns, short.turns, strict=True):
        seen, brief = (turn.step.messages[0]["content"] for turn in (a, b))
        seen = re.sub(r"loc \d+", "", seen.partition("\nCommands:")[0])
        assert re.findall(r"[a-z]+ \d+", seen) == re.findall(r"[a-z]+ \d+", brief)
        assert (a.action.key, a.step.facts) == (b.action.key, b.step.facts)
        assert not re.search(r"arrive|Commands|\ba [a-z]+ \d", brief)


@pytest.mark.slow
def test_the_demonstration_key_follows_the_pages_and_the_games(alfworld_sample, tmp_path):
    shutil.copytree(alfworld_sample, tmp_path, dirs_exist_ok=True)
    env = AlfWorld(str(tmp_path))
    before = env.demonstration_key
    assert AlfWorld(str(alfworld_sample)).demonstration_key == before
    assert AlfWorld(str(tmp_path), pages="short").demonstration_key != before
    reword(env.games.root / env.tasks("train")[0] / "game.tw-pddl")
    assert env.demonstration_key != before
