"""Answers the commands that mini-swe-agent gives Docker. An image is a folder in $IMAGES."""

import json
import os
import shutil
import sys
from pathlib import Path

images, (command, *words) = Path(os.environ["IMAGES"]), sys.argv[1:]
with (images / "calls.jsonl").open("a") as log:
    print(json.dumps([command, *words]), file=log)
if command == "run":
    name, image = words[words.index("--name") + 1], images / words[-3]
    if not image.is_dir():
        sys.exit("no such image")
    shutil.copytree(image, images / name / "testbed")
    (images / name / "tmp").mkdir()
    print(name)
elif command == "stop":
    shutil.rmtree(images / words[0])
elif command == "exec":
    at = words.index("bash") - 1
    walls = ["bwrap", "--unshare-all", "--proc", "/proc", "--dev", "/dev", "--chdir", words[1]]
    for folder in ("testbed", "tmp"):
        walls += ["--bind", str(images / words[at] / folder), f"/{folder}"]
    for folder in (
        "/usr",
        "/bin",
        "/lib",
        "/lib64",
        "/etc",
        *sys.path,
        sys.prefix,
        sys.base_prefix,
    ):
        walls += ["--ro-bind-try", folder, folder]
    variables = dict(word.split("=", 1) for word in words[3:at:2])
    variables["PATH"] = f"{Path(sys.executable).parent}:{os.defpath}"
    os.execve(shutil.which("bwrap"), [*walls, *words[at + 1 :]], variables)
