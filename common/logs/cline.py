"""Cline's api_conversation_history.json: Anthropic's messages, with results as the user's text.

Its calls are blocks or XML. Both become structured calls, since the file lacks the system prompt
that explains the XML.
"""

import re
from collections.abc import Iterator
from typing import Any

from ..records import Message
from .messages import result_message

CALL = re.compile(r"<((?!task_progress)[a-z]+(?:_[a-z]+)+)>(?=\s*<)")
PARAMETER = re.compile(r"<(\w+)>")
RESULT = re.compile(r"\[(\w+).*?\] Result:|(?:Tool \[|Skipping tool \[?)(\w+)", re.DOTALL)
FAILED = re.compile(
    r"Tool \[|Skipping tool |.*?\] Result:\s*The (?:tool execution failed|user denied)",
    re.DOTALL,
)
TYPED = re.compile(r"<(?:task|feedback|answer|user_message)>\n")  # what the user wrote
CHECKLIST = "task_progress"  # an argument of every tool, which would hide repeats


def blocks_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content") or []
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def matches(messages: list[Message]) -> bool:
    lists = (m["content"] for m in messages[:3] if isinstance(m.get("content"), list))
    texts = (block.get("text") for blocks in lists for block in blocks if isinstance(block, dict))
    return any(str(text).startswith("<environment_details>") for text in texts)


def elements(text: str, opening: re.Pattern[str]) -> Iterator[tuple[str, str, int]]:
    """Yield each element's name, content and start. The content is not escaped, so is not XML."""
    done = 0
    while (found := opening.search(text, done)) and (
        stop := text.find(f"</{found[1]}>", found.end())
    ) >= 0:
        yield found[1], text[found.end() : stop], found.start()
        done = stop


def with_calls(blocks: list[dict[str, Any]], number: int) -> Iterator[dict[str, Any]]:
    is_native = any(block["type"] == "tool_use" for block in blocks)
    for block in blocks:
        calls = [] if is_native else [*elements(block.get("text") or "", CALL)]
        yield block | {"text": block["text"][: calls[0][2]].rstrip()} if calls else block
        for name, body, start in calls:
            arguments = {key: value.strip() for key, value, _ in elements(body, PARAMETER)}
            yield {"type": "tool_use", "id": f"{number}.{start}", "name": name, "input": arguments}


def answers(blocks: list[dict[str, Any]], waiting: dict[str, str]) -> Iterator[Message]:
    """Yield the results of the `waiting` calls, which are names by id, and then all the rest."""
    rest, remaining = [], iter(blocks)
    for block in remaining:
        text = block.get("text") or ""
        if block["type"] == "tool_result":
            waiting.pop(block["tool_use_id"], None)
            has_failed = block.get("is_error") or FAILED.match(str(block.get("content")))
            yield result_message(block["tool_use_id"], block.get("content"), bool(has_failed))
        elif waiting and (found := RESULT.match(text)):
            if found[0] == text:  # Older versions put the result into the next block.
                text += "\n" + next(remaining, {}).get("text", "")
            named = (key for key, name in waiting.items() if name in found.groups())
            del waiting[call_id := next(named, next(iter(waiting)))]
            yield result_message(call_id, text, bool(FAILED.match(text)))
        else:
            rest.append(block)
    is_typed = any(TYPED.search(str(b.get("text") or b.get("content"))) for b in blocks)
    if rest:
        yield {"role": "user", "content": rest, "injected": not is_typed}


def as_chat(messages: list[Message]) -> Iterator[Message]:
    waiting: dict[str, str] = {}
    for number, message in enumerate(messages):
        if message["role"] == "user":
            yield from answers(blocks_of(message), waiting)
            continue
        blocks = [*with_calls(blocks_of(message), number)]
        calls = [block for block in blocks if block["type"] == "tool_use"]
        for call in calls:
            (call.get("input") or {}).pop(CHECKLIST, None)
        waiting = {call["id"]: call["name"] for call in calls}
        yield message | {"content": blocks}
