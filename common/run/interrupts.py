"""Ctrl-C, SIGTERM and SIGHUP: a run stops at the next moment at which it can be saved."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any, Self

from ..model import ranks

SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Interrupted(KeyboardInterrupt):
    """With `can_save`, all ranks raise it, and the weights are those of a whole update."""

    def __init__(self, number: int, can_save: bool) -> None:
        self.signal, self.can_save = number, can_save


class Interrupts:
    """A signal takes effect at once, unless it is held. A second one always does."""

    def __init__(self) -> None:
        self.received = 0
        self.held = False
        self.earlier: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            heeded = [s for s in SIGNALS if signal.getsignal(s) is not signal.SIG_IGN]  # see nohup
            self.earlier = {number: signal.signal(number, self.handle) for number in heeded}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.earlier.items():
            signal.signal(number, handler)

    def handle(self, number: int, _: object) -> None:
        is_first, self.received = not self.received, number
        if not (is_first and self.held):
            raise Interrupted(number, can_save=is_first and ranks.count() == 1)
        with suppress(OSError):  # not `print`, which the signal may have interrupted
            os.write(2, b"\nStopping as soon as the run is saved. Interrupt again to stop now.\n")

    def hold(self, *_: object) -> None:
        self.held = True

    def pending(self) -> int:
        """The signal that has reached any rank, or 0. All ranks must call this."""
        return max(ranks.gather([self.received]))

    def check(self) -> None:
        if number := self.pending():
            self.received = number
            raise Interrupted(number, can_save=True)

    def release(self, for_good: bool = False) -> None:
        """Ranks can only save together, so during training they hold signals until a `check`."""
        self.held = ranks.count() > 1 and not for_good
        self.check()
