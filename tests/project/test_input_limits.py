"""The limits that docs/runs.md states, for every reader of files."""

import json

import pytest

import roft
from agent_reflex import read_skills
from common import UserError
from common import files as json_files
from common.logs import read_logs, read_pairs
from common.tasks.codegym import CodeGym
from common.tasks.searchqa import SearchQA
from common.tasks.swe import SWE
from common.tasks.tools import Tools
from common.tasks.webshop import WebShop


def webshop(path):
    path.with_name("items_shuffle_1000.json").write_text("[1]")
    return WebShop(data=str(path.rename(path.with_name("items_ins_v2_1000.json")).parent))


READERS = {
    "logs": lambda path: list(read_logs([str(path)])),
    "pairs": lambda path: read_pairs([str(path)]),
    "cards": lambda path: read_skills(path, []),
    "searchqa": lambda path: SearchQA(data=str(path)),
    "swe": lambda path: SWE(data=str(path)),
    "codegym": lambda path: CodeGym(data=str(path.parent)),
    "envscaler": lambda path: Tools(data=str(path.parent)),
    "webshop": webshop,
}


def nested(depth):
    return '{"a": ' * depth + "1" + "}" * depth


@pytest.mark.parametrize("depth", [101, 100_000])
@pytest.mark.parametrize("reader", READERS)
def test_deep_nesting_is_refused(tmp_path, reader, depth):
    (path := tmp_path / "file.json").write_text(nested(depth))
    with pytest.raises(UserError, match="nested more than 100 levels"):
        READERS[reader](path)


@pytest.mark.parametrize("reader", READERS)
def test_a_huge_file_is_refused_unread(tmp_path, reader):
    with (path := tmp_path / "file.json").open("w") as file:
        file.write("[\n{\n")
        file.truncate(9 * 10**9)  # it takes no room on a disk
    with pytest.raises(UserError, match=r"it is over [\d,]+ MB"):
        READERS[reader](path)


def test_a_line_at_the_limits_is_read_and_a_last_one_past_them_is_not_taken_for_cut(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(json_files, "MAX_BYTES", 1000)
    for last, message in [(nested(101), "nested more"), (json.dumps("x" * 1000), "it is over")]:
        (path := tmp_path / "file.jsonl").write_text(f"{nested(100)}\n{last}")
        records = json_files.json_records(path, "--logs", "", may_be_cut=True)
        assert next(records)[1] == json.loads(nested(100))
        with pytest.raises(UserError, match=f"line 2 of .*{message}"):
            next(records)


def test_a_long_prompt_is_refused(tmp_path):
    (path := tmp_path / "prompt.txt").write_text("x" * 100_001)
    with pytest.raises(UserError, match="over 100,000 characters"):
        roft.read_instruction(str(path))
