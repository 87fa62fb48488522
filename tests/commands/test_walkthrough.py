"""The commands of docs/environments.md, from a task with no demonstrator to a comparison."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, chat_server, lines, stored_text, write_example

KEY = "sk-test-0123456789abcdef"


def teacher(question):
    """It opens four locks in five, and jams the others on their last digit."""
    code, pressed = re.search(r"(\d) (\d) (\d)", question).groups(), question.count("Click.")
    slips = pressed == 2 and sum(map(int, code)) % 5 == 0
    return f"press {(int(code[pressed]) + slips) % 10}"


@pytest.mark.slow
def test_from_a_teacher_to_a_comparison_with_grpo(tmp_path):
    lock = write_example("environments.md", tmp_path, "lock.py")
    lock.write_text(lock.read_text().partition("    def demonstrate")[0])
    (tmp_path / "cope.py").symlink_to(ROOT / "cope.py")
    page = (ROOT / "docs" / "environments.md").read_text().partition("## From your task")[2]
    commands = re.findall(r"```sh\n(.*?)```", page.partition("###")[0], re.DOTALL)
    with chat_server(teacher) as server:
        env = os.environ | {"URL": server.url, "MODEL": "teacher", "OPENAI_API_KEY": KEY}
        env |= {"PATH": f"{Path(sys.executable).parent}:{env['PATH']}", "PYTHONPATH": str(ROOT)}
        options = {"cwd": tmp_path, "env": env | {"COLUMNS": "200"}, "input": "hello\n"}
        person, played, trained, compared = (
            subprocess.check_output(["bash", "-ec", command], text=True, **options)
            for command in commands
        )

    assert "The code is" in person and "Press a key." in person
    wins = sum(sum(row["rewards"]) for row in lines(tmp_path / "runs/teacher/episodes.jsonl"))
    assert 370 < wins < 430 and f"or {wins:.0f} of 500" in played
    assert trained.count(f"{500 - wins:.0f} that failed") == 4
    results = [json.loads(file.read_text()) for file in tmp_path.glob("runs/lock-*/eval.json")]
    assert len(results) == 4
    for before, after in ((r["before"]["success"], r["after"]["success"]) for r in results):
        assert before > 0.5 and (after > before or min(before, after + 0.05) >= 0.95)
    assert re.search(r"--aux none +│ 0, 1 .*the baseline.*--aux forecast +│ 0, 1 ", compared, re.S)
    assert "warning" not in compared and (tmp_path / "compare.png").exists()
    assert KEY not in stored_text(tmp_path / "runs") + played
