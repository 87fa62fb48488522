"""A demonstrator for the built-in services. It knows the calls, but may mishandle a failed one."""

import random
import re

from .services import Service

PERMANENT = re.compile(r"\b(403|503)\b")  # An expert treats these errors as permanent.
DONE = "Done."


class Demonstrator:
    """`todo` holds the request's remaining calls. An id is used only after a result shows it."""

    def __init__(self, service: Service, todo: list[str]) -> None:
        self.tools, self.todo = service.tools, todo
        self.failure = ""  # the error from the last call

    def hear_success(self, call: str) -> None:
        self.todo, self.failure = self.todo[self.todo[:1] == [call] :], ""

    def hear_failure(self, message: str) -> None:
        self.failure = message

    def other_route(self) -> list[str]:
        name, *values = self.todo[0].split()
        tool = self.tools[name]
        if not (tool.route and values):
            return self.todo[:1]
        arguments = dict(zip(tool.parameters.split(), values, strict=True))
        return tool.route.format(**arguments).split("; ")

    def reply(self, rng: random.Random, skill: float) -> str:
        """Act as an expert: retry a failed call, or take another route if the error is permanent.

        With probability 1 - skill, give up, repeat a call that cannot work, or continue as if the
        change had been made. Half as often, forget the request's last change.
        """
        lapse = rng.random() >= skill
        if not self.todo:
            return DONE
        stays, changes = PERMANENT.search(self.failure), self.changes(self.todo[0])
        if self.failure and lapse:
            if rng.random() < 0.5 or not (stays or changes):
                return DONE
            if not stays:
                self.todo = self.todo[1:]
        elif stays:
            self.todo = self.other_route() + self.todo[1:]
        elif not self.failure and len(self.todo) == 1 and lapse and rng.random() < 0.5:
            return DONE
        return self.todo[0] if self.todo else DONE

    def changes(self, call: str) -> bool:
        return self.tools[call.split()[0]].sql.startswith("update")
