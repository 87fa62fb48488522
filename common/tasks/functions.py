"""Python tools and reward functions, as TRL's GRPOTrainer takes them. See docs/environments.md."""

import asyncio
import copy
import inspect
import json
import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

from ..errors import UserError, is_outage, summary
from ..records import Action, Message, Step
from ..text import reading, without_thinking
from . import calls
from .randomness import OwnRandomness
from .rows import Rows
from .splits import SEEDS
from .tool_use import ToolUse

Function = Callable[..., Any]
REWARD_INPUTS = {"prompts", "completions", "completion_ids", "environments"}
NO_PROMPT = [{"role": "user", "content": ""}]  # TRL's, for a class whose `reset` gives the prompt
ONE_AT_A_TIME = threading.Lock()


def is_reward_function(target: Any) -> bool:
    is_function = callable(target) and not inspect.isclass(target)
    return is_function and bool(REWARD_INPUTS & inspect.signature(target).parameters.keys())


def has_trls_shape(target: Any, keywords: dict[str, Any]) -> bool:
    """Whether `--env file.py:target` is for this adapter. Otherwise it follows our own protocol."""
    ours = [hasattr(target, method) for method in ("tasks", "parse")]
    if all(ours):
        return False
    if hasattr(target, "get_reward") or "reward_funcs" in keywords or is_reward_function(target):
        return True
    return inspect.isclass(target) and not any(ours) and not hasattr(target, "__getattr__")


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """All coroutines share one loop, since a client or a lock belongs to the loop that made it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def text_of(content: Any) -> str:
    """Return a message's content, which may be a list of blocks, or a tool's result as text."""
    blocks = content if isinstance(content, list) else []
    kinds = {block.get("type") if isinstance(block, dict) else None for block in blocks}
    if kinds & {"image", "image_url", "video", "audio"}:
        raise TypeError("only text is supported, and this has an image or a recording")
    return "".join(block["text"] for block in blocks) if kinds == {"text"} else str(content)


def messages_of(prompt: Any) -> list[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not (isinstance(prompt, list) and prompt):
        raise TypeError(f"`prompt` should be a text or a list of messages, not {prompt!r:.40}")
    return [message | {"content": text_of(message.get("content") or "")} for message in prompt]


class Definition:
    """The user's code and rows, which all instances share. It checks what it can at once."""

    def __init__(self, module: ModuleType, name: str, rows: Rows | None, given: dict[str, Any]):
        from transformers.utils import get_json_schema  # slow to import

        self.module, self.name, self.rows = module, name, rows
        self.schema = cache(get_json_schema)
        self.factory = getattr(module, name)
        self.keywords = dict(given)  # The class gets those that are not taken here.
        self.tools = self.find(self.keywords.pop("tools", []))
        self.rewards = self.find(self.keywords.pop("reward_funcs", []))
        if is_reward_function(self.factory):
            self.rewards, self.factory = [self.factory, *self.rewards], None
            if not rows:
                raise UserError(f"{name} is a reward function, so it needs prompts: give --data")
        self.weights = self.keywords.pop("reward_weights", [1.0] * len(self.rewards))
        is_list = isinstance(self.weights, list) and {*map(type, self.weights)} <= {int, float}
        if not is_list or len(self.weights) != len(self.rewards):
            raise UserError(f"--env-args: reward_weights must list {len(self.rewards)} numbers")

    def find(self, names: Any) -> list[Function]:
        found = []
        for name in names if isinstance(names, list) else [names]:
            if not callable(function := getattr(self.module, str(name), None)):
                raise UserError(f"--env-args: {self.module.__file__} has no function {name}")
            found.append(function)
        return found

    def check(self, env: Any) -> None:
        if env is not None and not hasattr(env, "reset"):
            raise UserError(f"{self.name} has no method `reset`: see docs/environments.md")
        if not (self.rewards or hasattr(env, "get_reward")):
            known = [n for n, value in vars(self.module).items() if is_reward_function(value)]
            example = json.dumps({"reward_funcs": known or ["NAME"]})
            raise UserError(
                f"{self.name} has no reward. Give it a method `get_reward`, or name functions of "
                f"its file with --env-args '{example}'. A class in our own protocol needs the "
                "methods `tasks` and `parse`: see docs/environments.md"
            )
        if not self.rows:
            return
        for task, row in self.rows.rows.items():
            with reading(self.rows.places[task], "See docs/environments.md."):
                messages_of(row["prompt"] if env is None else row.get("prompt") or NO_PROMPT)
        try:
            if env is not None:
                inspect.signature(env.reset).bind(**self.rows.columns)
        except TypeError as error:
            raise UserError(f"--data: its columns do not fit `reset` ({error})") from None


