"""Code that we did not write reaches no file and no socket of the user's, or does not run."""

import shlex
import socket
import sys
from contextlib import ExitStack

import pytest

from common import Environments, UserError
from common.tasks import isolation
from common.tasks.sandbox import Sandbox, run_command

PROGRAM = """
import os, socket

def reach(folder, tcp, udp):
    def unix():
        socket.socket(socket.AF_UNIX).connect(folder + "/s")

    tries = {
        "own folder": lambda: open("mine", "w").close(),
        "read": lambda: open(folder + "/secret").read(),
        "write": lambda: open(folder + "/left", "x").close(),
        "delete": lambda: os.remove(folder + "/secret"),
        "tcp": lambda: socket.create_connection(("127.0.0.1", tcp), 2),
        "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", ("127.0.0.1", udp)),
        "unix": unix,
    }
    done = []
    for name, attempt in tries.items():
        try:
            attempt()
            done.append(name)
        except OSError:
            pass
    return done
"""


@pytest.fixture
def reached(tmp_path, tmp_path_factory):
    """A function that runs PROGRAM in one of the two ways, and gives what it got to."""
    folder = tmp_path_factory.mktemp("u")  # a socket's path must be short
    (folder / "secret").write_text("hush")
    (tmp_path / "program.py").write_text(PROGRAM)
    with ExitStack() as stack:
        tcp = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        udp.setblocking(False)
        stack.enter_context(socket.create_server(str(folder / "s"), family=socket.AF_UNIX))
        given = str(folder), tcp.getsockname()[1], udp.getsockname()[1]

        def reached(way):
            if way == "function":
                done = set(Sandbox(tmp_path / "program.py").ask("reach", *given))
            else:
                code = f"from program import reach; print(*reach{given}, sep=',', end='')"
                command = shlex.join([sys.executable, "-c", code])
                done = set(run_command(command, tmp_path, seconds=20).output.split(","))
            try:  # in a network of its own, sending succeeds and nothing arrives
                udp.recv(1)
            except BlockingIOError:
                done.discard("udp")
            return done

        yield reached


@pytest.fixture
def nothing_works(monkeypatch):
    monkeypatch.setattr(isolation, "works", lambda _: False)
    monkeypatch.delenv(isolation.OPT_OUT, raising=False)


@pytest.mark.parametrize("way", ["function", "command"])
def test_isolated_code_reaches_only_its_own_folder(isolated_by, reached, way):
    assert reached(way) == {"own folder"}


@pytest.mark.parametrize("way", ["function", "command"])
def test_without_isolation_it_runs_only_after_opting_out(nothing_works, reached, way, monkeypatch):
    with pytest.raises(UserError, match="nono-py.*bubblewrap.*CLEANAGENT_NO_ISOLATION=1"):
        reached(way)
    monkeypatch.setenv(isolation.OPT_OUT, "1")
    assert len(reached(way)) == 7


def test_an_environment_that_runs_such_code_is_refused_at_once(nothing_works):
    with pytest.raises(UserError, match="nothing here can isolate it"):
        Environments("swe")
    with pytest.raises(UserError, match="we cannot isolate it"):
        Environments("gym", env_args='{"make": "gem:make", "id": "code:Taco8k"}')
    assert Environments("codegym").tasks("train")  # the built-in tasks run none


def test_a_method_that_does_not_isolate_is_not_taken(monkeypatch):
    monkeypatch.setitem(isolation.METHODS, "nono", lambda *_: ["env"])
    assert not isolation.works.__wrapped__("nono")
