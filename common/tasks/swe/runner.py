"""Runs a generated repository's tests, and reports as pytest does, which is slow to start."""

import os
import runpy
import sys

if __name__ == "__main__":
    report = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what the code prints is no result

    def failure(error: BaseException) -> str:
        return f"{type(error).__name__}: {error}".removesuffix(": ")[:200].replace("\n", " ")

    def say(line: str) -> None:
        os.write(report, f"{line}\n".encode(errors="replace"))

    for file in sys.argv[1:] or ["test_all.py"]:
        try:
            names = runpy.run_path(file)
        except BaseException as error:
            say(f"ERROR {file} - {failure(error)}")
            continue
        for name in [name for name in names if name.startswith("test_")]:
            try:
                names[name]()
                say(f"PASSED {name}")
            except BaseException as error:
                say(f"FAILED {name} - {failure(error)}")
