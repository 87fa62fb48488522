"""What environments have in common when they read a reply, or a benchmark's files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import UserError, summary

# A template may hold the first opening tag, and a reply that was cut has no closing one.
THINKING = re.compile(
    r"\A(?:(?!<think>).)*?</think>|<think>.*?(?:</think>|\Z)"
    r"|<\|channel\|>analysis.*?(?:<\|end\|>|\Z)"  # gpt-oss's, and the header of its answer
    r"|(?:<\|start\|>assistant)?<\|channel\|>final<\|message\|>",
    re.DOTALL,
)


def find_action(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    """The first match that is not part of the model's thinking. Its places are those in `text`."""
    return pattern.search(THINKING.sub(lambda thought: "\n" * len(thought[0]), text))


def call_key(name: str, arguments: Any) -> str:
    """A tool call in a form that ignores the order of its arguments, and the spaces between."""
    return f"{name} {json.dumps(arguments, sort_keys=True, ensure_ascii=False)}"


@contextmanager
def reading(place: object, advice: str, flag: str = "--data") -> Iterator[None]:
    """Turns whatever a bad file raises into a message that names the place."""
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{flag}: cannot read {place} ({summary(error)}). {advice}") from error


def expect(value: Any, kind: type, name: str) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{name} should be a {kind.__name__}, not {value!r:.40}")
    return value
