"""Model folders as they are published, and the check of the folders that we write."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
from families import gap, make, plain
from helpers import CHATML, ROOT, make_tokenizer, nudge
from safetensors.torch import load_file, save_file
from scripts import SCRIPTS

import cope
from common import UserError
from common.model import Policy, load_chat, saving

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def quantize(folder, form):
    """Pack the folder's weights, and return a folder with the same values unpacked."""
    weights, packed = load_file(folder / "model.safetensors"), {}
    for key, weight in weights.items():
        is_projection = key.endswith("_proj.weight") and "vision" not in key
        if form == "blocks" and is_projection:
            blocks = weight.view(len(weight) // 16, 16, -1, 16)
            packed[key + "_scale_inv"] = scale = blocks.abs().amax((1, 3)) / 448
            small = (blocks / scale[:, None, :, None]).to(torch.float8_e4m3fn)
            packed[key] = small.view_as(weight)
            weights[key] = (small.float() * scale[:, None, :, None]).view_as(weight)
        elif form == "tensors" and is_projection:  # as Ministral 3 is published
            packed[key + "_scale_inv"] = scale = weight.abs().max() / 448
            packed[key.removesuffix("weight") + "activation_scale"] = torch.tensor(1.0)
            packed[key] = (weight / scale).to(torch.float8_e4m3fn)
            weights[key] = packed[key].float() * scale
        elif form == "mxfp4" and key.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            packed[key + "_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
            packed[key + "_scales"] = torch.full(codes.shape[:3], 127 - 5, dtype=torch.uint8)
            weights[key] = (E2M1[codes] / 2**5).flatten(2).mT.contiguous()
        else:
            packed[key] = weight
    (unpacked := folder.with_name("unpacked")).mkdir()
    (unpacked / "config.json").write_text((folder / "config.json").read_text())
    save_file(weights, unpacked / "model.safetensors", {"format": "pt"})
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    packing = {
        "blocks": {"quant_method": "fp8", "weight_block_size": [16, 16]},
        "tensors": {
            "quant_method": "fp8",
            "weight_block_size": None,
            "activation_scheme": "static",
        },
        "mxfp4": {"quant_method": "mxfp4"},
    }
    edit(folder / "config.json", quantization_config=packing[form])
    return unpacked


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen3", "blocks"), ("qwen3_moe", "blocks"), ("ministral3", "tensors"), ("gpt_oss", "mxfp4")],
)
def test_a_quantized_checkpoint_is_trained_and_saved_in_float32(name, form, rank, tmp_path):
    folder = make(name, tmp_path / "start")
    unpacked = plain(quantize(tmp_path / "start", form))
    policy = Policy(folder, lora_rank=rank)
    assert {weight.dtype for weight in policy.model.parameters()} == {torch.float32}
    assert gap(policy, unpacked) < 1e-4
    nudge(policy.weights().values(), 0.1)
    policy.save(tmp_path / "saved", load_chat(folder))
    assert "quantization" not in (tmp_path / "saved" / "config.json").read_text()
    assert gap(policy, plain(tmp_path / "saved")) < 1e-4


@pytest.mark.parametrize("packing", [{"quant_method": "awq"}, {"quant_method": "new"}, {"bits": 4}])
def test_another_quantization_is_refused_before_its_weights_are_read(packing, tmp_path):
    make("qwen3", tmp_path)
    edit(tmp_path / "config.json", quantization_config=packing)
    with pytest.raises(UserError, match="is quantized with"):
        load_chat(str(tmp_path))


def test_a_checkpoint_that_lacks_a_weight_is_refused(tmp_path):
    weights = load_file(f"{make('qwen3', tmp_path)}/model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="lacks 1 .*up_proj"):
        Policy(str(tmp_path))


def test_a_template_that_takes_no_plain_text_is_refused(tmp_path):
    make("qwen3", tmp_path)
    make_tokenizer("{{ messages[0].content[0].text.strip() }}").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="chat template fails"):
        load_chat(str(tmp_path))


def with_adapter(base, folder, **options):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **options)
    model = peft.get_peft_model(plain(base), config)
    nudge([weight for weight in model.parameters() if weight.requires_grad], 0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"modules_to_save": ["lm_head"]}])
