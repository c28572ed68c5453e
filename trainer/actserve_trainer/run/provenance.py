"""Which code an environment was made from, so that an edit to it can be told later."""

import ast
import contextlib
import hashlib
import importlib.metadata
import inspect
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from actserve_evaluation.environments.checking import CheckedEnv
from actserve_evaluation.environments.user_code import is_installed
from actserve_policy.bundle.manifest import Provenance


def provenance_of(env: CheckedEnv) -> Provenance:
    files = _source_files(env)
    # By content alone, so that a project hashes alike wherever it lies, and with either line ending.
    digests = sorted(hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).digest() for file in files)
    own = [file for file in files if not is_installed(file)]
    tracked = own and _git(own[0], "ls-files", "--", own[0].name)
    commit = _git(own[0], "rev-parse", "--verify", "HEAD") if tracked else None
    beside = [str(file) for file in own if own[0].parent in file.parents]
    return Provenance(
        actserve=importlib.metadata.version("actserve"),
        source_sha256=hashlib.sha256(b"".join(digests)).hexdigest() if files else None,
        git_commit=commit,
        git_dirty=bool(_git(own[0], "status", "--porcelain", "--", *beside)) if commit else None,
    )


def _source_files(env: CheckedEnv) -> list[Path]:
    """The files of the factory and of the environment's class, and those of their project that they import."""
    source = env.maker.source
    place = env.maker.id.rpartition(":")[0]
    files = [Path(env.maker.folder or "", place).resolve()] if place.endswith(".py") else []
    makers: list[Any] = []
    if not isinstance(source, str):
        makers.insert(0, source.func if isinstance(source, partial) else source)
    elif place and not files:
        makers.insert(0, sys.modules[place])
    for maker in makers:
        with contextlib.suppress(TypeError, OSError):  # built in, or typed at a prompt
            files.append(Path(inspect.getfile(maker)).resolve())
    files += [env.facts.class_file] if env.facts.class_file else []
    files = [file for file in dict.fromkeys(files) if file.is_file()]
    for file in files:
        if file.suffix == ".py" and not is_installed(file):
            files += [imported for imported in dict.fromkeys(_imports(file)) if imported not in files]
    return files


def _imports(file: Path) -> Iterator[Path]:
    """Read from the text, since what has been imported so far depends on the process."""
    top = next(folder for folder in file.parents if not (folder / "__init__.py").is_file())
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except SyntaxError:  # it is imported only on some other Python
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            bases = [top, file.parent]
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            bases = list(file.parents[node.level - 1 : node.level]) if node.level else [top, file.parent]
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for base in bases:
            for name in names:
                path = base
                for part in filter(None, name.split(".")):
                    path /= part
                    yield from filter(Path.is_file, [path.with_suffix(".py"), path / "__init__.py"])


def _git(beside: Path, *arguments: str) -> str | None:
    """None without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(beside.parent), *arguments]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, check=True, timeout=10)
        return done.stdout.decode(errors="replace").strip()
    return None