class Functions(ToolUse):
    """One rollout's instance of the user's class, if there is one, with its tools and rewards."""

    def __init__(self, definition: Definition) -> None:
        self.definition, rows = definition, definition.rows
        self.description = f"{definition.name}, on {rows.description if rows else 'its own tasks'}"
        with ONE_AT_A_TIME:
            self.env = definition.factory and definition.factory(**definition.keywords)
        members = inspect.getmembers(type(self.env), inspect.isfunction)
        public = [n for n, _ in members if n[0] != "_" and n not in ("reset", "get_reward")]
        self.tools = {tool.__name__: tool for tool in definition.tools}
        self.tools |= {name: getattr(self.env, name) for name in public}
        # As in TRL, plain functions run one after another, and only coroutines wait together.
        waiting = [*self.tools.values(), *definition.rewards, getattr(self.env, "get_reward", None)]
        self.serial = not any(map(inspect.iscoroutinefunction, waiting))
        self.offered = [self.described(name, tool) for name, tool in self.tools.items()]

    def described(self, name: str, tool: Function) -> dict[str, Any]:
        try:
            schema = self.definition.schema(getattr(tool, "__func__", tool))
        except Exception as error:
            raise UserError(
                f"the tool {name} cannot be described to a model ({summary(error)}). It needs type "
                "hints, and a docstring with `Args:`. If it is no tool, start its name with _."
            ) from error
        return schema | {"function": schema["function"] | {"name": name}}

    def tasks(self, split: str) -> list[str]:
        if split == "train":  # asked once, before a model loads
            self.definition.check(self.env)
        rows = self.definition.rows
        return rows.splits[split] if rows else [str(seed) for seed in SEEDS[split]]

    def run(self, function: Function, /, **arguments: Any) -> Any:
        with nullcontext() if self.serial else ONE_AT_A_TIME, self.randomness:
            result = function(**arguments)
        if inspect.iscoroutine(result):
            return asyncio.run_coroutine_threadsafe(result, event_loop()).result()
        return result

    def reset(self, task: str, *, seed: int) -> Step:
        rows = self.definition.rows
        # As in a table, a column that only other rows have is None.
        self.row = copy.deepcopy(rows.columns | rows[task] if rows else {"prompt": NO_PROMPT})
        self.randomness = OwnRandomness(seed)
        self.completion, self.ids = list[Message](), list[int]()
        self.prompt = messages_of(self.row.get("prompt") or NO_PROMPT)
        if self.env is not None and (shown := self.run(self.env.reset, **self.row)) is not None:
            self.prompt[-1]["content"] += text_of(shown)
        if not any(message["content"] for message in self.prompt):
            raise ValueError(
                "there is no prompt: give rows with a `prompt`, or return it in `reset`"
            )
        return Step(messages=self.offer(self.prompt, self.offered))

    def parse(self, text: str) -> Action | None:
        if self.tools:
            return super().parse(text)
        answer = without_thinking(text).strip()
        start = text.rfind(answer)
        return Action(key=answer, span=(start, start + len(answer))) if answer else None

    def split_calls(self, action: Action) -> list[Action]:
        return super().split_calls(action) if self.tools else [action]

    def note_reply(self, text: str, ids: list[int]) -> None:
        message: Message = {"role": "assistant", "content": text}
        if self.tools and (action := self.parse(text)):
            message["content"] = text[: action.span[0]].strip()
            message["tool_calls"] = [
                {"type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments in calls.split(action)
            ]
        self.completion.append(message)
        self.ids += ids

    def step(self, action: Action | None) -> Step:
        return super().step(action if self.tools else None)

    def result(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        try:
            if name not in self.tools:
                raise ValueError(calls.mistake(name, arguments, self.schemas))
            value, worked = self.run(self.tools[name], **arguments), True
        except Exception as error:
            if is_outage(error):  # not the model's fault, so the episode is played again
                raise
            value, worked = {"error": str(error)}, False
        self.completion.append({"role": "tool", "name": name, "content": text_of(value)})
        return self.completion[-1]["content"], worked

    def grade(self) -> Step:
        is_text = isinstance(self.row.get("prompt"), str)  # Then TRL passes texts, and no chats.
        inputs = {column: [value] for column, value in self.row.items() if column != "prompt"}
        inputs.pop("completion", None)
        inputs |= {
            "prompts": [self.prompt[0]["content"] if is_text else self.prompt],
            "completions": [self.completion[-1]["content"] if is_text else self.completion],
            "completion_ids": [self.ids],
        }
        inputs |= {"environments": [self.env]} if self.env is not None else {}
        unused = dict.fromkeys(["log_extra", "log_metric"], lambda *args, **kwargs: None)
        terms = [(1.0, self.run(self.env.get_reward))] if hasattr(self.env, "get_reward") else []
        for weight, function in zip(self.definition.weights, self.definition.rewards, strict=True):
            (value,) = self.run(function, **inputs, **unused, trainer_state=None)
            terms.append((weight, value))
        # None and NaN mean that a function does not apply to this row.
        reward = sum(w * float(value) for w, value in terms if value and not math.isnan(value))
        return Step(messages=[], reward=float(reward), done=True)
