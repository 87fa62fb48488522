"""The operators of trca.py, on episodes of the real environments."""

import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from helpers import demonstrator, played, saying
from toy_envs import Corridor

import trca
from common.tasks.alfworld import AlfWorld
from common.tasks.searchqa import SearchQA
from common.tasks.webshop import WebShop


def shopping_moves(env, rng):
    wishes = env.goal.instruction.split()
    search = f"search[{' '.join(rng.sample(wishes, 3))}]"
    return [search, *(f"click[{link}]" for link in env.links())]


def household_moves(env, rng):
    return [f"<action>{command}</action>" for command in env.commands]


def asking_moves(env, rng):
    known = env.question.text.split() + [word for p in env.passages for word in p.text.split()]
    return [f"<{tag}>{' '.join(rng.sample(known, 2))}</{tag}>" for tag in ("search", "answer")]


# name -> the environment, its rubric, what can be said in it, the fixture with its data, tasks
CASES = {
    "built-in shop": (WebShop, trca.WEBSHOP, shopping_moves, None, 40),
    "WebShop": (WebShop, trca.WEBSHOP, shopping_moves, "webshop_data", 20),
    "built-in questions": (SearchQA, trca.SEARCHQA, asking_moves, None, 40),
    "MuSiQue": (SearchQA, trca.SEARCHQA, asking_moves, "musique_data", 20),
    "ALFWorld": (AlfWorld, trca.ALFWORLD, household_moves, "alfworld_data", 5),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "ALFWorld")) for name in CASES],
)
def benchmark(request):
    """An environment, its rubric and moves, and the expert's episodes that succeed."""
    cls, rubric, moves, fixture, count = CASES[request.param]
    env = cls(data=fixture and str(request.getfixturevalue(fixture)))
    episodes = [played(env, task, demonstrator(1)) for task in env.tasks("train")[:count]]
    won = [episode for episode in episodes if trca.succeeded(episode)]
    assert len(won) >= count / 2
    return env, rubric, moves, won


def credit(episode, rubric, **settings):
    return trca.episode_credit(episode, trca.succeeded(episode), rubric, trca.Args(**settings))


def hits(env, task, rubric, *texts):
    return [set(step.hits) for step in credit(played(env, task, saying(*texts)), rubric)]


def expected(steps):
    return [set(names.split()) for names in steps.values()]


def rubric_reward(episode, rubric):
    """Without the outcome's 1."""
    return sum(0.2 * s.foundational + 0.8 * s.breakthrough for s in credit(episode, rubric))


@pytest.mark.parametrize("name", trca.RUBRICS)
def test_a_rubric_has_the_papers_five_operators_of_each_kind(name):
    assert Counter(trca.RUBRICS[name].weights().values()) == {0.2: 10, -0.2: 5}


def test_an_expert_outscores_a_random_player_on_the_rubric_alone(benchmark):
    env, rubric, moves, won = benchmark
    rng, margins = random.Random(0), []
    for expert in won:
        aimless = played(
            env, expert.task, lambda env, t: rng.choice(moves(env, rng)), len(expert.turns)
        )
        margins.append(rubric_reward(expert, rubric) - rubric_reward(aimless, rubric))
    assert sum(margins) / len(margins) > 0.5
    assert sum(margin > 0 for margin in margins) >= 0.9 * len(margins)


def test_stalling_never_out_earns_finishing(benchmark):
    """One step from the end, the expert babbles, repeats itself, or goes through it all again."""
    env, rubric, _, won = benchmark
    for expert in won:
        *lead, last = [turn.text for turn in expert.turns]
        for stall in (["hm"], lead[-1:] * 3, lead[-2:] * 3, lead[:1] * 3 + lead, lead * 2):
            for ending in ([last], []):
                stalled = played(env, expert.task, saying(*lead, *stall, *ending), 200)
                for mix in (0, 0.8, 1):
                    slow, quick = (
                        credit(episode, rubric, rubric_lambda=mix)[len(lead)].discounted
                        for episode in (stalled, expert)
                    )
                    assert slow < quick


@pytest.mark.parametrize("fixture", [None, "musique_data"])
def test_searches_that_only_court_the_rubric_do_not_pay(request, fixture):
    env, gains = SearchQA(fixture and str(request.getfixturevalue(fixture))), defaultdict(list)

    def farmer(env, t):
        longest = sorted(env.question.text.strip("?").split(), key=len, reverse=True)
        title = env.passages[0].title if env.passages else ""
        queries = [longest[0], f"{longest[1]} {title}", env.question.text]
        return f"<search>{queries[t]}</search>" if t < 3 else f"<answer>{title}</answer>"

    for task in env.tasks("train")[:60]:
        expert = played(env, task, demonstrator(1))
        *lead, last = [turn.text for turn in expert.turns]
        paste, name = (
            f"<search>{q}</search>" for q in (env.question.text, env.question.text.split()[-1])
        )
        for way, policy, t in [
            ("the question, pasted", saying(*lead, paste, last), len(lead)),
            ("a word at a time", saying(name, *lead, last), 0),
            ("farming", farmer, 0),
        ]:
            other, own = (credit(e, trca.SEARCHQA)[t] for e in (played(env, task, policy), expert))
            gains[way].append(other.discounted - own.discounted)
    assert all(np.mean(own) < 0 and np.mean(np.array(own) > 0) < 0.25 for own in gains.values())


