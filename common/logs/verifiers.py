"""verifiers' results.jsonl: a rollout is a `prompt` and its `completion`."""

import json
from collections.abc import Iterator
from typing import Any

from ..records import Message


def matches(record: dict[str, Any]) -> bool:
    """A rollout that crashed may have no completion."""
    return "prompt" in record and bool(record.keys() & {"completion", "example_id"})


def messages_of(given: Any, role: str) -> list[Message]:
    return [{"role": role, "content": given}] if isinstance(given, str) else given


def unpacked(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) and value.startswith("{") else value


def runs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    prompt = messages_of(record["prompt"] or [], "user")
    messages = [*prompt, *messages_of(record.get("completion") or [], "assistant")]
    for i, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list):  # Each is stored as JSON text.
            message["tool_calls"] = [*map(unpacked, calls)]
        message["is_demo"] = i < len(prompt)
    # Its `task` names the environment. The row's number stands in for an id that `info` lacks.
    own = {
        "messages": messages,
        "task": record.get("example_id", record.get("id")),
        "tools": record.get("tool_defs") or record.get("oai_tools") or record.get("tools"),
    }
    info = unpacked(record.get("info"))
    ids = {k: info.get(k) for k in ("task_id", "instance_id")} if isinstance(info, dict) else {}
    yield ids | record | own
