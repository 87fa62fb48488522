"""Prompts that show only an episode's last steps, and so are built anew for each turn."""

from dataclasses import replace

from .chat import Chat
from .records import Episode, Message, Turn


def text_of(messages: list[Message]) -> str:
    return "\n".join(message["content"] for message in messages)


def next_prompt(episode: Episode, chat: Chat, turns: int) -> list[int]:
    """The opening, the last `turns` observations with their actions, and the new observation.

    Thoughts are left out. With `turns` 0, it is the whole chat, extended in place.
    """
    if not (turns and episode.turns):
        return chat.prompt(episode.history(), episode.unseen)
    lines = []
    for number, turn in [*enumerate(episode.turns, 1)][-turns:]:
        if number > 1:  # the first observation is in the opening
            lines.append(f"Observation {number}: {text_of(turn.shown)}")
        action = turn.text[slice(*turn.action.span)] if turn.action else "none"
        lines.append(f"Your action {number} was: {action}")
    lines.append(f"Observation {len(episode.turns) + 1}: {text_of(episode.unseen)}")
    recent = {"role": "user", "content": "\n".join(lines)}
    return chat.prompt([], [*episode.start.messages, recent])


def demonstration_prompt(episode: Episode, turn: Turn, chat: Chat, turns: int) -> Turn:
    """Give the warm start the same prompts."""
    return replace(turn, prompt_ids=next_prompt(episode, chat, turns))
