"""Parse tool calls in the formats that chat templates use, and check them against their schemas."""

import json
import re
import shlex
from typing import Any

from ..errors import UserError
from ..records import Action
from ..text import call_key, find_action

Schemas = dict[str, dict[str, Any]]  # by the tool's name
JSON = re.compile(r'\{\s*"(?:name|arguments|parameters)"\s*:')  # Qwen, Llama, Mistral, Granite
XML = re.compile(r"<function=([^>\s]+)>(.*?)</function>", re.DOTALL)  # Qwen3.5
PARAMETER = re.compile(r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
TAG = re.compile(r"<tool_call>|\[TOOL_CALLS\]")
UNREADABLE = "unreadable"  # the name given to a malformed call
PYTHON = {"True": "true", "False": "false", "None": "null"}  # as Qwen3.5's template writes them
MAX_CALLS = 32  # in one reply
TYPES: dict[str, Any] = {
    "string": str, "integer": int, "number": (int, float), "boolean": bool, "array": list,
    "object": dict, "null": type(None),
}  # fmt: skip


def schema(name: str, description: str, /, **parameters: tuple[str, str]) -> dict[str, Any]:
    """Describe a tool in OpenAI's form. Each parameter is required, and has a type and a text."""
    known = {key: {"type": kind, "description": text} for key, (kind, text) in parameters.items()}
    shape = {"type": "object", "properties": known, "required": [*known]}
    function = {"name": name, "description": description, "parameters": shape}
    return {"type": "function", "function": function}


def properties(name: str, schemas: Schemas) -> dict[str, Any]:
    return schemas.get(name, {}).get("parameters", {}).get("properties", {})


def kinds(parameter: dict[str, Any]) -> list[str]:
    """Return the JSON types that a parameter accepts, or an empty list if it accepts any."""
    kind = parameter.get("type", [])
    return [k for k in ([kind] if isinstance(kind, str) else kind) if k in TYPES]


def typed(word: str, parameter: dict[str, Any]) -> Any:
    """Convert an argument to its type. Outside JSON, only the schema distinguishes 5 from "5"."""
    try:
        return word if "string" in kinds(parameter) else json.loads(PYTHON.get(word, word))
    except ValueError:
        return word


def read(found: re.Match[str], text: str, schemas: Schemas) -> tuple[str, Any, int]:
    """Return a call's name, its arguments, and its end position in `text`."""
    if found.re is JSON:
        call, end = json.JSONDecoder().raw_decode(text, found.start())
        arguments = call.get("arguments", call.get("parameters", {}))
        return call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments, end
    if found.re is TAG:
        raise ValueError("a tag with no call")
    name, known = found[1], properties(found[1], schemas)
    if found.re is XML:
        words = dict(PARAMETER.findall(found[2]))
    else:  # Positional arguments, in schema order. Extra ones get names that the tool will reject.
        values = shlex.split(found[2])
        words = dict(zip([*known, *map(str, range(len(known), len(values)))], values, strict=False))
    return name, {k: typed(word, known.get(k, {})) for k, word in words.items()}, found.end()


def parse(text: str, schemas: Schemas) -> Action | None:
    """Return the first call, or None if the reply is a message to the user."""
    line = re.compile(rf"^({'|'.join(map(re.escape, schemas))})((?:[ \t].*)?)$", re.MULTILINE)
    for pattern in (XML, JSON, TAG, line):
        if found := find_action(pattern, text):
            try:
                name, arguments, end = read(found, text, schemas)
                if re.fullmatch(r"[\w.-]+", name) and isinstance(arguments, dict):
                    key = call_key(name, arguments).encode().decode()  # Raises on a lone surrogate.
                    return with_tags(Action(key=key, span=(found.start(), end)), text)
            except (ValueError, LookupError, TypeError, RecursionError):
                pass
            return Action(key=call_key(UNREADABLE, {}), span=found.span())
    return None


def parse_all(text: str, schemas: Schemas, limit: int = MAX_CALLS) -> Action | None:
    """Parse up to `limit` calls into one action, whose key has one line per call.

    The agent may quote a call in a message, so untagged calls must be the whole reply.
    """
    found: list[Action] = []
    rest = text
    while len(found) < MAX_CALLS and (call := parse(rest, schemas)):
        if found and call.key.startswith(f"{UNREADABLE} "):  # e.g. a truncated last call
            break
        found.append(call)
        rest = "\n" * call.span[1] + rest[call.span[1] :]  # Keep the character offsets.
    if not found:
        return None
    kept = found[:limit]
    key = "\n".join(call.key for call in kept)
    action = Action(key=key, span=(kept[0].span[0], kept[-1].span[1]))
    if find_action(TAG, text) or find_action(XML, text):
        return action
    prose = find_action(re.compile(r"\w"), text[: action.span[0]] + rest)
    surplus = any(
        name not in schemas or str(len(given) - 1) in given for name, given in split(action)
    )
    return None if prose or surplus else action


def with_tags(action: Action, text: str) -> Action:
    """Widen a call's span to its <tool_call> block. Training on the bare call unlearns the tags."""
    start, stop = action.span
    opening = re.search(r"<tool_call>\s*\Z", text[:start])
    closing = re.match(r"\s*</tool_call>", text[stop:])
    span = opening.start() if opening else start, stop + (closing.end() if closing else 0)
    return Action(key=action.key, span=span)


def checked_limit(max_calls: int) -> int:
    if type(max_calls) is not int or not 1 <= max_calls <= MAX_CALLS:
        raise UserError(f"--env-args: max_calls is from 1 to {MAX_CALLS}, not {max_calls!r}")
    return max_calls


def split(action: Action) -> list[tuple[str, dict[str, Any]]]:
    """Return the name and arguments of each call in an action."""
    parts = (line.partition(" ") for line in action.key.split("\n"))
    return [(name, json.loads(arguments)) for name, _, arguments in parts]


def mistake(name: str, arguments: dict[str, Any], schemas: Schemas) -> str | None:
    """Explain why a call is invalid, or return None. An agent's mistake must not be a crash."""
    if name not in schemas:
        return "the call cannot be read." if name == UNREADABLE else f"there is no tool {name}."
    known, required = properties(name, schemas), schemas[name].get("parameters", {}).get("required")
    if not set(required or []) <= arguments.keys() <= known.keys():
        return f"{name} takes {' '.join(known) or 'nothing'}."
    for key, value in arguments.items():
        allowed = kinds(known[key])
        left_out = value is None and key not in (required or [])
        if allowed and not left_out and not any(isinstance(value, TYPES[k]) for k in allowed):
            return f"{key} must be of type {' or '.join(allowed)}."
    return None
