"""The operators of trca.py, on episodes of the real environments."""

import json
import random
from collections import Counter, defaultdict
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, demonstrator, played, saying
from toy_envs import Corridor
from webshop_files import write_files

import deloop
import trca
from cleanagent.commands.rubric import TIE, RubricArgs, measure
from common.logs import Log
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
    "Natural Questions": (SearchQA, trca.SEARCHQA, asking_moves, "nq_data", 20),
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


def test_no_detour_earns_more_than_the_direct_way(benchmark):
    """At any turn the expert makes up to three random moves, and then finishes. Y is left out.

    With real data, a detour can find better evidence than the expert did, so a few may gain.
    """
    env, rubric, moves, won = benchmark
    rng, gains = random.Random(0), []
    for direct in won * 3:
        at, length = rng.randrange(len(direct.turns)), rng.randint(1, 3)

        def wanders(env, t, direct=direct, at=at, length=length):
            if t < at:
                return direct.turns[t].text
            return rng.choice(moves(env, rng)) if t < at + length else env.demonstrate(rng, 1)

        if len((detour := played(env, direct.task, wanders)).turns) > len(direct.turns):
            long, short = (trca.episode_credit(e, 0, rubric, trca.Args()) for e in (detour, direct))
            gains.append(long[at].discounted > short[at].discounted)
    assert len(gains) >= len(won) / 2
    allowed = 0.15 if "musique" in env.description else 0.03  # its expert knows the bridges
    assert np.mean(gains) <= (0 if "built-in" in env.description else allowed)


@pytest.mark.parametrize("fixture", [None, "webshop_data"])
def test_a_shopper_who_never_picks_an_option_gains_nothing_by_searching_twice(request, fixture):
    """A weak policy once learned this: a vague search, and then a better one."""
    env = WebShop(fixture and str(request.getfixturevalue(fixture)))
    for task in env.tasks("train")[:20]:
        search, click, *_ = (turn.text for turn in played(env, task, demonstrator(1)).turns)
        vague, rest = f"search[{env.goal.kind}]", [search, click, "click[buy now]"]
        once, twice, more = (
            credit(played(env, task, saying(*start, *rest)), trca.WEBSHOP)[0].discounted
            for start in ([], [vague], [f"search[{env.goal.kind.split()[0]}]", vague])
        )
        assert once > max(twice, more)


