"""Run untrusted code in an isolated process, with limits on its time, memory and output."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from . import isolation

MEMORY, FILE_SIZE, ANSWER_SIZE, CPU_SECONDS = 2**30, 2**24, 2**20, 300

# The server takes the limits and a file, and calls its functions: one JSON line in, one line out.
SERVER = """
import json, os, resource, runpy, sys
*limits, file = sys.argv[1:]
for name, limit in zip(["RLIMIT_AS", "RLIMIT_FSIZE", "RLIMIT_CPU"], map(int, limits)):
    if name != "RLIMIT_AS" or sys.platform == "linux":  # macOS refuses it
        resource.setrlimit(getattr(resource, name), (limit, limit))
requests, answers = open(os.dup(0)), open(os.dup(1), "w")
for stream in (0, 1):  # the code may print, or ask for input
    os.dup2(os.open(os.devnull, os.O_RDWR), stream)
functions = runpy.run_path(file)
for name, *arguments in map(json.loads, requests):
    try:
        answer = json.dumps({"result": functions[name](*arguments)})
    except Exception as error:
        answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
    print(answer, file=answers, flush=True)
"""


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # The process has already ended.
        os.killpg(leader, signal.SIGKILL)  # Also kill its children.


def destroy(process: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
    kill_group(process.pid)
    with suppress(BrokenPipeError), process:  # Close the pipes and wait.
        pass
    folder.cleanup()


class Sandbox:
    """Run a Python file's functions in an empty folder, with the stdlib and `visible` readable."""

    def __init__(self, program: Path, seconds: float = 10, visible: Sequence[str] = ()) -> None:
        self.seconds = seconds
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        limits = map(str, (MEMORY, FILE_SIZE, CPU_SECONDS))
        command = [sys.executable, "-S", "-P", "-c", SERVER, *limits, str(program.absolute())]
        self.process = subprocess.Popen(
            isolation.isolated(command, [folder.name], [command[-1], *visible]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=folder.name,
            env={"PYTHONHASHSEED": "0"},  # Pass on no secrets, and keep set order reproducible.
            start_new_session=True,
        )
        self.close = weakref.finalize(self, destroy, self.process, folder)  # also runs at exit

    def ask(self, function: str, *arguments: Any) -> Any:
        """Call a function with JSON arguments and return its result. A failure ends the process."""
        try:
            assert self.process.stdin
            self.process.stdin.write(json.dumps([function, *arguments]).encode() + b"\n")
            self.process.stdin.flush()
            answer = json.loads(self.read_line())
            if "error" in answer:
                raise RuntimeError(answer["error"])
        except BaseException:
            self.close()
            raise
        return answer["result"]

    def read_line(self) -> bytes:
        assert self.process.stdout
        line, deadline, poll = b"", time.monotonic() + self.seconds, select.poll()
        poll.register(self.process.stdout, select.POLLIN)
        while not line.endswith(b"\n"):
            if not poll.poll(1000 * max(deadline - time.monotonic(), 0)):
                raise TimeoutError(f"the sandboxed code gave no answer in {self.seconds:g} s")
            if not (piece := os.read(self.process.stdout.fileno(), 2**16)):
                raise RuntimeError("the sandboxed code ended its process, or passed a limit")
            if len(line := line + piece) > ANSWER_SIZE:
                raise RuntimeError(f"the sandboxed code answered with over {ANSWER_SIZE:,} bytes")
        return line


CORES = threading.Semaphore(os.cpu_count() or 1)  # Too many commands at once would all time out.


class Result(NamedTuple):
    output: str
    code: int  # the exit status
    timed_out: bool = False


def kill_strays(home: Path) -> None:
    """Kill daemons that left the process group. On Linux, their inherited HOME identifies them."""
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if b"HOME=" + bytes(home) in environ.read_bytes().split(b"\0"):
                os.kill(int(environ.parent.name), signal.SIGKILL)


def run_command(
    command: str,
    folder: Path,
    *,
    seconds: float,
    memory: int = MEMORY,
    variables: Mapping[str, str] = {},
    visible: Sequence[str] = (),
) -> Result:
    """Run a shell command in `folder`, and then kill every process that it started.

    It can write only to `folder` and its own HOME. It can also read system folders and `visible`.
    """
    # -t stops the command even if this process is killed.
    limits = f"ulimit -c 0 -f {FILE_SIZE // 1024} -t {int(seconds) + 60}"
    limits += f" -v {memory // 1024}" * (sys.platform == "linux")
    words = ["bash", "--norc", "-c", f"{limits}\n{command}"]
    # The output goes to a file, so the file size limit also caps the output.
    with CORES, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        env = {"PATH": os.defpath, "HOME": home, "TMPDIR": home, **variables}
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                isolation.isolated(words, [str(folder), home], visible),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=env,
                start_new_session=True,
            )
            timer, began = threading.Timer(seconds, kill_group, [process.pid]), time.monotonic()
            try:
                timer.start()
                code = process.wait()
            finally:
                timer.cancel()
                kill_group(process.pid)
                if isolation.method() != "bubblewrap":
                    kill_strays(Path(home))
            output.seek(0)
            # Replace the random folder name, so that the output is reproducible.
            text = output.read().decode(errors="replace").replace(home, "/tmp")
    return Result(text, code, timed_out=code < 0 and time.monotonic() - began >= seconds)
