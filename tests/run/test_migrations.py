"""The run folders of earlier releases resume whole, with their own settings, and safely."""

import copy
import json
import os
import pickle
import shutil
from dataclasses import fields, replace

import pytest
import torch
from helpers import RELEASED, everything
from scripts import SCRIPTS
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import BytesStorageMetadata, MetadataIndex
from webshop_files import write_files

import cope
from common import Environments, UserError
from common.run import Checkpoints, Run, parse_args
from common.run import tensors as checkpoint
from common.run.folder import file_name
from common.settings import migrated


def as_format_1(out, **settings):
    """Rewrites args.json as its format 1 had it."""
    stored = json.loads((out / "args.json").read_text())
    stored["args"].pop("reduction", None)
    stored["args"] |= settings
    (out / "args.json").write_text(json.dumps(stored | {"format": 1}))


@pytest.fixture
def run(model_folder, tmp_path):
    def run(name, *more):
        flags = [*SCRIPTS["cope"].flags, "--model", model_folder("llama"), *more]
        cope.main([*flags, "--out", str(tmp_path / name)])
        return tmp_path / name

    return run


def test_cope_goes_on_with_the_loss_that_it_had(run):
    old = run("old", "--reduction", "mixed")
    as_format_1(old)
    for updates in ("3", "4"):  # the second resume reads the migrated file
        cope.main(["--resume", "--out", str(old), "--updates", updates])
    assert everything(old) == everything(run("mixed", "--reduction", "mixed", "--updates", "4"))
    assert everything(old)["weights"] != everything(run("paper", "--updates", "4"))["weights"]


@pytest.mark.parametrize(
    ("env_args", "pages"),
    [("{}", "compact"), ('{"goals":"human"}', "compact"), ('{"pages":"original"}', "original")],
)
def test_real_webshop_keeps_its_pages(run, tmp_path, env_args, pages):
    old = run("old", "--updates", "0")
    as_format_1(old, env="webshop", data=write_files(tmp_path / "data"), env_args=env_args)
    resume = ["--resume", "--out", str(old)]
    for flags in (resume, [*resume, "--env-args", env_args]):
        with Environments.from_args(parse_args(cope.Args, cope.PRESETS, flags)) as envs:
            assert envs.make().pages == pages and envs.description.endswith("goals)")
    with pytest.raises(UserError, match="this one has --env-args"):
        parse_args(cope.Args, cope.PRESETS, [*resume, "--env-args", '{"pages": "short"}'])


