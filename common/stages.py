"""The bookkeeping of agent_reflex.py's stages, each of which can be resumed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from . import other_models, storage
from .chat import Chat
from .endpoint import check_url
from .envs.pool import Environments
from .errors import UserError
from .model.loading import load_chat
from .records import Episode
from .run import tensors as checkpoint
from .run.folder import write_json
from .run.report import Report
from .run.run import Evaluation, Run
from .skill_cards import Card, card_file, read_cards

T = TypeVar("T")
RESFT_METRICS = "resft_metrics.jsonl"


def check_flags(args: Any) -> None:
    if not args.stages:
        raise UserError("--stages takes one or more of rsd, resft and orpo")
    if args.skills and "rsd" in args.stages:
        raise UserError("--skills stands in for RSD: leave rsd out of --stages")
    if args.analyser_url and args.analyser == "rules" and not args.resume:
        raise UserError("--analyser-url needs --analyser, the name of a model on that server")
    if args.analyser_url:
        check_url(args.analyser_url, "--analyser-url")
    noisy = round(args.noisy_share * args.group_size)
    if args.noisy_share and not noisy:
        raise UserError(f"--noisy-share {args.noisy_share} is no rollout of {args.group_size}")
    if args.separate_norm and 1 in (noisy, args.group_size - noisy):
        raise UserError("--separate-norm needs two rollouts of each kind: raise --group-size")


def check_other_models(args: Any) -> None:
    if args.analyser != "rules":
        ask = other_models.asker(args)
        if args.analyser_url:
            ask(["Answer with one word: ready?"])
    for name in args.pool:
        load_chat(name)


class StagedRun(Run):
    RESUMABLE = ("stages", "batches", "min_tasks", "analyser", "analyser_url")

    def __init__(self, args: Any, title: str, report: Report | None = None) -> None:
        check_flags(args)
        super().__init__(args, title, report)
        self.stages: set[str] = set()
        self.given_cards: list[Card] | None = None
        self.author, self.cards_path = args.analyser, self.folder.path / "skills.json"

    def warm_start(self, envs: Environments | None, plays: bool = True, **options: Any) -> Chat:
        if envs and not self.args.eval_only:
            self.plan(envs)
        return super().warm_start(envs, plays, **options)

    def plan(self, envs: Environments) -> None:
        """Choose the stages and read the cards, and validate both before a model loads."""
        args, tuned, updated = self.args, "step" in self.state, self.state["update"] > 0
        if "resft" in args.stages and updated and not tuned:
            raise UserError("this run's ORPO has begun without ReSFT: start another for that")
        # A stage that has begun is always finished.
        self.stages = stages = {*args.stages, *["resft"] * tuned, *["orpo"] * updated}
        if self.cards_path.exists() or args.skills:  # the run's own file may have been edited
            path = self.cards_path if self.cards_path.exists() else Path(args.skills).expanduser()
            file = read_cards(path, envs.services or ["default"])
            self.given_cards, self.author = file.cards, file.analyser
        if envs.no_replay and "resft" in stages and (args.sr or args.ur):
            raise UserError(
                f"SR and UR rewind an episode, which --env {args.env} does not allow: "
                f"{envs.no_replay}. Add --no-sr --no-ur."
            )
        reflects = "resft" in stages and (args.sr or args.kr or args.ur)
        needs_cards = reflects or ("orpo" in stages and args.opd)
        if needs_cards and self.given_cards is None and "rsd" not in stages:
            raise UserError("these --stages need cards: add rsd, or give --skills RUN/skills.json")
        if (reflects or "rsd" in stages) and not args.resume:
            check_other_models(args)

    def save_cards(self, cards: Sequence[Card] | None) -> dict[str, Card]:
        """Write skills.json unless it exists, and return the cards by environment."""
        if cards is not None and not self.cards_path.exists():
            write_json(self.cards_path, card_file(cards, self.author), ensure_ascii=False)
        return {card.environment: card for card in cards or []}

    def once(self, kind: Any, make: Callable[[], T], title: str, *inputs: object) -> T:
        return storage.once(self, kind, make, title, *inputs)

    def play_once(
        self, play: Callable[[], list[Episode]], phase: str, number: int, key: tuple[Any, ...]
    ) -> list[Episode]:
        """Log and store a batch of episodes. Their prompts may hold a card, and are left out."""

        def make() -> list[Episode]:
            self.log_episodes(phase, number, episodes := play())
            played = [episode for episode in episodes if episode.turns and episode.end != "outage"]
            return [replace(e, turns=[replace(t, prompt_ids=[]) for t in e.turns]) for e in played]

        return self.once(list[Episode], make, *key)

    def steps(self, last: int, optimizer: torch.optim.Optimizer) -> Iterator[int]:
        """Like `updates`, for the fine-tuning before them. Its last weights stay in the folder."""
        done, policy = self.state.get("step", 0), self.agent.policy
        self.position = "the end of fine-tuning"
        if done:
            checkpoint.load(self.folder.step(done), policy, optimizer if done < last else None)
        todo = range(done + 1, last + 1)
        with tqdm(todo, "fine-tuning", initial=done, total=last, disable=not todo) as self.progress:
            for step in self.progress:
                yield step
                if step % self.args.save_every == 0 or step == last:
                    kept = optimizer if step < last else None
                    checkpoint.save(self.folder.step(step), policy, kept)
                    self.state["step"] = step
                    self.folder.commit()

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        self.folder.append(RESFT_METRICS, [{"step": step, **metrics}])
        self.progress.set_postfix_str(f"loss {metrics['loss']:.3f}", refresh=False)

    def conclude_resft(self, measure: Callable[[], Evaluation]) -> None:
        if "resft" not in self.state["eval"]:
            self.save_model("resft_model")
            self.evaluate("resft", measure)
