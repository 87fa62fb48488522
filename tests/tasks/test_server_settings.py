"""What holds for --env openenv and --env mcp even without their packages."""

import json
import sys

import pytest

from common import Environments, UserError
from common.run import RunArgs
from common.run.resuming import refuse_stored_code


@pytest.mark.parametrize(("name", "module"), [("openenv", "httpx"), ("mcp", "mcp")])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    for ours in ("openenv", "mcp", "mcp_process"):
        monkeypatch.delitem(sys.modules, f"common.tasks.{ours}", raising=False)
    with pytest.raises(UserError, match=rf'pip install "\.\[{name}\]"'):
        Environments(name)


def test_a_resume_starts_no_server_that_only_the_folder_names(tmp_path):
    stored = {"command": ["node", "server.js"], "env": {"NODE_OPTIONS": "--require x"}}
    (data := tmp_path / "tasks.jsonl").touch()
    saved = {"env": "mcp", "env_args": json.dumps(stored), "data": str(data)}

    def resume(repeated, **flags):
        given = RunArgs(out=str(tmp_path), env="", env_args=json.dumps(repeated), **flags)
        refuse_stored_code(saved, given, {"env"})

    for repeated in ({}, {"command": stored["command"]}):
        with pytest.raises(UserError, match="asks for --env-args"):
            resume(repeated, data=str(data))
    with pytest.raises(UserError, match="asks for --data"):
        resume(stored)
    resume(stored, data=str(data))
