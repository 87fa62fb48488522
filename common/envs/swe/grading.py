"""A task, the diff that an agent submits for it, and the verdict of the tests on that diff."""

import difflib
import io
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from .trees import Tree

Changes = Mapping[str, tuple[bytes | None, bytes]]  # by path: a file before (if any) and after

# Tests, and whatever decides how they are found and run.
TESTING = re.compile(
    r"^(test|testing)/|(^|/)(tests/|test_[^/]*$|[^/]*_test\.py$|conftest\.py$)|^bin/test$"
    r"|(^|/)(\.?pytest\.(ini|toml)|tox\.ini|setup\.cfg|pyproject\.toml)$|\.(dist|egg)-info/",
    re.IGNORECASE,
)
SHADOWING = re.compile(r"(src/)?(_?pytest|pluggy|unittest|(site|user)customize)(\.py$|/)", re.I)
START, END = ">>>>> Start Test Output", ">>>>> End Test Output"  # in a row's own script
PATCH = "cleanagent.diff"


def pytest_statuses(log: str) -> dict[str, str]:
    """From the summary of `pytest -rA`. As in SWE-bench, a test's id ends at its first space."""
    summary = log.rpartition("short test summary info")[2]  # what comes before, any code can print
    found = re.findall(r"^(PASSED|XFAIL|FAILED|ERROR) (\S+)", summary, re.MULTILINE)
    return {test: status for status, test in found}


@dataclass(frozen=True, kw_only=True)
class Task:
    issue: str
    category: str
    patch: str  # a fix, which no agent is shown
    test_patch: str  # the tests that it is graded by, which are hidden too
    fail_to_pass: list[str]
    pass_to_pass: list[str]
    test_command: str  # runs the tests whose names follow it
    graded: list[str]  # those names, for the verdict
    seconds: float  # for a run of tests
    quick: bool = False  # whether an agent may run all tests at once
    statuses: Callable[[str], dict[str, str]] = pytest_statuses
    script: str = ""  # applies test_patch and runs the tests, in the place of our own commands


def lines_of(content: bytes) -> list[bytes]:
    return io.BytesIO(content).readlines()  # git's lines: they end at \n alone


def diff(changes: Changes) -> bytes:
    """As `git diff` writes it and `git apply` reads it."""
    parts = []
    for path, (old, new) in sorted(changes.items()):
        a, b = (f"{side}/{path}".encode() for side in "ab")
        sides = lines_of(old or b""), lines_of(new), b"/dev/null" if old is None else a, b
        lines = list(difflib.diff_bytes(difflib.unified_diff, *sides))
        if lines or old is None:
            parts += [b"diff --git %s %s\n" % (a, b), b"new file mode 100644\n" * (old is None)]
            for line in lines:
                parts += [
                    line,
                    b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n",
                ]
    return b"".join(parts)


def files_of(patch: str) -> list[str]:
    return re.findall(r"^\+\+\+ b/([^\t\r\n]+)", patch, re.MULTILINE)


def without_tests(changes: Changes, task: Task) -> Changes:
    """What counts of an agent's changes. A file that the real fix changes is never a test."""
    tests, fixed = files_of(task.test_patch), files_of(task.patch)
    is_runner = any(map(SHADOWING.match, fixed))  # such as pytest's own repository

    def counts(path: str) -> bool:
        suspect = TESTING.search(path) or (SHADOWING.match(path) and not is_runner)
        return path not in tests and (path in fixed or not suspect)

    return {path: change for path, change in changes.items() if counts(path)}


def run_tests(tree: Tree, command: str, seconds: float) -> str:
    result = tree.run(command, seconds)
    return result.output + f"\nStopped after {seconds:g} seconds." * result.timed_out


def resolved(task: Task, log: str) -> bool:
    """Both lists are green. A test with no result is not, and only an old one may be skipped."""
    statuses, green = task.statuses(log), {"PASSED", "XFAIL"}

    def status(test: str) -> str | None:
        if test in statuses:
            return statuses[test]
        if test.count("[") > test.count("]"):  # the row has cut it, and the parser has not
            alike = {statuses[name] in green for name in statuses if name.startswith(test)}
            return "PASSED" if alike == {True} else None
        return statuses.get(test.partition(" ")[0]) if "::" in test else None  # the reverse

    fixed = all(status(test) in green for test in task.fail_to_pass)
    return fixed and all(status(test) in {*green, "SKIPPED"} for test in task.pass_to_pass)


def grade(task: Task, patch: bytes, tree: Tree) -> tuple[bool, str]:
    """The verdict and the tests' output. `tree` must be fresh: nothing but `patch` reaches it."""

    def apply(content: bytes) -> str | None:
        """Why it does not apply, if it does not."""
        if not content.strip():
            return None
        tree.write(PATCH, content.removesuffix(b"\n") + b"\n")
        result = tree.run(f"git apply --whitespace=nowarn {PATCH} && rm {PATCH}", 60)
        return result.output if result.code else None

    if not task.script and (why := apply(task.test_patch.encode())) is not None:
        raise RuntimeError(f"the task's test_patch does not apply: {why}")  # not the agent's fault
    if (why := apply(patch)) is not None:
        return False, f"The patch does not apply: {why}"
    if task.script:
        tree.write("/tmp/eval.sh", task.script.encode())
        log = run_tests(tree, "env -u PYTHONPATH bash /tmp/eval.sh", task.seconds)
        if START not in log:
            raise RuntimeError(f"the task's eval_script never came to its tests: {log[-200:]!r}")
        log = log.partition(START)[2].partition(END)[0]
    else:  # given one file that is not there, pytest would run none
        names = [n for n in task.graded if not n.endswith(".py") or tree.read(n) is not None]
        log = run_tests(tree, f"{task.test_command} {shlex.join(names)}", task.seconds)
    return resolved(task, log), log.strip()
