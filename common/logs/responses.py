"""Responses API items: alone, as a request and its response, or as NeMo Gym logs them."""

import re
from collections.abc import Iterator
from typing import Any

from ..records import Message
from .messages import call_message, result, result_message

ARGUMENTS_IN = ("arguments", "input", "action", "operation", "queries", "code")
LANGCHAIN_ROLES = ("human", "ai", "tool", "function", "system")  # It has these as its `type`.
CALL_BLOCKS = ("tool_use", "tool_call", "function_call")
LANGCHAIN_CLASS = re.compile(r"Message(Chunk)?$")


def is_item(value: dict[str, Any]) -> bool:
    kind = str(value.get("type"))
    return kind == "reasoning" or (kind.endswith(("_call", "_output")) and "call_id" in value)


def as_chat(items: list[dict[str, Any]]) -> list[Message]:
    calls = {i.get("call_id") or i.get("id") for i in items if str(i.get("type")).endswith("_call")}
    return [message for item in items for message in messages_of(item, calls)]


def langchain_message(fields: dict[str, Any], role: str) -> Message:
    """Older versions keep a reply's calls only as the provider sent them."""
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


def messages_of(item: dict[str, Any], calls: set[Any]) -> list[Message]:
    """New kinds of call keep coming, so any `*_call` is one. A chat message stays as it is."""
    if item.get("role") or item.get("from") or not isinstance(kind := item.get("type"), str):
        return [item]
    if kind == "constructor" and "lc" in item:  # as LangChain's `dumpd` writes a message
        return messages_of({"type": item["id"][-1]} | item["kwargs"], calls)
    if (role := LANGCHAIN_CLASS.sub("", kind).lower()) in LANGCHAIN_ROLES:
        return [langchain_message(item.get("data", item), role)]
    call_id = item.get("call_id") or item.get("id")
    if kind.endswith("_output"):
        output = item.get("output", item.get("tools"))
        if calls and call_id not in calls:  # a harness's answer to a reply that made no call
            return [{"role": "user", "content": result(output, None).text, "injected": True}]
        return [result_message(call_id, output)]
    if not kind.endswith("_call"):  # reasoning, or bookkeeping
        return []
    arguments: Any = next((item[key] for key in ARGUMENTS_IN if item.get(key) is not None), {})
    if kind == "custom_tool_call" or isinstance(arguments, list):
        arguments = {"input": arguments}
    call = call_message(item.get("name") or kind, arguments, call_id) | {"uid": item.get("uid")}
    own = [item[key] for key in ("output", "outputs", "results", "error") if item.get(key)]
    return [call, *(result_message(call_id, output) for output in own[:1])]  # the server ran it


def matches(record: dict[str, Any]) -> bool:
    lists = (record.get(key) for key in ("input", "items", "output"))
    has_items = any(isinstance(x, list) and x and isinstance(x[0], dict) for x in lists)
    return has_items or "responses_create_params" in record


def runs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    request, response = record.get("responses_create_params") or record, record.get("response")
    given = request.get("input") or request.get("items") or []
    given = [{"role": "user", "content": given}] if isinstance(given, str) else given
    output = (response if isinstance(response, dict) else record).get("output") or []
    if isinstance(output, str):
        output = [{"role": "assistant", "content": output}]
    elif output and isinstance(output[-1], list):  # Aviary logs the whole history after each step.
        given, output = [], output[-1]
    own = {"system": request.get("instructions"), "tools": request.get("tools")}
    yield record | own | {"messages": [*given, *output]}
