"""pi's sessions. They are trees, and the branch that was written last is read."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..records import Message
from .messages import result_message, uid_of
from .trees import last_branch

MESSAGES = ("message", "message_end")  # the second is from `pi --mode json`


def matches(line: dict[str, Any]) -> bool:
    speaks = line.get("type") in MESSAGES and isinstance(line.get("message"), dict)
    return speaks or (line.get("type") == "session" and "cwd" in line)


def messages_of(message: dict[str, Any], number: int) -> Iterator[Message]:
    role, content = message["role"], message.get("content") or ""
    if role == "assistant":
        parts: list[Any] = content if isinstance(content, list) else []
        blocks = [b | {"type": "tool_use"} if b["type"] == "toolCall" else b for b in parts]
        yield from [{"role": role, "content": blocks, "reply_id": number}] * bool(blocks)
    elif role == "toolResult":
        yield result_message(message["toolCallId"], content, message.get("isError"))
    elif role == "bashExecution":  # a command that the user ran
        yield {"role": "user", "content": f"$ {message['command']}\n{message['output']}"}
    elif content:
        yield {"role": "user", "content": content, "injected": role != "user"}


def run_of(entries: list[dict[str, Any]]) -> dict[str, Any]:
    spoken = [e for e in last_branch(entries, "id", "parentId") if e.get("type") in MESSAGES]
    messages = [
        message | uid_of(entry)
        for number, entry in enumerate(spoken, 1)
        for message in messages_of(entry["message"], number)
    ]
    return {"messages": messages, "has_exact_ids": True}


def runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for line in lines:
        if line.get("type") == "session":
            yield run_of(entries)
            entries = []
        elif line.get("type") in MESSAGES or "parentId" in line:
            entries.append(line)
    yield run_of(entries)
