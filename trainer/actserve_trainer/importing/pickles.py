"""Opening a pickle runs whatever code its author put in it, so every reader of one asks here first."""

import sys
from pathlib import Path

from actserve_trainer.importing.conversion import Ambiguous, ImportOptions


def allow_code(file: object, given: ImportOptions) -> None:
    """Raises unless the user trusts the file. It may then name classes of their own, in the working directory."""
    if not given.trust_pickle:
        raise Ambiguous(
            f"{file} holds pickles, and opening a pickle runs whatever code its author put in it",
            {"you made this file, or trust whoever did": {"trust_pickle": True}},
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
