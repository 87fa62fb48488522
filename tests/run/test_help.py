"""`--help` lists every flag, the paper's first, with the value that the command would use."""

import re
from dataclasses import fields

import pytest
from scripts import one_script

from common.settings import flag


def help_of(script, capsys, *flags):
    with pytest.raises(SystemExit, match="0"):
        script.module.main([*flags, "--help"])
    return capsys.readouterr().out


def entry(text, name):
    return " ".join(re.search(rf"^  {name}\b.*?(?=^  --|^\S|\Z)", text, re.M | re.S)[0].split())


def test_the_papers_group_is_first_and_every_flag_is_described(script, capsys):
    text = help_of(script, capsys, "--device", "cpu")
    groups = re.findall(r"^(\S.*):$", text, re.MULTILINE)
    assert script.module.__doc__.startswith(groups[0]) and groups[-1] == "The run"
    for field in fields(script.module.Args):
        assert re.search(r"[a-z]{2}.* \(default: ", entry(text, flag(field.name) + "(?!-)"))


@one_script
def test_defaults_are_those_of_this_command(script, capsys):
    laptop, tiny = (help_of(script, capsys, "--device", "cpu", *f) for f in ([], ["--model=tiny"]))
    assert "(default: 11; paper: 200)" in entry(laptop, "--updates")
    assert "(default: 40; paper: 200)" in entry(tiny, "--updates")
    assert "SmolLM2" in entry(laptop, "--model") and "default: torch" in entry(laptop, "--sampler")


@one_script
def test_no_secret_is_shown(script, capsys):
    secret = "sk-0123456789-never-shown"
    assert secret not in help_of(script, capsys, "--env-args", f'{{"api_key": "{secret}"}}')
