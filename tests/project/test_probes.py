"""The mechanism probes in benchmarks/, on random models."""

import json
import re
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT, agent_of, plain_logprobs, plain_model, scripted

import roft
from benchmarks import card_effect, probing
from benchmarks import retrospection_effect as probe
from common import Reply, Sample
from common.model import Policy
from common.model.torch_sampler import TorchSampler


def test_each_condition_shows_its_card_on_the_same_tasks(model_folder, chat, tmp_path, monkeypatch):
    services = ["bank", "desk", "shop"]
    cards = [{"environment": s, "bad_patterns": [f"lesson-{s}"], "skills": []} for s in services]
    (tmp_path / "skills.json").write_text(json.dumps({"version": 1, "cards": cards}))
    shown, sample = [], TorchSampler.sample

    def spy(self, prompts, **options):
        shown.append([chat.tokenizer.decode(prompt) for prompt in prompts])
        return sample(self, prompts, **options)

    monkeypatch.setattr(TorchSampler, "sample", spy)
    flags = f"--model {model_folder('llama')} --skills {tmp_path}/skills.json --eval-tasks 3"
    flags += f" --max-turns 1 --max-reply-tokens 2 --no-compile --out {tmp_path}/out"
    wins = card_effect.main(flags.split())
    none, own, other = (
        {
            next(s for s in services if f"You run a {s}" in prompt): [
                s for s in services if f"lesson-{s}" in prompt
            ]
            for prompt in prompts
        }
        for prompts in shown
    )
    assert none == {s: [] for s in services} and own == {s: [s] for s in services}
    assert other == {"bank": ["desk"], "desk": ["shop"], "shop": ["bank"]}
    assert json.loads((tmp_path / "out" / "probe.json").read_text())["success"] == wins
    with pytest.raises(SystemExit, match="2"):  # it never overwrites a result
        card_effect.main(flags.split())


def test_a_difference_is_paired():
    assert probing.difference([10, 21, 32], [9, 19, 29]) == "+2.00 ± 2.48"  # 4.303 / sqrt(3)


def test_shifts_are_those_of_plain_training_from_the_start_on_one_case(model_folder, chat):
    cases = []
    for word in ("oak", "elm", "fir"):
        h = chat.prompt([], [{"role": "user", "content": f"Why {word}?"}])
        reply = Reply(ids=chat.encode_reply(f"Not {word}."), logprobs=[], finish="stop")
        written = [SimpleNamespace(target=roft.build_target(h, reply, chat))]
        episodes = scripted(chat, [word], False), scripted(chat, ["ash", word * 2], True)
        cases.append(probe.Case(*episodes, written))
    args = roft.Args(updates=2, lr=1e-3, max_grad_norm=1e9, mode="offline")
    found = probe.shifts(agent_of(Policy(model_folder("llama")), chat=chat), cases, args)

    def odds(model, case):
        expert, failure = (
            sum(
                plain_logprobs(model, Sample(prompt_ids=t.prompt_ids, ids=t.reply.ids))[1].sum()
                for t in episode.turns
            )
            for episode in (case.expert, case.failure)
        )
        return (expert - failure).item()

    start, model = (plain_model(model_folder("llama")) for _ in range(2))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.98), weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        (-plain_logprobs(model, cases[2].written[0].target)[1].mean()).backward()
        optimizer.step()
    expected = [odds(model, case) - odds(start, case) for case in (cases[2], cases[0])]
    assert [found["own"][2], found["other"][0]] == pytest.approx(expected, abs=2e-3)
    assert abs(expected[0] - expected[1]) > 0.02


def test_the_retrospection_probe_reports_each_failed_task(
    model_folder, tmp_path, monkeypatch, capsys
):
    flags = f"--model {model_folder('llama')} --env webshop --tasks-per-update 2 --updates 1"
    flags += " --max-reply-tokens 2 --max-retrospection-tokens 3 --lr 1e-3 --no-compile"
    flags = f"{flags} --out {tmp_path}/out".split()
    with pytest.raises(SystemExit, match="2"):  # a random model never finishes a retrospection
        probe.main(flags)
    assert "only 0 failed attempts had a retrospection" in capsys.readouterr().err

    sample = TorchSampler.sample
    monkeypatch.setattr(
        TorchSampler, "sample", lambda *a, **k: [replace(r, finish="stop") for r in sample(*a, **k)]
    )
    found = probe.main(flags)
    saved = json.loads((tmp_path / "out" / "probe.json").read_text())
    assert saved["log_odds"] == found and all(found["own"]) and found["own"] != found["other"]
    assert [len(texts) for texts in saved["retrospections"].values()] == [4, 4]


def test_the_docs_tables_are_those_of_the_stored_probes():
    page, stored = (ROOT / "docs" / "results.md").read_text("utf-8"), ROOT / "benchmarks/results"
    rows = re.findall(r"^\| (\de-\d) \| (.*) \|$", page, re.M)
    assert len(rows) == len(list(stored.glob("retrospections-*.json"))) > 0
    for lr, row in rows:
        found = json.loads((stored / f"retrospections-{lr}.json").read_bytes())["log_odds"]
        own, other = found["own"], found["other"]
        assert row == f"{fmean(own):+.2f} | {fmean(other):+.2f} | {probing.difference(own, other)}"
