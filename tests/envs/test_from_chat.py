"""Episodes from chat messages, and the docs' recipe that adds CoPE's forecasts to TRL."""

import json
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    make_tokenizer,
    plain_logprobs,
    plain_model,
    relative_error,
    scripted,
    take_gradient,
    user,
    write_example,
)

import cope
from common import Sample, episode_from_chat, score, succeeded

TEXTS = ["a! search[red]", "no action", "c! click[buy now]"]


def after_the_mark(text):
    at = text.find("! ")
    return {"key": text[at + 2 :], "span": (at + 2, len(text))} if at >= 0 else None


def test_a_chat_gives_the_targets_of_the_episode_that_it_records(chat):
    played = [scripted(chat, TEXTS, won) for won in (True, False)]
    rebuilt = [
        episode_from_chat(e.messages(), score(e), chat, parse=after_the_mark) for e in played
    ]
    ours, theirs = (cope.build_targets(group, 1, chat, cope.Args()) for group in (played, rebuilt))
    assert {target.kind for target in ours} == {"policy", "forecast"}
    for a, b in zip(ours, theirs, strict=True):
        assert vars(a) | {"old_logprobs": []} == vars(b) | {"old_logprobs": []}
    assert [e.messages() for e in rebuilt] == [e.messages() for e in played]


@pytest.mark.parametrize(
    ("rewards", "success", "total", "won"),
    [
        (1, None, 1, True),
        (np.float32(0.5), None, 0.5, False),
        (torch.tensor(1.0), None, 1, True),
        ([0.25, 0.25, 0.5], None, 1, True),
        (np.array([0, 0, 1]), False, 1, False),
        (0.3, True, 0.3, True),
    ],
)
def test_rewards_and_the_verdict(chat, rewards, success, total, won):
    messages = scripted(chat, TEXTS, True).messages()[:-1]  # a chat may end with a reply
    episode = episode_from_chat(messages, rewards, chat, success=success)
    assert (score(episode), succeeded(episode)) == (total, won)


@pytest.mark.parametrize(
    ("messages", "rewards", "message"),
    [
        ([user("hi")], 1, "at least one assistant message"),
        ([user("hi"), {"role": "assistant", "content": "a"}], [0, 1], "2 rewards for 1"),
        ([user("hi"), {"role": "assistant", "content": "a"}], float("nan"), "reward is nan"),
        ([user("hi"), {"role": "assistant", "tool_calls": [{"name": "f"}]}], 1, "tool_calls"),
    ],
)
def test_a_chat_that_cannot_be_read_is_refused(chat, messages, rewards, message):
    with pytest.raises(ValueError, match=message):
        episode_from_chat(messages, rewards, chat)


def press(key: int) -> str:
    """Press a key.

    Args:
        key: a digit
    """
    return "Click."


def call(key):
    return f"<tool_call>\n{json.dumps({'name': 'press', 'arguments': {'key': key}})}\n</tool_call>"


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
def test_the_trl_recipe_adds_lambda_times_equation_5(model_folder, tmp_path):
    import trl
    from datasets import Dataset
    from transformers import TrainerCallback

    template = Path(trl.__file__).with_name("chat_templates") / "qwen2_5.jinja"
    tokenizer, folder = make_tokenizer(template.read_text()), model_folder("llama")
    prompt, keys = [user("The code is 1 2.")], [1, 7, 1, 1]  # each rollout's first key

    def generate(prompts, *_, **__):  # a random model would never call a tool
        turns = [tokenizer.decode(ids).count("Click.") for ids in prompts]
        texts = [[call(key), call(2), "Done."][t] for key, t in zip(keys, turns, strict=True)]
        return [tokenizer.encode(text + "<|im_end|>") for text in texts], None, None

    def reward(completions, **_):
        return [
            float(c[0]["tool_calls"][0]["function"]["arguments"]["key"] == 1) for c in completions
        ]

    def gradient(trainer_class):
        model, seen = plain_model(folder), []

        class Keep(TrainerCallback):
            def on_pre_optimizer_step(self, *_, **__):
                seen.append(take_gradient(model))

        config = trl.GRPOConfig(
            str(tmp_path), use_cpu=True, bf16=False, max_steps=1, max_grad_norm=0, report_to="none",
            num_generations=2, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            max_completion_length=600, save_strategy="no",
        )  # fmt: skip
        data = Dataset.from_dict({"prompt": [prompt] * 2})
        options = {"train_dataset": data, "processing_class": tokenizer, "callbacks": [Keep()]}
        trainer = trainer_class(model, reward, args=config, tools=[press], **options)
        trainer._generate_single_turn = generate
        trainer.train()
        return seen[0]

    recipe = runpy.run_path(str(write_example("copying.md", tmp_path, 1)))["ForecastTrainer"]
    added = gradient(recipe) - gradient(trl.GRPOTrainer)

    # All successes are alike, so Eq. 5 is the loss of one of them, for both tasks.
    model, actions, history = plain_model(folder), [call(1), call(2), "Done."], list(prompt)
    for t, action in enumerate(actions):
        ask = "Forecast your next 3 actions, one per line."
        messages = [*history, user(ask)] if t else [user(f"{prompt[0]['content']}\n\n{ask}")]
        text = tokenizer.apply_chat_template(
            messages, tools=[press], add_generation_prompt=True, tokenize=False
        )
        answer = tokenizer.encode("\n".join(actions[t:]) + "<|im_end|>")
        sample = Sample(prompt_ids=tokenizer.encode(text), ids=answer)
        (-cope.Args.aux_coef * plain_logprobs(model, sample)[1].sum()).backward()
        history += [{"role": "assistant", "content": action}, {"role": "tool", "content": "Click."}]
    assert relative_error(added, take_gradient(model)) < 1e-4
