"""What all environments share whose actions are tool calls."""

from typing import Any

from ..records import Action, Message, Step
from . import calls


class ToolUse:
    """A subclass calls `offer` in its `reset`, and defines `result` and `grade`."""

    any_call_form = True  # see `calls`
    max_calls = calls.MAX_CALLS  # in one reply
    schemas: calls.Schemas = {}

    def offer(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """Return the opening messages with `tools`, which are schemas in OpenAI's form."""
        self.schemas = {tool["function"]["name"]: tool["function"] for tool in tools}
        return [messages[0] | {"tools": tools}, *messages[1:]] if tools else messages

    def parse(self, text: str) -> Action | None:
        return calls.parse_all(text, self.schemas, self.max_calls)

    def split_calls(self, action: Action) -> list[Action]:
        keys = action.key.split("\n")
        return [Action(key=key, span=action.span, index=i) for i, key in enumerate(keys)]

    def step(self, action: Action | None) -> Step:
        if action is None:  # A reply without a call means that the agent considers the task done.
            return self.grade()
        results = [self.result(name, arguments) for name, arguments in calls.split(action)]
        messages = [{"role": "tool", "content": text} for text, _ in results]
        return Step(messages=messages, valid=all(worked for _, worked in results))

    def result(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """Run a call. Return the text for the agent, and whether the call worked."""
        raise NotImplementedError

    def grade(self) -> Step:
        raise NotImplementedError
