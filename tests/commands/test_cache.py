"""`cleanagent cache`."""

import os
import time
from pathlib import Path

from helpers import command

from common.files import ABOUT, cache_home
from common.model.cache import cached


def test_it_lists_and_deletes_only_our_unused_models(tmp_path, monkeypatch, capsys):
    def make(folder):
        folder.mkdir(exist_ok=True)
        (folder / "model.safetensors").write_bytes(bytes(2_000_000))
        (folder / ABOUT).write_text('"a [b] start"')

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    old, used = (Path(cached("warm", recipe, make)) for recipe in ("old", "used"))
    (other := old.with_name("my-notes")).mkdir()
    for folder in (old, used, other):
        os.utime(folder, (time.time() - 40 * 86400,) * 2)
    cached("warm", "used", make)

    command("cache")
    said = capsys.readouterr().out
    assert "2 folders, 4 MB" in said and "a [b] start" in said and old.exists()
    command("cache", "--clear", "--older-than", 30)
    assert "Deleted 1 folders, 2 MB" in capsys.readouterr().out
    assert [folder.exists() for folder in (old, used, other)] == [False, True, True]
    command("cache", "--clear")
    assert [*old.parent.iterdir()] == [other]


def test_it_deletes_what_a_killed_save_left_and_spares_a_running_one(tmp_path, monkeypatch):
    def make(folder):
        folder.mkdir()
        (folder / "config.json").write_text("{}")
        (killed := cache_home() / "tmpab12_xyz").mkdir()
        (killed / "model.safetensors").write_bytes(b"half")
        command("cache", "--clear", "--older-than", 30)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    made = Path(cached("warm", "new", make))
    assert [*cache_home().iterdir()] == [made] and (made / "config.json").exists()
