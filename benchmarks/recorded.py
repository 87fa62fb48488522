"""A finished run's two models, and the held-out episodes that the first of them played."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from common import Sample, UserError
from common.envs import Env, env_factory
from common.model import Policy, load_chat
from common.model.hardware import pick_device


@dataclass(frozen=True)
class Scored:
    """One recorded reply, under the model before training and after."""

    text: str
    ids: list[int]
    before: Tensor  # [n, V], log-probs
    after: Tensor


class Recorded:
    """Works for a run of any script, unless it compressed its history."""

    def __init__(self, run: Path, episodes: int, device: str) -> None:
        needed = ["args.json", "checkpoint/state.json", "episodes.jsonl", "model"]
        if missing := [name for name in needed if not (run / name).exists()]:
            raise UserError(f"{run} is not a finished run: it has no {missing[0]}")
        args, state = (json.loads((run / name).read_bytes()) for name in needed[:2])
        args = args["args"]
        if args.get("memory", "full") != "full" or args.get("history_turns"):
            raise UserError(f"{run} compressed its prompts, so its episodes do not show them")
        with (run / "episodes.jsonl").open("rb") as file:
            rows = [row for row in map(json.loads, file) if row["phase"] == "before"]
        self.episodes = [row for row in rows if row["end"] != "error" and row["turns"]][:episodes]
        if episodes < 1 or not self.episodes:
            raise UserError("there are no episodes to score: check --episodes")
        self.env: Env = env_factory(args["env"], data=args["data"], env_args=args["env_args"])()
        start = str(run / "start") if (run / "start").is_dir() else state["start"]
        self.chat = load_chat(start, thinking=args.get("thinking", False))
        self.models = [start, str(run / "model")]
        self.device = pick_device(device)

    @torch.no_grad()
    def scored(self) -> Iterator[tuple[dict[str, Any], list[Scored]]]:
        """Each episode with its replies, which are encoded again from their text."""
        policies = [Policy(name, device=self.device) for name in self.models]
        for row in tqdm(self.episodes, "scoring", leave=False):
            messages, places = row["messages"], [turn["place"] for turn in row["turns"]]
            samples = [
                Sample(
                    prompt_ids=self.chat.encode_chat(messages[:place]),
                    ids=self.chat.encode_reply(messages[place]["content"]),
                )
                for place in places
            ]
            sizes = [len(sample.ids) for sample in samples]
            both = [policy(samples).logits().log_softmax(-1).split(sizes) for policy in policies]
            replies = zip(places, samples, *both, strict=True)
            yield row, [Scored(messages[p]["content"], s.ids, a, b) for p, s, a, b in replies]
