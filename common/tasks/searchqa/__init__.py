"""Question answering with a search engine, in the protocol of Search-R1 (Jin et al., 2025)."""

import random
import re
from functools import cache
from pathlib import Path

from ...errors import UserError
from ...records import Action, Step
from ...text import find_action, system_prompt
from .engines import Retriever
from .files import Files
from .generated import Generated
from .questions import Passage, is_correct

SYSTEM = (
    "Answer the question. End each reply with one action: <search>words</search> to look "
    "something up, or <answer>a few words</answer> when you know."
)
# The content may not contain an opening tag, so a tag that is only mentioned starts no action.
ACTION = re.compile(r"<(search|answer)>((?:(?!<search>|<answer>).)*?)</\1>", re.DOTALL)
MAX_WORDS = 120  # the most words shown per passage; Search-R1's Wikipedia passages have 100

load_files = cache(Files)  # All instances share one copy.


class SearchQA:
    """`data` is a file of questions or a folder of such files. See docs/searchqa.md."""

    def __init__(
        self,
        data: str | None = None,
        corpus: str | None = None,
        retriever: str | None = None,
        sets: str | None = None,
        train_sets: str | None = None,
        top_k: int = 3,
        thought: bool = False,
    ) -> None:
        self.system = system_prompt(SYSTEM, thought)
        options = {"corpus": corpus, "retriever": retriever, "sets": sets, "train_sets": train_sets}
        for name, value in options.items():
            if not isinstance(value, str | None):
                raise UserError(f"--env-args: {name} must be a string, got {value!r}")
            if value and data is None:
                raise UserError(f"--env-args: {name} needs --data")
        if type(top_k) is not int or top_k < 1:
            raise UserError(f"--env-args: top_k must be a whole number above 0, got {top_k!r}")
        self.source: Generated | Files = (
            Generated() if data is None else load_files(Path(data).expanduser(), **options)
        )
        self.description, self.top_k = self.source.description, top_k

    def tasks(self, split: str) -> list[str]:
        return self.source.tasks(split)

    def reset(self, task: str, *, seed: int) -> Step:
        self.question, self.engine = self.source.open(task)
        self.queries: list[str] = []
        self.passages: list[Passage] = []  # the results of the last search
        messages = [("system", self.system), ("user", self.question.text)]
        facts = self.facts() | {"category": self.question.set, "question": self.question.text}
        return Step(
            messages=[{"role": role, "content": content} for role, content in messages],
            facts=facts | {"multi_hop": self.question.set in self.source.multi_hop_sets},
        )

    def parse(self, text: str) -> Action | None:
        """Parse the first action. Its span includes the tags, because they name the action."""
        if found := find_action(ACTION, text):
            return Action(key=f"{found[1]} {' '.join(found[2].split())}".strip(), span=found.span())
        return None

    def prefetch_turn(self, replies: list[str]) -> None:
        """Send the searches of all episodes to a retriever as one batch, as Search-R1 does."""
        if isinstance(self.engine, Retriever):  # All instances share it.
            actions = (action.key.partition(" ") for action in map(self.parse, replies) if action)
            queries = [content for tool, _, content in actions if tool == "search" and content]
            self.engine.prefetch(queries, self.top_k)

    def step(self, action: Action | None) -> Step:
        tool, _, content = (action.key if action else "").partition(" ")
        if not content:
            refusal = {"role": "user", "content": "Invalid action."}
            return Step(messages=[refusal], valid=False, facts=self.facts())
        if tool == "answer":
            won = is_correct(content, self.question.answers)
            facts = self.facts() | {"claim": content}
            return Step(messages=[], reward=float(won), done=True, success=won, facts=facts)
        self.queries.append(content)
        self.passages = [
            Passage(passage.title, " ".join(passage.text.split()[:MAX_WORDS]))
            for passage in self.engine.search(content, self.top_k)
        ]
        rows = [f"Doc {i}(Title: {p.title}) {p.text}" for i, p in enumerate(self.passages, 1)]
        page = "<information>{}</information>".format("\n".join(rows) or "No results.")
        return Step(
            messages=[{"role": "user", "content": page}], facts=self.facts() | {"query": content}
        )

    def facts(self) -> dict[str, object]:
        """`step` sets `query` to this turn's search, and `claim` to the agent's answer."""
        return {"query": None, "claim": None, "passages": [tuple(p) for p in self.passages]}

    def demonstrate(self, rng: random.Random, skill: float) -> str:
        """Reply as an expert or, with probability 1 - skill, with a bad habit."""
        question, careless = self.question, rng.random() >= skill
        done = sum(query in self.queries for query, _ in question.hops)
        one_hop = len(question.hops) == 1
        if not self.queries and careless:  # Habit: search for several hops at once, or half of one.
            words = question.text.split()
            return f"<search>{' '.join(words[len(words) // 2 :] if one_hop else words)}</search>"
        title = self.passages[0].title if self.passages else ""
        if careless and one_hop and title:  # Habit: answer without reading the passage.
            return f"<answer>{title}</answer>"
        if done == len(question.hops):
            # A wording that the results have teaches a model to read, and another to memorize.
            page = " ".join(map(" ".join, self.passages)).casefold()
            shown = [answer for answer in question.answers if answer.casefold() in page]
            return f"<answer>{(shown or question.answers)[0]}</answer>"
        if careless and self.passages:  # Habit: answer too early, from the results so far.
            return f"<answer>{question.hops[done - 1][1] if done else title}</answer>"
        return f"<search>{question.hops[done][0]}</search>"
