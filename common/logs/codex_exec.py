"""The events of `codex exec --json`. They hold neither the prompt nor the text of a patch."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..records import Message
from .messages import call_message, result_message

NO_CALLS = {"reasoning", "todo_list", "plan", "error"}
BOOKKEEPING = {"id", "type", "status"}


def matches(line: dict[str, Any]) -> bool:
    kind = str(line.get("type"))
    return kind == "thread.started" or (kind.startswith("item.") and "item" in line)


def messages_of(item: dict[str, Any]) -> Iterator[Message]:
    kind, has_ended = item["type"], item.get("status") != "in_progress"
    output: Any = None
    if kind == "agent_message":
        yield {"role": "assistant", "content": item["text"]}
    elif kind == "command_execution":
        yield call_message("shell", {"command": item["command"]}, item["id"])
        output = f"Exit code: {item.get('exit_code')}\nOutput:\n{item.get('aggregated_output', '')}"
    elif kind == "mcp_tool_call":
        yield call_message(f"{item['server']}__{item['tool']}", item.get("arguments"), item["id"])
        result = item.get("result") or {}
        output = result.get("content") or result.get("structured_content") or item.get("error")
    elif kind not in NO_CALLS:
        # These get no result, or two different patches to one file would look like a loop.
        arguments = {key: value for key, value in item.items() if key not in BOOKKEEPING}
        yield call_message("apply_patch" if kind == "file_change" else kind, arguments, item["id"])
    if has_ended and output is not None:
        yield result_message(item["id"], output, item.get("status") != "completed")


def run_of(items: dict[str, Any]) -> dict[str, Any]:
    messages = [message for item in items.values() for message in messages_of(item)]
    return {"messages": messages, "has_exact_ids": True}


def runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    items: dict[str, Any] = {}  # the last state of each, in the order of their starts
    for line in filter(matches, lines):
        if line["type"] == "thread.started":
            yield run_of(items)
            items = {}
        else:
            items[line["item"]["id"]] = line["item"]
    yield run_of(items)
