"""`cleanagent copy`: put one script into another codebase."""

import argparse
import re
from importlib.util import find_spec
from keyword import iskeyword
from pathlib import Path

from common import UserError, plain_errors

from .. import ROOT, SCRIPTS, __version__

ORIGIN = f"cleanagent-rl {__version__}"


def support_files(support: Path) -> dict[Path, bytes]:
    """Return all of common/, by each file's place in the copy."""
    name, common = support.name, ROOT / "common"
    valid = name.isidentifier() and not iskeyword(name) and name not in SCRIPTS
    if not valid or (name != "common" and not support.exists() and find_spec(name)):
        raise UserError(f"--folder {name} is not a valid package name, or is taken by a package")
    is_ours = (support / "records.py").exists()  # then a second script shares it
    for theirs in (support, support.with_suffix(".py")):
        if theirs.exists() and not is_ours:
            raise UserError(f"{theirs} exists, so nothing was copied. Choose another --folder.")
    sources = [p for p in common.rglob("*") if p.is_file() and "__pycache__" not in p.parts]
    files = {support / path.relative_to(common): path.read_bytes() for path in sources}
    return files | {support / "LICENSE": (ROOT / "LICENSE").read_bytes()}


def copy(script: str, target: Path, folder: str) -> None:
    """The copy imports the installed package or, with `folder`, its own copy of common/."""
    if folder and Path(folder).name != folder:
        raise UserError(f"--folder {folder} must be a name, not a path")
    package = folder or "cleanagent.common"
    needs = f"imports {folder}/" if folder else "needs that version installed"
    code = (ROOT / f"{script}.py").read_text("utf-8")
    note = f"# Copied from {ORIGIN} (MIT licence). It {needs}.\n"
    code = code.replace("\nimport common ", f"\n{note}import common ", 1)
    code = re.sub(r"(?m)^(from|import) common\b", rf"\1 {package}", code)
    files = {target / f"{script}.py": code.encode()}
    if folder:
        files |= support_files(target / folder)
    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise UserError(f"{path} exists and differs from ours, so nothing was copied")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    print(f"Copied {target / f'{script}.py'} from {ORIGIN}. It {needs}.")


@plain_errors()
def main(words: list[str]) -> None:
    parser = argparse.ArgumentParser("cleanagent copy")
    parser.add_argument("script", choices=SCRIPTS, type=lambda name: name.replace("-", "_"))
    parser.add_argument("target", type=Path, metavar="DIR")
    parser.add_argument(
        "--folder", default="", help="also copy common/ under this name, so nothing is needed of us"
    )
    copy(**vars(parser.parse_args(words)))
