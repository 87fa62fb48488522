"""Agent-Reflex's experiment: one-call requests to the MCP project's memory server.

Training and dev tasks use three of its tools, and test tasks use the other three that write.
`--env mcp` would offer every task the same tools, and start a process for each episode.
"""

import json
import random
import threading
from functools import cache
from pathlib import Path
from typing import Any

from common.records import Step
from common.tasks import calls
from common.tasks.mcp_process import START_TIMEOUT, Process, resolved
from common.tasks.tool_use import ToolUse

SERVER = "node_modules/@modelcontextprotocol/server-memory/dist/index.js"
SEEN = ["create_entities", "delete_entities", "delete_relations"]
UNSEEN = ["add_observations", "delete_observations", "create_relations"]
NAMES = "Ann Bob Dan Eve Ian Joe Kim Lee Max Ned Sue Zoe".split()
NOTES = [f"{verb} {noun}" for verb in ("likes", "sells") for noun in "tea jazz maps figs".split()]
LINKS = "knows helps teaches visits".split()
lock = threading.Lock()


@cache
def server(folder: str) -> Process:
    """It reads its file anew at every call, so one process serves all episodes."""
    process = Process()
    command = resolved(["node", str(Path(folder).expanduser() / SERVER)])
    process.start(command, {"MEMORY_FILE_PATH": "{folder}/memory.jsonl"}, START_TIMEOUT)
    return process


def request(tool: str, rng: random.Random) -> tuple[list[dict[str, Any]], str, dict[str, Any]]:
    """Return a graph, a request, and the arguments that fulfil it."""
    (one, two, new), (old_note, note) = rng.sample(NAMES, 3), rng.sample(NOTES, 2)
    old_link, link = ({"from": one, "to": two, "relationType": r} for r in rng.sample(LINKS, 2))
    person = {"entityType": "person", "observations": [old_note]}
    graph = [{"type": "entity", "name": name, **person} for name in (one, two)]
    relation = 'the relation "{relationType}" from {from} to {to}'.format_map
    requests: dict[str, tuple[str, dict[str, Any]]] = {
        "create_entities": (
            f'Create the entity {new}, of type "person", with the observation "{old_note}".',
            {"entities": [{"name": new, **person}]},
        ),
        "delete_entities": (f"Delete the entity {one}.", {"entityNames": [one]}),
        "delete_relations": (f"Delete {relation(old_link)}.", {"relations": [old_link]}),
        "add_observations": (
            f'Add the observation "{note}" to the entity {one}.',
            {"observations": [{"entityName": one, "contents": [note]}]},
        ),
        "delete_observations": (
            f'Delete the observation "{old_note}" from the entity {one}.',
            {"deletions": [{"entityName": one, "observations": [old_note]}]},
        ),
        "create_relations": (f"Create {relation(link)}.", {"relations": [link]}),
    }
    return [*graph, {"type": "relation", **old_link}], *requests[tool]


class Memory(ToolUse):
    """`data` is a folder in which npm has installed the server."""

    description = "requests to the MCP memory server"

    def __init__(self, data: str) -> None:
        with lock:
            self.server = server(data)

    def tasks(self, split: str) -> list[str]:
        return [f"{split}-{number}" for number in range(900)]

    def reset(self, task: str, *, seed: int) -> Step:
        split, _, number = task.partition("-")
        tool = (UNSEEN if split == "test" else SEEN)[int(number) % 3]
        graph, text, arguments = request(tool, random.Random(task))
        self.lines = sorted(json.dumps(row, separators=(",", ":")) for row in graph)
        self.goal, _ = self.after(tool, arguments)
        self.solution = json.dumps({"name": tool, "arguments": arguments})
        (listed,) = (listed for listed in self.server.tools if listed["name"] == tool)
        parameters = {k: v for k, v in listed["inputSchema"].items() if k != "$schema"}
        function = {"name": tool, "description": listed["description"], "parameters": parameters}
        messages = [{"role": "user", "content": text}]
        offered = self.offer(messages, [{"type": "function", "function": function}])
        return Step(messages=offered, facts={"category": tool})

    def after(self, name: str, arguments: dict[str, Any]) -> tuple[list[str], tuple[str, bool]]:
        """Run a call on this episode's graph. Return the graph that it leaves, and its result."""
        with lock:
            (file := self.server.folder / "memory.jsonl").write_text("\n".join(self.lines))
            result = self.server.call(name, arguments)
            return sorted(file.read_text("utf-8").splitlines()), result

    def result(self, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        if name not in self.schemas:
            return f"Error: {calls.mistake(name, arguments, self.schemas)}", False
        self.lines, result = self.after(name, arguments)
        return result

    def grade(self) -> Step:
        won = self.lines == self.goal
        return Step(messages=[], reward=float(won), done=True, success=won)

    def demonstrate(self, rng: random.Random, skill: float) -> str:
        """The expert of fault_policies.py. No arm has a warm start, so none learns from it."""
        return "Done." if self.lines == self.goal else f"<tool_call>{self.solution}</tool_call>"
