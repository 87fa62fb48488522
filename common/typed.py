"""From JSON's kinds of value to dataclasses, for files and for a model's answers."""

import json
import re
from typing import Any, Literal, TypeVar

from .text import find_action

T = TypeVar("T")


def validated(kind: type[T], value: Any, extra: Literal["ignore", "forbid"] = "ignore") -> T:
    """Raises a ValueError that names the first wrong places, such as cards.0.skills."""
    from pydantic import TypeAdapter, ValidationError  # slow to import

    try:
        return TypeAdapter(kind).validate_python(value, extra=extra)
    except ValidationError as error:
        wrong = [f"{'.'.join(map(str, e['loc'])) or 'it'}: {e['msg']}" for e in error.errors()]
        raise ValueError("; ".join(wrong[:3])) from None


def read_answer(kind: type[T], text: str) -> T | None:
    """The first JSON object that a model wrote outside its thinking, if it is a `kind`."""
    found = find_action(re.compile(r'\{\s*"'), text)
    try:
        return found and validated(kind, json.JSONDecoder().raw_decode(text, found.start())[0])
    except (ValueError, RecursionError):
        return None
