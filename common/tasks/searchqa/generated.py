"""The built-in tasks: follow two or three relations between people, with one search for each.

Each task has its own small corpus, generated from its id, so the model cannot memorise facts.
"""

import random
from functools import lru_cache

from .engines import Corpus
from .questions import Passage, Question

PEOPLE = """
    Ada Ben Carl Dora Emma Fred Greta Hugo Ivy Jack Kate Leo Maya Nina Omar Paul Rosa Sam Tom Vera
""".split()
RELATIONS = ["boss", "coach", "doctor", "friend", "rival", "teacher"]
SPLIT_SIZES = {"train": 20_000, "dev": 1_000, "test": 1_000}


@lru_cache(maxsize=256)  # the episodes of a group share their corpus
def generate(task: str) -> tuple[Question, Corpus]:
    rng = random.Random(task)
    relations = rng.sample(RELATIONS, 3 if rng.random() < 0.3 else 2)
    people = rng.sample(PEOPLE, 12)
    # Everyone has every relation, so a search finds an answer whether or not it is the right one.
    known = {
        (relation, person): rng.choice([other for other in people if other != person])
        for relation in RELATIONS
        for person in people
    }
    hops = []
    for relation, person, other in zip(relations, people, people[1:], strict=False):
        known[relation, person] = other
        hops.append((f"{relation} of {person}", other))
    passages = [Passage(p, f"The {r} of {p} is {other}.") for (r, p), other in known.items()]
    rng.shuffle(passages)
    chain = " of ".join(f"the {relation}" for relation in reversed(relations))
    question = Question(
        text=f"Who is {chain} of {people[0]}?",
        answers=[hops[-1][1]],
        hops=hops,
        set=f"{len(hops)} hops",
    )
    return question, Corpus(passages)


class Generated:
    description = "built-in search QA (generated questions, not a benchmark)"
    multi_hop_sets = frozenset({"2 hops", "3 hops"})

    def tasks(self, split: str) -> list[str]:
        return [f"{split}-{i}" for i in range(SPLIT_SIZES[split])]

    def open(self, task: str) -> tuple[Question, Corpus]:
        return generate(task)
