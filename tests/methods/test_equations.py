"""The equations in someone else's trainer: pasted alone, on plain data and on padded tensors."""

import ast
import os
import random
import re
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import ROOT, agent_of, nudge, plain_model, scripted, write_example

import cope
import deloop
import trca
from common import Call, Rewards
from common.model import Policy

WEIGHTS = {"a": 0.5, "b": 0.5, "z": -1.0}
RUBRIC = trca.Rubric(
    evidence={x: lambda t, x=x: x in t.action for x in "ab"},
    execution={},
    invalidity={"z": lambda t: "z" in t.action},
    context=["observation"],
)


def test_pasted_alone_they_give_the_pages_worked_example(script, tmp_path):
    file = Path(script.module.__file__)
    source = file.read_text("utf-8")
    allowed = {*sys.stdlib_module_names, "torch", "numpy"}
    lines = [
        ast.unparse(node)
        for node in ast.parse(source).body
        if isinstance(node, ast.Import | ast.ImportFrom)
        if (getattr(node, "module", None) or node.names[0].name).partition(".")[0] in allowed
    ]
    (section,) = re.findall(r"^# ---- The equations.*?(?=^# ---- )", source, re.M | re.DOTALL)
    (tmp_path / file.name).write_text("\n".join([*lines, section]), "utf-8")
    for name in ("common", "cleanagent"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('it is not installed')")
    page = ROOT / "docs" / f"{file.stem}.md"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, "-m", "doctest", "-v", page]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and re.search(r"^[1-9]\d* passed", done.stdout, re.M), done.stdout
    # The example need not reach every function, so look for names from outside the section too.
    unknown = runpy.run_path(str(tmp_path / file.name)).keys() ^ vars(script.module).keys()
    nodes = list(ast.walk(ast.parse(section)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    local |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    assert ({name.id for name in names} - local) & unknown == set()


def group_of(chat, plays, rewards):
    """Finished episodes that have only rewards, as another trainer would build them."""
    texts = [[f"! {action}" for action in actions] for actions in plays]
    return [scripted(chat, own, None, reward=r) for own, r in zip(texts, rewards, strict=True)]


def plain_data(plays):
    hits = [[[x for x in action if x in WEIGHTS] for action in actions] for actions in plays]
    return hits, [[f"page {t}" for t in range(len(actions))] for actions in plays]


@pytest.mark.parametrize("scale", [[0, 1], [0.1, 0.4, 0.9], [-1, 1], [0, 10], [2, 3, 4]])
@pytest.mark.parametrize("method", ["trca", "gigpo", "grpo"])
def test_trca_on_plain_data_and_on_episodes_gives_a_runs_advantages(chat, scale, method):
    rng, args = random.Random(0), trca.Args(advantage=method)
    for _ in range(5):
        plays = [rng.choices(["a", "ab", "z", "bz", "q"], k=rng.randint(1, 4)) for _ in range(5)]
        rewards = [scale[0], scale[-1], *rng.choices(scale, k=3)]
        unread, read = group_of(chat, plays, rewards), group_of(chat, plays, rewards)
        Rewards().read(read)
        in_a_run = trca.assign_credit(read, RUBRIC, args)
        assert in_a_run[1][0].episode_advantage > 0 > in_a_run[0][0].episode_advantage
        assert trca.assign_credit(unread, RUBRIC, args) == in_a_run
        plain = trca.turn_advantages(*plain_data(plays), torch.tensor(rewards), WEIGHTS, args)
        for turns, credits in zip(plain, in_a_run, strict=True):
            assert turns == pytest.approx([step.advantage for step in credits], abs=1e-5)


def test_copes_advantages_follow_graded_rewards_that_no_run_has_read(chat):
    group = group_of(chat, [["a"]] * 3, [0.9, 0.5, 0.1])
    targets = cope.build_targets(group, 1, chat, cope.Args(aux="none"))
    assert [t.advantage for t in targets] == pytest.approx([1.5**0.5, 0, -(1.5**0.5)])


def test_tensors_as_keys_are_refused_since_no_two_would_be_equal():
    same = torch.zeros(2, 1)
    with pytest.raises(TypeError, match="give contexts as texts or numbers"):
        trca.turn_advantages([[["a"]], [["z"]]], same, [0, 0], WEIGHTS, trca.Args())
    with pytest.raises(TypeError, match="give calls and results as texts"):
        deloop.loop_pairs(list(same), ["x", "x"])


@pytest.mark.parametrize("given", ["", "reply", "turn", "reply turn"])
@pytest.mark.parametrize(("keys", "pairs"), [("ABAAC", [(2, 4), (3, 4)]), ("AACD", [(1, 2)])])
def test_deloop_mines_calls_that_lack_a_turn_or_a_reply(given, keys, pairs):
    calls = [Call(key=key, observation="same", place=i) for i, key in enumerate(keys)]
    for name in given.split():
        calls = [replace(c, **{name: c.key if name == "reply" else c.place}) for c in calls]
    assert [(loop.place, end.place) for loop, end in deloop.mine(calls)] == pairs
    assert deloop.loop_pairs(keys, ["same"] * len(keys)) == pairs


def test_a_call_in_the_loops_own_reply_is_no_recovery():
    assert deloop.loop_pairs("AABC", "xxyz", turns=[0, 1, 1, 2]) == [(1, 3)]


def test_the_docs_recipe_for_trca(tmp_path):
    recipe = runpy.run_path(str(write_example("copying.md", tmp_path, 2)))
    # Rows 0, 2 and 3 are the example of docs/trca.md. Row 1 is alone with its task.
    hits = [[["e"], ["x"]], [["e"]], [["e"], ["i"]], [["i"], ["e"]]]
    contexts = [["one", "two"], ["one"], ["one", "two"], ["one", "two"]]
    turn_ids = torch.tensor([[0, 0, -1, 1], [0, -1, -1, -1], [0, -1, 1, 1], [-1, 0, 1, -1]])
    rewards, weights = torch.tensor([10.0, 10, 0, 0]), {"e": 0.2, "x": 0.2, "i": -0.2}
    found = recipe["token_advantages"](turn_ids, list("abaa"), hits, contexts, rewards, weights)
    expected = [[2.83, 2.83, 0, 2.41], [0] * 4, [-1.4, 0, -1.71, -1.71], [0, -1.42, -0.71, 0]]
    torch.testing.assert_close(found, torch.tensor(expected), atol=0.006, rtol=0)


def test_the_docs_recipe_for_deloop_has_the_scripts_loss(model_folder, tmp_path):
    dpo_loss = runpy.run_path(str(write_example("copying.md", tmp_path, 3)))["dpo_loss"]
    folder = model_folder("llama")
    policy, model, start = Policy(folder), plain_model(folder), plain_model(folder)
    reference = policy.reference()
    nudge(policy.model.parameters(), 0.2)
    nudge(model.parameters(), 0.2)
    ids = torch.tensor([[0, 5, 6, 7, 8, 6, 7, 8, 9, 0], [5, 6, 8, 6, 8, 6, 8, 10, 11, 12]])
    turns = torch.tensor([[-1, -1, 0, 0, -1, 1, 1, -1, 2, -1], [-1, 0, -1, 1, -1, 2, -1, 3, 3, 3]])
    calls, results = ["AAB", "AAAC"], ["xxy", "xxxz"]
    written_out = [
        ([5, 6, 7, 8], [9], [6, 7]),
        ([5, 6, 8], [10, 11, 12], [6]),
        ([5, 6, 8, 6, 8], [10, 11, 12], [6]),
    ]
    pairs = [[deloop.Target(prompt_ids=x, ids=y) for y in ys] for x, *ys in written_out]
    expected = deloop.accumulate(pairs, agent_of(policy, reference), deloop.Args())["loss"]
    loss = dpo_loss(model, start, ids, ids > 0, turns, calls, results)
    assert loss.requires_grad and loss.item() == pytest.approx(expected, rel=1e-5)
    assert abs(expected - 0.693147) > 1e-3
    assert dpo_loss(model, start, ids, ids > 0, turns, ["ABC", "ABCD"], results) is None
