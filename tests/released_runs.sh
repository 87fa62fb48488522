#!/usr/bin/env bash
# Makes released_runs.tar.xz: a small run of each script by commit 4593131, with relative paths.
set -euo pipefail
tests=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
git -C "$tests/.." archive 4593131 | tar -x -C "$work"
cd "$work"
cp tests/worlds.py .
PYTHONPATH=.:tests "$tests/../.venv/bin/python" - <<'PYTHON'
from helpers import CHATML, make_tokenizer, random_model
from scripts import SCRIPTS

random_model("llama", {"hidden_size": 8, "tie_word_embeddings": True}).save_pretrained("start")
make_tokenizer(CHATML).save_pretrained("start")
for name, script in SCRIPTS.items():
    flags = [flag.rpartition("/")[2] for flag in script.flags]
    more = ["--lora-rank", "2"] * (name == "deloop")
    script.module.main([*flags, *more, "--model", "start", "--out", name])
PYTHON
tar -cJf "$tests/released_runs.tar.xz" --owner 0 --group 0 worlds.py start cope trca deloop roft agent_reflex
rm -rf "$work"
