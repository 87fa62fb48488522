"""Run folders of format 1 resume with the settings that they ran with."""

import json

import pytest
from helpers import everything
from scripts import SCRIPTS
from test_webshop import write_files

import cope
from common import Environments, UserError, parse_args


def as_format_1(out, **settings):
    """Format 1 differs from 2 only in args.json."""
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
