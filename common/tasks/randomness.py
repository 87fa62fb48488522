"""Global random states that belong to one episode, for code that has no generator of its own."""

import random

import numpy as np


class OwnRandomness:
    """Inside `with`, `random` and `numpy.random` have this episode's states.

    Other episodes then cannot affect it, if they do not run at the same time.
    """

    def __init__(self, seed: int = 0) -> None:
        self.states = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed % 2**32).get_state(),
        )

    def swap(self, *_: object) -> None:
        theirs = random.getstate(), np.random.get_state()
        random.setstate(self.states[0])
        np.random.set_state(self.states[1])
        self.states = theirs

    __enter__ = __exit__ = swap
