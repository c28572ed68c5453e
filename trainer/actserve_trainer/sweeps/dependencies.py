"""The user's own files that a sweep depends on: a cluster needs copies, and an edit outdates finished trials."""

import hashlib
import os
from pathlib import Path

from actserve_evaluation.environments.source_files import module_files, source_files
from actserve_policy.errors import InvalidInput
from actserve_trainer.sweeps.plan import SweepPlan, Trial

_CODE_SETTINGS = "tensor_env", "encoder", "teacher"


def needed_files(plan: SweepPlan, trials: list[Trial]) -> list[Path]:
    """The code that the plan names, what that imports, and what `files` matches. Paths stay as the user gave them."""
    references = {plan.env}
    references |= {getattr(trial.settings, name, None) or "" for trial in trials for name in _CODE_SETTINGS}
    found = set()
    for place in {reference.rpartition(":")[0] for reference in references}:
        roots = [Path(place).absolute()] if place.endswith(".py") else module_files(place, Path.cwd())
        files = source_files(roots)
        found.update(files if Path(place).is_absolute() else [Path(os.path.relpath(file)) for file in files])
    for pattern in plan.files:
        if Path(pattern).is_absolute() or not (matched := [path for path in Path().glob(pattern) if path.is_file()]):
            raise InvalidInput(f"files: {pattern!r} matches no file under the working directory")
        found.update(matched)
    return sorted(found)


def fingerprint(trials: list[Trial], files: list[Path]) -> str:
    """A hash of the trials and their files, which names the folder that an interrupted sweep resumes from."""
    digest = hashlib.sha256()
    for trial in trials:
        digest.update(f"{trial.algorithm} {trial.env} {trial.settings.model_dump_json()}".encode())
    for file in files:
        with file.open("rb") as opened:
            digest.update(os.fsencode(file) + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()[:12]
