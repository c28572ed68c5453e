"""actserve as it is installed outside the checkout."""

import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest

from tests.commands import ROOT, environment


class Venv:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)

    def install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "venv" / "bin" / "python"]
        subprocess.run([*pip, "install", "--quiet", "--constraint", ROOT / "constraints.txt", *arguments], check=True)

    def run(self, program, *arguments):
        command = [self.folder / "venv" / "bin" / program, *arguments]
        return subprocess.run(command, cwd=self.folder, env=environment(), capture_output=True, text=True)

    def check_demo(self):
        done = self.run("actserve", "demo")
        assert done.returncode == 0, done.stderr
        assert "return -15 in 15 steps" in done.stdout
        assert "return -13 in 13 steps" in done.stdout
        assert (self.folder / done.stderr.split()[-1]).name == "report.html"
        assert (self.folder / done.stderr.split()[-1]).exists()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_every_package(wheel):
    """Hatchling skips a missing folder silently."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["root_packages"]
    packages = [next(ROOT.glob(f"*/{name}/__init__.py")).parent for name in listed]
    files = {
        path.relative_to(p.parent).as_posix() for p in packages for path in p.rglob("*.*") if path.suffix != ".pyc"
    }
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == files


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    venv = Venv(tmp_path)
    venv.install("--no-deps", wheel)
    # The libraries are borrowed. That leaves out the editable install, as a borrowed folder's .pth files are not read.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert venv.run("python", "-c", "import actserve_cli as c; print(c.__file__)").stdout.startswith(str(tmp_path))
    venv.check_demo()


def test_the_base_install_from_git_is_light_and_names_what_a_command_lacks(tmp_path):
    venv = Venv(tmp_path)
    venv.install(f"git+{ROOT.as_uri()}")
    assert venv.run("python", "-c", "from actserve_client import AsyncClient, Client").returncode == 0
    assert venv.run("python", "-c", "import gymnasium").returncode == 1
    extras = {
        "demo": "all",
        "train sarsa Taxi-v4": "trainer",
        "sweep x": "trainer",
        "serve": "server",
        "eval": "client",
    }
    for command, extra in extras.items():
        done = venv.run("actserve", *command.split())
        assert (done.returncode, done.stderr.split()[-3:]) == (1, ["pip", "install", f'".[{extra}]"'])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_after_a_whole_install(wheel, tmp_path, source):
    venv = Venv(tmp_path)
    venv.install(f"{wheel}[all]" if source == "wheel" else f"actserve[all] @ git+file://localhost{ROOT}")
    venv.check_demo()
