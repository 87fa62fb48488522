"""No environment trains on a file, folder or column that is named as held out."""

import json
import random

import pytest
from helpers import refused_early
from scripts import SCRIPTS

from common.tasks.codegym import CodeGym
from common.tasks.searchqa import SearchQA
from common.tasks.splits import SPLITS, divided, file_split, named_split, row_split
from common.tasks.swe import SWE
from common.tasks.tools import Tools


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


class Questions:
    def row(self, name, data):
        return {"question": name, "answer": "a", "paragraphs": [{"text": "some words"}]}

    def splits(self, data):
        env = SearchQA(str(data))
        return [{env.source.open(task)[0].text for task in env.tasks(s)} for s in SPLITS]


class Issues:
    def row(self, name, data):
        (data.parent / "checkouts" / "r").mkdir(parents=True, exist_ok=True)
        texts = {"instance_id": name, "repo": "o/r", "problem_statement": "", "test_patch": ""}
        return texts | {"FAIL_TO_PASS": ["t.py::t"], "PASS_TO_PASS": []}

    def splits(self, data):
        env = SWE(str(data), checkouts=str(data.parent / "checkouts"))
        return [set(env.tasks(split)) for split in SPLITS]


class Programs:
    def row(self, name, data):
        write(data / f"{name}__Env.py", [])
        return {"ability": f"v1@{name}__Env@{{}}", "prompt": []}

    def splits(self, data):
        env = CodeGym(str(data))
        return [{task.partition("__")[0] for task in env.tasks(split)} for split in SPLITS]


class Requests:
    def row(self, name, data):
        service = {"env_id": "e", "env_class_code": "", "tools": [{"function": {"name": "f"}}]}
        service |= {"environment_introduction": "", "constraints_rules": []}
        write(data / "envs.json", [service])
        task = {"task_id": name, "env_id": "e", "env_class_name": "E", "init_config": {}}
        return task | {"task": "", "checklist_with_func": [{"check_func": ""}]}

    def splits(self, data):
        env = Tools(str(data))
        return [set(env.tasks(split)) for split in SPLITS]


KINDS = {"searchqa": Questions(), "swe": Issues(), "codegym": Programs(), "tools": Requests()}
OURS, HELD = {f"ours{i}" for i in range(40)}, {f"held{i}" for i in range(20)}


def rows(kind, names, data, **columns):
    return [KINDS[kind].row(name, data) | columns for name in sorted(names)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "files",
    [
        "train test", "train validation", "train val", "train eval", "train-v2.0 dev-v2.0",
        "train_questions test_questions", "hotpot_train_v1.1 hotpot_dev_distractor_v1",
        "train-00000-of-00001 test-00000-of-00001", "myTrainSet myTestSet",
    ],
)  # fmt: skip
def test_a_held_out_file_is_the_test_split(tmp_path, kind, files):
    data = tmp_path / "data"
    for name, tasks in zip(files.split(), (OURS, HELD), strict=True):
        write(data / f"{name}.jsonl", rows(kind, tasks, data))
    train, dev, test = KINDS[kind].splits(data)
    assert (train | dev, test) == (OURS, HELD) and len(train) > len(dev) > 0


@pytest.mark.parametrize("kind", ["searchqa", "swe"])  # The others read no subfolders.
def test_a_held_out_folder_is_the_test_split(tmp_path, kind):
    data = tmp_path / "data"
    write(data / "train" / "rows.jsonl", rows(kind, OURS, data))
    write(data / "validation" / "rows.jsonl", rows(kind, HELD, data))
    train, dev, test = KINDS[kind].splits(data)
    assert (train | dev, test) == (OURS, HELD)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("column", [{"Split": "Test"}, {"extra_info": {"split": "val"}}])
def test_rows_that_a_column_holds_out_are_the_test_split(tmp_path, kind, column):
    data = tmp_path / "data"
    write(data / "train.jsonl", rows(kind, OURS, data) + rows(kind, HELD, data, **column))
    train, dev, test = KINDS[kind].splits(data)
    assert (train | dev, test) == (OURS, HELD)


@pytest.mark.parametrize("kind", KINDS)
def test_a_held_out_task_is_not_trained_on_through_another_file(tmp_path, kind):
    data = tmp_path / "data"
    write(data / "all.jsonl", rows(kind, OURS | HELD, data))
    write(data / "heldout.jsonl", rows(kind, HELD, data))
    train, dev, test = KINDS[kind].splits(data)
    assert train | dev <= OURS and test >= HELD and train | dev | test == OURS | HELD


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_on_only_held_out_data_is_refused_with_the_reason(
    tmp_path, kind, capsys, monkeypatch
):
    data = tmp_path / "test"
    write(data / "rows.jsonl", rows(kind, HELD, data))
    flags = [*SCRIPTS["cope"].flags, "--env", kind, "--data", str(data), "--env-args"]
    flags.append(json.dumps({"checkouts": str(tmp_path / "checkouts")} if kind == "swe" else {}))
    said = refused_early(SCRIPTS["cope"], flags, tmp_path / "run", capsys, monkeypatch)
    assert "no train tasks" in said and "held out by the name of a file, folder or column" in said


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("test", "TEST test2 testA testset nq.test.jsonl.gz held-out hold_out devtest train_test"),
        ("test", "evaluation HumanEval valid_unseen"),
        ("dev", "dev valid Validation valset development trainval train+dev"),
        ("train", "train training_data myTrain"),
        (None, "latest contest testable device values retrieval interval invalid strain"),
    ],
)
def test_a_name_speaks_of_a_split_only_in_a_whole_word(split, names):
    assert {name: named_split(name) for name in names.split()} == dict.fromkeys(
        names.split(), split
    )


@pytest.mark.parametrize(
    ("data", "file", "split"),
    [
        ("test", "train.json", "test"),
        ("test/q.json", "", "test"),
        ("train", "test.json", "test"),
        ("test_questions", "q.json", "test"),
        ("qa", "nq_test/q.json", "test"),
        ("my_eval", "train.json", "train"),
        ("my_eval/q.json", "", "train"),
        ("dev/project", "q.json", "train"),
    ],
)
def test_which_folders_count(tmp_path, data, file, split):
    write(tmp_path / data / file, [])
    assert file_split(tmp_path / data / file, tmp_path / data) == split


def test_which_columns_count():
    held = [{"is_test": "True"}, {"holdout": 1}, {"is_train": False}, {"data_split": "test"}]
    assert [row_split(row, "train") for row in held] == ["test"] * 4
    others = [{"is_test": False}, {"valid": True}, {"question": "test"}, {"split": None}]
    assert [row_split(row, "train") for row in others] == ["train"] * 4
    assert row_split({"split": "train"}, "test") == "test"


def test_each_task_has_one_split_that_is_no_laxer_than_its_names_in_any_order():
    for rng in map(random.Random, range(200)):
        used = rng.sample(SPLITS, rng.randint(1, 3))
        named = [(str(rng.randrange(30)), rng.choice(used)) for _ in range(rng.randrange(40))]
        splits = divided(named)
        assert sorted(sum(splits.values(), [])) == sorted(dict(named))
        for task, split in named:
            assert any(task in splits[later] for later in SPLITS[SPLITS.index(split) :])
        assert divided(rng.sample(named, len(named))) == splits
