"""An OpenEnv server, given by its URL. A task is a seed. See docs/servers.md."""

import asyncio
import copy
import json
import os
import random
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, Self
from urllib.parse import urlsplit

import httpx
from fastmcp.utilities.json_schema import dereference_refs
from openenv.core.generic_client import GenericEnvClient
from websockets.exceptions import ConnectionClosed

from ..errors import UserError, summary
from ..files import validated
from ..records import Action, Message, Step
from ..text import call_key, without_thinking
from . import calls
from .functions import event_loop
from .splits import SEEDS

PATIENCE = 20.0  # seconds to wait for a session on a full server
START_TIMEOUT = 120.0  # seconds for each request before the pool, which has --env-timeout, exists
HIDDEN = re.compile(  # the names of fields that are for a trainer, and not for the agent
    r"_.*|done|info|(episode|session|request)_id|step_count"
    r"|(.*_)?(metadata|reward|score|answer|solution|secret|hidden|private|gold|expected|oracle"
    r"|truth|debug|timestamp)s?(_.*)?",
    re.IGNORECASE,
)
# An MCP-style reset has no fields of its own, so it states its task in one of these.
OPENING = ("instructions", "instruction", "task", "prompt", "question", "message")
SESSION_LIVES = ("VALIDATION_ERROR", "EXECUTION_ERROR")  # After other errors, it is closed.
TRANSCRIPT = 80  # A text of this many characters that only grows is taken for a transcript.


class Refused(Exception):
    """The server's error message, with its code."""

    def __init__(self, data: dict[str, Any]) -> None:
        self.data, self.code = data, data.get("code")
        details = [f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in data.get("errors", [])]
        super().__init__("; ".join(details) or data.get("message"))


class Session(GenericEnvClient):
    """OpenEnv's client. All sessions share one event loop, where `sync()` would start one each."""

    async def _ensure_connected(self) -> None:
        """The original would reconnect, and send a step to a new session that was never reset."""

    async def _receive(self) -> dict[str, Any]:
        answer = await super()._receive()
        if answer.get("type") == "error":  # The original keeps only the message.
            raise Refused(answer["data"])
        return answer

    def run(self, request: Callable[[], Awaitable[Any]], timeout: float | None = None) -> Any:
        async def send() -> Any:
            return await asyncio.wait_for(request(), timeout)

        try:
            return asyncio.run_coroutine_threadsafe(send(), event_loop()).result()
        except ConnectionClosed as error:
            raise ConnectionError(f"the OpenEnv server closed the session ({error})") from None


class Door:
    """Opens sessions on one server, for all instances."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.full_since: float | None = None

    def knock(self) -> Session:
        session = Session(self.url, message_timeout_s=float("inf"), mode="simulation")
        session.run(session.connect)
        try:
            # A full server accepts the connection, and refuses only in its first answer.
            session.run(session.state, START_TIMEOUT)
        except Exception as error:
            if not (isinstance(error, Refused) and error.code in SESSION_LIVES):  # no state yet
                session.run(session.close)
                raise
        return session

    def enter(self) -> Session:
        """Wait for a session. The server frees one a moment after its client has left."""
        pause = 0.005
        while True:
            try:
                session, self.full_since = self.knock(), None
                return session
            except Refused as error:
                if error.code != "CAPACITY_REACHED":
                    raise ConnectionError(f"the OpenEnv server gave no session: {error}") from None
                self.full_since = since = self.full_since or time.monotonic()
                if time.monotonic() - since > PATIENCE:
                    raise ConnectionError(f"the OpenEnv server stays full: {error}") from None
            time.sleep(pause := min(2 * pause, 0.25))

    def capacity(self, most: int) -> int:
        """No endpoint tells the limit, so open sessions until one is refused."""
        with ExitStack() as stack:
            for count in range(most):
                try:
                    session = self.knock() if count else self.enter()
                except Refused as error:
                    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
                        return count
                    # All ranks must find the same number, while each sees the others' sessions.
                    return min(most, error.data.get("max_sessions", 1))
                stack.callback(session.run, session.close)
        return most


def visible(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: visible(part) for key, part in value.items() if not HIDDEN.fullmatch(key)}
    return [visible(part) for part in value] if isinstance(value, list) else value


def as_text(value: Any) -> str:
    """Chat messages, and an MCP result with its blocks, are reduced to their words."""
    if isinstance(value, dict) and isinstance(value.get("content"), list):
        value = value["content"]
    if isinstance(value, list) and all(isinstance(part, dict) for part in value):
        words = [part.get("content", part.get("text")) for part in value]
        if all(isinstance(word, str) for word in words):
            return "\n".join(words)
    if value is None or value == {}:
        return ""
    return value if isinstance(value, str) else json.dumps(visible(value), ensure_ascii=False)


def read_schema(url: str) -> dict[str, Any]:
    """Return the action's schema, without the `metadata` that every action has."""
    address = urlsplit(url)
    if address.scheme not in ("http", "https") or not address.hostname:
        raise UserError(f"--env-args: url should be like http://127.0.0.1:8000, not {url!r}")
    proxied = address.hostname not in ("localhost", "127.0.0.1", "::1")  # as in OpenEnv's client
    try:
        page = httpx.get(f"{url}/schema", timeout=START_TIMEOUT, trust_env=proxied)
        schema = dereference_refs(page.raise_for_status().json()["action"])
    except (httpx.HTTPError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"no OpenEnv server answers at {url}/schema ({summary(error)})") from None
    fields = {name: f for name, f in schema.get("properties", {}).items() if name != "metadata"}
    return schema | {"properties": fields}


