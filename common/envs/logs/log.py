"""A recorded run of an agent, in the one form that every format is read into."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

from ...records import Episode, Message
from ..parsing import expect


@dataclass(kw_only=True, slots=True)
class Call:
    """One tool call."""

    key: str  # canonical: the tool's name first, and no trace of the arguments' spacing or order
    observation: str | None = None  # None: the log has no result, which differs from an empty one
    reply: str = ""  # the agent's message, with this call alone
    place: int = 0  # of that message in the log
    turn: int = 0  # its number among the agent's messages
    user_turn: int = 0  # how often the user had spoken by then
    forgotten: range = range(0)  # the places of the messages that its prompt had lost,
    note: str = ""  # and what stood in for them

    @property
    def tool(self) -> str:
        return re.split(r"[\s\[(]", self.key, maxsplit=1)[0]


@dataclass(frozen=True, kw_only=True)
class Pair:
    """Two replies to one prompt."""

    prompt: list[Message]
    chosen: str
    rejected: str
    tools: str = "[]"  # the schemas that the prompt offers, as JSON
    run: str = ""  # where it was mined

    def as_row(self) -> dict[str, Any]:
        """In TRL's conversational form."""
        replies = {"chosen": self.chosen, "rejected": self.rejected}
        return vars(self) | {k: [{"role": "assistant", "content": v}] for k, v in replies.items()}


@dataclass(frozen=True, kw_only=True)
class Log:
    name: str
    messages: list[Message] = field(default_factory=list)  # a role and text each
    calls: list[Call] = field(default_factory=list)
    tools: str = "[]"

    def pair(self, rejected: Call, chosen: Call) -> Pair:
        """Both replies, after the prompt that the agent had for the rejected one."""
        lost, before = rejected.forgotten, self.messages[: rejected.place]
        note = [{"role": "user", "content": rejected.note}] if rejected.note else []
        prompt = before[: lost.start] + note + before[lost.stop :]
        replies = {"chosen": chosen.reply, "rejected": rejected.reply}
        return Pair(prompt=prompt, **replies, tools=self.tools, run=self.name)

    @classmethod
    def of(cls, episode: Episode) -> Self:
        return cls.from_row(episode.as_row(), f"{episode.task}/{episode.seed}")

    @classmethod
    def from_row(cls, row: dict[str, Any], name: str) -> Self:
        """From a row of episodes.jsonl. A reply made no call if it held no action, or crashed."""
        messages = [
            {key: expect(message[key], str, key) for key in ("role", "content")}
            for message in row["messages"]
        ]
        places = [turn["place"] for turn in row["turns"]] + [len(messages)]
        calls = [
            Call(
                key=expect(turn["action"], str, "action"),
                observation="\n".join(
                    m["content"] for m in messages[places[t] + 1 : places[t + 1]]
                ),
                reply=messages[places[t]]["content"],
                place=places[t],
                turn=t,
                forgotten=range(places[0], places[turn.get("first", 0)]),
                note=turn.get("note", ""),
            )
            for t, turn in enumerate(row["turns"])
            if turn["action"] is not None and not turn.get("crashed")
        ]
        tools = json.dumps(row["messages"][0].get("tools", []) if messages else [])
        return cls(name=name, messages=messages, calls=calls, tools=tools)
