"""Responses API items: alone, as a request and its response, or as NeMo Gym logs them."""

from collections.abc import Iterator
from typing import Any

from ..records import Message
from . import langchain
from .messages import call_message, result, result_message

ARGUMENTS_IN = ("arguments", "input", "action", "operation", "queries", "code")


def is_item(value: dict[str, Any]) -> bool:
    kind = str(value.get("type"))
    return kind == "reasoning" or (kind.endswith(("_call", "_output")) and "call_id" in value)


def as_chat(items: list[dict[str, Any]]) -> list[Message]:
    calls = {i.get("call_id") or i.get("id") for i in items if str(i.get("type")).endswith("_call")}
    return [message for item in items for message in messages_of(item, calls)]


def messages_of(item: dict[str, Any], calls: set[Any]) -> list[Message]:
    """New kinds of call keep coming, so any `*_call` is one. A chat message stays as it is."""
    if item.get("role") or item.get("from") or not isinstance(kind := item.get("type"), str):
        return [item]
    if message := langchain.as_message(item):
        return [message]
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
