"""Claude Code's sessions, and its stream-json output. Each subagent is a run of its own."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from ..records import Message

IDS = {"sessionId", "session_id", "leafUuid", "messageId"}  # its bookkeeping lines have one


def speaks(line: dict[str, Any]) -> bool:
    return line.get("type") in ("user", "assistant") and isinstance(line.get("message"), dict)


def matches(line: dict[str, Any]) -> bool:
    return speaks(line) or ("type" in line and bool(line.keys() & IDS))


def original_uuid(line: dict[str, Any]) -> Any:
    """A fork copies each line, with its uuid or with a new one."""
    return (line.get("forkedFrom") or {}).get("messageUuid") or line.get("uuid")


def as_spoken(line: dict[str, Any]) -> dict[str, Any]:
    """What reaches the agent during its turn is logged as an attachment, and not as a message."""
    queued = line.get("attachment")
    if not (isinstance(queued, dict) and queued.get("type") == "queued_command"):
        return line
    is_typed = queued.get("commandMode", "prompt") == "prompt" and not queued.get("isMeta")
    if origin := queued.get("origin"):
        is_typed = origin.get("kind") == "human"
    return line | {"type": "user", "message": {"content": queued["prompt"]}, "isMeta": not is_typed}


def is_prompt(line: dict[str, Any]) -> bool:
    """Whether the user typed it. Results are user messages too, and so are the program's notes."""
    content = line["message"].get("content")
    kinds = {block.get("type") for block in content} if isinstance(content, list) else set()
    written_for_user = line.get("isMeta") or line.get("isCompactSummary")
    return line["type"] == "user" and "tool_result" not in kinds and not written_for_user


def runs(lines: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Read in file order: parallel calls fork the tree of `parentUuid`, so one path loses some."""
    threads: dict[Any, list[Message]] = defaultdict(list)  # None is the main one
    thread_of: dict[Any, Any] = {}  # by uuid
    prompts: dict[Any, int] = {}  # the place of the prompt that follows a uuid
    session = None
    for line in map(as_spoken, lines):
        uuid, parent = line.get("uuid"), line.get("parentUuid")
        if not speaks(line):
            thread_of |= {uuid: thread_of.get(parent)} if uuid else {}  # It can be a parent.
            continue
        own, message = line.get("sessionId") or line.get("session_id"), line["message"]
        is_root = "parentUuid" in line and not parent and not line.get("isSidechain")
        # A resumed session goes on under a new id, but keeps its parent.
        if (own != session and parent not in thread_of) or (is_root and line["type"] == "user"):
            yield from (
                {"messages": messages, "has_exact_ids": True} for messages in threads.values()
            )
            threads, thread_of, prompts = defaultdict(list), {}, {}
        session = own
        if uuid in thread_of:
            continue
        thread = line.get("parent_tool_use_id")
        if line.get("isSidechain"):
            thread = line.get("agentId") or thread_of.get(parent) or (parent and "side") or uuid
        thread_of |= {uuid: thread} if uuid else {}
        if message.get("model") == "<synthetic>":  # such as an API error, which no model wrote
            continue
        if parent and not thread and is_prompt(line):
            if parent in prompts:  # The user has rewound to before an earlier prompt.
                del threads[None][prompts[parent] :]
            prompts[parent] = len(threads[None])
        threads[thread].append(
            message
            | {
                "role": line["type"],
                "uid": original_uuid(line),
                "reply_id": message.get("id") and (message["id"], line.get("requestId")),
                "injected": not is_prompt(line),
                "summary": line.get("isCompactSummary"),
            }
        )
    yield from ({"messages": messages, "has_exact_ids": True} for messages in threads.values())
