"""Builds the images with buildah, and runs the compose file on them. Needs root, and no engine or registry."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from actserve_client import Client
from actserve_policy import Store
from tests.bundles import cliff_bundle
from tests.deploy.compose import Project, check_the_log, config
from tests.deploy.container import Image
from tests.programs import program
from tests.servers import free_address

pytestmark = [pytest.mark.images, pytest.mark.timeout(3600)]

OWN_ENVIRONMENT = """
import gymnasium
import humanize  # only requirements.txt brings it

def make():
    return gymnasium.make("FrozenLake-v1", desc=["SFG"], is_slippery=False)
"""
COMPILED = """
import torch

print(torch.compile(lambda x: (2 * x + 1).sum(), fullgraph=True)(torch.arange(4.0)).item())
"""


class Buildah:
    def __init__(self, folder):
        self._folder = folder
        self.command = [program("buildah"), "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]

    def __call__(self, *arguments):
        return subprocess.check_output([*self.command, *map(str, arguments)], text=True).strip()

    def make_base(self):
        """A stand-in for the Python image: Debian's Python, which reaches packages as this machine's pip does."""
        tree = self._folder / "debian"
        packages = "--include=python3-venv,python3-pip,ca-certificates"
        subprocess.run([program("debootstrap"), "--variant=minbase", packages, "bookworm", tree], check=True)
        shutil.copyfile("/etc/ssl/certs/ca-certificates.crt", tree / "etc/ssl/certs/ca-certificates.crt")
        listed = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
        settings = dict(re.findall(r"^global\.(index-url|find-links|cert)='(.*)'$", listed, re.MULTILINE))
        (tree / "etc/pip.conf").write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
        self.wheels = [f"--volume={p}:{p}:ro" for p in settings.get("find-links", "").split() if Path(p).is_dir()]
        container = self("from", "scratch")
        self("add", "--quiet", container, tree, "/")
        self("config", "--env=PATH=/usr/local/bin:/usr/bin:/bin", container)
        self("commit", "--quiet", "--rm", container, "base")

    def build(self, build):
        """A container of the image that a service's `build` describes."""
        options = [f"--build-arg={key}={value}" for key, value in build.get("args", {}).items()]
        options += [f"--build-context={key}={value}" for key, value in build.get("additional_contexts", {}).items()]
        options += ["--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base", *self.wheels]
        self("bud", *options, f"--target={build['target']}", f"--tag={build['target']}", build["context"])
        return self("from", "--pull-never", build["target"])

    def image(self, container):
        settings = json.loads(self("inspect", container))["OCIv1"]["config"]
        assert settings["User"] == "10001:10001"
        variables = dict(pair.split("=", 1) for pair in settings["Env"])
        return Image(Path(self("mount", container)), settings["Entrypoint"], variables)


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    folder.chmod(0o755)
    (folder / "pond.py").write_text(OWN_ENVIRONMENT)
    (folder / "requirements.txt").write_text("humanize\n")
    return folder


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    buildah = Buildah(folder)
    try:
        buildah.make_base()
        yield buildah
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def images(buildah, code):
    # Nothing listens at this index, so the build takes the way of a machine that cannot reach PyTorch's.
    services = config(ACTSERVE_CODE=str(code), ACTSERVE_TORCH_INDEX=f"http://{free_address()}")
    builds = [services[name]["build"] for name in ("server", "eval", "trainer")]
    return {build["target"]: buildah.image(buildah.build(build)) for build in builds}


def test_the_images_train_serve_and_evaluate(images, tmp_path):
    project = Project(config(ACTSERVE_WORKERS="2"), tmp_path, images)
    with project.up() as printed, Client(project.address) as client:
        assert re.search(r"cliffwalking-sarsa@1 +CliffWalking-v1 +100 +-1[35] ", printed["score"])
        assert re.search(r"cartpole-a2c@1 +CartPole-v1 +100 +(500|49[5-9])", printed["score"])
        assert client.policy("cliffwalking-sarsa").predict(36).action_name == "Up"
        assert "; it is live" not in project.run("trainer", ["train", "sarsa", "CliffWalking-v1", "--promote"]).stdout
    assert {path.stat().st_uid for path in (tmp_path / "models").rglob("*")} == {10001}
    assert (tmp_path / "models/cliffwalking-sarsa/releases/1.json").exists()


def test_the_images_run_an_own_environment_with_its_requirements(images, tmp_path, code):
    services = config(ACTSERVE_CODE=str(code), ACTSERVE_ENV="pond.py:make", ACTSERVE_ALGORITHM="q-learning")
    with Project(services, tmp_path, images).up() as printed:
        assert re.search(r"pond-q-learning@1 +pond.py:make +100 +1 ", printed["score"])


def test_the_images_write_and_read_the_decision_log(images, tmp_path):
    Store(tmp_path / "models").publish("walker", cliff_bundle())
    check_the_log(Project(config(ACTSERVE_DECISION_LOG="decisions"), tmp_path, images))


def test_the_clients_image_runs_watch(images, tmp_path):
    project = Project(config(profiles=["canaries"]), tmp_path, images)
    with project.running("watch", stderr=subprocess.PIPE) as watch:
        assert watch.stderr.readline().startswith("metrics are at")
        assert "waiting" in watch.stderr.readline()
    assert watch.returncode == 0


def test_only_the_trainer_has_torch_and_the_server_is_small(images):
    roots = {target: image.root for target, image in images.items()}
    assert [target for target, root in roots.items() if list(root.glob("opt/actserve/lib/*/*/torch"))] == ["trainer"]
    assert not list(roots["server"].glob("opt/actserve/lib/*/*/gymnasium"))
    assert not any((root / "usr/bin/gcc").is_symlink() for root in roots.values())
    assert roots["trainer"].joinpath("models").stat().st_uid == 10001
    (pyarrow,) = roots["server"].glob("opt/actserve/lib/*/*/pyarrow")
    size = megabytes(roots["server"] / "opt/actserve")
    for_the_log = megabytes(pyarrow)
    print(f"the server's Python environment takes {size:.0f} MB, of which pyarrow takes {for_the_log:.0f}")
    assert size - for_the_log < 275


def test_the_gpu_image_runs_torch_compile(buildah, tmp_path):
    """On the CPU, which also takes a compiler, Python's headers and a cache that libraries load from."""
    services = config("docker-compose.gpu.yml")
    trainer = services["trainer"]
    project = Project(services, tmp_path, {"trainer": buildah.image(buildah.build(trainer["build"]))})
    done = project.run("trainer", ["train", "a2c", "CartPole-v1", "--compile"])
    assert "published cartpole-a2c@1" in done.stdout, done.stderr

    trainer["entrypoint"] = ["python", "-c"]
    del trainer["environment"]["TORCHINDUCTOR_CACHE_DIR"]  # so that it is in /tmp
    assert "failed to map segment" in project.run("trainer", [COMPILED]).stderr


def megabytes(folder):
    return int(subprocess.check_output(["du", "-sB1", folder]).split()[0]) / 1e6
