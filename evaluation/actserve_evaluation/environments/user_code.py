"""Importing the user's own Python files, and saying in one line how their code failed."""

import atexit
import contextlib
import gc
import hashlib
import importlib
import importlib.util
import itertools
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actserve_evaluation.environments.source_files import is_installed, module_files, source_files
from actserve_policy.errors import ActserveError, InvalidInput, brief


@dataclass
class _Project:
    """The code that has been imported from one folder."""

    places: set[str] = field(default_factory=set)
    """The files and modules that the user named."""
    digests: dict[Path, bytes] = field(default_factory=dict)
    """Of their `source_files`, as they were when first imported."""
    modules: list[str] = field(default_factory=list)
    changed_directory: bool = False
    """A job restores the working directory when it ends, so an import that changed it must run again for the next."""

    @property
    def stale(self) -> bool:
        return self.changed_directory or any(_digest(path) != digest for path, digest in self.digests.items())

    def add(self, place: str, folder: Path) -> None:
        if place not in self.places:
            self.places.add(place)
            for file in source_files(_files_of(place, folder)):
                if not is_installed(file):
                    self.digests.setdefault(file.resolve(), _digest(file))
            self.modules = self.loaded_modules()

    def loaded_modules(self) -> list[str]:
        file_names = {path.name for path in self.digests}
        return [
            name
            for name in sys.modules.keys() - {"__main__", "__mp_main__"}
            if (file := _file_of(name)).name in file_names
            if file.resolve() in self.digests and not is_library(name, file)
        ]


_projects: defaultdict[Path, _Project] = defaultdict(_Project)


def find_function(reference: str, folder: Path | None = None) -> Callable[..., Any]:
    """The function or class that `file.py:name` names. A relative path starts at `folder`."""
    file, _, name = reference.rpartition(":")
    path = ((folder or Path()) / file).resolve()
    if not path.is_file():
        raise InvalidInput(f"there is no file {brief(file)} for {brief(reference)}")
    # The same name in every process, and one that hides no other module.
    module = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    if module not in sys.modules:
        with running_user_code(f"importing {file}", InvalidInput), importing_from(path.parent, path.name):
            _run_file(module, path)
    function: Callable[..., Any] | None = getattr(sys.modules[module], name, None)
    if not callable(function):
        raise InvalidInput(f"{file} has no function or class named {brief(name)}")
    return function


def fresh_function(reference: str) -> Callable[..., Any]:
    """After `find_function`: the same function from a new run of its file and of the user's modules that it imports."""
    folder = Path(reference.rpartition(":")[0]).resolve().parent
    hidden = {name: sys.modules.pop(name) for name in _projects[folder].modules if name in sys.modules}
    try:
        return find_function(reference)
    finally:
        sys.modules.update(hidden)


@contextlib.contextmanager
def importing_from(folder: Path, place: str) -> Iterator[None]:
    """Lets the block import from `folder`. `forget_edited_files` then watches `place`, a file there or a module."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    modules_before = len(sys.modules)
    directory = Path.cwd()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")  # an edited file registers its ids again
            yield
    finally:
        _projects[folder].add(place, folder)
        if len(sys.modules) > modules_before:
            atexit.register(gc.unfreeze)  # the command would skip the last collection, and so users' finalizers
            _projects[folder].changed_directory |= Path.cwd() != directory


def forget_edited_files() -> None:
    """Makes the next import run what has been edited. Call it between jobs, so that each has one version throughout.

    A folder's modules are forgotten together, since any of them may have imported the edited one.
    """
    for folder in [folder for folder, project in _projects.items() if project.stale]:
        project = _projects.pop(folder)
        for module in project.loaded_modules():
            del sys.modules[module]
        for path in project.digests:
            with contextlib.suppress(OSError):  # bytecode goes by size and whole seconds, and so can miss an edit
                Path(importlib.util.cache_from_source(str(path))).unlink()
        importlib.invalidate_caches()


def file_of_class(instance: object) -> Path | None:
    file = _file_of(type(instance).__module__)
    return file.resolve() if file.name else None


def _file_of(module: str) -> Path:
    """An empty path if it has none. A lazy module would import something if it were asked for the attribute."""
    return Path(getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or "")


def _files_of(place: str, folder: Path) -> list[Path]:
    """A module may lie elsewhere, as in an editable install. One whose import failed is found only by its name."""
    if place.endswith(".py"):
        return [folder / place]
    packages = itertools.accumulate(place.split("."), "{}.{}".format)
    return [*module_files(place, folder), *(_file_of(package).absolute() for package in packages)]


def is_library(module: str, file: Path) -> bool:
    return is_installed(file) or module.startswith(("actserve_", "gymnasium."))


def _run_file(name: str, path: Path) -> None:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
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
