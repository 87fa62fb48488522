"""Which calls change a file. To repeat a call after one, such as a build, is often right."""

import json
import re
from typing import Any

EDITORS = re.compile(r"(?i)edit|write|replace|patch|insert|append|create|apply_?diff|delete|move")
PATH = re.compile(r"(?i).*(path|file|file_?name)")
PATCHES = {"apply_patch", "apply_patch_call"}
ONLY_READS = {"view", "read"}  # as the `command` of an editor
SCRIPT_IN = ("command", "cmd", "commands", "keystrokes", "code", "input")
SWE_AGENT = re.compile(r"(edit|create|insert|append) \S*[\d./]|str_replace_editor (?!view)")
FAILURE = re.compile(r"(?im)^error\b|proposed edit has|no replacement was|verification failed")
QUOTED = re.compile(r"'[^'\n]*'|(?<!\\)\"(?:\\.|[^\"\n\\])*+\"")
SHELL = re.compile(
    r"(?:^|[;&|(]|\b(?:then|do|sudo|xargs) )[ \t]*(?:(?:cp|mv|rm|touch|mkdir|ln|chmod|patch|tee) "
    r"|(?:sed|perl) (?:-\w+ ){0,3}-\w*i|git (?:apply|checkout|restore|reset|stash|merge|pull)\b)"
    r"|(?:^|[ \t&]|\b[12])>>?[ \t]*(?!/dev/)[\w~$-]*[./][A-Za-z_/.]|\bcat[^\n|]{0,40}[^2]>[^&]",
    re.MULTILINE,
)
CODE = re.compile(
    r"\bapply_patch\b|\.write_(?:text|bytes)\(|\bopen\([^\n()]{0,200}, ?['\"][wa]|\bwriteFile"
    r"|\b(?:edit|create|append)_file\w*\("
)

# A shell command in a string of a program: Codex's code mode, Python's subprocess, or `sh -c`.
NESTED = re.compile(
    r"(?:\b(?:cmd|command)[\"']?\s*[:=]|\b(?:system|run|check_call|execSync)\(|sh\W{1,4}-l?c\b\W??,?)"
    r"\s*([\"'`])((?:\\.|(?!\1)[^\\])*+)\1",
    re.DOTALL,
)
ESCAPE = re.compile(r"\\(.)")


def script_changes_files(script: Any) -> bool:
    if isinstance(script, list):  # as in ["bash", "-lc", "..."]
        return any(map(script_changes_files, [*script, " ".join(map(str, script))]))
    if not isinstance(script, str):
        return False
    if CODE.search(script) or SHELL.search(QUOTED.sub("a.txt", script)):
        return True
    commands = (found[2].replace("\\n", "\n") for found in NESTED.finditer(script))
    return any(script_changes_files(ESCAPE.sub(r"\1", command)) for command in commands)


def changes_files(key: str, result: str | None, is_error: bool) -> bool:
    """Judge a call by its key. A failed edit changes nothing, but a failed script may have."""
    name, _, rest = key.partition(" ")
    failed = is_error or bool(FAILURE.search((result or "")[:120]))
    if name in PATCHES:
        return not failed
    try:
        arguments = json.loads(rest) if rest.startswith(("{", '"')) else None
    except (ValueError, RecursionError):
        arguments = None
    if isinstance(arguments, dict):
        if EDITORS.search(name) and any(map(PATH.fullmatch, arguments)):
            return not failed and str(arguments.get("command")) not in ONLY_READS
        return any(script_changes_files(arguments.get(part)) for part in SCRIPT_IN)
    return not failed if SWE_AGENT.match(key) else script_changes_files([key, arguments])
