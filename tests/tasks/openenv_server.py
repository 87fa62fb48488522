"""Small OpenEnv servers on loopback: python openenv_server.py PORT. Each has a path of its own."""

import random
import sys
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State
from pydantic import field_validator


class Say(Action):
    message: str


class Heard(Observation):
    text: str = ""
    correct_answer: int = 0
    info: dict = {}


class Guess(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, greeting="Guess my digit.", **_):
        self.digit = random.Random(seed).randint(1, 9)
        return self.heard(greeting)

    def heard(self, text, **more):
        hidden = {"digit": self.digit}
        return Heard(text=text, correct_answer=self.digit, info=hidden, metadata=hidden, **more)

    def step(self, action, **_):
        if action.message == "cheat":
            raise ValueError("no cheating")
        guess = sum(action.message.encode()) % 3  # so that a random model wins now and then
        if won := guess == self.digit % 3:
            return self.heard("Yes.", reward=float(won), done=True)
        return self.heard("Higher." if guess < self.digit % 3 else "Lower.", reward=0.0)


class Unseeded(Guess):
    def reset(self, seed=None, **_):
        return super().reset(None)

    def step(self, action, **_):
        return self.heard(f"It is not {self.digit + 1}.")


class Transcript(Guess):
    def reset(self, seed=None, **_):
        self.text = "A long opening. " * 6
        return Heard(text=self.text)

    def step(self, action, **_):
        self.text += f"\nYou said {action.message}."
        return Heard(text=self.text)


class Stride(Action):
    way: Literal["left", "right"]
    steps: int = 1

    @field_validator("steps")
    @classmethod
    def is_short(cls, steps):
        if steps > 5:
            raise ValueError("too far")
        return steps


class Place(Observation):
    at: int
    walls: list[dict] = [{"at": 9, "reward": -1}]


class Walk(Environment):
    state = State()

    def reset(self, seed=None, **_):
        self.at = seed % 2
        return Place(at=self.at)

    def step(self, action, **_):
        self.at += action.steps if action.way == "right" else -action.steps
        return Place(at=self.at, reward=1 if self.at == 3 else -0.1, done=self.at == 3)


class Adder(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("adder")

        @tools.tool
        def submit(total: int) -> str:
            """Give the sum."""
            self.won = total == self.total
            return "Right." if self.won else "Wrong."

        super().__init__(tools)

    def reset(self, seed=None, **_):
        self.total, self.won = seed + 1, False
        return Observation(metadata={"question": f"What is {seed} + 1?", "total": self.total})

    def _step_impl(self, action, **_):
        raise NotImplementedError

    async def step_async(self, action, **keywords):
        seen = await super().step_async(action, **keywords)
        return seen.model_copy(update={"reward": float(self.won), "done": self.won})


if __name__ == "__main__":
    app = FastAPI()
    app.mount("/one", create_app(Guess, Say, Heard))  # The default limit is one session.
    app.mount("/three", create_app(Guess, Say, Heard, max_concurrent_envs=3))
    app.mount("/many", create_app(Guess, Say, Heard, max_concurrent_envs=32))
    app.mount("/unseeded", create_app(Unseeded, Say, Heard))
    app.mount("/transcript", create_app(Transcript, Say, Heard))
    app.mount("/walk", create_app(Walk, Stride, Place))
    app.mount("/adder", create_app(Adder, CallToolAction, CallToolObservation))
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
