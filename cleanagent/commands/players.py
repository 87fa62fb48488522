"""Who plays in `cleanagent play`. A player takes running episodes, and gives a reply for each.

In the place of a reply, None means that the episode has ended, and an error that it cannot go on.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

from common import Environments, Episode, Message, UserError, stable_seed
from common.chat import tool_list
from common.endpoint import Endpoint, Refused
from common.errors import printable
from common.logs.messages import request
from common.model import load_agent
from common.model.hardware import pick_device, pick_dtype
from common.settings import RunArgs

Answer = str | None | UserError
Player = Callable[[list[Episode]], Sequence[Answer]]
EMPTY_TRIES = 3
TOO_LONG = re.compile(r"context.{0,10}(length|window)|prompt is too long", re.IGNORECASE)


def print_messages(messages: list[Message], any_call_form: bool) -> None:
    for message in messages:
        tools = tool_list(message["tools"], any_call_form) if message.get("tools") else ""
        print(printable(f"\n[{message['role']}]\n{message['content']}{tools}"))


def print_step(episode: Episode, any_call_form: bool) -> None:
    """Show what the environment made of the last reply, and then its answer."""
    if episode.turns:
        turn = episode.turns[-1]
        action = repr(turn.action.key) if turn.action else "none, the reply did not parse"
        refused = ", refused" * (turn.action is not None and not turn.step.valid)
        print(printable(f"(action: {action}{refused}; reward: {turn.step.reward:g})"))
    else:
        print(printable(f"\n==== Task {episode.task} ===="))
    print_messages(episode.unseen, any_call_form)


def person(any_call_form: bool) -> Player:
    print("Type each reply. A backslash at the end of a line continues it. Ctrl-D stops.")

    def reply(episodes: list[Episode]) -> list[Answer]:
        (episode,) = episodes
        print_step(episode, any_call_form)
        lines = [input("\n> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("  ")]
        return ["\n".join(lines)]

    return reply


class LocalModel:
    def __init__(
        self, args: RunArgs, envs: Environments, temperature: float | None, max_tokens: int | None
    ) -> None:
        if args.model == "tiny":
            raise UserError("--model tiny is untrained: give the folder of a run that trained it")
        name = f"{args.model}/model" if Path(args.model, "model").is_dir() else args.model
        device = pick_device(args.device)
        args = replace(args, device=device, dtype=pick_dtype("auto", device))
        self.agent = load_agent(name, args, envs, frozen=True)
        envs.native_tools = envs.has_native_form and self.agent.chat.takes_tools
        self.temperature = 1.0 if temperature is None else temperature
        self.max_tokens, self.max_context = max_tokens or 512, args.max_context
        self.tokens: dict[tuple[str, int], list[int]] = {}  # of each episode, up to its last reply

    def __call__(self, episodes: list[Episode]) -> list[Answer]:
        chat, prompts = self.agent.chat, {}
        for i, e in enumerate(episodes):
            prompt = chat.prompt(self.tokens[e.task, e.seed] if e.turns else [], e.unseen)
            if len(prompt) + self.max_tokens > self.max_context:
                e.end = "context_limit"
            else:
                prompts[i] = prompt
        replies = self.agent.sampler.sample(
            [*prompts.values()],
            seeds=[stable_seed(episodes[i].seed, 0, len(episodes[i].turns)) for i in prompts],
            temperature=self.temperature,
            max_tokens=self.max_tokens,
        )
        texts: list[Answer] = [None] * len(episodes)
        self.tokens = {}
        for (i, prompt), reply in zip(prompts.items(), replies, strict=True):
            self.tokens[episodes[i].task, episodes[i].seed] = prompt + reply.ids
            texts[i] = chat.reply_text(reply.ids)
        return texts


def as_request(episode: Episode, replies: list[dict[str, Any]]) -> list[Message]:
    """Return the chat in the API's form, where a tool's message must answer a call by its id."""

    def plain(messages: list[Message]) -> list[Message]:
        return [
            {"role": "user" if m["role"] == "tool" else m["role"], "content": m["content"]}
            for m in messages
        ]

    chat = plain(episode.start.messages)
    for turn, reply in zip(episode.turns, replies, strict=True):
        calls, results = reply["tool_calls"], turn.step.messages
        said = {"role": "assistant", **reply["attached"]}
        if not calls or any(message["role"] != "tool" for message in results):
            chat += [said | {"content": turn.text}, *plain(results)]
            continue
        made = [
            {
                "id": c["id"],
                "type": "function",
                "function": {k: c[k] for k in ("name", "arguments")},
                **c["attached"],
            }
            for c in calls
        ]
        chat.append(said | {"content": reply["content"] or None, "tool_calls": made})
        texts = [message["content"] for message in results]
        if len(texts) != len(calls):  # the environment has answered the reply as a whole
            texts = ["\n".join(texts), *["No separate result."] * (len(calls) - 1)]
        for call, text in zip(calls, texts, strict=True):
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": text})
    return chat


class RemoteModel:
    """Tools are offered through the API, and a call reaches `parse` as <tool_call> text."""

    def __init__(
        self, model: str, url: str, temperature: float | None, max_tokens: int | None
    ) -> None:
        self.endpoint = Endpoint(model, url, "the server", ("--url", "--model"))
        options = {"temperature": temperature, "max_completion_tokens": max_tokens}
        self.options = {name: value for name, value in options.items() if value is not None}
        self.replies: dict[tuple[str, int], list[dict[str, Any]]] = {}  # of each running episode

    def reply(self, episode: Episode) -> Answer:
        earlier = self.replies[episode.task, episode.seed]
        options: dict[str, Any] = dict(self.options)
        if tools := episode.start.messages[0].get("tools"):
            options["tools"] = [
                {"type": "function", "function": t.get("function", t)} for t in tools
            ]
        for _ in range(EMPTY_TRIES):
            try:
                reply = self.endpoint.complete(as_request(episode, earlier), **options)
            except UserError as error:
                if isinstance(error, Refused) and episode.turns and TOO_LONG.search(str(error)):
                    episode.end = "context_limit"
                    return None
                return error
            calls = [request(call).text for call in reply["tool_calls"]]
            if (text := "\n".join(filter(None, [reply["content"], *calls]))).strip():
                earlier.append(reply)
                return text
        why = printable(json.dumps(reply["finish_reason"]))
        advice = " Raise --max-reply-tokens." * (reply["finish_reason"] == "length")
        problem = f"sent an empty reply {EMPTY_TRIES} times (finish_reason {why})"
        return Refused(f"{self.endpoint.title} {problem}.{advice}")

    def __call__(self, episodes: list[Episode]) -> list[Answer]:
        keys = {(episode.task, episode.seed): bool(episode.turns) for episode in episodes}
        self.replies = {key: self.replies[key] if begun else [] for key, begun in keys.items()}
        with ThreadPool(len(episodes)) as threads:  # its threads do not delay a Ctrl-C
            return threads.map(self.reply, episodes)