def test_a_peft_folder_is_its_base_with_the_adapter(options, tmp_path):
    model = with_adapter(make("qwen3", tmp_path / "base"), tmp_path / "tuned", **options)
    policy = Policy(str(tmp_path / "tuned"))
    assert gap(policy, model) < 1e-4 < gap(policy, plain(tmp_path / "base"))
    assert policy.weights().keys() == dict(plain(tmp_path / "base").named_parameters()).keys()
    assert load_chat(str(tmp_path / "tuned")).tokenizer.chat_template == CHATML
    make_tokenizer("Own " + CHATML).save_pretrained(tmp_path / "tuned")
    assert load_chat(str(tmp_path / "tuned")).tokenizer.chat_template == "Own " + CHATML


@pytest.mark.parametrize(("place", "rank"), [("base", 0), ("base", 4), ("tuned", 4)])
def test_a_run_from_a_folder_with_an_adapter_saves_a_whole_model(place, rank, tmp_path):
    model = with_adapter(make("qwen3", tmp_path / "base"), tmp_path / place)
    flags = [*SCRIPTS["cope"].flags, "--lora-rank", str(rank), "--out", str(tmp_path / "run")]
    assert gap(Policy(str(tmp_path / place)), model) < 1e-4
    cope.main(["--model", str(tmp_path / place), *flags])
    saved = tmp_path / "run" / "model"
    assert (saved / "model.safetensors").exists() and not (saved / "adapter_config.json").exists()
    assert not rank or gap(Policy(str(saved / "adapter")), plain(saved)) < 1e-4


def test_an_adapter_that_cannot_be_used_is_named_as_one(tmp_path):
    with_adapter(make("qwen3", tmp_path / "base"), tuned := tmp_path / "tuned")
    for base in (None, str(tuned), str(tmp_path / "gone"), make("ministral3", tmp_path / "other")):
        edit(tuned / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(UserError, match="the adapter "):
            Policy(str(tuned))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(plain(tmp_path / "base"), prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(UserError, match="changes the input"):
        Policy(str(tmp_path / "prompt"))


def test_sampling_defaults_that_contradict_each_other_are_saved_as_they_came(tmp_path):
    folder = make("qwen3", tmp_path / "start")
    edit(tmp_path / "start" / "generation_config.json", do_sample=False, temperature=0.6)
    Policy(folder).save(tmp_path / "saved", load_chat(folder))
    assert plain(tmp_path / "saved").generation_config.temperature == 0.6


def change_a_weight(folder):
    for file in folder.glob("*.safetensors"):
        weights = {
            name: weight + 1e-6 * ("1.mlp.up" in name) for name, weight in load_file(file).items()
        }
        save_file(weights, file, {"format": "pt"})


def drop_the_last_file(folder):
    max(folder.glob("*.safetensors")).unlink()


def change_the_config(folder):
    edit(folder / "config.json", hidden_act="tanh")


@pytest.mark.parametrize("file_bytes", [10**9, 1000])
@pytest.mark.parametrize("damage", [change_a_weight, drop_the_last_file, change_the_config])
def test_a_run_whose_saved_model_is_another_does_not_finish(
    damage, file_bytes, model_folder, tmp_path, monkeypatch, capsys
):
    def write(skeleton, weights, folder, write=saving.write):
        checksums = write(skeleton, weights, folder)
        damage(folder)
        return checksums

    monkeypatch.setattr(saving, "write", write)
    monkeypatch.setattr(saving, "FILE_BYTES", file_bytes)
    flags = [*SCRIPTS["cope"].flags, "--model", model_folder("llama"), "--out", str(tmp_path)]
    with pytest.raises(SystemExit, match="2"):
        cope.main([*flags, "--updates", "1"])
    assert "is not the trained one" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


class Hub(BaseHTTPRequestHandler):
    """Answers as Hugging Face does to someone who has not logged in."""

    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(("name", "advice"), [("gated", "ask for access"), ("private", "private")])
def test_a_model_that_needs_a_login_gets_advice_on_logging_in(name, advice, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        env = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "cope.py", *SCRIPTS["cope"].flags, "--model", f"lab/{name}"]
        command += ["--out", str(tmp_path / "run")]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        hub.shutdown()
    said = done.stderr.rpartition("). ")[2]
    assert done.returncode == 2 and advice in said and "hf auth login" in said
    assert "network" not in said
