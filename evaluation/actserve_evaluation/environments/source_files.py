"""Which of the user's Python files some code depends on.

Provenance hashes these files, a sweep sends them to a cluster, and a Python session reloads them after an edit.
Imports are read from the text, because what has been imported so far differs from one process to the next.
"""

import ast
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_ENTRY_POINT = re.compile(r"([\w.]{1,200}):[\w./-]+")
"""Such as "shop.envs:Shop" or "shop:Shop-v0", whose module gymnasium imports."""
_DYNAMIC_IMPORTS = {"import_module", "__import__"}


def source_files(roots: Iterable[Path]) -> list[Path]:
    """The `roots`, which are absolute paths, and then the files of their projects that they may import."""
    files = [file for file in dict.fromkeys(roots) if file.is_file()]
    seen = set(files)
    for file in files:  # the list grows meanwhile
        if file.suffix == ".py" and not is_installed(file):
            new = [imported for imported in dict.fromkeys(_imported_by(file)) if imported not in seen]
            seen.update(new)
            files += new
    return files


def module_files(module: str, folder: Path) -> Iterator[Path]:
    """The files under `folder` that `import module` runs."""
    path = folder
    for part in filter(None, module.split(".")):
        path /= part
        yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])


def is_installed(file: Path) -> bool:
    return file.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _imported_by(file: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:  # it is imported only on some other Python, or its import will report the error
        return
    project = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    search_path = [project, file.parent]
    if any(map(_is_sys_path, nodes)):
        search_path += sorted(file.parent.glob("[!.]*/"))
    for node in nodes:
        folders = search_path
        match node:
            case ast.Import(names=aliases):
                modules = [alias.name for alias in aliases]
            case ast.ImportFrom(module=package, names=aliases, level=level):
                modules = [f"{package or ''}.{alias.name}" for alias in aliases]
                folders = list(file.parents[level - 1 : level]) if level else search_path
            case ast.Constant(value=str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                modules = [entry_point[1]]
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _DYNAMIC_IMPORTS:
                yield from _all_modules(file.parent)  # the name may be computed
                continue
            case _:
                continue
        for folder in folders:
            for module in modules:
                yield from module_files(module, folder)


def _is_sys_path(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(value=ast.Name(id="sys"), attr="path"):
            return True
    return False


def _all_modules(folder: Path) -> Iterator[Path]:
    yield from sorted(folder.glob("*.py"))
    for marker in sorted(folder.glob("*/__init__.py")):
        yield from sorted(marker.parent.rglob("*.py"))
