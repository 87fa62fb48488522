"""Small models, scripted episodes, and plain versions of what the project computes quickly."""

import json
import os
import random
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import cleanagent
from common import Action, Episode, Move, Reply, Sample, Step, Turn
from common.model import Agent
from common.records import checked, parsed_action

ROOT = Path(__file__).parent.parent
TOY_ENVS = ROOT / "tests" / "toy_envs.py"
RELEASED = ROOT / "tests" / "run"  # archives of the run folders that each release wrote
STAGES = ["contrasts.jsonl", "skills.json", "resft.jsonl", "resft_metrics.jsonl"]
VOCABULARY = 320  # wider than the tokenizer, as Qwen's is

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

ARCHITECTURES = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", {"tie_word_embeddings": False}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3.5": (
        "qwen3_5_text",
        {
            "head_dim": 16,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
    # Caps and a window small enough to matter.
    "gemma2": (
        "gemma2",
        {
            "head_dim": 8,
            "sliding_window": 6,
            "final_logit_softcapping": 2.0,
            "attn_logit_softcapping": 0.5,
            "query_pre_attn_scalar": 8,
        },
    ),
    "mistral": ("mistral", {"sliding_window": 6}),
    "granite": ("granite", {"logits_scaling": 4.0}),
    "moe": (
        "qwen3_moe",
        {"head_dim": 16, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
    ),
    "phi": ("phi", {}),  # its output layer has a bias
}


def make_tokenizer(template, special=("<|im_end|>", "<|im_start|>", "<|endoftext|>")):
    """As in SmolLM2, the pad token is the end of turn."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=list(special),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["user\nassistant\nsearch[red] click[buy now] page"], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=special[0],
        pad_token=special[0],
        chat_template=template,
    )


def with_long_memory(model):
    """As initialized, a recurrent state decays within a token, and would hide its faults."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return model


def random_model(model_type, options):
    config = AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=[0, 2],
        **{"hidden_size": 32} | options,
    )
    torch.manual_seed(0)
    model = with_long_memory(AutoModelForCausalLM.from_config(config))
    nudge(model.parameters(), 0.1)  # biases and norms start as constants, which hides mistakes
    return model


@torch.no_grad()
def nudge(parameters, size=0.02):
    generator = torch.Generator().manual_seed(1)
    for parameter in parameters:
        parameter += size * torch.randn(parameter.shape, generator=generator).to(parameter.device)


def plain_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def plain_logprobs(model, sample, temperature=1.0):
    """The distributions [n, V] and log-probs [n] of a sample, from one ordinary forward pass."""
    logits = model(torch.tensor([sample.prompt_ids + sample.ids])).logits[0]
    distributions = (logits[len(sample.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
    return distributions, distributions[range(len(sample.ids)), sample.ids]


@torch.no_grad()
def largest_gap(model, prompts, replies, temperature=1.0):
    gaps = [
        plain_logprobs(model, Sample(prompt_ids=prompt, ids=reply.ids), temperature)[1]
        - torch.tensor(reply.logprobs)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    return float(torch.cat(gaps).abs().max())


def random_samples(seed, count=12, longest=40):
    """Samples that branch off one another anywhere, repeat, and contain one another."""
    rng, samples, sequences = random.Random(seed), [], [[]]
    for _ in range(count):
        parent = rng.choice(sequences)
        sequence = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        sequence += rng.choices(range(3, 9), k=max(rng.choice([0, longest]), 2 - len(sequence)))
        cut = rng.randint(1, len(sequence) - 1)
        samples.append(Sample(prompt_ids=sequence[:cut], ids=sequence[cut:]))
        sequences.append(sequence)
    return samples


def user(text):
    return {"role": "user", "content": text}


def scripted(chat, texts, success, *, invalid=(), reward=None):
    """An episode of these replies. The action is what follows "! ", or else there is none."""
    episode = Episode(task="task", seed=0, start=Step(messages=[user("page 0")]), end="done")
    for t, text in enumerate(texts):
        last, at = t == len(texts) - 1, text.find("! ")
        action = Action(key=text[at + 2 :].lower(), span=(at + 2, len(text))) if at >= 0 else None
        ids = chat.encode_reply(text)
        turn = Turn(
            shown=episode.unseen,
            prompt_ids=chat.prompt(episode.history(), episode.unseen),
            reply=Reply(ids=ids, logprobs=[-5.0] * len(ids), finish="stop"),
            text=text,
            action=action,
            step=Step(
                messages=[user(f"page {t + 1}")],
                reward=last * (float(success) if reward is None else reward),
                done=last,
                success=success if last else None,
                valid=action is not None and t not in invalid,
            ),
        )
        episode.turns.append(turn)
    return episode


def agent_of(policy=None, reference=None, *, chat=None, sampler=None):
    return Agent(policy, chat, sampler or MagicMock(), reference)


def say(envs, episodes, texts, intercept=None):
    """Hand one scripted reply to each episode."""
    envs.step([Move(e, text) for e, text in zip(episodes, texts, strict=True)], intercept)


def one_update(train, agent, optimizer, groups):
    """Run one iteration of a script's `train(agent, envs, saver, run)`, and return what it logs.

    Its rollout gives the episodes of `groups`, and it steps this optimizer.
    """
    played = [replace(episode, seed=i) for i, group in enumerate(groups) for episode in group]
    envs, saver, run = MagicMock(), MagicMock(), MagicMock()
    envs.tasks.return_value, saver.updates.return_value = ["task"], [2]
    run.wants_group.return_value = False
    module = sys.modules[train.func.__module__]
    with (
        patch.object(module, "rollout", return_value=played),
        patch.object(torch.optim, "AdamW", return_value=optimizer),
        patch.object(agent.policy, "reference", return_value=agent.reference),
    ):
        train(agent, envs, saver, run)
    return run.log.call_args.args[1]


def take_gradient(model):
    """All gradients as one vector. It clears them."""
    trained = [p for p in model.parameters() if p.requires_grad]
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def everything(out):
    """What a run made, apart from how long it took."""
    metrics = lines(out / "metrics.jsonl")
    return {
        "metrics": [{k: v for k, v in row.items() if "seconds" not in k} for row in metrics],
        "episodes": lines(out / "episodes.jsonl"),
        "retrospections": [row for file in out.glob("retrospections.*") for row in lines(file)],
        "stages": [file.read_text() for file in map(out.joinpath, STAGES) if file.exists()],
        "eval": json.loads((out / "eval.json").read_text()),
        "weights": (out / "model" / "model.safetensors").read_bytes(),
    }


def stored_pairs(out):
    """The pairs that a DeLoop run trains and evaluates on, by split."""
    (file,) = out.glob("checkpoint/pairs-*.json")
    return json.loads(file.read_text())


def torchrun(*command, succeeds=True):
    """Runs a file on two ranks, which meet on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    done = subprocess.run(
        [sys.executable, *launcher.split(), *map(str, command)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert (done.returncode == 0) == succeeds, done.stderr[-5000:]
    return done


def played(env, task, policy, max_turns=50):
    """An episode with no tokens. `policy(env, t)` writes reply t, or gives None to stop."""
    episode = Episode(task=task, seed=0, start=checked(env.reset(task, seed=0)), end="turn_limit")
    for t in range(max_turns):
        if (text := policy(env, t)) is None:
            break
        parsed = env.parse(text)
        action, step = parsed_action(parsed), checked(env.step(parsed))
        blank = Reply(ids=[], logprobs=[], finish="stop")
        episode.turns.append(
            Turn(
                shown=episode.unseen,
                prompt_ids=[],
                reply=blank,
                text=text,
                action=action,
                step=step,
            )
        )
        if step.done:
            episode.end = "done"
            break
    return episode


def demonstrator(skill, seed=0):
    rng = random.Random(seed)
    return lambda env, t: env.demonstrate(rng, skill)


def saying(*texts):
    return lambda env, t: texts[t] if t < len(texts) else None


def write_example(page, folder, which=0):
    """Save a doc page's Python block, found by number or name, under the name in its first line."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    code = (dict(enumerate(blocks)) | {block.split()[1]: block for block in blocks})[which]
    (path := folder / code.split()[1]).write_text(code)
    return path


class Completions(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = "\n".join(m["content"] or "" for m in body["messages"])
        self.server.asked.append(question)
        self.server.bodies.append(body)
        self.server.keys.add(self.headers["Authorization"])
        answer = self.server.answer(question)
        message = answer if isinstance(answer, dict) else {"content": answer}
        choice = {"message": {"role": "assistant"} | message, "finish_reason": "stop"}
        completion = json.dumps({"model": body["model"], "choices": [choice]})
        status, text = answer if isinstance(answer, tuple) else (200, completion)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def chat_server(answer):
    """An OpenAI-compatible mock. `answer(question)` gives a text, a message, or (status, body)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Completions) as mock:
        mock.asked, mock.bodies, mock.keys, mock.answer = [], [], set(), answer
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        threading.Thread(target=mock.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield mock
        finally:
            mock.shutdown()


def refused_early(script, flags, out, capsys, monkeypatch):
    """What a script says as it refuses, which must be before any model is built or loaded."""
    monkeypatch.setattr(script.module, "warm_start", None)
    with pytest.raises(SystemExit, match="2"):
        script.module.main([*flags, "--out", str(out)])
    return capsys.readouterr().err


def command(*words):
    """Run the `cleanagent` command in this process."""
    with patch.object(sys, "argv", ["cleanagent", *map(str, words)]):
        cleanagent.main()


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def stored_text(out):
    """All that a run folder holds, apart from its weights."""
    files = [f for f in out.rglob("*") if f.is_file() and f.suffix != ".safetensors"]
    return "\n".join(file.read_text(errors="replace") for file in files)


def running(marker):
    """The processes that have `marker` as a whole argument."""
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):  # it has just ended
            if marker.encode() in file.read_bytes().split(b"\0"):
                found.append(file)
    return found


def eventually(holds, seconds=60):
    """Wait for what another process or thread does in its own time, also on a busy machine."""
    deadline = time.monotonic() + seconds
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
