"""Track what an observer knows: the parts of the goal, and the effects of the commands so far."""

import re
from dataclasses import dataclass, field, replace
from typing import Self

TREATMENTS = {"clean": "clean", "hot": "heat", "heat": "heat", "cool": "cool"}
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
# All twelve goal templates name the target first, and end with the destination or the lamp.
GOAL = re.compile(
    r"Your task is to: ((?:(?:put|find|look|at|examine|an?|the|some|two|clean|hot|heat|cool) )+)"
    r"(\w+) .*?(\w+)\.?\s*$"
)
THING = re.compile(r"\ban? ([a-z]+ \d+)")
COMMAND = re.compile(r"(go to|[a-z]+) ([a-z]+ \d+)(?: \S+ ([a-z]+ \d+))?")


def kind(name: str | None) -> str:
    """Drop the number from a name: "mug 2" becomes "mug"."""
    return (name or "").partition(" ")[0]


@dataclass(frozen=True)
class Goal:
    """The parsed goal. All fields are None if the task matches none of ALFWorld's templates."""

    target: str | None = None
    count: int | None = None
    treatment: str | None = None  # "clean", "heat" or "cool"
    appliance: str | None = None
    destination: str | None = None  # a kind of receptacle, or a lamp

    @classmethod
    def read(cls, opening: str) -> Self:
        if not (found := GOAL.search(opening)):
            return cls()
        words = found[1].split()
        treatment = next((TREATMENTS[word] for word in words if word in TREATMENTS), None)
        appliance = APPLIANCES.get(treatment or "")
        return cls(found[2], 1 + ("two" in words), treatment, appliance, found[3])


@dataclass(frozen=True)
class Notes:
    location: str | None = None
    holding: str | None = None
    seen: dict[str, str] = field(default_factory=dict)  # object -> where it was last seen
    searched: list[str] = field(default_factory=list)  # receptacles whose contents were shown
    closed: bool = False  # whether the receptacle at `location` is closed
    treated: dict[str, list[str]] = field(default_factory=dict)  # object -> its treatments
    placed: dict[str, str] = field(default_factory=dict)  # object -> where the agent has put it
    lamp: str | None = None  # the lamp that was used last

    def after(self, command: str, feedback: str) -> Self:
        """Return the updated notes after a command that the game accepted."""
        found = COMMAND.fullmatch(command)
        verb, thing, place = found.groups() if found else (command, "", "")
        notes = self
        if verb in ("go to", "open", "close"):
            closed = verb == "close" or "is closed" in feedback
            notes = replace(self, location=thing, closed=closed)
            if not closed:
                seen = self.seen | dict.fromkeys(THING.findall(feedback), thing)
                notes = replace(notes, seen=seen, searched=sorted({*self.searched, thing}))
        elif verb == "take":
            placed = {other: where for other, where in self.placed.items() if other != thing}
            notes = replace(self, holding=thing, seen=self.seen | {thing: place}, placed=placed)
        elif verb in ("put", "move"):
            seen, placed = (where | {thing: place} for where in (self.seen, self.placed))
            notes = replace(self, holding=None, seen=seen, placed=placed)
        elif verb in APPLIANCES:  # Heating and cooling undo each other.
            kept = {v for v in self.treated.get(thing, []) if "clean" in (v, verb)}
            notes = replace(self, treated=self.treated | {thing: sorted(kept | {verb})})
        elif verb == "use":
            notes = replace(self, lamp=thing)
        return notes
