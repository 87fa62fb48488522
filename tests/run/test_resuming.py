"""A resume after an edit, or after the cache was cleared, destroys nothing and misleads nobody."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import TOY_ENVS, command, everything, plain_model
from peft import PeftModel
from scripts import one_script


@pytest.fixture
def env_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "code").mkdir()
    return Path(shutil.copy(TOY_ENVS, tmp_path / "code" / "mine.py"))


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.fixture
def train(script, env_file, model_folder, tmp_path):
    def train(more="", name="run"):
        flags = [*script.flags, "--env", f"{env_file}:{script.taught}"]
        flags += ["--model", model_folder("llama"), *more.split()]
        script.module.main([*flags, "--out", str(tmp_path / name)])
        return tmp_path / name

    return train


def resume(script, out, *more):
    script.module.main(["--resume", "--out", str(out), *more])


def files(out):
    return {file: file.read_bytes() for file in out.rglob("*") if file.is_file()}


def as_released(out):
    """Earlier releases kept no start in the folder, and knew it only by its weights."""
    shutil.rmtree(out / "start")
    state = json.loads((path := out / "checkpoint" / "state.json").read_text())
    path.write_text(
        json.dumps({k: v for k, v in state.items() if k not in ("vocabulary", "tasks")})
    )


def test_a_model_survives_an_edit_and_a_cleared_cache(script, train, env_file):
    out = train("--warm-start 2 --lora-rank 4")
    model = files(out / "model")
    edit(env_file, "def demonstrate(self, rng, skill):", "def demonstrate(self, rng, _, skill=0):")
    edit(env_file, '["a", "bb"', '["zzz", "yy"')
    command("cache", "--clear")
    adapter = out / "model" / "adapter"
    base = json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"]
    served, ids = PeftModel.from_pretrained(plain_model(base), adapter), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(served(ids).logits, plain_model(out / "model")(ids).logits)
    resume(script, out)
    weights = out / "model" / "model.safetensors"
    assert weights.read_bytes() == model[weights]


@one_script
def test_a_run_needs_neither_its_place_nor_the_run_that_it_started_from(script, train, tmp_path):
    first = train("--model tiny --warm-start 2", "first")
    whole = everything(train(f"--start-from {first} --updates 3", "whole"))
    moved = train(f"--start-from {first}").rename(tmp_path / "moved")
    shutil.rmtree(first)
    command("cache", "--clear")
    resume(script, moved, "--updates", "3")
    assert everything(moved) == whole


@one_script
@pytest.mark.parametrize("warm_start", [0, 2])
def test_a_start_that_cannot_be_rebuilt_is_refused_before_anything_is_written(
    script, train, env_file, warm_start, capsys
):
    as_released(out := train(f"--model tiny --warm-start {warm_start}"))
    stored = files(out)
    edit(env_file, 'page="page"', 'page="note"')
    command("cache", "--clear")
    with pytest.raises(SystemExit, match="2"):
        resume(script, out, "--updates", "3")
    assert "not the one that this run began with" in capsys.readouterr().err
    assert files(out) == stored
    edit(env_file, 'page="note"', 'page="page"')
    resume(script, out)
    assert files(out / "model").items() <= stored.items() and (out / "start").is_dir()


@one_script
@pytest.mark.parametrize("part", ["weights", "tokenizer"])
def test_a_users_model_that_has_changed_is_refused(script, train, model_folder, tmp_path, part):
    start = shutil.copytree(model_folder("llama"), tmp_path / "own")
    stored = files(out := train(f"--model {start}"))
    if part == "weights":
        shutil.copy(out / "model" / "model.safetensors", start)
    else:
        edit(start / "tokenizer.json", "<|endoftext|>", "<|other|>")
    with pytest.raises(SystemExit, match="2"):
        resume(script, out)
    assert files(out) == stored


@pytest.mark.parametrize(
    ("old", "new"),
    [('f"{split}-{i}"', 'f"{split}-{i + 7}"'), ("reward=float(", "reward=0.5 + float(")],
    ids=["tasks", "rewards"],
)
def test_after_an_edit_the_start_is_evaluated_again(script, train, env_file, old, new, capsys):
    out = train("--dev-tasks 4")
    first = everything(out)["eval"]["before"]
    resume(script, out)
    assert "evaluated again" not in capsys.readouterr().out
    edit(env_file, old, new)
    resume(script, out, "--updates", "3")
    assert "evaluated again" in capsys.readouterr().out
    result, fresh = everything(out)["eval"], train("--eval-only", "fresh") / "eval.json"
    assert result["before"]["score"] == json.loads(fresh.read_text())["before"]["score"]
    assert result["before"]["task_ids"] == result["after"]["task_ids"]
    assert result["before"] != first and {"before": first} in result["superseded"]


@one_script
def test_the_best_weights_outlast_an_edit_and_are_tested_again(script, train, env_file):
    def checks():
        return json.loads((out / "checkpoint" / "state.json").read_text())["dev"]

    out = train("--dev-tasks 8 --updates 3")
    best = checks()["checks"][checks()["best"]]
    assert any(outcome for outcome, _ in best["rows"])
    edit(env_file, "reward=float(", "reward=0 * float(")
    resume(script, out)
    (again,) = (check for check in checks()["checks"] if check["at"] == best["at"])
    assert not any(outcome for outcome, _ in again["rows"])


@one_script
def test_a_changed_data_file_counts_too(script, train, env_file, tmp_path, capsys):
    edit(env_file, 'page="page"):', 'page="page", data=None):')
    (data := tmp_path / "data").mkdir()
    (data / "answers.txt").write_text("1")
    out = train(f"--data {data}")
    (data / "answers.txt").write_text("2")
    resume(script, out)
    assert "evaluated again" in capsys.readouterr().out


@one_script
def test_held_out_tasks_that_were_trained_on_are_named(script, train, env_file, capsys):
    out = train()
    edit(env_file, "{split}-{i}", "{dict(test='train', train='test').get(split)}-{i}")
    resume(script, out)
    assert "were training tasks earlier in this run" in capsys.readouterr().out


@one_script
def test_a_stopped_run_goes_on_with_more_updates_and_otherwise_says_why_not(script, run_on, capsys):
    out = run_on("Hopeless", "--updates 12 --tasks-per-update 5 --max-reply-tokens 2")
    resume(script, out)
    assert "give more --updates" in capsys.readouterr().out
    assert len(everything(out)["metrics"]) == 10
    resume(script, out, "--updates", "13")
    assert len(everything(out)["metrics"]) == 13
    assert "Stopped after" not in (out / "report.html").read_text()


@pytest.mark.parametrize("script", ["roft"], indirect=True)
def test_a_collapsed_run_says_why_it_cannot_go_on(script, run_on, monkeypatch, capsys):
    monkeypatch.setattr(script.module, "collapsed", lambda *_: True)
    resume(script, out := run_on("Coin", "--updates 3"), "--updates", "5")
    assert "collapsed, so it cannot go on" in capsys.readouterr().out
    assert len(everything(out)["metrics"]) == 2
