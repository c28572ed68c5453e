"""Records which code an environment was made from, so that a later edit can be detected."""

import contextlib
import hashlib
import importlib.metadata
import inspect
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

from actserve_evaluation.environments.checking import CheckedEnv
from actserve_evaluation.environments.source_files import is_installed, source_files
from actserve_policy.bundle.manifest import Provenance


def provenance_of(env: CheckedEnv) -> Provenance:
    files = source_files(_defining_files(env))
    # Hash the contents alone, so that neither the project's location nor its line endings matter.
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


def _defining_files(env: CheckedEnv) -> list[Path]:
    """The files of the factory and of the environment's class."""
    source = env.maker.source
    place = env.maker.id.rpartition(":")[0]
    files = []
    if not isinstance(source, str):
        files += _file_defining(source.func if isinstance(source, partial) else source)
    elif place.endswith(".py"):
        files.append(Path(env.maker.folder or "", place).resolve())
    elif place in sys.modules:
        files += _file_defining(sys.modules[place])
    if env.facts.class_file:
        files.append(env.facts.class_file)
    return files


def _file_defining(code: Any) -> list[Path]:
    with contextlib.suppress(TypeError, OSError):  # built in, or typed at a prompt
        return [Path(inspect.getfile(code)).resolve()]
    return []


def _git(beside: Path, *arguments: str) -> str | None:
    """None without git, or outside a repository."""
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(beside.parent), *arguments]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, check=True, timeout=10)
        return done.stdout.decode(errors="replace").strip()
    return None
