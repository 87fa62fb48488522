"""confine.py NONO_FOLDER PATHS COMMAND...: drop file and network access, then run COMMAND.

On Linux, Landlock guards a file's contents but not its mode, owner, times or attributes. A seccomp
filter can stop those calls, but cannot see their paths. So it hands them to this process, which
stays outside the sandbox and makes a change only if the file is in a writable folder.
"""

import ctypes
import errno
import fcntl
import json
import os
import socket
import struct
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]
MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # as seccomp names them
NUMBERS = {  # of Linux's system calls, on each of those machines
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "chown": (92, None),
    "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54), "utimensat": (280, 88),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "setxattr": (188, 5),
    "lsetxattr": (189, 6), "fsetxattr": (190, 7), "removexattr": (197, 14),
    "lremovexattr": (198, 15), "fremovexattr": (199, 16), "truncate": (76, 45), "open": (2, None),
    "openat": (257, 56), "openat2": (437, 437), "ioctl": (16, 29), "socket": (41, 198),
    "connect": (42, 203), "seccomp": (317, 277), "io_uring_setup": (425, 425),
}  # fmt: skip
FIRST_UNKNOWN = 452  # Later calls include new ways to change a file. Programs can do without them.
SUPERVISED = {  # with their arguments
    "chmod": "path mode", "fchmod": "fd mode", "fchmodat": "fd path mode",
    "chown": "path user group", "lchown": "path user group", "fchown": "fd user group",
    "fchownat": "fd path user group flags", "utimensat": "fd path times flags",
}  # fmt: skip
REFUSED = {
    # nono's own filter allows Unix sockets, including Docker's.
    errno.EPERM: "socket connect",
    # The first three have newer forms. The others could get around this filter.
    errno.ENOSYS: "utime utimes futimesat openat2 io_uring_setup seccomp",
    errno.ENOTSUP: "setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr",
}
LOAD, AND, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06  # classic BPF
ALLOW, NOTIFY, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000  # FAIL takes an errno in its low bits.
RECEIVE, SEND = 0xC0502100, 0xC0182101  # the ioctls of a seccomp listener
AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
libc = ctypes.CDLL(None, use_errno=True)

Program = list[tuple[int, int, int, int]]  # operation, jump if true, jump if false, operand


def number_of(name: str) -> int | None:
    return NUMBERS[name][list(MACHINES).index(os.uname().machine)]


def answer(verdict: int) -> Program:
    return [(RETURN, 0, 0, verdict)]


def by_argument(index: int, mask: int, values: Sequence[int], match: int, other: int) -> Program:
    """Answer `match` if the masked argument is one of `values`, and else `other`."""
    program = [(LOAD, 0, 0, 16 + 8 * index), (AND, 0, 0, mask)]
    for value in values:
        program += [(IF_EQUAL, 0, 1, value), *answer(match)]
    return program + answer(other)


def seccomp_program(landlock_guards_truncation: bool) -> Program:
    rules = {name: answer(NOTIFY) for name in SUPERVISED}
    for code, names in REFUSED.items():
        rules |= {name: answer(FAIL | code) for name in names.split()}
    # Allow the ioctls of terminals and pipes. A file system's own can change a read-only file.
    rules["ioctl"] = by_argument(1, 0xFF00, [ord("T") << 8], ALLOW, FAIL | errno.ENOTTY)
    if not landlock_guards_truncation:  # Before Linux 6.2, it checks only an opening to write.
        rules["truncate"] = answer(denied := FAIL | errno.EACCES)
        mask = os.O_TRUNC | os.O_ACCMODE
        for name, index in [("open", 1), ("openat", 2)]:
            rules[name] = by_argument(index, mask, [os.O_TRUNC, mask], denied, ALLOW)
    unknown = answer(FAIL | errno.ENOSYS)
    # A 32-bit call has other numbers, so it counts as unknown.
    program = [(LOAD, 0, 0, 4), (IF_EQUAL, 1, 0, MACHINES[os.uname().machine]), *unknown]
    program += [(LOAD, 0, 0, 0), (IF_AT_LEAST, 0, 1, FIRST_UNKNOWN), *unknown]
    for name, rule in rules.items():
        if (number := number_of(name)) is not None:
            program += [(IF_EQUAL, 0, len(rule), number), *rule]
    return program + answer(ALLOW)


