"""cope.py as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
from helpers import ROOT, TOY_ENVS, agent_of, eventually, everything, lines, plain_model
from scripts import SCRIPTS
from transformers import AutoTokenizer

import cope
from common import Environments, Episode
from common.model import Policy
from common.model.torch_sampler import TorchSampler
from common.run import parse_args


@pytest.fixture
def flags(model_folder):
    return [*SCRIPTS["cope"].flags, "--model", model_folder("llama")]


@pytest.fixture
def run(flags, tmp_path):
    def run(name, *more):
        cope.main([*flags, "--out", str(tmp_path / name), *more])
        return tmp_path / name

    return run


def test_a_run_leaves_all_of_its_files(run, capsys):
    out = run("a", "--temperature", "0.6")
    first, second = lines(out / "metrics.jsonl")
    assert set(first) >= {
        "update", "loss", "policy_loss", "aux_loss", "kl", "entropy", "grad_norm", "success",
        "valid_action_rate", "truncated_rate", "groups_without_success", "aux_grad_ratio",
        "rollout_seconds", "update_seconds",
    }  # fmt: skip
    assert first["logprob_gap"] < 1e-4 and second["logprob_gap"] < 1e-4
    assert first["kl"] < 1e-7 < second["kl"]
    result = json.loads((out / "eval.json").read_text())
    for phase in ("before", "after"):
        episodes = [e for e in lines(out / "episodes.jsonl") if e["phase"] == phase]
        assert result[phase]["task_ids"] == [f"test-{i}" for i in range(4)]
        assert result[phase]["success"] == sum(sum(e["rewards"]) for e in episodes) / 4
        assert result[phase]["ci95"][0] <= result[phase]["success"] <= result[phase]["ci95"][1]
    assert json.loads((out / "args.json").read_text())["versions"]["torch"]
    assert AutoTokenizer.from_pretrained(out / "model").chat_template
    assert plain_model(out / "model").dtype == torch.float32
    report = (out / "report.html").read_text()
    assert '<mark class="forecast">' in report and "<svg" in report
    assert "<dt>forecast</dt>" in report and "<dt>A_S</dt>" not in report and "text down" in report
    assert "advantage" in capsys.readouterr().out


def test_another_seed_gives_another_run(run):
    assert everything(run("a"))["episodes"] != everything(run("b", "--seed", "1"))["episodes"]


@pytest.mark.parametrize("moment", ["writing tensors", "switching over", "removing the old"])
def test_ctrl_c_during_a_save_loses_no_checkpoint(run, tmp_path, monkeypatch, capsys, moment):
    whole = run("whole", "--updates", "3")
    owner, name = {
        "writing tensors": (os, "fsync"),
        "switching over": (Path, "replace"),
        "removing the old": (shutil, "rmtree"),
    }[moment]
    real = getattr(owner, name)

    def interrupt_the_second_save(*args, **kwargs):
        if (tmp_path / "cut" / "checkpoint" / "update-2").exists():
            raise KeyboardInterrupt
        return real(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(owner, name, interrupt_the_second_save)
        run("cut", "--updates", "3", "--save-every", "1")
    assert "--resume --out" in capsys.readouterr().err
    cope.main(["--resume", "--out", str(tmp_path / "cut")])
    assert f"after update {2 if name == 'rmtree' else 1}" in capsys.readouterr().out
    assert everything(tmp_path / "cut") == everything(whole)


def test_a_killed_run_resumes_to_the_same_end(run, flags, tmp_path):
    out = tmp_path / "killed"
    command = [sys.executable, "cope.py", *flags, "--updates", "999", "--save-every", "1"]
    with subprocess.Popen([*command, "--out", str(out)], cwd=ROOT) as process:

        def has_saved_twice():
            return any(int(p.name.split("-")[1]) > 2 for p in out.glob("checkpoint/update-*"))

        eventually(lambda: process.poll() is not None or has_saved_twice(), seconds=300)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    saved = json.loads((out / "checkpoint" / "state.json").read_text())["update"]
    assert saved >= 2
    cope.main(["--resume", "--out", str(out), "--updates", str(saved + 1)])
    assert everything(out) == everything(run("whole", "--updates", str(saved + 1)))


def test_eval_only_scores_a_trained_model_as_its_run_did(run):
    trained = run("trained")
    again = run("again", "--model", str(trained / "model"), "--eval-only")
    result = json.loads((again / "eval.json").read_text())
    assert result["before"] == everything(trained)["eval"]["after"]
    assert "after" not in result
    assert parse_args(cope.Args, cope.PRESETS, ["--model", str(trained / "model")]).warm_start == 0


def test_an_environment_whose_training_tasks_all_crash_stops_the_run(run, capsys):
    crashing = '{"payoffs": ["crash", "crash", "crash"], "plain": "test"}'
    with pytest.raises(SystemExit, match="2"):
        run("a", "--env", f"{TOY_ENVS}:Uneven", "--env-args", crashing, "--updates", "9")
    assert "every episode of 3 batches: ValueError: no such key" in capsys.readouterr().err


def test_a_sampler_with_stale_weights_stops_the_run_before_that_update_is_saved(
    run, tmp_path, monkeypatch, capsys
):
    whole, sync, calls = run("whole"), TorchSampler.sync, []
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="2"):
        patch.setattr(TorchSampler, "sync", lambda *both: calls or calls.append(sync(*both)))
        run("accepted", "--max-logprob-gap", "9")
        calls.clear()
        run("stale", "--save-every", "1")
    assert "weights or cache are stale" in capsys.readouterr().err
    assert lines(tmp_path / "accepted" / "metrics.jsonl")[1]["logprob_gap"] > 0.01
    cope.main(["--resume", "--out", str(tmp_path / "stale")])
    assert everything(tmp_path / "stale") == everything(whole)


def test_a_batch_without_signal_says_so_and_what_to_try(run, capsys):
    out = run("a", "--env", f"{TOY_ENVS}:Hopeless")
    assert [row["groups_without_success"] for row in lines(out / "metrics.jsonl")] == [1, 1]
    printed = capsys.readouterr().out
    assert printed.count("No signal") == 1 and "forecast. Over a fifth of the replies" in printed


def test_the_signs_of_an_untaught_forecast_are_named():
    healthy = {"groups_without_success": 0.5, "tied_groups": 0.5, "truncated_rate": 0.0}
    healthy["aux_tokens"] = 9
    cope.advise(run := MagicMock(), healthy | {"aux_grad_ratio": 1.4})
    assert not run.warn.called
    cope.advise(run, healthy | {"aux_grad_ratio": 12, "truncated_rate": 0.5})
    ratio, cut = (call.args[0] for call in run.warn.call_args_list)
    assert "--format-steps" in ratio and "--aux-coef" in cut


def test_a_start_that_has_never_seen_a_forecast_learns_the_format_and_keeps_acting(run, capsys):
    def first_update(name, *more):
        return lines(run(name, *small.split(), *more) / "metrics.jsonl")[0]

    small = f"--env {TOY_ENVS}:Prefixed --model tiny --warm-start 80 --warm-batch 8 --lr 1e-3"
    small += " --warm-skill 1 --max-reply-tokens 10 --format-steps 20"
    first_update("taught")
    assert "could not write one" not in capsys.readouterr().out
    start = ["--start-from", str(run("start", *small.split(), "--no-teach-forecast"))]
    untaught, taught = first_update("a", *start, "--format-steps", "0"), first_update("b", *start)
    assert "could not write one" in capsys.readouterr().out
    assert taught["aux_nll"] < untaught["aux_nll"] / 3 and taught["valid_action_rate"] > 0.8
    whole = run("whole", *small.split(), *start, "--updates", "3")
    cope.main(["--resume", "--out", str(whole.with_name("b")), "--updates", "3"])
    assert everything(whole.with_name("b")) == everything(whole)


def test_a_page_stays_text_in_the_report_and_the_terminal(run, capsys):
    page = "<script>x</script>[/bold]\x1b[2J"
    report = (run("a", "--env-args", json.dumps({"page": page})) / "report.html").read_text()
    assert "&lt;script&gt;" in report and "<script" not in report
    assert "\x1b[2J" not in capsys.readouterr().out


def test_a_huge_page_ends_its_episode_and_room_is_kept_for_the_reply(model_folder, chat):
    sampler = TorchSampler(Policy(model_folder("llama")), chat.stop_ids)

    def play(page, **limits):
        envs = Environments(f"{TOY_ENVS}:Coin", env_args=json.dumps({"page": page}))
        args = cope.Args(max_reply_tokens=6, **limits)
        agent = agent_of(chat=chat, sampler=sampler)
        (episode,) = cope.rollout(agent, envs, args, [Episode(task="t", seed=0)])
        return episode.end, len(episode.turns), episode

    assert play("x" * 50_000, max_turns=5, max_context=4096)[:2] == ("context_limit", 1)
    assert play("x", max_turns=1, max_context=4096)[:2] == ("turn_limit", 1)
    needed = len(play("x", max_turns=5, max_context=4096)[2].turns[1].prompt_ids) + 6
    assert play("x", max_turns=5, max_context=needed)[:2] == ("done", 2)
    assert play("x", max_turns=5, max_context=needed - 1)[:2] == ("context_limit", 1)


def test_without_a_compiler_there_is_one_notice_and_the_run_goes_on(flags, tmp_path):
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    command = [sys.executable, "cope.py", *flags, "--compile", "--out", str(tmp_path / "a")]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert done.stdout.count("runs eagerly") == 1
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--env nowhere", "Known environments: webshop"),
        ("--env missing.py:World", "cannot load --env missing.py:World"),
        ("--env webshop --data nowhere", "items_shuffle_1000.json and items_ins_v2_1000.json"),
        ("--env webshop --data nowhere", "hf download YWZBrandon/webshop-data items_shuffle_1000"),
        ("--env webshop --env-args {pages}", "--env-args must be a JSON object"),
        ('--env webshop --env-args {"page":1}', "webshop takes data, pages"),
        ('--env webshop --env-args {"pages":"html"}', "compact or original"),
        (
            f'--env {TOY_ENVS}:Faulty --env-args {{"fault":"raise","every":1}}',
            "the grader is confused",
        ),
        ("--model ./no/such/folder", "cannot load --model ./no/such/folder"),
        (f"--model {ROOT / 'docs'}", "--model tiny"),
        ("--temperature 0", "--temperature must be a number above 0"),
        ("--lr nan", "--lr must be"),
        ("--updates -1", "--updates must be a number 0 or more"),
        ("--horizon -1", "--horizon must be"),
        ("--group-size 0", "--group-size must be"),
        ("--warm-skill 2", "--warm-skill must be"),
        ("--max-context 7", "--max-context"),
        ("--device abacus", "--device abacus"),
        ("--resume", "there is no run in"),
        ("--resume --eval-only", "--model RUN/model"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_folder(run, tmp_path, capsys, more, message):
    with pytest.raises(SystemExit, match="2"):
        run("a", *more.split())
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "a").exists()


def test_a_run_is_never_overwritten_or_resumed_as_another(run, capsys):
    out = run("a")
    before = everything(out)
    for more, message in [
        ([], "is taken"),
        (["--resume", "--env", "webshop"], "this one has --env"),
        (["--resume", "--lr", "1"], "this one has --lr 0.01"),
        (["--resume", "--updates", "1"], "has done 2"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            run("a", *more)
        assert message in capsys.readouterr().err
    assert everything(out) == before


@pytest.mark.parametrize("name", ["args.json", "state.json", "update-2/*.safetensors"])
def test_a_damaged_checkpoint_is_named(run, capsys, name):
    (file,) = run("a").rglob(name)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(SystemExit, match="2"):
        run("a", "--resume")
    assert f"{name.split('/')[0]} is damaged" in capsys.readouterr().err


def test_a_flag_beats_a_preset_even_when_it_repeats_the_default():
    def parse(text):
        return parse_args(cope.Args, cope.PRESETS, ["--device", "cpu", *text.split()])

    assert (parse("").preset, parse("").model) == ("laptop", "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert parse("--model tiny").lr == cope.PRESETS["tiny"]["lr"]
    assert parse("--lr 1e-6").lr == 1e-6 != parse("").lr
    assert "Qwen" in parse("--preset gpu").model and "Qwen" in parse("--preset paper").model


def test_real_webshop_brings_settings_that_a_flag_still_beats():
    def parse(text):
        return parse_args(cope.Args, cope.PRESETS, ["--device", "cpu", *text.split()])

    real, built_in = parse("--data shop"), parse("")
    assert (real.warm_start, real.warm_skill, real.max_context) == (60, 0.85, 1280)
    assert (built_in.warm_start, built_in.warm_skill, built_in.max_context) == (60, 0.6, 4096)
    assert (real.updates, real.minibatches, real.lr, real.episodes_at_once) == (14, 1, 5e-5, 0)
    assert parse("--data shop --warm-start 7").warm_start == 7
    assert parse("--data shop --preset paper").warm_start == 0
    assert parse("--data shop --model tiny").warm_lr == parse("--model tiny").warm_lr
    assert parse("--data games --env alfworld").warm_start == 90
