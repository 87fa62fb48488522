"""tau2-bench's own package and data, with a scripted user and judge on the loopback interface."""

import json
import threading

import pytest
from helpers import chat_server, everything, played, refused_early, say, saying
from scripts import ANY_BATCH, SCRIPTS

from common import Environments, UserError
from common.tasks.tau2 import Tau2

KEY = "sk-secret-0123456789"


def verdicts(met, count=20):
    """The default is more than any task has assertions."""
    verdict = {"expectedOutcome": "", "reasoning": "", "metExpectation": met}
    return json.dumps({"results": [verdict] * count})


def customer(question):
    if "expectedOutcomes" in question:
        return verdicts("Goodbye, happy" in question)
    return "###STOP###" if "Goodbye" in question else "I need help."


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with chat_server(customer) as mock:
        yield mock


def make(server, data, **options):
    return Tau2(**{"user": "mock", "url": server.url, "data": str(data)} | options)


def flags(server, data):
    options = json.dumps({"user": "mock", "url": server.url, "domain": "airline"})
    return ["--env", "tau2", "--data", str(data), "--env-args", options]


def call(name, arguments):
    return json.dumps({"name": name, "arguments": arguments})


def gold(criteria, farewell="Goodbye, happy"):
    calls = [call(action.name, action.arguments) for action in criteria.actions]
    return [*calls, " ".join([farewell, *(criteria.communicate_info or [])])]


def reward(env, task, replies):
    episode = played(env, task, saying(*replies))
    assert episode.end == "done" and episode.turns[-1].step.success == episode.turns[-1].step.reward
    return episode.turns[-1].step.reward


def changing(env):
    """The test tasks that need a change to the database, with their criteria."""
    writes = ("book", "cancel", "exchange", "modify", "return", "update")
    (domain,) = env.domains.values()
    criteria = {task: domain.tasks[task].evaluation_criteria for task in env.tasks("test")}
    return [
        (t, c) for t, c in criteria.items() if c.actions and c.actions[-1].name.startswith(writes)
    ]


@pytest.mark.parametrize(("domain", "sizes"), [("retail", [65, 9, 40]), ("airline", [27, 3, 20])])
def test_gold_calls_win_and_doing_nothing_loses(server, tau2_data, domain, sizes):
    env = make(server, tau2_data, domain=domain)
    assert [len(env.tasks(split)) for split in ("train", "dev", "test")] == sizes
    for task, criteria in changing(env)[:4]:
        assert reward(env, task, gold(criteria)) == 1
        assert reward(env, task, gold(criteria)[-1:]) == 0
    whole = make(server, tau2_data, domain=domain, test="base")
    assert (len(whole.tasks("test")), whole.tasks("train")) == (sum(sizes), [])


def judged_task(env):
    judged = [
        (t, c) for t, c in changing(env) if c.nl_assertions and "NL_ASSERTION" in c.reward_basis
    ]
    if not judged:
        pytest.skip("this build of tau2 has no judge in its reward")
    return judged[0]


def test_the_judge_is_on_our_server_and_the_answers_are_in_no_prompt(server, tau2_data):
    task, criteria = judged_task(env := make(server, tau2_data))
    assert [reward(env, task, gold(criteria, bye)) for bye in ("Goodbye, happy", "Goodbye")] == [
        1,
        0,
    ]
    opening = env.reset(task, seed=0)
    assert criteria.nl_assertions[0] not in repr(opening) and opening.messages[0]["tools"]


def judging(reply):
    return lambda question: reply if "expectedOutcomes" in question else customer(question)


@pytest.mark.parametrize("form", ["```json\nX\n```", '<think>{"a": 1}</think>My verdict: X Bye.'])
def test_a_judge_may_wrap_its_json(server, tau2_data, form):
    task, criteria = judged_task(env := make(server, tau2_data))
    for met in (True, False):
        server.answer = judging(form.replace("X", verdicts(met)))
        assert reward(env, task, gold(criteria)) == met


@pytest.mark.parametrize("reply", ["", "Yes.", verdicts(True, 0), '{"results": [{}]}', '{"a": 1}'])
def test_a_judge_that_gives_no_verdict_is_an_outage(server, tau2_data, reply):
    task, criteria = judged_task(env := make(server, tau2_data))
    server.answer = judging(reply)
    with pytest.raises(ConnectionError):
        reward(env, task, gold(criteria))


def calling(arguments):
    function = {"name": "no_such_tool", "arguments": arguments}
    return {"content": "Hm.", "tool_calls": [{"id": "1", "type": "function", "function": function}]}


@pytest.mark.parametrize(
    "reply", ["", calling("{oops"), (400, '{"error": {"message": "too long"}}'), (200, "{}")]
)
def test_a_users_empty_or_malformed_reply_is_an_outage_and_no_turn(server, tau2_data, reply):
    options = flags(server, tau2_data)[-1]
    with Environments("tau2", data=str(tau2_data), env_args=options) as envs:
        episodes = envs.start(envs.tasks("test")[:1], [0])
        server.answer = lambda question: reply
        say(envs, episodes, ["Hello"])
    assert (episodes[0].end, episodes[0].turns) == ("outage", [])


def test_a_user_who_leaves_before_the_agent_speaks_is_an_outage(server, tau2_data):
    env = make(server, tau2_data)
    server.answer = lambda question: "###STOP###"
    with pytest.raises(ConnectionError, match="before it began"):
        env.reset(env.tasks("test")[0], seed=0)


