"""A reply with several tool calls, of which a script may intercept some. Each gets one message."""

from collections.abc import Callable
from typing import Any

from ..records import Action, Step, Turn
from .pool import checked


def step_each(
    env: Any, calls: list[Action], intercept: Callable[[Action], Step | None]
) -> tuple[Step, bool]:
    """Return the turn's step, and whether all its calls were executed.

    If not, its facts are those of the first intercepted call, and "intercepted" has all by index.
    """
    steps, intercepted = [], {}
    for call in calls:
        if step := intercept(call):
            intercepted[str(call.index)] = step.facts
        steps.append(step or checked(env.step(call)))
    facts = [*intercepted.values()][0] | {"intercepted": intercepted} if intercepted else {}
    messages = [message for step in steps for message in step.messages]
    return Step(messages=messages, valid=all(s.valid for s in steps), facts=facts), not intercepted


def replays(env: Any, turn: Turn) -> bool:
    """Execute again the calls that were not intercepted. Return whether they give the same."""
    return all(
        checked(env.step(call)).messages == [turn.step.messages[call.index]]
        for call in env.split_calls(env.parse(turn.text))
        if str(call.index) not in turn.extra["intercepted"]
    )
