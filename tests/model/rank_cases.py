"""Gradients and steps that test_ranks.py computes in one process, and through torchrun in two."""

import json
import sys
from dataclasses import dataclass, field

import torch
from scripts import SCRIPTS, rows

from common.model import Policy, gather, load_chat, ranks
from common.model.sharding import whole
from common.model.torch_sampler import TorchSampler


@dataclass(frozen=True)
class Case:
    model: str = "llama"  # its head is tied
    rows: int = 7
    micro_batch_tokens: int = 10_000
    options: dict = field(default_factory=dict)


CASES = {
    "7 rows": Case(),
    "a rank with nothing": Case(rows=1),
    "unequal numbers of micro-batches": Case(rows=9, micro_batch_tokens=1),
    "untied head": Case("qwen2"),
    "head with a bias": Case("phi", rows=1),
    "recurrent layers": Case("qwen3.5", rows=1),
    "lora": Case(options={"lora_rank": 4}),
    "lora and a rank with nothing": Case(rows=1, options={"lora_rank": 1}),
    "activation checkpointing": Case(options={"activation_checkpointing": True}),
    "bfloat16": Case(options={"dtype": "bfloat16"}),
}

# The other cases test only common/, which any script would drive alike.
IN_EVERY_SCRIPT = ["7 rows", "unequal numbers of micro-batches", "lora and a rank with nothing"]
PAIRS = [(s, title) for s in SCRIPTS for title in (CASES if s == "cope" else IN_EVERY_SCRIPT)]


def flat(tensors):
    return torch.cat([whole(tensor).flatten().cpu() for tensor in tensors])


def compute(script, case, folder, device):
    policy, samples = Policy(folder, device=device, **case.options), rows(case.rows)
    reference, sampler = policy.reference(), TorchSampler(policy, load_chat(folder).stop_ids)
    optimizer = torch.optim.SGD(policy.weights().values(), 0.5)
    script.backward(samples, policy, reference, case.micro_batch_tokens)
    with torch.no_grad():  # between backward and step, this must not leave an old head behind
        policy(samples)
    norm = policy.step(optimizer, max_norm=0.5)
    metrics = script.backward(samples, policy, reference, case.micro_batch_tokens)
    sampler.sync(policy)
    batches = policy.batches(samples, max_tokens=case.micro_batch_tokens)
    return {
        "norm": norm,
        "metrics": dict(metrics),
        "gradient": flat(weight.grad for weight in policy.weights().values()),
        "merged": flat(weight for _, weight in policy.merged_weights()),
        "sampler": flat(sampler.network.model.parameters()).float(),
        "idle": gather([batches.count([])]),
        "held": sum(gradient.numel() for gradient in policy.gradients()),
    }


if __name__ == "__main__":
    folders, device, out = sys.argv[1:]
    torch.compiler.set_stance("force_eager")
    ranks.join(device)
    results = {
        (s, title): compute(
            SCRIPTS[s], CASES[title], json.loads(folders)[CASES[title].model], device
        )
        for s, title in PAIRS
    }
    if ranks.rank() == 0:
        torch.save(results, out)