def test_tau2s_200_steps_end_an_episode_that_would_have_won(server, tau2_data):
    env = make(server, tau2_data, domain="airline")
    task, criteria = changing(env)[0]
    # The user's greeting is one step, and each reply of the agent leads to two.
    for replies, won in [(99, 1), (100, 0)]:
        idle = [call("calculate", {"expression": "1"})] * (replies - len(gold(criteria)))
        episode = played(env, task, saying(*idle, *gold(criteria)), max_turns=200)
        assert (episode.end, len(episode.turns)) == ("done", replies)
        assert episode.turns[-1].step.reward == won


def test_the_users_failed_calls_count_towards_tau2s_ten_and_are_not_shown(server, tau2_data):
    env = make(server, tau2_data)
    env.reset(env.tasks("test")[0], seed=0)
    server.answer, server.asked = lambda question: calling("{}"), []
    step = env.step(env.parse("Hello"))
    assert (step.done, step.reward, step.valid, step.messages) == (True, 0, True, [])
    assert len(server.asked) == 10


def test_more_than_ten_users_can_answer_at_once(server, tau2_data):
    options, together = flags(server, tau2_data)[-1], threading.Barrier(12, timeout=20)
    with Environments("tau2", data=str(tau2_data), env_args=options) as envs:
        episodes = envs.start(envs.tasks("test")[:1] * 12, range(12))
        server.answer = lambda question: f"I am number {together.wait()}."
        say(envs, episodes, ["Hello"] * 12)
    assert [len(episode.turns) for episode in episodes] == [1] * 12 and not together.broken


def test_calculate_evaluates_no_text_and_ten_refusals_lose(server, tau2_data):
    env = make(server, tau2_data)
    sums = [
        call("calculate", {"expression": e}) for e in ("-(1 + 2) / 7 * 2", *["9**9**9**9"] * 10)
    ]
    first, *rest = played(env, env.tasks("test")[0], saying(*sums)).turns
    assert first.step.messages == [{"role": "tool", "content": "-0.86"}] and first.step.valid
    assert not any(turn.step.valid for turn in rest)
    assert [turn.step.done for turn in rest] == [False] * 9 + [True] and rest[-1].step.reward == 0


def test_a_failing_server_is_an_outage_that_holds_no_key(server, tau2_data):
    env = make(server, tau2_data)
    env.reset(env.tasks("test")[0], seed=0)
    server.answer = lambda question: (401, json.dumps({"error": {"message": f"bad key {KEY}"}}))
    with pytest.raises(ConnectionError, match=r"bad key \[key\]"):
        env.step(env.parse("Hello"))
    with pytest.raises(UserError, match=r"bad key \[key\].*OPENAI_API_KEY"):
        make(server, tau2_data, user="another")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"user": ""}, "simulated user"), ({"url": "http://me:pw@127.0.0.1/v1"}, "no password"),
     ({"domain": "bakery"}, "cannot load the domain 'bakery'")],
)  # fmt: skip
def test_bad_options_are_named(server, tau2_data, options, message):
    with pytest.raises(UserError, match=message):
        make(server, tau2_data, **options)


def test_cope_completes_an_update(server, tau2_data, tmp_path):
    more = "--model tiny --updates 1 --max-turns 2 --eval-tasks 1 --tasks-per-update 1"
    cope = SCRIPTS["cope"]
    cope.module.main(
        [*cope.flags, *ANY_BATCH, *flags(server, tau2_data), *more.split(), "--out", str(tmp_path)]
    )
    (metrics,) = everything(tmp_path)["metrics"]
    assert metrics["errors"] == 0 and metrics["grad_norm"] > 0
    assert server.keys == {f"Bearer {KEY}"}
    assert not [file for file in tmp_path.rglob("*.*") if KEY.encode() in file.read_bytes()]


def test_agent_reflex_refuses_to_rewind_its_user(server, tau2_data, tmp_path, capsys, monkeypatch):
    said = refused_early(
        SCRIPTS["agent_reflex"], flags(server, tau2_data), tmp_path, capsys, monkeypatch
    )
    assert "its user is a language model" in said


def test_copes_paper_run_has_three_domains_a_warm_user_and_one_call_a_turn(server, tau2_data):
    options = json.loads(SCRIPTS["cope"].module.PRESETS["paper tau2"]["env_args"])
    env = make(server, tau2_data, **options)
    test, rest = env.tasks("test"), env.tasks("train") + env.tasks("dev")
    assert (len(set(rest)), len(set(test))) == (178, 100)  # the paper's Table 7
    starts = [env.reset(task, seed=0) for task in test[:3]]
    assert [start.facts["category"] for start in starts] == ["retail", "airline", "telecom"]
    assert len({start.messages[0]["content"] for start in starts}) == 3
    assert env.talk.run.user.llm_args["temperature"] == 0.7
    assert env.step(env.parse("Goodbye")).done

    env.reset(test[0], seed=0)
    first, second = (call("calculate", {"expression": e}) for e in ("1 + 1", "2 + 2"))
    text = f"Well. <tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>"
    assert text[slice(*env.parse(text).span)] == f"<tool_call>\n{first}\n</tool_call>"
    assert env.step(env.parse(text)).messages == [{"role": "tool", "content": "2.0"}]
