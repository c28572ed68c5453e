"""Programs that some tests run. `make test` installs them if it finds micromamba."""

import os
import shutil

import pytest

from tests.commands import ROOT


def program(name):
    """Its path. Without it the test is skipped, except in CI, where nothing may be."""
    path = shutil.which(name, path=os.pathsep.join([str(ROOT / ".tools" / "programs" / "bin"), os.environ["PATH"]]))
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path
