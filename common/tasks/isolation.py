"""Isolate untrusted code from the user's files and the network, or refuse to run it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from glob import glob
from importlib.util import find_spec
from pathlib import Path

from ..errors import UserError

OPT_OUT = "CLEANAGENT_NO_ISOLATION"  # Not a flag, because a run folder could then set it.
SYSTEM = [
    *"/usr /bin /sbin /lib /lib32 /lib64 /nix/store".split(),
    # Expose only part of /etc, because it may hold passwords.
    *(f"/etc/{name}" for name in "alternatives localtime passwd group hosts nsswitch.conf".split()),
    *["/etc/ssl/certs", "/etc/mime.types", *glob("/etc/ld.so.*"), *glob("/etc/python3*")],
    *"/System/Library /Library/Developer /opt/homebrew /Applications/Xcode.app".split(),  # macOS
    *"/private/var/db/dyld /private/var/select".split(),
    *[sys.prefix, sys.base_prefix],
]
PROBE = """
import os, sys
for attempt in (open, lambda path: os.chmod(path, 0o400)):
    try:
        attempt(sys.argv[1])
    except OSError:
        print("no")
"""
HOW_TO_OPT_OUT = f"In a virtual machine that holds nothing of value, {OPT_OUT}=1 skips isolation."


def bubblewrap(writable: Sequence[str], readable: Sequence[str]) -> list[str] | None:
    """Isolate with Linux namespaces, which hide the network, other processes and other files."""
    if not (program := shutil.which("bwrap")):
        return None
    options = "--unshare-all --cap-drop ALL --die-with-parent --proc /proc --dev /dev --tmpfs /tmp"
    binds = [word for path in readable for word in ("--ro-bind-try", path, path)]
    binds += [word for path in writable for word in ("--bind", path, path)]
    return [program, *options.split(), *binds, "--chdir", writable[0]]


def nono(writable: Sequence[str], readable: Sequence[str]) -> list[str] | None:
    """Use Landlock or Seatbelt, which need no privileges and work on macOS and in containers."""
    if not ((spec := find_spec("nono_py")) and spec.origin):
        return None
    launcher, paths = Path(__file__).with_name("confine.py"), json.dumps([writable, readable])
    return [sys.executable, "-I", "-S", str(launcher), os.path.dirname(spec.origin), paths]


METHODS = {"bubblewrap": bubblewrap, "nono": nono}


@cache
def works(name: str) -> bool:
    """Check that a method can run Python and guard a file. Being installed is not enough."""
    with tempfile.TemporaryDirectory() as inside, tempfile.NamedTemporaryFile() as outside:
        if not (prefix := METHODS[name]([inside], SYSTEM)):
            return False
        command = [*prefix, sys.executable, "-I", "-S", "-c", PROBE, outside.name]
        return subprocess.run(command, cwd=inside, capture_output=True).stdout == b"no\nno\n"


def opted_out() -> bool:
    return os.environ.get(OPT_OUT) == "1"


def method() -> str | None:
    """Return the first method that works here, or None if none does and the user has opted out."""
    if (found := next(filter(works, METHODS), None)) or opted_out():
        return found
    raise UserError(
        "this environment runs code that a model wrote or that was downloaded, and nothing here "
        "can isolate it. Install nono-py (see requirements.txt), which needs macOS or Linux 5.13 "
        f"with Landlock. Or install bubblewrap, and allow user namespaces. {HOW_TO_OPT_OUT}"
    )


def isolated(command: Sequence[str], writable: Sequence[str], visible: Sequence[str]) -> list[str]:
    """Wrap `command` so it writes only to `writable`, and reads only that, `visible` and SYSTEM."""
    name = method()
    prefix = METHODS[name](writable, [*SYSTEM, *visible]) if name else []
    return [*(prefix or []), *command]