@pytest.mark.parametrize(
    ("env", "fixture", "tasks"),
    [
        ("webshop", None, 30),
        ("searchqa", None, 20),
        pytest.param("searchqa", "nq_data", 150, marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param("searchqa", "musique_data", 40, marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param("webshop", "webshop_data", 60, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_the_rubrics_prefer_the_expert_in_each_kind_of_state(request, env, fixture, tasks):
    data = fixture and str(request.getfixturevalue(fixture))
    for comparisons in measure(RubricArgs(env=env, data=data, tasks=tasks)):
        wins = defaultdict(list)
        for comparison in comparisons:
            wins[comparison.kind].append(comparison.margin > TIE)
        assert len(wins) >= 2 and all(np.mean(own) >= 0.8 for own in wins.values())


@pytest.mark.parametrize(
    ("goals", "clicks", "last"),
    [
        ("synthetic", ["228black", "s"], "ready_purchase"),
        ("synthetic", ["228black", "l"], "hasty_purchase"),
        ("synthetic", ["s"], "hasty_purchase"),
        ("human", ["l"], "ready_purchase"),
        ("human", [], "hasty_purchase"),
    ],
)
def test_the_wishes_of_the_benchmarks_two_kinds_of_request(tmp_path, goals, clicks, last):
    env = WebShop(write_files(tmp_path), goals=goals)
    wording = {
        "synthetic": "Find me shirts with color: 228black, and size: s, and price lower than 20.00",
        "human": "i want a linen shirt in size l",
    }
    shop, goal = env.source.open("0")
    env.source = SimpleNamespace(open=lambda _: (shop, replace(goal, instruction=wording[goals])))
    texts = ["search[linen]", *(f"click[{label}]" for label in ["1", *clicks, "buy now"])]
    assert hits(env, "0", trca.WEBSHOP, *texts)[-1] == {last}


@pytest.mark.parametrize("fixture", [None, "musique_data", "nq_data"])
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
        "search[shirt]": "targeted_results relevant_result",
        "click[b6]": "",
        "click[black]": "",
        "search[cotton shirt]": "misfit_avoided",
        "click[b1]": "refused",
        "click[b4]": "relevant_item option_offered suitable_item",
        "click[blue]": "",
        "I wonder": "malformed",
        "click[brown] ": "option_chosen all_chosen",
        "click[Brown]": "repeated circles",
        "click[buy now]": "ready_purchase",
    }
    assert hits(WebShop(), "train-0", trca.WEBSHOP, *steps) == expected(steps)
    assert hits(WebShop(), "train-0", trca.WEBSHOP, "search[cotton shirt]", "click[b4]") == [
        {"targeted_results", "relevant_result", "full_search"},
        {"relevant_item", "option_offered", "suitable_item", "misfit_avoided"},
    ]
    for clicks in (["b4"], ["b4", "blue"], ["b6", "black"]):
        texts = ["search[shirt]", *(f"click[{x}]" for x in [*clicks, "buy now"])]
        assert hits(WebShop(), "train-0", trca.WEBSHOP, *texts)[-1] == {"hasty_purchase"}


def test_a_question_step_by_step():
    """Who is the boss of the teacher of Emma?"""
    steps = {
        "<search>teacher of Emma</search>": "new_passage named_entity on_topic aimed_search"
        " aimed_at_once",
        "<search>Emma teacher</search>": "idle_search",
        "<search> </search>": "refused",
        "<search>boss of Sam</search>": "bridge_entity next_hop",
        "<search>rival of Carl</search>": "",
        "<answer>Paul</answer>": "grounded_claim claim_of_asked_kind",
    }
    assert hits(SearchQA(), "train-1", trca.SEARCHQA, *steps) == expected(steps)
    for claim, hit in [
        ("Sam", ""),  # it skips a hop
        ("Zoe", "unfounded_claim"),
        ("the", "unfounded_claim"),
        ("Yes.", ""),
    ]:
        texts = [next(iter(steps)), f"<answer>{claim}</answer>"]
        assert hits(SearchQA(), "train-1", trca.SEARCHQA, *texts)[-1] == set(hit.split())


@pytest.mark.parametrize(
    ("claim", "hit"),
    [
        ("1291", "grounded_claim claim_from_last_find claim_of_asked_kind"),
        ("three cantons", "grounded_claim claim_from_last_find claim_of_asked_kind"),
        ("alliance", "grounded_claim claim_from_last_find"),
        ("Old Confederacy", ""),
        ("founded", ""),
        ("1848", "unfounded_claim"),
    ],
)
def test_a_question_of_one_hop(tmp_path, claim, hit):
    passage = {"title": "Old Confederacy", "text": "An alliance of three cantons, founded in 1291."}
    row = {"question": "when was switzerland founded", "answers": ["1291"], "ctxs": [passage]}
    (tmp_path / "test.json").write_text(json.dumps([row]))
    env = SearchQA(str(tmp_path / "test.json"), top_k=1)
    (task,) = env.tasks("test")
    texts = [f"<search>{row['question']}</search>", "<search>alliance founded</search>"]
    assert hits(env, task, trca.SEARCHQA, *texts, f"<answer>{claim}</answer>") == [
        {"new_passage", "aimed_search", "aimed_at_once"},
        {"idle_search"},
        set(hit.split()),
    ]


HOPS = [{"question": "Emma >> teacher", "answer": "Sam"}, {"question": "#1", "answer": "Paul"}]


@pytest.mark.parametrize(
    ("name", "notes", "hit"),
    [
        ("mine", {"question_decomposition": HOPS}, "bridge_entity next_hop"),
        ("mine", {"metadata": {"supporting_facts": [["Emma", 0]]}}, "bridge_entity next_hop"),
        ("My-MultiHop", {}, "bridge_entity next_hop"),
        ("mine", {"question_decomposition": HOPS[:1]}, ""),
        ("mine", {}, ""),
    ],
)
def test_a_second_hop_is_paid_if_the_sets_rows_or_name_show_hops(tmp_path, name, notes, hit):
    passages = [
        {"title": "Emma", "text": "Her teacher is Sam."},
        {"title": "Sam", "text": "His boss is Paul."},
    ]
    row = {"question": "Who is the boss of the teacher of Emma?", "answers": ["Paul"]}
    other = {"question": "Who else?", "answers": ["Ann"], "ctxs": passages} | notes
    (file := tmp_path / f"{name}_test.json").write_text(json.dumps([row, other]))
    env = SearchQA(str(file), top_k=1)
    (task,) = [task for task in env.tasks("test") if task.endswith("/1")]
    texts = ["<search>teacher of Emma</search>", "<search>boss of Sam</search>"]
    assert hits(env, task, trca.SEARCHQA, *texts)[1] == set(hit.split())


LOOP_PENALTY = str(ROOT / "examples" / "loop_penalty.py")


def test_the_loop_penalty_fires_where_deloop_finds_a_loop():
    rng, rubric, found = random.Random(0), trca.read_rubric(LOOP_PENALTY), 0
    for _ in range(50):
        texts = [*rng.choices(["on", "back", "stay", ""], k=8), "exit"]
        episode = played(Corridor(), "t", saying(*texts))
        calls = Log.of(episode).calls
        flags = dict(zip([call.turn for call in calls], deloop.loop_flags(calls), strict=True))
        steps = credit(episode, rubric)
        assert [s.foundational for s in steps] == [-flags.get(t, 0) for t in range(len(texts))]
        found += sum(flags.values())
    assert found > 50


def test_under_the_loop_penalty_only_a_loop_has_a_negative_advantage():
    group = [played(Corridor(), "t", saying("on", "stay", last)) for last in ("stay", "on")]
    args = trca.Args(rubric_lambda=0, gamma=0)
    credits = trca.assign_credit(group, trca.read_rubric(LOOP_PENALTY), args)
    fine, loop = 5**-0.5, -(5**0.5)  # the z-scores of five 0 and one -1
    advantages = [step.advantage for steps in credits for step in steps]
    assert advantages == pytest.approx([fine, fine, loop, fine, fine, fine])


@pytest.mark.slow
def test_a_household_task_step_by_step(alfworld_data):
    steps = {
        "go to microwave 1": "",
        "open microwave 1": "new_place",
        "look": "no_effect",
        "fly": "refused",
        "go to garbagecan 1": "new_place target_seen target_at_hand all_seen",
        "take apple 2 from garbagecan 1": "target_taken",
        "go to fridge 1": "",
        "go to microwave 1 ": "to_appliance",
        "heat apple 2 with microwave 1": "treated",
        "go to fridge 1 ": "to_destination",
        "open fridge 1": "destination_open",
        "go to garbagecan 1 ": "no_effect",
        "go to fridge 1  ": "",
        "move apple 2 to fridge 1": "delivered",
    }
    task = "valid_unseen/pick_heat_then_place_in_recep-Apple-None-Fridge-10"
    task += "/trial_T20190906_182259_116320"
    texts = [f"<action>{command}</action>" for command in steps]
    assert hits(AlfWorld(str(alfworld_data)), task, trca.ALFWORLD, *texts) == expected(steps)
