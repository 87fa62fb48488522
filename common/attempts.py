"""Reading episodes of tool use: their tools, their faults, and an analyser's findings."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from .records import Action, Episode, Step


@dataclass(frozen=True)
class Finding:
    """An analyser's verdict on an episode."""

    succeeded: bool
    wrong_turn: int | None = None  # the first one, counted from 0
    why: str | None = None


class Attempt(NamedTuple):
    episode: Episode
    t: int  # its first wrong turn, if it failed
    why: str


def environment_of(episode: Episode) -> str:
    return episode.start.facts.get("service", "default")


def tool_of(action: Action | None) -> str:
    return re.split(r"[^\w.-]", action.key)[0] if action else ""


def schemas(episode: Episode) -> dict[str, Any]:
    tools = episode.start.messages[0].get("tools", [])
    return {tool["function"]["name"]: tool["function"] for tool in tools}


def failed_calls(episode: Episode) -> list[tuple[str, int]]:
    """Return the tool and the error code of each injected fault. A turn may have several calls."""
    found = []
    for turn in episode.turns:
        keys = turn.action.key.split("\n") if turn.action else [""]
        for index, facts in turn.extra.get("intercepted", {"0": turn.extra}).items():
            if "fault" in facts:
                found.append((tool_of(Action(key=keys[int(index)], span=(0, 0))), facts["fault"]))
    return found


def faults(episode: Episode) -> list[int]:
    return [fault for _, fault in failed_calls(episode)]


def error_step(episode: Episode, text: str, **facts: Any) -> Step:
    """Return an error message in the place of a call's result."""
    role = "tool" if schemas(episode) else "user"
    return Step(messages=[{"role": role, "content": text}], facts=facts)


def transcript(episode: Episode, stop: int | None = None) -> str:
    """Return the episode as text. With `stop`, it ends with that turn's reply."""
    lines = [message["content"] for message in episode.start.messages]
    lines += [
        f"Tool {name}: {s.get('description', ''):.200}" for name, s in schemas(episode).items()
    ]
    for t, turn in enumerate(episode.turns):
        lines.append(f"Turn {t}: {turn.text:.1000}")
        if t == stop:
            break
        lines += [f"Result: {message['content']:.1000}" for message in turn.step.messages]
    return "\n".join(lines)
