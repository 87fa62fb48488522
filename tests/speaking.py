"""Lets a random model act on tools, whose calls it would need minutes to learn."""

import random
import re
from dataclasses import replace

from common import Environments, Reply

FLAGS = "--max-turns 5 --max-reply-tokens 1 --max-logprob-gap 99 --max-context 8192".split()


def speak_for_the_model(monkeypatch, chat, choices):
    """Each sampled reply picks one of `choices(episode)`, so a run still follows from its seeds.

    Some episodes begin by saying one thing three times, so that there are loops.
    """
    step = Environments.step

    def spoken(move):
        episode = move.episode
        texts = choices(episode)
        text = random.Random(repr(move.reply.ids)).choice(texts)
        member = re.findall(r"\d+", str(episode.extra.get("member")))
        if member and not episode.turns:  # so that every group is mixed
            text = texts[int(member[-1]) % len(texts)]
        if episode.seed % 2 and len(episode.turns) in (1, 2):
            text = episode.turns[0].text
        ids = chat.encode_reply(text)
        reply = Reply(ids=ids, logprobs=[-6.0] * len(ids), finish="stop")
        return replace(move, text=text, reply=reply) if move.prompt_ids else move

    def speak(envs, moves, *rest, **more):
        step(envs, [spoken(move) for move in moves], *rest, **more)

    monkeypatch.setattr(Environments, "step", speak)
