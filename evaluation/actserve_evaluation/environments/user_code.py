"""Importing the user's own Python files, and saying in one line how their code failed."""

import atexit
import contextlib
import gc
import hashlib
import importlib
import importlib.util
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actserve_policy.errors import ActserveError, InvalidInput, brief

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@dataclass
class _Imports:
    """What has been imported from one folder."""

    files: dict[str, tuple[Path, bytes]] = field(default_factory=dict)
    """By module name, each with its digest."""
    changed_directory: bool = False
    """A job restores the working directory when it ends, so such an import must run again for the next."""

    @property
    def stale(self) -> bool:
        return self.changed_directory or any(_digest(path) != digest for path, digest in self.files.values())


_imports: dict[Path, _Imports] = {}


def find_function(reference: str, folder: Path | None = None) -> Callable[..., Any]:
    """The function or class that `file.py:name` names. A relative path starts at `folder`."""
    file, _, name = reference.rpartition(":")
    path = ((folder or Path()) / file).resolve()
    if not path.is_file():
        raise InvalidInput(f"there is no file {brief(file)} for {brief(reference)}")
    # The same name in every process, and one that hides no other module.
    module = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if module not in sys.modules:
        with running_user_code(f"importing {file}", InvalidInput), importing_from(path.parent):
            _run_file(module, path)
    function: Callable[..., Any] | None = getattr(sys.modules[module], name, None)
    if not callable(function):
        raise InvalidInput(f"{file} has no function or class named {brief(name)}")
    return function


def fresh_function(reference: str) -> Callable[..., Any]:
    """Like `find_function`, from a new run of the file and of the modules beside it, which nothing else shares."""
    folder = Path(reference.rpartition(":")[0]).resolve().parent
    loaded = [name for name in _imports.get(folder, _Imports()).files if name in sys.modules]
    hidden = {name: sys.modules.pop(name) for name in loaded}
    try:
        return find_function(reference)
    finally:
        sys.modules.update(hidden)


@contextlib.contextmanager
def importing_from(folder: Path, package: str = "") -> Iterator[None]:
    """Lets the block import modules in `folder`, and notes those and `package`'s for `forget_edited_files`."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    before, directory = set(sys.modules), Path.cwd()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")  # an edited file registers its ids again
            yield
    finally:
        if imported := sys.modules.keys() - before:
            atexit.register(gc.unfreeze)  # the command would skip the last collection, and so users' finalizers
        for name in imported:
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            named = name.partition(".")[0] == package
            if file.suffix == ".py" and (named or folder in file.parents) and not is_library(name, file):
                imports = _imports.setdefault(folder, _Imports())
                imports.files[name] = file, _digest(file)
                imports.changed_directory |= Path.cwd() != directory


def forget_edited_files() -> None:
    """Makes the next import run what has been edited. Call it between jobs, so that each has one version throughout.

    A folder's modules are forgotten together, since any of them may have imported the edited one.
    """
    for folder in [folder for folder, imports in _imports.items() if imports.stale]:
        for module, (path, _) in _imports.pop(folder).files.items():
            sys.modules.pop(module, None)
            with contextlib.suppress(OSError):  # bytecode goes by size and whole seconds, and so can miss an edit
                Path(importlib.util.cache_from_source(str(path))).unlink()
        importlib.invalidate_caches()


def file_of_class(instance: object) -> Path | None:
    file = getattr(sys.modules.get(type(instance).__module__), "__file__", None)
    return Path(file).resolve() if file else None


def is_installed(file: Path) -> bool:
    return file.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def is_library(module: str, file: Path) -> bool:
    return is_installed(file) or module.startswith(("actserve_", "gymnasium."))


def _run_file(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest() if path.is_file() else b""


def cause_of(error: BaseException) -> str:
    """The exception, and the last line of the user's own code that it passed through."""
    # gymnasium.make appends the environment's arguments, which may hold a password.
    message = str(error).partition(" was raised from the environment creator")[0]
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        file = frame.f_code.co_filename
        if not file.startswith("<") and not is_library(frame.f_globals.get("__name__", ""), Path(file)):
            return f"{text} ({Path(file).name}, line {line})"
    return text


@contextlib.contextmanager
def running_user_code(what: str, failure: type[ActserveError] = ActserveError) -> Iterator[None]:
    """Users' code can raise anything, or ask to exit."""
    try:
        yield
    except ActserveError:
        raise
    except (Exception, SystemExit) as error:
        raise failure(f"{what} failed with {cause_of(error)}") from error
