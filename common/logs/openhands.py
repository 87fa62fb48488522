"""OpenHands' events, classic or from its SDK: the `history` of an output.jsonl, or on their own."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from ..records import Message
from .messages import call_message, result_message, uid_of

BOOKKEEPING = {
    "recall", "condensation", "condensation_request", "change_agent_state", "agent_state_changed",
    "null",
}  # fmt: skip


def is_event(value: Any) -> bool:
    if not isinstance(value, dict) or value.get("role"):
        return False
    classic = "source" in value and {"action", "observation"} & value.keys()
    return bool(classic) or str(value.get("kind")).endswith("Event")


def matches(record: dict[str, Any]) -> bool:
    history = record.get("history")
    first = history[0] if isinstance(history, list) and history else None
    bare = isinstance(first, dict) and "action" in first and "role" not in first
    return bare or is_event(first[0] if isinstance(first, list) and first else first)


def classic_call(event: dict[str, Any], args: dict[str, Any]) -> Message:
    """Every call of a reply repeats the whole reply. Results name the event, not the call's id."""
    if not (logged := event.get("tool_call_metadata")):
        arguments = {
            name: value for name, value in args.items() if name not in ("thought", "action")
        }
        return call_message(event["action"], arguments, call_id(event, "id"), args.get("thought"))
    response = logged["model_response"]
    reply = response["choices"][0]["message"]
    calls = reply.get("tool_calls") or []
    i = next((i for i, call in enumerate(calls) if call["id"] == logged["tool_call_id"]), None)
    arguments = args if i is None else calls[i]["function"]["arguments"]
    text = "" if i else reply.get("content")
    message = call_message(logged["function_name"], arguments, call_id(event, "id"), text)
    return message | {"reply_id": response.get("id") if len(calls) > 1 else call_id(event, "id")}


def call_id(event: dict[str, Any], key: str) -> str | None:
    return None if event.get(key) is None else f"event {event[key]}"


def classic_messages(event: dict[str, Any]) -> Iterator[Message]:
    action, args = event.get("action"), event.get("args", event)
    role = "user" if event.get("source") == "user" else "assistant"
    if (action or event.get("observation", "null")) in BOOKKEEPING:
        return
    if not action:
        notes = (event.get("extras") or {}).get("metadata") or {}
        content = f"{notes.get('prefix') or ''}{event['content']}{notes.get('suffix') or ''}"
        failed = event["observation"] == "error" or content.startswith("ERROR:")
        yield result_message(call_id(event, "cause"), content, failed)
    elif action == "system":
        yield {"role": "system", "content": args["content"], "tools": args.get("tools")}
    elif action == "message":
        yield {"role": role, "content": args["content"]}
    elif role == "assistant" and event.get("source") != "environment":
        yield classic_call(event, args)


def sdk_messages(event: dict[str, Any]) -> Iterator[Message]:
    kind, own_id = event["kind"], event.get("tool_call_id")
    if kind == "SystemPromptEvent":
        yield {"role": "system", "content": event["system_prompt"]["text"]}
    elif kind == "MessageEvent":
        yield {name: event["llm_message"][name] for name in ("role", "content")}
    elif kind == "ActionEvent":
        call = event["tool_call"].get("function") or event["tool_call"]
        message = call_message(call["name"], call["arguments"], own_id, event.get("thought"))
        yield message | {"reply_id": event.get("llm_response_id")}
    elif kind == "ObservationEvent":
        seen = event["observation"]
        texts = [seen[key] for key in ("content", "output", "message") if seen.get(key) is not None]
        failed = seen.get("is_error") or seen.get("error")
        yield result_message(
            own_id, next(filter(None, texts), "" if texts else json.dumps(seen)), failed
        )
    elif own_id and (why := event.get("error") or event.get("rejection_reason")):
        yield result_message(own_id, why, True)


def run_of(events: Iterable[dict[str, Any]]) -> dict[str, Any]:
    messages = [
        message | uid_of(event)
        for event in events
        for message in (sdk_messages if "kind" in event else classic_messages)(event)
    ]
    return {"messages": messages, "has_exact_ids": True}


def event_runs(events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    own: list[dict[str, Any]] = []
    for event in filter(is_event, events):
        if event.get("id") == 0 or event.get("kind") == "SystemPromptEvent":  # another run begins
            yield run_of(own)
            own = []
        own.append(event)
    yield run_of(own)


def runs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    # The first versions logged pairs of an action and its observation.
    pairs = [entry if isinstance(entry, list) else [entry] for entry in record["history"]]
    run = run_of(event for pair in pairs for event in pair)
    if record.get("instruction") and all(m["role"] != "user" for m in run["messages"][:2]):
        place = sum(message["role"] == "system" for message in run["messages"][:1])
        run["messages"].insert(place, {"role": "user", "content": record["instruction"]})
    report = record.get("report") or (record.get("test_result") or {}).get("report") or {}
    yield {"resolved": report.get("resolved")} | record | run
