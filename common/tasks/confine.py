"""confine.py NONO_FOLDER PATHS COMMAND...: drop file and network access, then exec COMMAND."""

import ctypes
import json
import os
import struct
import sys
from importlib import import_module

DEVICES = ["/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"]
SOCKET_AND_CONNECT = {"x86_64": (41, 42), "aarch64": (198, 203)}  # Linux syscall numbers


def refuse_sockets() -> None:
    """Block sockets with seccomp. nono's own filter allows Unix sockets, including Docker's."""
    load, jump_if, answer, allow, deny = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001  # deny: EPERM
    steps = [(load, 0, 0, 0)]  # Load the syscall number.
    for number in SOCKET_AND_CONNECT[os.uname().machine]:
        steps += [(jump_if, 0, 1, number), (answer, 0, 0, deny)]
    steps.append((answer, 0, 0, allow))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if ctypes.CDLL(None).prctl(22, ctypes.c_ulong(2), program):  # PR_SET_SECCOMP, as a filter
        sys.exit("the seccomp filter was refused")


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
        nono.apply_seccomp(rights)
        refuse_sockets()
    else:
        nono.apply(rights)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
