"""One instance of an environment, on a thread of its own so that a hang can be left behind."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

Call = Callable[[Any], Any]  # a function of the environment


class Instance:
    """The environment is made, used and closed on one thread, as SQLite for one requires."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make
        self.env: Any = None
        self.start_thread()

    def start_thread(self) -> None:
        self.jobs: SimpleQueue[tuple[Call, Future[Any]] | None] = SimpleQueue()
        # A daemon: an executor would wait for a hung call when the program ends.
        self.thread = threading.Thread(target=self.serve, args=(self.jobs,), daemon=True)
        self.thread.start()

    def serve(self, jobs: SimpleQueue[tuple[Call, Future[Any]] | None]) -> None:
        for call, future in iter(jobs.get, None):
            try:
                if self.env is None:
                    self.env = self.make()
                future.set_result(call(self.env))
            except BaseException as error:
                future.set_exception(error)

    def submit(self, call: Call) -> Future[Any]:
        self.last: Future[Any] = Future()
        self.jobs.put((call, self.last))
        return self.last

    def close(self) -> threading.Thread:
        """Starts to close the environment, and returns the thread that is doing it."""
        if not self.last.done():
            # An endless loop would fight the trainer for the GIL, so it gets an exception. A call
            # that waits outside Python does not notice, so `close` runs on a new thread.
            ident, stop = ctypes.c_ulong(self.thread.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, stop)
            self.jobs.put(None)
            self.start_thread()
        if hasattr(self.env, "close"):
            self.submit(lambda env: env.close())
        self.jobs.put(None)
        return self.thread
