"""verl's rollout dumps, which are decoded without special tokens.

Of ChatML's markers, that leaves a role's name and a line break. verl appends a turn straight after
the sampled tokens, so no line break need come before the name.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from ..records import Message

OPENING = re.compile(r"(?:system\n(.*?)\n)?user\n", re.DOTALL)
# A tool's output may have such a line too, so it is matched first and passed over.
REPLY = re.compile(
    r"<tool_response>(?:(?!<tool_response>).)*?</tool_response>|(\nassistant\n)", re.DOTALL
)
TOOLS = re.compile(
    r"\n\n# Tools\n\nYou may call [^<]*<tools></tools> XML tags:\n<tools>\n(.*?)\n</tools>.*",
    re.DOTALL,
)
OTHER_TEMPLATE = "its turns cannot be told apart, since its chat template is not ChatML"


def matches(record: dict[str, Any]) -> bool:
    texts = all(isinstance(record.get(key), str) for key in ("input", "output"))
    return texts and {"score", "step"} <= record.keys()


def exchanges(text: str) -> list[str]:
    """Split before each reply."""
    cuts = [found.span() for found in REPLY.finditer(text) if found[1]]
    starts, stops = [0, *(stop for _, stop in cuts)], [*(start for start, _ in cuts), len(text)]
    return [text[start:stop] for start, stop in zip(starts, stops, strict=True)]


def messages_of(exchange: str, is_last: bool) -> list[Message]:
    """Split a reply from its answer, by the surest sign that it has."""
    reply, sign, answer = exchange.partition("user\n<tool_response>")
    if sign:
        answers = [{"role": "tool", "content": f"<tool_response>{answer}"}]
    else:
        reply, sign, answer = exchange.partition("\nuser\n")
        if not (sign or is_last) and "user\n" in exchange:
            reply, sign, answer = exchange.rpartition("user\n")
        answers = [{"role": "user", "content": answer}] if sign else []
    return [{"role": "assistant", "content": reply.rstrip()}, *answers] if exchange else []


def runs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    opening = OPENING.match(record["input"])
    if not opening or "\nassistant\n" not in record["input"]:
        yield record | {"messages": [], "why_unreadable": OTHER_TEMPLATE}
        return
    prompt, *history, cue = exchanges(record["input"][opening.end() :])
    played = exchanges(cue + record["output"])
    messages: list[Message] = [{"role": "user", "content": prompt}]
    messages += [m | {"is_demo": True} for one in history for m in messages_of(one, False)]
    for number, exchange in enumerate(played, 1):
        messages += messages_of(exchange, is_last=number == len(played))
    system, tools = opening[1] or "", []
    if listed := TOOLS.search(f"\n\n{system}"):  # Training lists them in its own template.
        system = listed.string[: listed.start()].strip()
        tools = [*map(json.loads, listed[1].split("\n"))]
    yield record | {"system": system, "tools": tools, "messages": messages}
