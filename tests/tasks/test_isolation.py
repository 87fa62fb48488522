"""Code that we did not write reaches no file and no socket of the user's, or does not run."""

import os
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest
from helpers import ROOT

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
    for name in ("code:Taco8k", "eval:CodeContest"):
        with pytest.raises(UserError, match="we cannot isolate it"):
            Environments("gym", env_args=f'{{"make": "gem:make", "id": "{name}"}}')
    assert Environments("codegym").tasks("train")  # the built-in tasks run none


def test_a_method_that_does_not_isolate_is_not_taken(monkeypatch):
    monkeypatch.setitem(isolation.METHODS, "nono", lambda *_: ["env"])
    assert not isolation.works.__wrapped__("nono")


def test_a_method_that_only_hides_contents_is_not_taken(monkeypatch):
    hide = "def open(path): raise PermissionError\n"
    monkeypatch.setattr(isolation, "PROBE", hide + isolation.PROBE)
    monkeypatch.setitem(isolation.METHODS, "nono", lambda *_: ["env"])
    assert not isolation.works.__wrapped__("nono")


CHANGES = """
import fcntl, os, struct

def change(path):
    folder, name = os.path.split(path)
    os.symlink(path, "link")

    def opened(place=path):
        return os.open(place, os.O_RDONLY)

    tries = {
        "mode": lambda: os.chmod(path, 0o666),
        "mode of the folder": lambda: os.chmod(folder, 0o777),
        "mode by a link": lambda: os.chmod("link", 0o666),
        "mode by a relative path": lambda: os.chmod(os.path.relpath(path), 0o666),
        "mode by descriptor": lambda: os.chmod(opened(), 0o666),
        "mode by folder": lambda: os.chmod(name, 0o666, dir_fd=opened(folder)),
        "mode by a hard link": lambda: (os.link(path, "hard"), os.chmod("hard", 0o666)),
        "owner": lambda: os.chown(path, os.getuid(), -1),
        "owner, not following": lambda: os.lchown(path, os.getuid(), -1),
        "owner by descriptor": lambda: os.chown(opened(), os.getuid(), -1),
        "owner by folder": lambda: os.chown(name, os.getuid(), -1, dir_fd=opened(folder)),
        "times": lambda: os.utime(path, (1, 2)),
        "times by descriptor": lambda: os.utime(opened()),
        "size": lambda: os.truncate(path, 1),
        "size on opening": lambda: os.open(path, os.O_RDONLY | os.O_TRUNC),
        "xattr": lambda: os.setxattr(path, "user.note", b"x"),
        "xattr by descriptor": lambda: os.setxattr(opened(), "user.note", b"x"),
        "xattr removed": lambda: os.removexattr(path, "user.kept"),
        "chattr +d": lambda: fcntl.ioctl(opened(), 0x40086602, struct.pack("l", 0x80040)),
    }
    done = []
    for kind, attempt in tries.items():
        try:
            attempt()
            done.append(kind)
        except OSError:
            pass
    os.utime("link", (1, 2), follow_symlinks=False)  # The link itself is its own.
    return done
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's system calls")


def state(paths):
    """Any change to a file's mode, owner or attributes also sets its ctime."""
    return [(s.st_mode, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, paths)]


@on_linux
@pytest.mark.parametrize("readable", [False, True])
def test_nothing_about_an_outside_file_changes(isolated_by, tmp_path, readable):
    (outside := tmp_path / "outside").mkdir()
    (file := outside / "private").write_text("hush")
    with suppress(OSError):  # Not every file system has them.
        os.setxattr(file, "user.kept", b"x")
    (program := tmp_path / "program.py").write_text(CHANGES)
    before = state([file, outside])
    sandbox = Sandbox(program, visible=[str(outside)] if readable else [])
    assert sandbox.ask("change", str(file)) == []
    assert state([file, outside]) == before


@on_linux
def test_a_folder_whose_name_only_starts_alike_is_outside(isolated_by, tmp_path):
    (tmp_path / "work").mkdir()
    (file := tmp_path / "work-notes").touch(0o600)
    assert run_command("chmod 666 ../work-notes", tmp_path / "work", seconds=20).code
    assert file.stat().st_mode & 0o777 == 0o600


@on_linux
def test_its_own_files_can_be_changed_as_a_repositorys_tests_do(isolated_by, tmp_path):
    code = "import os, shutil; shutil.copy2('a', 'c'); os.truncate('a', 2)"
    commands = [
        "echo 'echo ran' >a", "chmod 750 a", "./a", "touch -d @1000 a", "chown $(id -u) a",
        "cp -p a b", shlex.join([sys.executable, "-c", code]), "mkdir d", "tar cf t b",
        "tar xpf t -C d", "git init -q d", "chmod 700 $HOME", "! chmod 600 missing 2>/dev/null",
        "exit 7",
    ]  # fmt: skip
    variables = {"GIT_CONFIG_NOSYSTEM": "1"}
    result = run_command(" && ".join(commands), tmp_path, seconds=20, variables=variables)
    assert result == ("ran\n", 7, False)
    for name in ("b", "c", "d/b"):
        status = (tmp_path / name).stat()
        assert (status.st_mode & 0o777, status.st_mtime) == (0o750, 1000)
    assert (tmp_path / "a").read_text() == "ec"


OLD_KERNEL = """
import os, runpy, sys
confine = runpy.run_path(sys.argv[1])
confine["libc"].prctl(38, 1, 0, 0, 0)  # no new privileges, which a filter needs
confine["install"](confine["seccomp_program"](landlock_guards_truncation=False))
open("written", "w").close()
for flags in (None, os.O_RDONLY, os.O_ACCMODE):
    try:
        os.truncate("kept", 0) if flags is None else os.open("kept", flags | os.O_TRUNC)
    except PermissionError:
        print("refused", open("kept").read())
"""


@pytest.mark.skipif(not isolation.works("nono") or sys.platform != "linux", reason="needs seccomp")
def test_the_filter_alone_stops_the_truncation_that_an_old_landlock_allows(tmp_path):
    (tmp_path / "kept").write_text("hush")
    command = [sys.executable, "-c", OLD_KERNEL, ROOT / "common/tasks/confine.py"]
    assert subprocess.check_output(command, cwd=tmp_path) == b"refused hush\n" * 3
