"""Putting an environment back into an earlier state of an episode."""

from collections.abc import Sequence

from .envs import Env, several_calls
from .envs.pool import Environments, checked, parsed_action
from .records import Action, Episode, Step


def act(env: Env, text: str) -> tuple[Action | None, Step]:
    """Hand a reply to an environment."""
    parsed = env.parse(text)
    return parsed_action(parsed), checked(env.step(parsed))


def rewind(envs: Environments, prefixes: Sequence[Episode]) -> list[Episode]:
    """Return running episodes that have the turns of `prefixes`, by a reset and a replay.

    If the environment now answers differently, it is in another state, and that episode fails.
    """
    episodes = envs.start([prefix.task for prefix in prefixes], [p.seed for p in prefixes])
    live = [pair for pair in zip(episodes, prefixes, strict=True) if pair[0].end is None]

    def replay(env: Env, i: int) -> None:
        episode, prefix = live[i]
        same = not prefix.start.messages or episode.start.messages == prefix.start.messages
        for turn in prefix.turns:
            if same and turn.executed:
                same = act(env, turn.text)[1].messages == turn.step.messages
            elif same and "intercepted" in turn.extra:
                same = several_calls.replays(env, turn)
        if not same:
            raise ValueError("the same seed and actions gave other observations: no rewind")

    envs.each([episode for episode, _ in live], replay)
    for episode, prefix in zip(episodes, prefixes, strict=True):
        episode.turns, episode.extra = list(prefix.turns), prefix.extra | episode.extra
    return episodes
