"""--thinking, on templates that leave the opening tag to the model and on those that write it."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
from helpers import CHATML, make_tokenizer, user

import roft
from common import Chat, Reply, without_thinking
from common.tasks.webshop import WebShop

TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>\n\n</think>\n\n{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if not enable_thinking %}<think>\n\n</think>\n\n{% else %}OPEN{% endif %}{% endif %}"
)
TEMPLATES = {"model opens": TURNS.replace("OPEN", ""), "opens": TURNS.replace("OPEN", "<think>\n")}
REAL = [pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3", "qwen3_5_think")]


@pytest.fixture(params=[*TEMPLATES, *REAL])
def template(request):
    if request.param in TEMPLATES:
        return TEMPLATES[request.param]
    if not (trl := find_spec("trl")):
        pytest.skip("TRL's package has the models' own templates")
    return (Path(trl.origin).parent / "chat_templates" / f"{request.param}.jinja").read_text()


def chat_of(template, thinking=True):
    return Chat(make_tokenizer(template), thinking=thinking)


@pytest.mark.parametrize("thinking", [False, True])
def test_the_switch_reaches_every_turn_and_a_thought_stays_in_the_history(template, thinking):
    chat = chat_of(template, thinking)
    first = chat.prompt([], [user("one")])
    history = first + chat.encode("hm</think>go") + chat.end_of_turn
    second = chat.prompt(history, [user("two")])
    assert second[: len(history)] == history
    for prompt in (first, second):
        assert chat.decode(prompt).endswith("</think>\n\n") != thinking


def test_a_reply_that_we_write_never_stands_inside_a_thought(template):
    def written(chat, text):
        return chat.decode(chat.prompt([], [user("one")]) + chat.encode_reply(text))

    assert written(chat_of(template), "go") == written(chat_of(template, False), "go")
    thought = "<think>\nhm\n</think>\n\ngo"
    assert written(chat_of(template), thought).endswith(f"assistant\n{thought}")


def test_an_action_in_a_thought_that_was_cut_off_is_not_taken(template):
    chat, shop = chat_of(template), WebShop()
    thought = "" if "<think>" in chat.decode(chat.prompt([], [user("one")])) else "<think>\n"
    thought += "I could\nclick[buy now]\n"
    assert shop.parse(chat.reply_text(chat.encode(thought))) is None
    assert without_thinking(chat.reply_text(chat.encode(thought))) == ""
    text = chat.reply_text(chat.encode(f"{thought}</think>\n\nclick[red]") + chat.end_of_turn)
    assert (shop.parse(text).key, without_thinking(text)) == ("click[red]", "click[red]")


def test_roft_trains_on_its_thinking_and_counts_it_against_a_collapse(template):
    chat = chat_of(template)
    text = f"{'Why did it fail? ' * 20}\n</think>\n\nI ran no test."
    ids = chat.encode(text) + chat.end_of_turn
    target = roft.build_target([1], Reply(ids=ids, logprobs=[0.0] * len(ids), finish="stop"), chat)
    assert chat.tokenizer.decode(target.ids) == f"{text}<|im_end|>\n"
    assert not roft.collapsed([len(target.ids)] * 8, roft.Args.collapse_tokens)
    assert roft.collapsed([len(chat.encode("I ran no test."))] * 8, roft.Args.collapse_tokens)


def test_a_template_with_no_thinking_mode_ignores_the_switch():
    on, off = chat_of(CHATML), chat_of(CHATML, False)
    assert on.prompt([], [user("one")]) == off.prompt([], [user("one")])
    assert on.encode_reply("go") == off.encode_reply("go")


def test_a_model_that_never_thinks_gets_no_thought_from_its_templates_history():
    chat = chat_of(TURNS.replace("not enable_thinking", "false").replace("OPEN", ""), False)
    assert chat.decode(chat.encode_reply("go")) == "go"


def test_an_action_in_gemmas_thought_is_not_taken():
    thought = "<|channel>thought\nclick[buy now]\n"
    assert WebShop().parse(thought) is None
    assert WebShop().parse(f"{thought}<channel|>click[red]").key == "click[red]"


def test_the_flag_reaches_the_prompts_of_a_run(script, model_folder, tmp_path):
    model = shutil.copytree(model_folder("llama"), tmp_path / "model")
    make_tokenizer(TEMPLATES["opens"]).save_pretrained(model)
    for flag, end in (("--thinking", "<think>\n"), ("--no-thinking", "</think>\n\n")):
        out = tmp_path / flag
        script.module.main(
            [*script.flags, "--model", str(model), "--eval-only", flag, "--out", str(out)]
        )
        assert json.loads((out / "checkpoint/state.json").read_text())["prompt"].endswith(end)
