"""Remove the ids, durations and counters that an agent's program adds to a tool's output.

They differ on every call, and would hide every loop. The patterns apply to all formats, since
ATIF and the Responses API carry other agents' results. Each must match its exact place, so that
a time which the tool itself printed is still compared.
"""

import json
import re

NEWLINE = r"(?:\n|\\n)"  # ATIF stores Codex's results with escapes
WRAPPING = [  # a text that must be present, which is quick to find, and what to remove
    # Codex, and the shell of OpenAI's Agents SDK
    ('"duration_seconds"', r'"duration_seconds": ?[\d.e-]+(?=(?:, ?"exit_code": ?-?\d+)?\}\}\Z)'),
    (
        "Wall time",
        rf"(?:Chunk ID: \w+{NEWLINE})?Wall time:? [\d.]+ seconds{NEWLINE}"
        rf"(?=(?:(?:Process|Original token|Total output) [\w :-]*{NEWLINE}){{0,3}}Output:)",
    ),
    ('"chunk_id"', r'"chunk_id":"\w+","wall_time_seconds":[\d.e-]+'),
    # Gemini CLI
    ("Process Group PGID: ", r"Process Group PGID: \d+(?=\s*(?:</untrusted_context>\s*)?\Z)"),
    # Claude Code, and ATIF's record of it
    (
        "<system-reminder>",
        r"\n{0,4}<system-reminder>(?:(?!</?system-reminder>).)*</system-reminder>\n*",
    ),
    ("<persisted-output>", r"(?<=\)\. Full output saved to: )[^\n]+"),
    ("</usage>", r"(?:agentId: \w+[^\n]{0,300}\n)?<usage>[\w\s:]*</usage>\s*\Z"),
    ("[metadata] {", r"\n\[metadata\] \{[^\n]*+(?=(?:\s*\[error\][^\n]*)?\Z)"),
    # Cline
    ("[File already read]", r"\[File already read\] The file [^\n]* Returning content:\n"),
    ("[DUPLICATE READ]", r"\[DUPLICATE READ\] You have already read [^\n]* your task\.\n*"),
    # pi
    ("pi-bash-", r"(?<=pi-bash-)\w+(?=\.log\])"),
    # R2E-Gym, and numbered ReAct
    ("Steps Remaining", r"(?:This is step \d+ of [\w ]{1,30}\. )?Steps Remaining: \d+\.?\s*\Z"),
    ("Observation ", r"\AObservation \d+:"),
]  # fmt: skip
PATTERNS = [(sign, re.compile(pattern, re.DOTALL)) for sign, pattern in WRAPPING]


def hermes_content(text: str) -> str:
    """Hermes sends {"tool_call_id": ..., "name": ..., "content": ...}."""
    body = text.strip().removeprefix("<tool_response>").removesuffix("</tool_response>")
    try:
        wrapped = json.loads(body)
    except (ValueError, RecursionError):
        return text
    if not isinstance(wrapped, dict) or wrapped.keys() - {"name"} != {"tool_call_id", "content"}:
        return text
    if isinstance(content := wrapped["content"], dict):
        content.pop("_budget_warning", None)  # it counts the turns
    return json.dumps(content, sort_keys=True, ensure_ascii=False)


def tool_output(text: str) -> str:
    if '"tool_call_id"' in text:
        text = hermes_content(text)
    for sign, pattern in PATTERNS:
        if sign in text:
            text = pattern.sub("", text)
    return text
