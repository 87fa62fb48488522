"""A Parquet file gives what its JSON Lines twin gives."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common import UserError
from common.files import json_records
from common.logs import read_logs, read_pairs
from common.tasks.searchqa import SearchQA, files


def twins(folder, rows, name="rows"):
    """Return a folder with the rows as JSON Lines, and one with them as Parquet."""
    for kind in ("lines", "table"):
        (folder / kind).mkdir(exist_ok=True)
    (folder / "lines" / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), folder / "table" / f"{name}.parquet")
    return folder / "lines", folder / "table"


def read(path):
    return [row for _, row in json_records(path, "--logs", "")]


def call(name, **arguments):
    calls = [{"id": name, "function": {"name": name, "arguments": arguments}}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


CHAT = [
    {"role": "user", "content": "Count the bolts."},
    call("find", part="bolt"),
    {"role": "tool", "tool_call_id": "find", "content": "shelf 4"},
    call("count", shelf=4),
    {"role": "tool", "tool_call_id": "count", "content": None},
    {"role": "assistant", "content": None},
]


def test_logs_are_read_without_their_padding(tmp_path):
    rows = [{"messages": CHAT, "task_id": 7, "reward": 0.5}, {"messages": CHAT[:3]}] * 40
    lines, table = (
        [vars(log) | {"name": ""} for log in read_logs([str(folder)])]
        for folder in twins(tmp_path, rows)
    )
    assert lines == table and len(table) == 80
    assert [c.key for c in table[0]["calls"]] == ['find {"part": "bolt"}', 'count {"shelf": 4}']


def test_pairs_are_read_without_their_padding(tmp_path):
    row = {"prompt": CHAT[:3], "chosen": [CHAT[3]], "rejected": [CHAT[1]]}
    lines, table = twins(tmp_path, [row, row | {"chosen": [CHAT[1]], "task": "t"}])
    assert read_pairs([str(table / "rows.parquet")]) == read_pairs([str(lines / "rows.jsonl")])


def test_questions_and_passages_are_read_up_to_their_unpacked_size(tmp_path, monkeypatch):
    twins(tmp_path, [{"title": "Limmat", "text": "It is a river. " * 1000}] * 9, "corpus")
    rows = [{"question": f"What is {i}?", "golden_answers": [str(i)]} for i in range(10)]
    lines, table = (SearchQA(str(folder)) for folder in twins(tmp_path, rows))
    assert lines.source.questions == table.source.questions and len(table.source.questions) == 10
    monkeypatch.setattr(files, "MAX_CORPUS_BYTES", 100_000)
    with pytest.raises(UserError, match="corpus is too large"):
        list(files.read_corpus([tmp_path / "table" / "corpus.parquet"]))


def test_types_that_json_lacks_become_json(tmp_path):
    inner = {"day": datetime(2024, 5, 20), "at": datetime(2024, 5, 20, tzinfo=UTC), "none": None}
    columns = {
        "bytes": [["é".encode(), b"\xff", None]],
        "decimals": [[Decimal("2.00"), Decimal("0.25")]],
        "date": [date(2024, 5, 20)],
        "inner": [inner],
        "nanoseconds": pa.array([1_000_001_001], pa.timestamp("ns")),
        "map": pa.array([[("a", 1), ("b", None)]], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"a": null}'], pa.json_()),
        "category": pa.array(["x"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "no_suffix")
    expected = {
        "bytes": ["é", "\\xff", None],
        "decimals": [2, 0.25],
        "date": "2024-05-20",
        "inner": {"day": "2024-05-20", "at": "2024-05-20T00:00:00+00:00"},
        "nanoseconds": "1970-01-01T00:00:01.000001",
        "map": {"a": 1, "b": None},
        "json": {"a": None},
        "category": "x",
    }
    assert json.dumps(read(tmp_path / "no_suffix")) == json.dumps([expected])


@pytest.mark.parametrize("kept", [(0, 0), (4, 0), (200, 0), (4, 900)])
def test_a_damaged_file_is_named_as_parquet(tmp_path, kept):
    file = twins(tmp_path, [{"messages": CHAT}])[1] / "rows.parquet"
    whole = file.read_bytes()
    file.write_bytes(whole[: kept[0]] + whole[len(whole) - kept[1] :])
    with pytest.raises(UserError, match="cannot read .*rows.parquet .*damaged .*Parquet file"):
        read(file)
