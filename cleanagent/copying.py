"""`cleanagent copy`: a script, and the files of common/ that its imports can reach."""

import ast
import re
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from keyword import kwlist
from pathlib import Path
from typing import Any

from .location import ROOT, SCRIPTS

COMMON = ROOT / "common"
ALWAYS = ["episode_from_chat"]  # no script uses it, but docs/copying.md does


def constant(file: Path, name: str) -> Any:
    """Read a module's literal without importing it, which would load torch."""
    for node in ast.parse(file.read_bytes()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.literal_eval(node.value)
    raise LookupError(f"{file} does not set {name}")


def known_environments() -> list[str]:
    return list(constant(COMMON / "envs" / "__init__.py", "KNOWN"))


def default_environment(script: Path) -> str:
    settings = script.read_text("utf-8") + (COMMON / "settings.py").read_text("utf-8")
    return re.findall(r'^    env: str = "(\w+)"', settings, re.MULTILINE)[0]


def module_file(path: Path) -> Path:
    return path / "__init__.py" if (path / "__init__.py").exists() else path.with_suffix(".py")


def files_of_names(package: Path, names: Sequence[str]) -> list[Path]:
    """Return the files that `from package import names` may load. Some do not exist."""
    lazy = constant(COMMON / "__init__.py", "ON_USE") if package == COMMON else {}
    modules = [module for module, own in lazy.items() if {*own.split()} & {*names}]
    return [module_file(package.joinpath(*name.split("."))) for name in [*names, *modules]]


def needs(file: Path, node: ast.AST) -> Iterator[Path]:
    """Yield what a file imports, also inside functions, and what it opens with `with_name`."""
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return
        case ast.ImportFrom(module=module, names=names, level=level) if level or module == "common":
            source = COMMON
            if level:
                source = file.parents[level - 1].joinpath(*(module or "").split("."))
            yield module_file(source)
            yield from files_of_names(source, [alias.name for alias in names])
        case ast.Call(func=ast.Attribute(attr="with_name"), args=[ast.Constant(value=str(name))]):
            yield file.with_name(name)
    for child in ast.iter_child_nodes(node):
        yield from needs(file, child)


def support_files(script: Path, envs: Sequence[str], demos: bool = False) -> set[Path]:
    todo = [script, *files_of_names(COMMON, ALWAYS), *files_of_names(COMMON / "tasks", envs)]
    todo += [COMMON / "run" / "warm" / "logged.py"] * demos
    # Membership, unlike exists(), does not match `Run` to run/ where file names ignore case.
    available, found = {script, *COMMON.rglob("*.*")}, set()
    while todo:
        file = todo.pop()
        if file in available and file not in found:
            found.add(file)
            todo += [folder / "__init__.py" for folder in file.parents]
            todo += needs(file, ast.parse(file.read_bytes())) if file.suffix == ".py" else []
    return found - {script}


def copy(
    script: str, target: Path, folder: str, envs: Sequence[str] = (), demos: bool = False
) -> None:
    """Overwrite nothing. A second call adds a script or an environment to an earlier copy."""
    free = folder.isidentifier() and folder not in [*kwlist, *SCRIPTS] and not find_spec(folder)
    if not (free or folder == "common"):
        sys.exit(f"error: --folder {folder} is not a valid package name, or is taken by a package")
    source, support = ROOT / f"{script}.py", target / folder
    code = source.read_bytes().replace(b"\nfrom common ", f"\nfrom {folder} ".encode())
    files = {target / source.name: code, support / "LICENSE": (ROOT / "LICENSE").read_bytes()}
    for path in support_files(source, [default_environment(source), *envs], demos):
        files[support / path.relative_to(COMMON)] = path.read_bytes()
    differing = [path for path in files if path.exists() and path.read_bytes() != files[path]]
    taken = list(differing)
    if not (support / "records.py").exists():  # then the folder is someone else's
        taken += [path for path in (support, target / f"{folder}.py") if path.exists()]
    elif (envs or demos) and (index := support / "__init__.py").exists() and index not in differing:
        taken = []  # a part is added to our own copy, whose files may have been edited
    if taken:
        sys.exit(f"error: {taken[0]} exists, so nothing was copied. Try --folder NAME, or move it.")
    new = [path for path in files if not path.exists()]
    for path in new:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(files[path])
    for path in differing:
        print(f"Kept your {path}, which differs from ours.")
    print(f"Copied {len(new)} files. {target / source.name} imports from {support}/")
