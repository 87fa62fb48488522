"""A run whose updates come after other stages, each of which can be resumed."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from ..records import Card
from . import checkpoint
from .cards import card_file, read_cards
from .folder import RESFT_METRICS, write_json
from .run import Run


class StagedRun(Run):
    def steps(self, last: int, optimizer: torch.optim.Optimizer) -> Iterator[int]:
        """Like `updates`, for the fine-tuning before them. Its last weights stay in the folder."""
        done, self.position = self.state.get("step", 0), "the end of fine-tuning"
        if done:
            checkpoint.load(self.folder.step(done), self.policy, optimizer if done < last else None)
        todo = range(done + 1, last + 1)
        with tqdm(todo, "fine-tuning", initial=done, total=last, disable=not todo) as self.progress:
            for step in self.progress:
                yield step
                if step % self.args.save_every == 0 or step == last:
                    kept = optimizer if step < last else None
                    checkpoint.save(self.folder.step(step), self.policy, kept)
                    self.state["step"] = step
                    self.folder.commit()

    def log_step(self, step: int, metrics: dict[str, float]) -> None:
        self.folder.append(RESFT_METRICS, [{"step": step, **metrics}])
        self.progress.set_postfix_str(f"loss {metrics['loss']:.3f}", refresh=False)

    def has_begun(self) -> tuple[bool, bool]:
        """Whether there is a checkpoint of the fine-tuning, and one of the updates."""
        return "step" in self.state, self.state["update"] > 0

    def write(self, name: str, rows: Iterable[Any]) -> None:
        self.folder.write(name, rows)

    def load_cards(self, given: str, environments: Sequence[str]) -> list[Card] | None:
        """The run's own skills.json, which its user may have edited, or else the `given` file."""
        own = self.folder.path / "skills.json"
        if not (own.exists() or given):
            return None
        file = read_cards(own if own.exists() else Path(given).expanduser(), environments)
        self.author = file.analyser
        return file.cards

    def save_cards(self, cards: Sequence[Card], analyser: str = "") -> None:
        """Never over a file that is there."""
        path = self.folder.path / "skills.json"
        if not path.exists():
            content = card_file(cards, analyser or self.author)
            write_json(path, content, ensure_ascii=False)
