"""A process under a real container's limits, made with util-linux and no engine.

Its root is read-only, /tmp is memory and noexec, /dev/shm has 64 MB, and it has a user of its own and no capabilities.
"""

import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.commands import ACTSERVE, ROOT
from tests.programs import program, require


class Image(NamedTuple):
    root: Path
    entrypoint: list[str]
    variables: dict[str, str]
    borrowed: tuple[str, ...] = ()
    """Folders of this machine that the image has at the same path."""


@functools.cache
def require_root():
    mounts = os.geteuid() == 0 and subprocess.run([program("unshare"), "--mount", "true"]).returncode == 0
    require(mounts, "being root, with mount namespaces")


def this_machine(target):
    """Stands in for one of the Dockerfile's targets."""
    variables = {"PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "HOME": "/tmp", "USER": "actserve", "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
    variables |= {} if target == "client" else {"ACTSERVE_MODELS": "/models"}
    folders = sorted({sys.base_prefix, sys.prefix, str(ROOT), *filter(os.path.isdir, map(os.path.abspath, sys.path))})
    outermost = [f for f in folders if not any(Path(other) in Path(f).parents for other in folders)]
    return Image(Path("/"), ACTSERVE, variables, tuple(outermost))


def contained(command, image, scratch, *, user, mounts, variables, tmpfs, capabilities=()):
    """The command line that runs `command` so. `mounts` has a source and "ro" or "rw" for each path inside.

    `tmpfs` is as in Compose: each is PATH or PATH:OPTIONS, and noexec unless it says otherwise.
    """
    require_root()
    scratch.mkdir(exist_ok=True)
    steps = [["mount", "-t", "tmpfs", "-o", "mode=755", "none", scratch], ["cd", scratch], ["mkdir", "code"]]

    def mount(target, *how):
        steps.extend([["mkdir", "-p", f".{target}"], ["mount", *how, f".{target}"]])

    mount("/proc", "--rbind", "/proc")
    mount("/sys", "--rbind", "/sys")
    mount("/dev", "--rbind", "/dev")
    mount("/dev/shm", "-t", "tmpfs", "-o", "noexec,size=64m", "none")
    for entry in tmpfs:
        target, _, options = entry.partition(":")
        mount(target, "-t", "tmpfs", "-o", f"noexec,mode=1777,{options}", "none")
    for name in ("bin", "etc", "lib", "lib64", "opt", "sbin", "usr"):
        if (path := image.root / name).is_symlink():
            steps.append(["ln", "-s", path.readlink(), name])
        elif path.is_dir():
            mount(f"/{name}", "--bind", "-o", "ro", path)
    for target, (source, mode) in ({folder: (folder, "ro") for folder in image.borrowed} | mounts).items():
        mount(target, "--bind", "-o", mode, source)
    steps.append(["mount", "-o", "remount,ro", scratch])

    uid, gid = user.split(":")
    kept = ",".join(["-all", *(f"+{name.lower()}" for name in capabilities)])
    drop = ["setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--no-new-privs", f"--bounding-set={kept}"]
    settings = [f"{key}={value}" for key, value in (image.variables | variables).items()]
    enter = [program("unshare"), f"--root={scratch}", "--wd=/code"]
    steps.append(["exec", *enter, *drop, "env", "-i", *settings, *command])
    return [program("unshare"), "--mount", "sh", "-ec", "\n".join(shlex.join(map(str, step)) for step in steps)]
