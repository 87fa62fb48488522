"""Codex CLI's rollouts. Their `response_item`s are Responses API items, which events repeat."""

from collections.abc import Iterable, Iterator
from typing import Any

from .messages import is_injected, take_apart


def matches(line: dict[str, Any]) -> bool:
    return isinstance(line.get("payload"), dict) and "type" in line


def is_header(line: dict[str, Any]) -> bool:
    """The first releases wrote bare items, after such a header."""
    return {"id", "timestamp", "instructions"} <= line.keys()


def family(header: dict[str, Any]) -> Any:
    """The session that a fork or a subagent descends from, or else the session itself."""
    relatives = (header.get(key) for key in ("session_id", "forked_from_id"))
    return next((one for one in relatives if one and one != header.get("id")), header.get("id"))


def runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """A fork starts with a copy of its parent's lines. Their header comes after its own."""
    run: dict[str, Any] = {"messages": [], "has_exact_ids": True}
    root = None
    for line in filter(matches, lines):
        kind, payload, items = line["type"], line["payload"], run["messages"]
        if kind == "session_meta":
            yield run
            system, root = (payload.get("base_instructions") or {}).get("text"), family(payload)
            run = {"system": system, "messages": [], "has_exact_ids": True}
        elif kind == "response_item":
            items.append(payload | {"uid": root})  # with a call's id, it is unique
        elif kind == "event_msg" and payload.get("type") == "thread_rolled_back":
            users = [i for i, item in enumerate(items) if item.get("role") == "user"]
            prompts = [i for i in users if not is_injected(take_apart(items[i]))]
            if undone := prompts[max(len(prompts) - payload["num_turns"], 0) :]:
                del items[undone[0] :]
    yield run
