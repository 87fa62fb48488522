"""Qwen Code's sessions: lines like Claude Code's, with messages like Gemini CLI's."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from . import gemini_cli
from .claude_code import original_uuid
from .trees import last_branch

TYPED = (None, "mid_turn_user_message")  # a user line of another subtype is the program's own


def matches(line: dict[str, Any]) -> bool:
    message = line.get("message")
    return "sessionId" in line and isinstance(message, dict) and "parts" in message


def run_of(lines: list[dict[str, Any]]) -> dict[str, Any]:
    messages = []
    for line in filter(matches, last_branch(lines, "uuid", "parentUuid")):
        kind = {"assistant": "gemini", "user": "user", "tool_result": "user"}.get(line["type"])
        entry = {"type": kind, "id": line.get("uuid"), "content": line["message"]["parts"]}
        own = {"uid": original_uuid(line), "injected": line.get("subtype") not in TYPED}
        messages += [message | own for message in gemini_cli.messages_of(entry)]
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    return {"messages": messages, "has_exact_ids": all(call["id"] for call in calls)}


def runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    in_tree = (line for line in lines if "uuid" in line)
    for _, own in groupby(in_tree, lambda line: (line.get("sessionId"), line.get("agentId"))):
        yield run_of([*own])
