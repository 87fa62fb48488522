#!/usr/bin/env bash
# released_runs.sh FORMAT makes released_runs_FORMAT.tar.xz: small runs of each script, with
# relative paths, by the release that wrote that format.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
root=$(git -C "$here" rev-parse --show-toplevel)
commits=([1]=4593131 [2]=cbc4041)
envs=([1]=worlds.py [2]=toy_envs.py)
work=$(mktemp -d)
mkdir "$work/runs"
git -C "$root" archive "${commits[$1]}" | tar -x -C "$work"
cd "$work/runs"
cp "../tests/${envs[$1]}" .
PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=..:../tests "$root/.venv/bin/python" - "$1" <<'PYTHON'
import sys
from contextlib import suppress
from unittest.mock import patch

from helpers import CHATML, make_tokenizer, random_model
from scripts import SCRIPTS

MORE = {  # so that each script stores all the kinds of finished work that it has
    "deloop": "--episodes-at-once 4",
    "roft": "--screen 3 --episodes-at-once 6",
}
# NAME-cut is interrupted in this rollout: while it mines, screens or retries.
CUT_IN = {"deloop": 4, "roft": 4, "agent_reflex": 8}


def interrupting(rollout, number):
    calls = iter(range(1, number + 1))

    def counted(*given, **options):
        if next(calls) == number:
            raise KeyboardInterrupt
        return rollout(*given, **options)

    return counted


random_model("llama", {"hidden_size": 8, "tie_word_embeddings": True}).save_pretrained("start")
make_tokenizer(CHATML).save_pretrained("start")
for name, script in SCRIPTS.items():
    module, flags = script.module, [flag.rpartition("/")[2] for flag in script.flags]
    flags += ["--model", "start", "--lora-rank", "2" if name == "deloop" else "0"]
    if sys.argv[1] == "2":
        flags += MORE.get(name, "").split()
    module.main([*flags, "--out", name])
    if sys.argv[1] == "2" and name in CUT_IN:
        rollout = interrupting(module.rollout, CUT_IN[name])
        with patch.object(module, "rollout", rollout), suppress(SystemExit):
            module.main([*flags, "--out", f"{name}-cut"])
PYTHON
tar -cJf "$here/released_runs_$1.tar.xz" --owner 0 --group 0 *
rm -rf "$work"
