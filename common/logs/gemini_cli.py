"""Gemini CLI's sessions: one JSON object, or JSON Lines that update it."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..records import Message
from .messages import call_message, result_message, uid_of


def matches(record: dict[str, Any]) -> bool:
    return {"sessionId", "projectHash"} <= record.keys()


def parts_of(content: Any) -> list[dict[str, Any]]:
    parts = content if isinstance(content, list) else [content or ""]
    return [{"text": part} if isinstance(part, str) else part for part in parts]


def blocks(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"type": "text" if "text" in part else "file", **part}
        for part in parts
        if part.keys() & {"text", "inlineData", "fileData"} and not part.get("thought")
    ]


def answer(function_response: dict[str, Any], attached: list[dict[str, Any]]) -> Message:
    response = function_response.get("response") or {}
    output = response.get("output", response.get("error", response))
    text = output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    content = [{"type": "text", "text": text}, *attached]
    return result_message(function_response.get("id"), content, "error" in response)


def messages_of(entry: dict[str, Any]) -> Iterator[Message]:
    """Newer versions log a result with its call, and again in a user message. One is dropped."""
    parts = parts_of(entry.get("content"))
    if entry["type"] == "user":
        results = [part["functionResponse"] for part in parts if "functionResponse" in part]
        yield from (answer(result, blocks(parts)) for result in results)
        yield from [] if results else [{"role": "user", "content": blocks(parts)}]
    elif entry["type"] == "gemini" or entry.get("toolCalls"):
        reply, calls = {"reply_id": entry.get("id")}, entry.get("toolCalls") or []
        yield {"role": "assistant", "content": blocks(parts), **reply}
        for call in calls or [part["functionCall"] for part in parts if "functionCall" in part]:
            yield call_message(call["name"], call.get("args"), call.get("id")) | reply
        for call in (call for call in calls if call.get("result")):
            parts = parts_of(call["result"])  # They may include the results of other calls.
            found = [part["functionResponse"] for part in parts if "functionResponse" in part]
            own = [one for one in found if one.get("id") in (None, call.get("id"))]
            result = own[0] if own else {"response": {"output": ""}}
            yield answer(result | {"id": call.get("id")}, blocks(parts))


def runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    def run() -> dict[str, Any]:
        return {
            "messages": [m | uid_of(e) for e in entries.values() for m in messages_of(e)],
            "has_exact_ids": True,
        }

    entries: dict[Any, dict[str, Any]] = {}  # by id: a later line replaces an entry in its place
    for line in lines:
        if matches(line):
            yield run()
            entries = {}
        if line.get("$rewindTo") in entries:
            while entries.popitem()[0] != line["$rewindTo"]:
                pass
        new = [line] if "type" in line else []
        if not entries:  # A later list is the history after a compaction, and lacks earlier calls.
            new += line.get("$set", line).get("messages", [])
        for entry in new:
            entries[entry.get("id", len(entries))] = entry
    yield run()
