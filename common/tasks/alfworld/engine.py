"""Run TextWorld in separate processes, which are created by forking.

Loading a game takes about a second. Forking a loaded game takes milliseconds.
So a root process imports the libraries, one fork per game holds that game's initial state, and each
episode forks again. Episodes can then step on all cores, which threads could not do because
TextWorld's parsers are global.

The root process runs this file by its path, so it imports neither the project nor torch.
"""

import gc
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from typing import Any, Self


def stop(process: subprocess.Popen[bytes]) -> None:
    """Kill the process and all of its forks, even one that hangs."""
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Engine:
    """A TextWorld process. It ends when this object is collected or this program exits."""

    def __init__(self, connection: Any) -> None:
        self.connection, self.lock = connection, threading.Lock()

    @classmethod
    def start(cls) -> Self:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},  # Threads do not survive a fork.
                start_new_session=True,  # Ctrl-C should reach only the trainer.
            )
        engine = cls(ours)
        weakref.finalize(engine, stop, process)
        engine.answer()
        return engine

    def fork(self) -> Self:
        ours, theirs = Pipe()
        with self.lock, theirs:
            with suppress(ConnectionError):  # `answer` reports the error.
                self.connection.send(("fork", None))
                send_handle(self.connection, theirs.fileno(), 0)
            self.answer()
        return type(self)(ours)

    def ask(self, verb: str, argument: str) -> dict[str, Any]:
        """Send "load" with a game file or "step" with a command. Return the new game state."""
        with self.lock:
            with suppress(ConnectionError):
                self.connection.send((verb, argument))
            return self.answer()

    def answer(self) -> Any:
        try:
            answer = self.connection.recv()
        except (EOFError, ConnectionError):
            answer = "its process has ended"
        if isinstance(answer, str):
            raise RuntimeError(f"TextWorld failed: {answer}")
        return answer


def remove_repeated_work() -> None:
    """Patch this process's TextWorld, whose repeated work would take most of a CPU run.

    It compiles a game four times, twice for a planner that we never call. At each step it parses
    every command's template again, and deep-copies values that it never changes.
    """
    import fast_downward
    from textworld.envs.pddl import textgen
    from textworld.logic import Rule

    compile_once = cache(fast_downward.pddl2sas)
    fast_downward.pddl2sas = lambda domain, problem, **_: compile_once(domain, problem)
    textgen._parse_and_convert = cache(textgen._parse_and_convert)
    Rule.parse_conjunctive_query = cache(Rule.parse_conjunctive_query)
    textgen.copy_context = lambda old: old | {k: dict(old[k]) for k in ("variables", "mapping")}


def new_game() -> Any:
    from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
    from textworld import EnvInfos
    from textworld.envs import PddlEnv

    return AlfredDemangler(PddlEnv(EnvInfos(won=True, admissible_commands=True)))


def play(game: Any, verb: str, argument: str) -> dict[str, Any]:
    if verb == "load":
        game.load(json.loads(Path(argument).read_bytes()))
    state = game.reset() if verb == "load" else game.step(argument)[0]
    return {name: state[name] for name in ("feedback", "admissible_commands", "won")}


def serve(connection: Connection) -> None:
    """Answer requests until the pipe closes. On an error, send its text and stop."""
    try:
        remove_repeated_work()
        game = new_game()
        connection.send(None)
        while True:
            verb, argument = connection.recv()
            if verb != "fork":
                connection.send(play(game, verb, argument))
                continue
            fresh = Connection(recv_handle(connection))
            gc.freeze()  # Otherwise each fork's GC would touch, and so copy, all of the memory.
            if os.fork():
                connection.send(None)
            else:
                connection, fresh = fresh, connection
            fresh.close()
    except (Exception, SystemExit) as error:
        with suppress(OSError):
            connection.send(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Reap the forks, since nothing waits for them.
    serve(Connection(int(sys.argv[1])))
    os._exit(0)
