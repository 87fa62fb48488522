"""OpenCode's sessions, from `opencode export`, and the events of `opencode run --format json`."""

from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from ..records import Message
from .messages import call_message, result_message

SANITIZED = "it was exported with --sanitize, which removes every call's arguments and result"


def matches(record: dict[str, Any]) -> bool:
    entries = record.get("messages")
    first = entries[0] if isinstance(entries, list) and entries else None
    return isinstance(first, dict) and {"info", "parts"} <= first.keys()


def is_event(line: dict[str, Any]) -> bool:
    return "sessionID" in line and isinstance(line.get("part"), dict)


def blocks_of(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [p for p in parts if p["type"] in ("text", "file") and not p.get("ignored")]


def replies_of(parts: list[dict[str, Any]], uid: Any) -> Iterator[Message]:
    """Each step is one reply. A tool's part holds both its call and its result."""
    for _, group in groupby(parts, lambda part: part["type"] == "step-start"):
        step = [*group]
        if blocks := blocks_of(step):
            yield {"role": "assistant", "content": blocks, "uid": uid}
        states = [(part, part["state"]) for part in step if "callID" in part]
        for part, state in states:
            yield call_message(part["tool"], state.get("input"), part["callID"]) | {"uid": uid}
        for part, state in states:
            if state["status"] == "error":
                yield result_message(part["callID"], state["error"], True)
            elif state["status"] == "completed":
                files = [{"type": "file", "url": f["url"]} for f in state.get("attachments") or []]
                text = {"type": "text", "text": state["output"]}
                yield result_message(part["callID"], [text, *files])


def messages_of(entry: dict[str, Any]) -> Iterator[Message]:
    info, parts = entry["info"], entry.get("parts") or []
    is_reply = info["role"] == "assistant"
    if is_reply and not info.get("summary"):  # A fork gives its copies new ids, but keeps times.
        yield from replies_of(parts, (info.get("time") or {}).get("created"))
    elif blocks := blocks_of(parts):
        injected = is_reply or all(block.get("synthetic") for block in blocks)
        yield {"role": "user", "content": blocks, "injected": injected, "summary": is_reply}


def runs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    info = record.get("info") or {}
    undone = (info.get("revert") or {}).get("messageID")
    kept = takewhile(lambda entry: not undone or entry["info"]["id"] != undone, record["messages"])
    messages = [message for entry in kept for message in messages_of(entry)]
    why = SANITIZED if str(info.get("directory")).startswith("[redacted:") else ""
    yield record | {"messages": messages, "has_exact_ids": True, "why_unreadable": why}


def event_runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for _, events in groupby(filter(is_event, lines), lambda event: event["sessionID"]):
        messages = [*replies_of([event["part"] for event in events], None)]
        yield {"messages": messages, "has_exact_ids": True}
