"""What the agent sees under each memory, what is mined from it, and whole runs."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest
from helpers import TOY_ENVS, agent_of, everything, lines, stored_pairs, user
from scripts import SCRIPTS

import deloop
from common import Environments, Episode, Reply
from common.logs import Log, read_logs, read_pairs
from common.run import warm as warm_start
from deloop import Args

QUICK = SCRIPTS["deloop"].flags
ARGS = Args(memory="ledger", history_tokens=0, max_turns=8, max_reply_tokens=40)
SCRIPT = ["on", "back", "on", "", "wait", "exit"]  # rooms 1, 0, 1 (a loop), no call, 1, the end


class Scripted:
    """A sampler that says the given replies, and numbers the summaries that it is asked for."""

    def __init__(self, chat, texts):
        self.chat, self.texts, self.requests = chat, iter(texts), []

    def sample(self, prompts, **_):
        replies = []
        for prompt in prompts:
            if asked := deloop.SUMMARISE in self.chat.decode(prompt):
                self.requests.append(self.chat.decode(prompt))
            ids = self.chat.encode_reply(
                f"note {len(self.requests)}" if asked else next(self.texts)
            )
            replies.append(Reply(ids=ids, logprobs=[-1.0] * len(ids), finish="stop"))
        return replies

    def release(self):
        pass


def play(chat, texts=SCRIPT, blocker=False, **settings):
    sampler = Scripted(chat, texts)
    with Environments(f"{TOY_ENVS}:Corridor") as envs:
        args = replace(ARGS, **settings)
        agent = agent_of(chat=chat, sampler=sampler)
        (episode,) = deloop.rollout(agent, envs, args, [Episode(task="a", seed=0)], blocker=blocker)
    return episode, sampler


def rollout_metrics(episodes, ignore):
    return deloop.evaluation_metrics(episodes) | deloop.loop_metrics(episodes, ignore)


def said(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("memory", "seen"),
    [
        ("full", [said("on"), user("room 1"), said("back"), user("room 0")]),
        ("truncate", [said("back"), user("room 0")]),
        ("ledger", [user("Calls so far: on, back"), said("back"), user("room 0")]),
        ("summary", [user("Summary of your earlier turns: note 1"), said("back"), user("room 0")]),
    ],
)
def test_a_pair_has_the_prompt_that_the_agent_saw_and_the_loop_is_found_in_the_whole_log(
    chat, memory, seen
):
    episode, _ = play(chat, memory=memory)
    loops = deloop.find_loops(Log.of(episode), ())
    ((loop, recovery),) = loops.pairs
    pair = deloop.text_pair(loops, loop, recovery)
    assert (pair.prompt, pair.rejected, pair.chosen) == ([user("room 0"), *seen], "on", "wait")
    sampled = deloop.sampled_pair(episode.turns[loop.turn], episode.turns[recovery.turn])
    assert sampled[0].prompt_ids == episode.turns[2].prompt_ids != episode.turns[4].prompt_ids
    written = deloop.written_pair(pair, chat)
    assert [(y.prompt_ids, y.ids) for y in sampled] == [(y.prompt_ids, y.ids) for y in written]


@pytest.mark.parametrize("memory", ["truncate", "ledger", "summary"])
def test_history_grows_to_its_budget_and_no_further(chat, memory):
    episode, _ = play(chat, ["on"] * 30, memory=memory, history_tokens=90, max_turns=30)
    full, _ = play(chat, ["on"] * 30, memory="full", max_turns=30)
    history = [len(turn.prompt_ids) - len(full.turns[0].prompt_ids) for turn in episode.turns]
    assert 70 < max(history) <= 90
    for turn, whole in zip(episode.turns, full.turns, strict=True):
        fits = len(whole.prompt_ids) - len(full.turns[0].prompt_ids) <= 90
        assert (turn.prompt_ids == whole.prompt_ids) == fits


def test_a_summary_is_written_from_the_last_one_and_its_tokens_are_counted(chat):
    episode, sampler = play(chat, memory="summary")
    assert "note 1" in sampler.requests[1] and "note 1" not in sampler.requests[2]
    turns = sum(len(turn.prompt_ids + turn.reply.ids) for turn in episode.turns)
    summaries = rollout_metrics([episode], ())["tokens"] - turns
    assert summaries > len(sampler.requests) * len(chat.encode(deloop.SUMMARISE)) > 0


def test_a_summary_that_does_not_fit_ends_the_episode(chat):
    episode, _ = play(chat, memory="summary", max_context=150)
    assert (episode.end, len(episode.turns)) == ("context_limit", 2)


def test_the_blocker_keeps_a_repeat_from_the_environment_but_it_was_still_proposed(chat):
    episode, _ = play(chat, ["on", "on", "back", "exit"], blocker=True)
    assert [turn.executed for turn in episode.turns] == [True, False, True, True]
    assert [turn.step.messages for turn in episode.turns[1:3]] == [
        [user(deloop.BLOCKED)],
        [user("room 0")],
    ]
    metrics = rollout_metrics([episode], ())
    assert (metrics["duplicate_proposals"], metrics["loop_rate"]) == (1, 0)
    assert metrics["informative_repeats"] == 0  # a refusal is no news


def test_the_evaluations_numbers_by_hand(chat):
    runs = [SCRIPT, ["on", "on", "exit"], ["wait"] * 8, ["exit"]]
    episodes = [play(chat, texts)[0] for texts in runs]
    expected = {
        "success": 3 / 4, "loop_rate": 2 / 4, "loop_steps": 8 / 4, "duplicate_proposals": 3 / 4,
        "informative_repeats": 1 / 9, "failure_rate_looping": 1 / 2, "failure_rate_loop_free": 0,
        "valid_action_rate": 17 / 18, "steps": 18 / 4,
    }  # fmt: skip
    assert rollout_metrics(episodes, ()).items() >= expected.items()
    assert rollout_metrics(episodes, ["wait"])["loop_rate"] == 1 / 4
    assert rollout_metrics(episodes[3:], ())["failure_rate_looping"] is None


def test_the_report_shows_valid_recoveries_first_and_says_which_are_not(chat):
    valid, _ = play(chat, ["on", "back", "on", "exit"])
    *lead, last = valid.turns
    invalid = replace(valid, turns=[*lead, replace(last, step=replace(last.step, valid=False))])
    episodes, run = [invalid, valid], MagicMock()
    deloop.show_loops(run, episodes, [deloop.find_loops(Log.of(e), ()) for e in episodes])
    _, group, marks = run.show.call_args.args
    assert [episode.turns[-1].step.valid for episode in group] == [True, False]
    assert ["invalid" in mark.note for mark in marks if mark.kind == "chosen"] == [False, True]
    assert "2 pairs, 1 chosen" in run.note.call_args.args[1]


@pytest.fixture(scope="module")
def run(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("deloop") / "run"
    flags = [*QUICK, "--model", model_folder("llama"), "--memory", "summary", "--updates", "None"]
    deloop.main([*flags, "--out", str(out)])
    return out


def test_a_run_makes_one_pass_over_pairs_whose_prompts_the_sampler_really_had(run):
    made, pairs = everything(run), lines(run / "pairs.jsonl")
    assert len(made["metrics"]) == -(-len(pairs) // 3) > 1
    assert any("Summary of" in message["content"] for pair in pairs for message in pair["prompt"])
    assert max(row["logprob_gap"] for row in made["metrics"]) < 1e-5
    assert json.loads((run / "loops.json").read_text())["pairs"] == len(pairs)
    assert made["eval"]["after"]["loop_rate"] == 1
    assert 'class="rejected"' in (run / "report.html").read_text()


def test_mining_a_runs_own_episodes_gives_its_pairs_again(run, tmp_path):
    mined = [row for row in lines(run / "episodes.jsonl") if row["phase"] == "mine"]
    (tmp_path / "log").write_text("\n".join(map(json.dumps, mined)))
    again = [p.as_row() for p in deloop.Survey().pairs_of(read_logs([str(tmp_path / "log")]))]
    assert [p | {"run": 0} for p in again] == [p | {"run": 0} for p in lines(run / "pairs.jsonl")]
    assert len(list(read_logs([str(run)]))) == len(mined)


def test_several_files_of_pairs_are_trained_on_together(run, model_folder, tmp_path):
    rows = (run / "pairs.jsonl").read_text().splitlines()
    for name, part in {"a": rows[:2], "b": rows[2:6]}.items():
        (tmp_path / name).write_text("\n".join(part))
    flags = [*QUICK, "--model", model_folder("llama"), "--updates", "None"]
    deloop.main([*flags, "--pairs", f"{tmp_path}/a", f"{tmp_path}/b", "--out", f"{tmp_path}/out"])
    assert (tmp_path / "out" / "pairs.jsonl").read_text().splitlines() == rows[:6]
    made = everything(tmp_path / "out")
    assert len(made["metrics"]) == 2 and made["eval"]["after"]["n"] == 4
    assert {row["phase"] for row in made["episodes"]} == {"before", "after"}


def test_a_run_on_a_single_pair_resumes(run, model_folder, tmp_path):
    (tmp_path / "one").write_text((run / "pairs.jsonl").read_text().splitlines()[0])
    flags = [*QUICK, "--model", model_folder("llama"), "--pairs", f"{tmp_path}/one"]
    deloop.main([*flags, "--out", f"{tmp_path}/out"])
    deloop.main(["--resume", "--updates", "3", "--out", f"{tmp_path}/out"])
    assert len(lines(tmp_path / "out" / "metrics.jsonl")) == 3


def write_logs(path, count, keys="on on off"):
    def run(i):
        yield user(f"task {i}")
        for key in keys.split():
            call = {"function": {"name": key, "arguments": "{}"}}
            yield {"role": "assistant", "content": None, "tool_calls": [call]}
            yield {"role": "tool", "content": "same"}

    path.write_text("".join(json.dumps({"messages": list(run(i))}) + "\n" for i in range(count)))
    return ["--logs", str(path), *"--no-compile --device cpu --dtype float32".split()]


def test_training_on_logs_reports_on_held_out_runs_and_resumes_without_the_logs(
    model_folder, tmp_path
):
    flags = write_logs(tmp_path / "log.jsonl", 20) + ["--model", model_folder("llama")]
    flags += ["--lr", "1e-2"]
    deloop.main([*flags, "--out", str(tmp_path / "whole"), "--updates", "12"])
    deloop.main([*flags, "--out", str(tmp_path / "parts")])
    (tmp_path / "log.jsonl").unlink()
    deloop.main(["--resume", "--out", str(tmp_path / "parts"), "--updates", "12"])
    made = everything(tmp_path / "whole")
    assert everything(tmp_path / "parts") == made
    before, after = made["eval"]["before"], made["eval"]["after"]
    assert (before["n"], before["reward_accuracy"], after["reward_accuracy"]) == (2, 0, 1)
    assert after["loss"] < before["loss"] == pytest.approx(0.693147)
    kept = stored_pairs(tmp_path / "whole")
    prompts = [{tuple(pair[0]["prompt_ids"]) for pair in kept[k]} for k in ("train", "held_out")]
    assert len(prompts[0]) == 17 and not prompts[0] & prompts[1]


@pytest.mark.parametrize("flags", ["--logs a", "--pairs a --env none"])
def test_real_logs_get_the_papers_beta_and_not_that_of_the_built_in_tasks(flags):
    def beta(flags):
        return deloop.parse_args(Args, deloop.PRESETS, ["--device", "cpu", *flags.split()]).beta

    assert (beta(flags), beta("--pairs a"), beta(f"{flags} --beta 1")) == (0.05, 5, 1)


def test_a_tiny_model_trains_on_logs_and_pairs_that_are_too_long_are_counted(tmp_path, capsys):
    flags = write_logs(tmp_path / "log.jsonl", 4, "on on off on far")
    deloop.main([*flags, "--model", "tiny", "--max-context", "90", "--out", str(tmp_path / "out")])
    assert "4 of 8 pairs exceed --max-context" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("count", "keys", "more", "message"),
    [
        (3, "on on on", "--model nowhere", "no pairs to train on.*3 of 3 runs looped"),
        (3, "on on off", "--model nowhere --ignore-tools on", "no pairs.*0 of 3 runs looped"),
        (1, "on on off", "--model tiny", "leaves none to train on"),
        (3, "on on off", "--mine-only --eval-only", "cannot be used with"),
    ],
)
def test_logs_that_give_nothing_to_train_on(tmp_path, capsys, count, keys, more, message):
    flags = write_logs(tmp_path / "log.jsonl", count, keys)
    with pytest.raises(SystemExit, match="2"):
        deloop.main([*flags, *more.split(), "--out", str(tmp_path / "out")])
    assert re.search(message, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_pairs_grow_no_further_once_their_prompts_pass_the_limit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(deloop, "MAX_PROMPT", 3000)
    sizes = []
    for count in (100, 400):
        flags = write_logs(tmp_path / "log", 1, " ".join(f"on new{i}" for i in range(count)))
        out = tmp_path / str(count)
        deloop.main([*flags, "--mine-only", "--max-context", "100", "--out", str(out)])
        counts, rows = json.loads((out / "loops.json").read_text()), lines(out / "pairs.jsonl")
        assert counts["pairs"] == count - 1 == len(rows) + counts["pairs_too_long"]
        assert 2850 < max(sum(len(m["content"]) for m in row["prompt"]) for row in rows) <= 3000
        sizes.append(len(rows))
    assert sizes[0] == sizes[1] and f"for a model: {399 - sizes[1]}" in capsys.readouterr().out
    deloop.main([*flags, "--mine-only", "--max-context", "1500", "--out", str(tmp_path / "more")])
    assert len(lines(tmp_path / "more" / "pairs.jsonl")) > 1.9 * sizes[1]


def test_a_stored_batch_is_bounded_by_mine_pairs_and_max_context(model_folder, tmp_path, capsys):
    flags = [*QUICK, "--model", model_folder("llama"), "--memory", "full", "--mine-pairs", "2"]
    deloop.main([*flags, "--max-context", "200", "--mine-only", "--out", str(tmp_path)])
    (file,) = tmp_path.glob("checkpoint/mined-*.json")
    mined, survey = json.loads(file.read_text())
    assert len(mined) == 2 < survey["counts"]["pairs"]
    assert all(len(y["prompt_ids"]) < 200 for _, targets in mined for y in targets)
    assert f"{survey['counts']['pairs'] - 2} were not kept" in capsys.readouterr().out


def test_runs_that_share_a_prompt_are_never_on_two_sides_of_the_split(tmp_path, capsys):
    flags = write_logs(tmp_path / "log", 20)
    (tmp_path / "log").write_text((tmp_path / "log").read_text() * 2)  # with no id to tell them by
    deloop.main([*flags, "--model", "tiny", "--updates", "1", "--out", str(tmp_path / "out")])
    sides = stored_pairs(tmp_path / "out").values()
    prompts = [{tuple(pair[0]["prompt_ids"]) for pair in side} for side in sides]
    assert sum(map(len, prompts)) == len(set().union(*prompts)) == 20
    assert "have a held-out pair's prompt" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["--logs", "--pairs"])
def test_dev_and_test_tasks_of_the_env_are_not_trained_on(model_folder, tmp_path, capsys, source):
    def train(runs, name):
        turns = [[said(f"Action: say {n}"), user("No")] for n in (1, 1, 2)]
        rows = [ids | {"messages": [*map(user, first), *sum(turns, [])]} for ids, first in runs]
        (path := tmp_path / f"{name}.json").write_text(json.dumps(rows))
        if source == "--pairs":
            deloop.main(["--logs", str(path), "--mine-only", "--out", f"{path}-mined"])
            path = f"{path}-mined/pairs.jsonl"
        flags = [*QUICK, "--env", f"{TOY_ENVS}:Parrot", "--model", model_folder("llama")]
        deloop.main([*flags, source, str(path), "--out", str(tmp_path / name)])

    held_out = [({"task_id": "n200"}, ["Reworded"]), ({}, ["Say 300"])]
    held_out += [({"task": "other"}, ["Say 301", "Calls so far: say 0"])]
    train([*held_out, ({"task_id": "n100"}, ["Say 100"]), ({}, ["Say 101"])], "some")
    assert len(stored_pairs(tmp_path / "some")["train"]) == 2
    openings = [row["prompt"][0]["content"] for row in lines(tmp_path / "some" / "pairs.jsonl")]
    assert openings == ["Say 100", "Say 101"]
    assert re.search("3 (runs|pairs) are of dev or test tasks", capsys.readouterr().out)
    with pytest.raises(SystemExit, match="2"):
        train(held_out, "none")
    assert re.search("no pairs to train on: 3 .* dev or test", capsys.readouterr().err)


@pytest.mark.parametrize(("after", "warns"), [(0.5, True), (0.62, False)])
def test_a_clear_fall_in_success_is_said(model_folder, tmp_path, monkeypatch, capsys, after, warns):
    evaluate, rates = deloop.evaluate, iter([0.64, after])

    def scored(*given):
        result, episodes = evaluate(*given)
        interval = deloop.wilson_interval(round(300 * (rate := next(rates))), 300)
        return result | {"success": rate, "ci95": interval}, episodes

    monkeypatch.setattr(deloop, "evaluate", scored)
    deloop.main([*QUICK, "--model", model_folder("llama"), "--out", str(tmp_path)])
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text()):
        assert ("Success fell from 64.0% to" in text) == warns


@pytest.mark.parametrize("preset", ["tiny", "laptop", "gpu"])
def test_the_other_losses_have_their_own_rates(preset):
    def parsed(loss):
        flags = ["--preset", preset, "--device", "cpu", "--loss", loss]
        return deloop.parse_args(Args, deloop.PRESETS, flags)

    assert parsed("sft").lr != parsed("dpo").lr and parsed("ipo").beta != parsed("dpo").beta


def test_a_policy_that_never_loops_gives_a_clear_message(model_folder, tmp_path, capsys):
    flags = [*QUICK, "--model", model_folder("llama"), "--env", f"{TOY_ENVS}:Coin"]
    with pytest.raises(SystemExit, match="2"):
        deloop.main([*flags, "--out", str(tmp_path)])
    assert "no pairs to train on" in capsys.readouterr().err
    assert json.loads((tmp_path / "loops.json").read_text())["runs"] == 10


def test_the_warm_start_sees_compressed_prompts(model_folder, chat, monkeypatch, tmp_path):
    taught = []
    monkeypatch.setattr(warm_start, "sft", lambda _, examples, *__: taught.extend(examples))
    flags = "--env codegym --warm-start 2 --history-tokens 0 --eval-only --seed 78".split()
    deloop.main([*QUICK, *flags, "--model", model_folder("llama"), "--out", str(tmp_path)])
    late = [chat.decode(sample.prompt_ids) for samples in taught for sample in samples[2:]]
    assert late and all("Calls so far" in text and text.count("assistant") == 2 for text in late)


def test_the_tiny_models_drills_are_shuffled_lists(chat):
    episode, _ = play(chat)
    drills = [drill for i in range(20) for drill in deloop.elimination_drills(i, episode, chat)]
    for drill in drills:
        assert sorted(drill.prompt_ids) == sorted([*set(drill.ids), *chat.end_of_turn])
    assert len({tuple(drill.ids) for drill in drills}) == 40
    assert sum(drill.ids == drill.prompt_ids[: len(drill.ids)] for drill in drills) < 10


@pytest.mark.slow
@pytest.mark.long
def test_the_tiny_model_halves_its_loop_rate_and_keeps_its_success(tmp_path):
    results = []
    for seed in "012":
        deloop.main(["--model", "tiny", "--seed", seed, "--out", str(tmp_path / seed)])
        results.append(json.loads((tmp_path / seed / "eval.json").read_text()))

    def ratio(name):
        return sum(r["after"][name] for r in results) / sum(r["before"][name] for r in results)

    assert ratio("loop_rate") <= 0.5 and ratio("success") >= 1


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
def test_trl_reads_the_pairs_as_they_are(model_folder, chat, tmp_path):
    from datasets import load_dataset
    from trl import DPOConfig, DPOTrainer

    deloop.main([*write_logs(tmp_path / "log", 3), "--mine-only", "--out", str(tmp_path / "out")])
    file = str(tmp_path / "out" / "pairs.jsonl")
    data = load_dataset("json", data_files=file, split="train", cache_dir=str(tmp_path / "cache"))
    config = DPOConfig(str(tmp_path), use_cpu=True, bf16=False, max_steps=1, report_to="none")
    trainer = DPOTrainer(
        model_folder("llama"), args=config, train_dataset=data, processing_class=chat.tokenizer
    )
    for row, pair in zip(trainer.train_dataset, read_pairs([file]), strict=True):
        chosen, rejected = deloop.written_pair(pair, chat)
        assert row["prompt_ids"] == chosen.prompt_ids
        # TRL also scores the line break that this template puts after the end of a turn.
        assert (row["chosen_ids"][:-1], row["rejected_ids"][:-1]) == (chosen.ids, rejected.ids)
    assert trainer.train().training_loss == pytest.approx(0.693147)
