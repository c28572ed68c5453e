"""The user's own files that a sweep depends on: a cluster needs copies, and an edit outdates finished trials."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from actserve_policy.errors import InvalidInput
from actserve_trainer.sweeps.plan import SweepPlan, Trial


def own_files(plan: SweepPlan, trials: list[Trial]) -> list[Path]:
    """The Python files beside the code that the plan names, with their packages, and those that `files` matches."""
    references = {plan.env}
    references |= {getattr(trial.settings, name, None) or "" for trial in trials for name in ("tensor_env", "encoder")}
    places = {reference.rpartition(":")[0] for reference in references} - {""}
    found = {file for place in places for file in _modules(Path(place).parent if place.endswith(".py") else Path())}
    for pattern in plan.files:
        if Path(pattern).is_absolute() or not (matched := [path for path in Path().glob(pattern) if path.is_file()]):
            raise InvalidInput(f"files: {pattern!r} matches no file under the working directory")
        found.update(matched)
    return sorted(found)


def fingerprint(trials: list[Trial], files: list[Path]) -> str:
    """The same only for the same trials of the same code."""
    digest = hashlib.sha256()
    for trial in trials:
        digest.update(f"{trial.algorithm} {trial.env} {trial.settings.model_dump_json()}".encode())
    for file in files:
        with file.open("rb") as opened:
            digest.update(os.fsencode(file) + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:12]


def _modules(folder: Path) -> Iterator[Path]:
    yield from folder.glob("*.py")
    for marker in folder.glob("*/__init__.py"):
        yield from marker.parent.rglob("*.py")