def test_a_folder_from_a_later_version_is_refused(run):
    path = run("new", "--updates", "0") / "args.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="has format 3; this version reads up to 2"):
        parse_args(cope.Args, cope.PRESETS, ["--resume", "--out", str(path.parent)])


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A run of each script, as commit 4593131 wrote it: see released_runs.sh."""
    shutil.unpack_archive(RELEASED / "released_runs_1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_a_released_run_resumes_with_its_weights_and_its_optimizer(script, released, monkeypatch):
    out = released / script.module.__name__
    dcp_to_torch_save(out / "checkpoint" / "update-2", released / "whole.pt")  # torch's own reader
    stored, old, found = torch.load(released / "whole.pt"), everything(out), []
    updates = Checkpoints.updates

    def spy(saver, last, optimizer):
        for update in updates(saver, last, optimizer):
            found.append(copy.deepcopy(checkpoint.contents(saver.policy, optimizer)))
            yield update

    monkeypatch.setattr(Checkpoints, "updates", spy)
    for last in ("3", "4"):
        script.module.main(["--resume", "--out", out.name, "--updates", last])
    del stored["optimizer"]["param_groups"]
    torch.testing.assert_close(found[0], stored, rtol=0, atol=0)
    new = everything(out)
    assert [row["update"] for row in new["metrics"]] == [1, 2, 3, 4]
    assert new["metrics"][:2] == old["metrics"] and new["stages"] == old["stages"]
    assert {"before": old["eval"]["before"]} in new["eval"]["superseded"]
    assert new["weights"] != old["weights"]
    assert not list(out.glob("checkpoint/update-*/.metadata"))


@pytest.fixture
def released_2(tmp_path, monkeypatch):
    """The same for format 2, with three more runs that were interrupted before their updates."""
    shutil.unpack_archive(RELEASED / "released_runs_2.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def finished_work(out):
    return {file.name: file.read_bytes() for file in out.glob("checkpoint/*-*.json")}


@pytest.mark.parametrize("archive", ["released", "released_2"])
def test_a_finished_released_run_trains_on_and_repeats_no_work(
    script, archive, request, monkeypatch
):
    out = request.getfixturevalue(archive) / script.module.__name__
    old, work = everything(out), finished_work(out)
    monkeypatch.setattr(Run, "put", None)  # all that a script would store is there
    for last in ("3", "4"):  # the second resume reads what the first has migrated
        script.module.main(["--resume", "--out", out.name, "--updates", last])
    new = everything(out)
    assert [row["update"] for row in new["metrics"]] == [1, 2, 3, 4]
    assert new["metrics"][:2] == old["metrics"] and new["weights"] != old["weights"]
    earlier = [row for row in old["episodes"] if row["phase"] != "after"]
    assert new["episodes"][: len(earlier)] == earlier
    added = [row["phase"] for row in new["episodes"][len(earlier) :]]
    assert set(added) <= {"before", "rsd", "resft", "train", "after"}
    # It does not say what its tasks were, so the first resume evaluates the start again.
    assert added.count("before") == sum(row["phase"] == "before" for row in earlier)
    assert finished_work(out).items() >= work.items()


@pytest.mark.parametrize("script", ["deloop", "roft", "agent_reflex"], indirect=True)
def test_an_interrupted_released_run_does_only_what_is_left(script, released_2, monkeypatch):
    name, stored, put = script.module.__name__, [], Run.put
    done, whole = (finished_work(released_2 / folder).keys() for folder in (f"{name}-cut", name))
    monkeypatch.setattr(Run, "put", lambda *a: stored.append(file_name(a[1])) or put(*a))
    script.module.main(["--resume", "--out", f"{name}-cut"])
    # The names are hashes of the keys, so these also show that no key's repr has changed.
    new = [file for file in stored if not file.startswith(("pairs-", "plan-", "card-", "rsd-"))]
    assert done and sorted(new) == sorted(whole - done) != []
    assert len(everything(released_2 / f"{name}-cut")["metrics"]) == 2


def test_a_released_evaluation_that_left_crashes_out_is_measured_again(released):
    path = released / "cope" / "checkpoint" / "state.json"
    state = json.loads(path.read_text())
    state["eval"]["before"] |= {"success": 1.0, "greedy_success": 1.0, "n": 1, "errors": 3}
    path.write_text(json.dumps(state))
    cope.main(["--resume", "--out", "cope"])
    before = everything(released / "cope")["eval"]["before"]
    assert (before["n"], before["errors"]) == (4, 0)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_resume_lets_gymnasium_import_no_module_unasked(released, capsys):
    as_format_1(released / "cope", env="gym", env_args='{"id": "cope.own:Coin-v0"}')
    with pytest.raises(SystemExit, match="2"):
        cope.main(["--resume", "--out", "cope", "--env-args", '{"win": 1}'])
    assert "repeat the flag" in capsys.readouterr().err


def test_gym_keeps_its_threshold_for_a_win(released):
    as_format_1(released / "cope", env="gym", env_args='{"id": "Dice"}')
    args = parse_args(cope.Args, cope.PRESETS, ["--resume", "--out", "cope"])
    assert json.loads(args.env_args) == {"id": "Dice", "win": 1}


@pytest.mark.parametrize("place", ["index", "tensor", "object"])
def test_a_resume_runs_no_pickle(released, place, capsys):
    folder = released / "cope" / "checkpoint" / "update-2"
    index = Payload() if place == "index" else pickle.loads((folder / ".metadata").read_bytes())
    if place != "index":
        torch.save(Payload(), folder / "payload")
        key = next(key for key in index.storage_data if key.fqn.startswith("weights"))
        size, entry = (folder / "payload").stat().st_size, index.storage_data[key]
        index.storage_data[key] = replace(entry, relative_path="payload", offset=0, length=size)
    if place == "object":
        index.state_dict_metadata[key.fqn] = BytesStorageMetadata()
        index.storage_data[MetadataIndex(key.fqn)] = index.storage_data[key]
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(SystemExit, match="2"):
        cope.main(["--resume", "--out", "cope"])
    assert "is damaged" in capsys.readouterr().err and not (released / "ran").exists()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("cope", {"env": "cope/own.py:Coin"}),
        ("trca", {"rubrics": "trca/own.py"}),
        ("cope", {"env": "gym", "env_args": '{"make": "cope/own.py:Coin"}'}),
        ("cope", {"env": "gym", "env_args": '{"make": "os:mkdir", "id": "ran"}'}),
    ],
)
def test_a_resume_runs_no_code_that_only_the_folder_vouches_for(released, name, settings, capsys):
    (released / name / "own.py").write_text("import os; os.mkdir('ran')")
    as_format_1(released / name, **settings)
    resume, (setting, value) = ["--resume", "--out", name], [*settings.items()][-1]
    with pytest.raises(SystemExit, match="2"):
        SCRIPTS[name].module.main(resume)
    assert "repeat the flag" in capsys.readouterr().err and not (released / "ran").exists()
    with pytest.raises(SystemExit, match="2"):  # it is no environment or rubric, but it is tried
        SCRIPTS[name].module.main([*resume, f"--{setting.replace('_', '-')}", value])
    assert (released / "ran").exists()


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_setting_that_is_newer_than_a_stored_run_has_a_value_for_it(name, tmp_path):
    """Otherwise `cleanagent compare` takes that run and a new seed for different methods."""
    shutil.unpack_archive(RELEASED / "released_runs_2.tar.xz", tmp_path, filter="data")
    run = json.loads((tmp_path / name / "args.json").read_bytes())
    now = {field.name for field in fields(SCRIPTS[name].module.Args)}
    assert migrated(run["args"], run["format"]).keys() == now
