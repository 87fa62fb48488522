"""Recognize the logged runs of an environment's dev and test tasks, which must not be trained."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

from tqdm import tqdm

from ..envs.pool import Environments
from ..records import Message
from .credentials import masked_text

AT_ONCE = 32
COMPARED = 256  # training tasks whose openings are compared with the held-out ones


def openings(messages: Sequence[Message]) -> list[str]:
    """What the user had said after each message before the first reply, which holds the task.

    A note that replaces older turns may follow the task. Stored pairs are masked, so these are too.
    """
    first = takewhile(lambda message: message["role"] != "assistant", messages)
    said = [" ".join(masked_text(m["content"]).split()) for m in first if m["role"] != "system"]
    return [" ".join(said[:count]) for count in range(1, len(said) + 1)]


class HeldOut:
    """A run is recognized by its task's id or, if that is unknown, by its opening."""

    def __init__(self, envs: Environments) -> None:
        self.envs, self.train = envs, set(envs.splits["train"])
        self.ids = dict.fromkeys(envs.splits["dev"] + envs.splits["test"])

    def has(self, task: str | None, messages: Sequence[Message]) -> bool:
        if task in self.ids or task in self.train:
            return task in self.ids
        return not self.own_openings.isdisjoint(openings(messages))

    @cached_property
    def own_openings(self) -> set[str]:
        """An opening that training tasks have too does not tell the tasks apart."""
        shared = self.envs.splits["train"][:COMPARED]
        return self.openings_of([*self.ids]) - self.openings_of(shared)

    def openings_of(self, tasks: list[str]) -> set[str]:
        found = set()
        for first in tqdm(range(0, len(tasks), AT_ONCE), "held-out", leave=False, disable=None):
            some = tasks[first : first + AT_ONCE]
            for episode in self.envs.start(some, [0] * len(some)):
                found.update(openings(episode.start.messages)[-1:])
        return found
