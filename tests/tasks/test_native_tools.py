"""The built-in tasks as a model sees them whose chat template takes tools."""

import json
import shutil

import pytest
from helpers import CHATML, ROOT, TOY_ENVS, lines, make_tokenizer

import cope
from common import Environments, Move, succeeded
from common.run import parse_args
from common.run.warm.demonstrations import demonstrations

BUILT_IN = pytest.mark.parametrize("name", ["tools", "codegym", "swe"])
STOCK = ["--env", f"{ROOT}/examples/stock.py:Stock", "--data", f"{ROOT}/examples/stock.jsonl"]
GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module")
def tool_model(model_folder, tmp_path_factory):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>"
    model = shutil.copytree(model_folder("llama"), tmp_path_factory.mktemp("tools") / "model")
    template = "{{ tools | tojson }}" + CHATML.replace("<|im_end|>", calls)
    make_tokenizer(template).save_pretrained(model)
    return str(model)


def is_described(tools):
    parameters = [
        p for tool in tools for p in tool["function"]["parameters"]["properties"].values()
    ]
    return bool(parameters) and all("description" in parameter for parameter in parameters)


@BUILT_IN
def test_the_expert_still_wins_with_calls_alone(name):
    with Environments(name) as envs:
        envs.native_tools = True
        episodes = demonstrations(envs, 9, skill=1, max_turns=12, seed=0)
    assert all(map(succeeded, episodes))
    assert all(is_described(episode.start.messages[0]["tools"]) for episode in episodes)
    assert {m["role"] for e in episodes for t in e.turns for m in t.step.messages} == {"tool"}


@BUILT_IN
@pytest.mark.parametrize("value", [None, 5, [], "", "a b\nc", "\0", "../x"])
def test_bad_arguments_do_not_crash_it(name, value):
    with Environments(name) as envs:
        envs.native_tools = True
        (episode,) = envs.start(["train-0"], [0])
        for tool, schema in episode.tools.items():
            arguments = {
                key: 1 if key == "line" else value for key in schema["parameters"]["properties"]
            }
            if episode.end is None:
                envs.step([Move(episode, json.dumps({"name": tool, "arguments": arguments}))])
    assert episode.turns and "error" not in episode.extra and not succeeded(episode)


@BUILT_IN
def test_only_a_model_that_takes_tools_gets_the_full_form(name, tool_model, model_folder, tmp_path):
    flags = f"--env {name} --eval-only --warm-start 0 --eval-tasks 1 --max-turns 1".split()
    flags += "--max-reply-tokens 1 --max-context 16000 --no-compile".split()
    for model, is_full in [(tool_model, True), (model_folder("llama"), False)]:
        cope.main([*flags, "--model", model, "--out", str(out := tmp_path / str(is_full))])
        first = lines(out / "episodes.jsonl")[0]["messages"][0]
        assert is_described(first.get("tools", [])) == is_full


def test_an_environment_with_no_demonstrator_gets_a_model_that_can_act(
    script, tool_model, model_folder
):
    def parsed(*flags):
        own = ["--device", "cpu", "--out", "run", *flags]
        return parse_args(script.module.Args, script.module.PRESETS, own)

    default = parsed(*STOCK)
    assert (default.preset, default.model, default.warm_start) == ("zero", GRANITE, 0)
    assert default.lora_rank > 0 and parsed(*STOCK, "--model", GRANITE) == default
    assert parsed(*STOCK, "--model", tool_model).preset == "zero"
    assert parsed("--env", "mcp").preset == parsed("--env", "openenv").preset == "zero"
    assert parsed(*STOCK, "--model", "tiny").preset == "tiny"
    assert parsed(*STOCK, "--model", model_folder("llama")).preset == "laptop"
    assert parsed(*STOCK, "--demos", "logs").preset == "laptop"
    assert parsed("--env", f"{TOY_ENVS}:Doors").preset == parsed().preset == "laptop"


@pytest.mark.parametrize(("more", "preset"), [("pass", "zero"), ("self.demonstrate = 1", "laptop")])
def test_our_protocol_is_asked_for_its_demonstrator_and_its_file_runs_once(
    tmp_path, capsys, more, preset
):
    (file := tmp_path / "own.py").write_text(
        f"print('loaded')\nclass Own:\n    def __init__(self): {more}\n"
        "    def tasks(self, split): return [split]\n    reset = parse = step = None\n"
    )
    args = parse_args(cope.Args, cope.PRESETS, ["--device", "cpu", "--env", f"{file}:Own"])
    with Environments.from_args(args):
        assert args.preset == preset and capsys.readouterr().out == "loaded\n"
