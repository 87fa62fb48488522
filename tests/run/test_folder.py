"""Who can read a run folder, and the context that a run defaults to."""

import json
import subprocess

import pytest
from helpers import ROOT
from scripts import one_script

from common.files import cache_home
from common.run import parse_args
from common.run.presets import within_positions


def test_git_stages_nothing_of_a_run(run_on, tmp_path):
    run_on("Coin", "--eval-only")
    (tmp_path / "notes.txt").write_text("")
    for words in ("init --quiet", "add --all", "ls-files"):
        done = subprocess.run(
            ["git", *words.split()], cwd=tmp_path, capture_output=True, check=True
        )
    assert done.stdout == b"notes.txt\n"


@one_script
def test_what_is_made_from_demos_is_for_its_owner_alone(run_on, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    chat = [{"role": "user", "content": "my page"}, {"role": "assistant", "content": "aa"}]
    (tmp_path / "demos.json").write_text(json.dumps({"messages": chat}))
    (tmp_path / "run").mkdir(0o755)
    out = run_on("Coin", f"--model tiny --demos {tmp_path}/demos.json --warm-start 1")
    assert [folder.stat().st_mode & 0o777 for folder in (out, *cache_home().iterdir())] == [
        0o700
    ] * 3
    (usual := tmp_path / "usual").mkdir()
    assert run_on("Coin", "--eval-only", "other").stat().st_mode == usual.stat().st_mode


@pytest.mark.parametrize(("more", "context"), [("", 300), ("--max-context 500", 500)])
def test_the_default_context_fits_the_models_positions(run_on, model_folder, more, context, capsys):
    short = model_folder("llama", max_position_embeddings=300)
    out = run_on("Coin", f"--model {short} --eval-only {more}")
    assert json.loads((out / "args.json").read_text())["args"]["max_context"] == context
    assert ("past the model's 300" in capsys.readouterr().out) == bool(more)


@pytest.mark.parametrize("env", ["tau2", "bfcl"])
def test_a_long_benchmark_leaves_a_short_model_room_for_its_prompts(script, model_folder, env):
    model, presets = model_folder("qwen2", max_position_embeddings=8192), script.module.PRESETS
    flags = ["--env", env, "--model", model, "--device", "cpu"]
    args = within_positions(parse_args(script.module.Args, presets, flags), presets)
    assert args.max_context == 8192 and args.max_reply_tokens <= 512


@pytest.mark.parametrize("script", ["deloop"], indirect=True)
def test_what_is_mined_from_logs_is_for_its_owner_alone(script, tmp_path):
    log = ROOT / "tests" / "logs" / "samples" / "claude_code_session.jsonl"
    script.module.main(["--logs", str(log), "--mine-only", "--out", str(tmp_path / "run")])
    assert (tmp_path / "run").stat().st_mode & 0o777 == 0o700
    assert (tmp_path / "run" / ".gitignore").exists()
