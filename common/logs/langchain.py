"""LangChain's messages, as `model_dump`, `messages_to_dict` and `dumpd` write them."""

import re
from typing import Any

from ..records import Message

ROLES = ("human", "ai", "tool", "function", "system")  # It has these as its `type`.
CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
CLASS_NAME = re.compile(r"Message(Chunk)?$")


def role_and_fields(item: dict[str, Any]) -> tuple[str, Any]:
    kind, fields = item.get("type"), item.get("data", item)
    if kind == "constructor" and "kwargs" in item and isinstance(item.get("id"), list):
        kind, fields = "".join(map(str, item["id"][-1:])), item["kwargs"]
    return CLASS_NAME.sub("", str(kind)).lower(), fields


def matches(line: dict[str, Any]) -> bool:
    """Claude Code's sessions have lines of the type `system` too, with other keys."""
    role, fields = role_and_fields(line)
    if role not in ROLES or not isinstance(fields, dict) or "content" not in fields:
        return False
    return role != "system" or fields is not line or "additional_kwargs" in fields


def as_message(item: dict[str, Any]) -> Message | None:
    """Older versions keep a reply's calls only as the provider sent them."""
    role, fields = role_and_fields(item)
    if role not in ROLES:
        return None
    sent = fields.get("additional_kwargs") or {}
    calls = [*(fields.get("tool_calls") or []), *(fields.get("invalid_tool_calls") or [])]
    own = {
        "tool_calls": calls or sent.get("tool_calls"),
        "function_call": sent.get("function_call"),
    }
    if calls and isinstance(blocks := fields.get("content"), list):  # They repeat the calls.
        own["content"] = [
            b for b in blocks if isinstance(b, str) or b.get("type") not in CALL_BLOCKS
        ]
    return fields | own | {"role": role, "is_error": fields.get("status") == "error"}