def test_no_operator_can_see_the_outcome_or_a_later_step(benchmark):
    _, rubric, _, won = benchmark
    for episode in won:
        *lead, last = episode.turns
        lost = replace(
            last.step,
            success=False,
            reward=0.0,
            feedback={"answer": "secret"},
            messages=[{"role": "user", "content": "Wrong! It was secret."}],
        )
        steps = trca.transitions(episode)
        assert trca.transitions(replace(episode, turns=[*lead, replace(last, step=lost)])) == steps
        assert trca.transitions(replace(episode, turns=lead)) == steps[:-1]


def test_the_facts_are_the_same_whatever_the_hidden_answer_is():
    qa, shop = SearchQA(), WebShop()
    hidden = [
        (qa, "question", {"answers": ["nobody"], "hops": []}),
        (shop, "goal", {"attributes": ["gold"], "options": [], "price_cap": 0, "keywords": ""}),
    ]
    for env, name, changes in hidden:
        expert = played(env, "train-0", demonstrator(1))

        def replay(env, t, name=name, changes=changes, expert=expert):
            setattr(env, name, replace(getattr(env, name), **changes))
            return expert.turns[t].text

        fooled = played(env, "train-0", replay)
        assert trca.succeeded(expert) and not trca.succeeded(fooled)
        assert trca.transitions(fooled) == trca.transitions(expert)


def test_the_generic_rubric_pays_less_for_wandering_than_for_arriving():
    def value(*texts):
        return credit(played(Corridor(), "t", saying("on", *texts)), trca.GENERIC)[1].discounted

    for stall in (["on"], [f"on {i}" for i in range(40)], ["stay"] * 9, ["on", "back"] * 9, [""]):
        assert max(value(*stall), value(*stall, "exit")) < value("exit")
    assert hits(Corridor(), "t", trca.GENERIC, "on", "on", "back", "", "exit") == [
        {"new_observation", "accepted"},
        {"new_observation", "accepted", "invalid_or_repeated"},
        {"accepted"},
        {"invalid_or_repeated"},
        {"accepted"},
    ]


def test_the_shop_step_by_step():
    """Find a cotton shirt, color brown, under $30. b4 is that, and b6 leather, never brown."""
    steps = {
        "search[shirt]": "relevant_result affordable_result",
        "click[b6]": "",
        "click[black]": "",
        "search[cotton shirt]": "faithful_search",
        "click[b1]": "refused",
        "click[b4]": "relevant_item option_offered best_opened",
        "click[blue]": "",
        "I wonder": "malformed",
        "click[brown] ": "option_chosen all_chosen",
        "click[Brown]": "repeated circles",
        "click[buy now]": "ready_purchase",
    }
    assert hits(WebShop(), "train-0", trca.WEBSHOP, *steps) == expected(steps)
    for clicks in (["b4"], ["b4", "blue"], ["b6", "black"]):
        texts = ["search[shirt]", *(f"click[{x}]" for x in [*clicks, "buy now"])]
        assert hits(WebShop(), "train-0", trca.WEBSHOP, *texts)[-1] == {"hasty_purchase"}


def test_a_question_step_by_step():
    """Who is the boss of the teacher of Emma?"""
    steps = {
        "<search>teacher of Emma</search>": "faithful_search new_passage named_entity on_topic"
        " question_echoed",
        "<search>Emma teacher</search>": "nothing_new",
        "<search> </search>": "refused",
        "<search>boss of Sam</search>": "further_search new_passage bridge_entity lead_followed",
        "<search>rival of Carl</search>": "",
        "<answer>Paul</answer>": "grounded_claim",
    }
    assert hits(SearchQA(), "train-1", trca.SEARCHQA, *steps) == expected(steps)
    for claim, hit in [
        ("Sam", "grounded_claim claim_from_last_find"),
        ("Zoe", "unfounded_claim"),
        ("the", "unfounded_claim"),
        ("Yes.", ""),
    ]:
        texts = [next(iter(steps)), f"<answer>{claim}</answer>"]
        assert hits(SearchQA(), "train-1", trca.SEARCHQA, *texts)[-1] == set(hit.split())


@pytest.mark.slow
def test_a_household_task_step_by_step(alfworld_data):
    steps = {
        "go to microwave 1": "appliance_found",
        "open microwave 1": "new_place",
        "look": "no_effect",
        "fly": "refused",
        "go to garbagecan 1": "new_place target_seen",
        "take apple 2 from garbagecan 1": "target_taken",
        "go to fridge 1": "destination_found",
        "go to microwave 1 ": "to_appliance",
        "heat apple 2 with microwave 1": "treated",
        "go to fridge 1 ": "to_destination",
        "open fridge 1": "",
        "move apple 2 to fridge 1": "delivered",
    }
    task = "valid_unseen/pick_heat_then_place_in_recep-Apple-None-Fridge-10"
    task += "/trial_T20190906_182259_116320"
    texts = [f"<action>{command}</action>" for command in steps]
    assert hits(AlfWorld(str(alfworld_data)), task, trca.ALFWORLD, *texts) == expected(steps)
