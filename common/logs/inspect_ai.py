"""Inspect's JSON logs. Each sample and epoch is a run."""

import json
import re
from collections.abc import Iterator
from typing import Any

ATTACHMENT = re.compile(r'"(?:attachment|tc)://(\w+)"')
GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}


def matches(record: dict[str, Any]) -> bool:
    return isinstance(record.get("eval"), dict) and bool({"samples", "plan"} & record.keys())


def resolved(messages: list[Any], attachments: dict[str, str]) -> list[Any]:
    """Long texts and images are stored once, under a hash."""

    def content(found: re.Match[str]) -> str:
        return json.dumps(attachments[found[1]]) if found[1] in attachments else found[0]

    return json.loads(ATTACHMENT.sub(content, json.dumps(messages)))


def runs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if not record.get("samples"):
        raise ValueError("this Inspect log has no samples")
    for sample in record["samples"]:
        old = sample.get("transcript") or {}
        events = sample.get("events") or old.get("events") or []
        grade = next((score.get("value") for score in (sample.get("scores") or {}).values()), None)
        attachments = sample.get("attachments") or old.get("content") or {}
        tools: Any = next((event["tools"] for event in events if event.get("tools")), [])
        yield {
            "messages": resolved(sample.get("messages") or [], attachments),
            "tools": resolved(tools, attachments),
            "task_id": sample.get("id"),
            "reward": GRADES.get(grade, grade) if isinstance(grade, str) else grade,
        }
