"""Programs that some tests run. `make tools` and `.ci/run` install them."""

import functools
import os
import shutil
import subprocess

import pytest

from tests.commands import ROOT

PATH = os.pathsep.join([str(ROOT / ".tools" / "programs" / "bin"), os.environ["PATH"], "/usr/sbin"])


def require(present, what):
    """Without it the test is skipped, except in CI, where nothing may be."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def program(name):
    path = shutil.which(name, path=PATH)
    require(path, name)
    return path


@functools.cache
def isolated():
    """A prefix that gives a command a loopback of its own, lets it reach nothing else, and leaves no process."""
    namespaces = [program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    prefix = [*namespaces, "sh", "-c", f'{program("ip")} link set lo up && exec "$@"', "sh"]
    require(subprocess.run([*prefix, "true"]).returncode == 0, "making namespaces")
    return prefix