class OpenEnv:
    """Each episode has a new session, so that nothing depends on which episodes came before."""

    no_replay = ""
    idle_reward = 0.0  # of a turn that the server never saw, or rejected

    def __init__(
        self,
        url: str,
        prompt: str = "",
        show: list[str] | None = None,
        reset: dict[str, Any] | None = None,
        sessions: int = 256,
    ) -> None:
        settings: list[tuple[str, Any, Any]] = [
            ("url", str, url),
            ("prompt", str, prompt),
            ("show", list[str], show or []),
            ("reset", dict[str, Any], reset or {}),
        ]
        for name, kind, value in settings:
            try:
                validated(kind, value)
            except ValueError as error:
                raise UserError(f"--env-args: {name} is wrong ({error})") from None
        if type(sessions) is not int or sessions < 1:
            raise UserError(f"--env-args: sessions must be a number above 0, not {sessions!r}")
        self.prompt, self.show, self.reset_arguments = prompt, show, reset or {}
        self.door, self.schema = Door(url.rstrip("/")), read_schema(url.rstrip("/"))
        self.session: Session | None = None
        self.timeout: float | None = START_TIMEOUT
        self.capacity = self.door.capacity(sessions)
        try:
            self.choose_form()
            self.try_seeds()
        except Refused as error:
            raise UserError(
                f"the OpenEnv server refuses a reset: {error}. If that needs arguments, give them "
                'as "reset" in --env-args.'
            ) from None
        finally:
            self.release()
        self.timeout = None

    def choose_form(self) -> None:
        """Decide whether a reply is a text, a call of the server's own tools, or one of `act`."""
        fields, self.has_mcp_tools = self.schema["properties"], False
        if fields.keys() <= {"type"} or "tool_name" in fields:
            self.begin(SEEDS["train"][0])
            with suppress(Refused):
                self.has_mcp_tools = bool(
                    self.send({"type": "list_tools"}).observation.get("tools")
                )
        if not (fields or self.has_mcp_tools):
            raise UserError("the OpenEnv server's action has no fields, and it lists no tools")
        texts = [n for n, f in fields.items() if f.get("type") == "string" and "enum" not in f]
        self.any_call_form = self.has_mcp_tools or not len(fields) == len(texts) == 1
        self.text_field = "" if self.any_call_form else texts[0]

    def try_seeds(self) -> None:
        """Play a few seeds twice. An unseeded secret shows only in the answers to actions."""
        self.fields_seen = dict[str, bool]()  # by name: whether it was shown
        plays = [[self.guesses(seed), self.guesses(seed)] for seed in SEEDS["train"][:6]]
        if missing := [name for name in self.show or [] if name not in self.fields_seen]:
            raise UserError(
                f"--env-args: show names {missing[0]}, and the observations have only "
                f"{', '.join(self.fields_seen)}"
            )
        # If moves cost something and nonsense did not, training would teach nonsense.
        moves = [step for first, _ in plays for step in first if not step.done]
        self.idle_reward = min(0.0, *(step.reward for step in moves))
        shown = ", ".join(name for name, is_shown in self.fields_seen.items() if is_shown)
        self.description = f"the OpenEnv server at {self.door.url}, showing {shown or 'no field'}"
        if any(first != second for first, second in plays):
            self.no_replay = "the OpenEnv server answered the same seed and actions differently"
            self.description += " (it ignores seeds, so a group does not share a task)"
        elif all(first == plays[0][0] for first, _ in plays):
            self.description += " (its seeds look alike, so the test tasks may be trained on)"

    def guesses(self, seed: int) -> list[Step]:
        steps, rng = [self.reset(str(seed), seed=0)], random.Random(0)
        opening = steps[0].messages[0]["content"]
        examples = re.findall(r"\[[^][\n]+\]", opening)  # A text game shows its moves in brackets.
        for word in [*examples[::-1][:2], *"5137", *re.findall(r"\w+", opening)[:1]]:
            key = word
            if self.any_call_form:
                name = rng.choice([*self.schemas])
                arguments = {
                    field: rng.choice(kind.get("enum") or [calls.typed(word, kind)])
                    for field, kind in calls.properties(name, self.schemas).items()
                    if field in self.schemas[name]["parameters"].get("required", [])
                }
                key = call_key(name, arguments)
            steps.append(self.step(Action(key=key, span=(0, 0))))
            if steps[-1].done:
                break
        return steps

    def another(self) -> Self:
        other = copy.copy(self)
        other.session, other.fields_seen = None, {}
        return other

    def tasks(self, split: str) -> list[str]:
        return [str(seed) for seed in SEEDS[split]]

    def begin(self, seed: int) -> Any:
        self.release()
        self.seed, self.sent = seed, list[dict[str, Any]]()
        session = self.session = self.door.enter()
        return session.run(
            lambda: session.reset(**self.reset_arguments | {"seed": seed}), self.timeout
        )

    def send(self, action: dict[str, Any]) -> Any:
        if not (session := self.session):
            raise ConnectionError("the episode has given back its session")
        self.sent.append(action)
        return session.run(lambda: session.step(action), self.timeout)

    def reset(self, task: str, *, seed: int) -> Step:
        observation, self.before = self.begin(int(task)).observation, dict[str, str]()
        opening = self.render(observation, is_opening=True)
        tools = []
        if self.has_mcp_tools:
            listed = self.send({"type": "list_tools"}).observation["tools"]
            tools = [(t["name"], t["description"], t["input_schema"]) for t in listed]
            self.how = "Use the tools. Reply without a call when you are done."
        elif self.any_call_form:
            parameters = {
                k: self.schema[k] for k in ("type", "properties", "required") if k in self.schema
            }
            tools = [("act", self.schema.get("description", "Take an action."), parameters)]
            self.how = "Call act to take an action."
        else:
            self.how = f"Reply with your {self.text_field} and nothing else."
        self.schemas = {n: {"name": n, "description": d, "parameters": p} for n, d, p in tools}
        text = "\n\n".join(filter(None, [self.prompt, opening, "" if self.prompt else self.how]))
        message: Message = {"role": "user", "content": text}
        if self.schemas:
            message["tools"] = [{"type": "function", "function": f} for f in self.schemas.values()]
        return Step(messages=[message])

    def render(self, observation: dict[str, Any], is_opening: bool = False) -> str:
        metadata = {f"metadata.{k}": v for k, v in (observation.get("metadata") or {}).items()}
        fields = observation | metadata
        names = [n for n in observation if not HIDDEN.fullmatch(n) and n != "tool_name"]
        if is_opening and not any(as_text(fields[name]) for name in names):
            names += [f"metadata.{name}" for name in OPENING]
        texts = {name: as_text(fields[name]) for name in self.show or names if name in fields}
        self.fields_seen |= {n: n in texts or self.fields_seen.get(n, False) for n in fields}
        news: dict[str, str] = {}
        for name, text in texts.items():
            earlier = self.before.get(name, "")
            if TRANSCRIPT <= len(earlier) < len(text):
                text = text.removeprefix(earlier)
            is_copy = len(text) >= TRANSCRIPT and text.strip() in news.values()
            if text.strip() and not is_copy:
                news[name] = text.strip()
        self.before = texts
        if len(news) == 1 and all(isinstance(fields[n], str) or n == "result" for n in news):
            return "".join(news.values())
        return "\n".join(f"{name}: {text}" for name, text in news.items())

    def parse(self, text: str) -> Action | None:
        if self.any_call_form:  # Only the first call counts, since any call may end the episode.
            return calls.parse_all(text, self.schemas, 1)
        answer = without_thinking(text).strip()
        start = text.rfind(answer)
        span = (start, start + len(answer)) if start >= 0 else (0, len(text))
        return Action(key=answer, span=span) if answer else None

    def step(self, action: Action | None) -> Step:
        if action is None:
            if self.has_mcp_tools:
                return Step(messages=[], done=True)
            reminder = {"role": "user", "content": self.how}
            return Step(messages=[reminder], reward=self.idle_reward, valid=False)
        sent: dict[str, Any] = {self.text_field: action.key}
        if self.any_call_form:
            ((name, sent),) = calls.split(action)
            if name not in self.schemas:
                return self.rejected(calls.mistake(name, sent, self.schemas))
            if self.has_mcp_tools:
                sent = {"type": "call_tool", "tool_name": name, "arguments": sent}
        try:
            result = self.send(sent)
        except Refused as error:
            if error.code in SESSION_LIVES:
                return self.rejected(error)
            return self.rejected("the server refused that action.", done=not self.restore())
        observation, reward = result.observation, float(result.reward or 0)
        if self.has_mcp_tools and isinstance(fault := observation.get("error"), dict):
            if fault.get("error_type") == "transport_error":
                raise ConnectionError(f"the OpenEnv server lost its tools: {fault.get('message')}")
            return self.rejected(fault.get("message"), reward, result.done)
        text = self.render(observation) or "Done."
        return Step(messages=[self.message(text)], reward=reward, done=result.done)

    def restore(self) -> bool:
        """The server drops the session if a validator of its action class raises an error."""
        if self.no_replay:
            return False
        earlier = self.sent[:-1]
        self.begin(self.seed)
        for action in earlier:
            with suppress(Refused):
                self.send(action)
        return True

    def message(self, text: str) -> Message:
        return {"role": "tool" if self.any_call_form else "user", "content": text}

    def rejected(self, why: object, reward: float = 0.0, done: bool = False) -> Step:
        reward = reward or self.idle_reward
        return Step(messages=[self.message(f"Error: {why}")], reward=reward, done=done, valid=False)

    def release(self) -> None:
        if session := self.session:
            self.session = None
            session.run(session.close)

    close = release