def install(program: Program) -> int:
    """Filter this process and its children. Return the listener that gets the supervised calls."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    set_filter, with_listener = 1, 8
    if (listener := libc.syscall(number_of("seccomp"), set_filter, with_listener, header)) < 0:
        sys.exit(f"the seccomp filter was refused: {os.strerror(ctypes.get_errno())}")
    return int(listener)


def peek(pid: int, address: int, size: int) -> bytes:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def open_target(pid: int, name: str, given: dict[str, int]) -> int:
    """Open the file that a call means. From then on, the sandbox cannot swap it for another."""
    fd = ctypes.c_int(given.get("fd", AT_FDCWD)).value
    start = f"/proc/{pid}/cwd" if fd == AT_FDCWD else f"/proc/{pid}/fd/{fd}"
    path = peek(pid, given["path"], 4096).partition(b"\0")[0] if given.get("path") else b""
    if not path:
        return os.open(start, os.O_PATH)
    target = os.path.join(start, os.fsdecode(path).replace("/proc/self/", f"/proc/{pid}/"))
    of_link = name == "lchown" or given.get("flags", 0) & AT_SYMLINK_NOFOLLOW
    return os.open(target, os.O_PATH | (os.O_NOFOLLOW if of_link else 0))


def change(pid: int, name: str, arguments: Sequence[int], writable: Sequence[str]) -> int:
    """Make a supervised call in the sandbox's place. Return its errno, or 0."""
    given = dict(zip(SUPERVISED[name].split(), arguments, strict=False))
    target = open_target(pid, name, given)
    try:
        file = f"/proc/self/fd/{target}".encode()
        real = os.fsdecode(os.readlink(file))
        if not any(f"{real}/".startswith(f"{folder}/") for folder in writable):
            return errno.EPERM
        if "mode" in given:
            failed = libc.chmod(file, given["mode"])
        elif "user" in given:
            failed = libc.chown(file, given["user"], given["group"])
        else:
            times = peek(pid, given["times"], 32).ljust(32, b"\0") if given["times"] else None
            failed = libc.utimensat(AT_FDCWD, file, times, 0)
        return ctypes.get_errno() if failed else 0
    finally:
        os.close(target)


def supervise(listener: int, writable: Sequence[str]) -> None:
    names = {number_of(name): name for name in SUPERVISED}
    folders = [os.path.realpath(folder) for folder in writable]
    while True:
        with suppress(FileNotFoundError, InterruptedError):  # The caller was killed or signalled.
            request = fcntl.ioctl(listener, RECEIVE, bytes(80))
            ticket, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6q", request)
            try:
                code = change(pid, names[number], arguments, folders)
            except OSError as error:
                code = error.errno or errno.EPERM
            fcntl.ioctl(listener, SEND, struct.pack("QqiI", ticket, 0, -code, 0))


def fork_sandbox(writable: Sequence[str]) -> socket.socket:
    """Return in the child, with a socket for its listener. The parent serves it until it ends."""
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        return theirs
    theirs.close()
    for listener in socket.recv_fds(ours, 1, 1)[1]:  # There is none if the child has failed.
        threading.Thread(target=supervise, args=(listener, writable), daemon=True).start()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)  # as a shell reports a signal


def main(folder: str, paths: str, *command: str) -> None:
    sys.path.insert(0, folder)
    nono = import_module("_nono_py")  # The package's __init__ would add 0.2 s to every command.
    rights, (writable, readable) = nono.CapabilitySet(), json.loads(paths)
    modes = nono.AccessMode.READ_WRITE, nono.AccessMode.READ
    for places, mode in zip([writable + DEVICES, readable], modes, strict=True):
        for place in filter(os.path.exists, places):
            (rights.allow_path if os.path.isdir(place) else rights.allow_file)(place, mode)
    rights.block_network()
    if sys.platform == "linux":
        parent = fork_sandbox(writable)
        program = seccomp_program(nono.detect_abi().has_truncate)
        nono.apply_seccomp(rights)
        socket.send_fds(parent, [b"."], [install(program)])  # Both close on exec.
    else:
        nono.apply(rights)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
