"""actserve as it is installed outside the checkout."""

import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement

from tests.commands import ROOT, environment
from tests.programs import require

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = "server", "client", "trainer", "ray", "sb3"
COMMANDS = """
train --help
check CartPole-v1
train ppo CartPole-v1 --name short --steps 5000 --memory gru
train sarsa CliffWalking-v1 --seed 1
compare cliffwalking-sarsa@2 cliffwalking-sarsa@1 --json
canary cliffwalking-sarsa@2 --percent 10
promote cliffwalking-sarsa@2 --force
rollback cliffwalking-sarsa@2
import models/cartpole-a2c/1/policy.onnx --name pole --env CartPole-v1 --output logits
eval --models models --trained a2c CartPole-v1 --csv
sweep sweep.toml
copy models copy
prune cliffwalking-sarsa --keep 1
list
show pole
"""
SWEEP = """
algorithm = "sarsa"
env = "FrozenLake-v1"
seeds = 1
search = { discount = [0.9, 0.99] }
"""
IMPORTS = """
import stable_baselines3, torch
from actserve_trainer.importing import import_policy
import actserve_trainer.sweeps.cluster

import_policy(stable_baselines3.PPO("MlpPolicy", "CartPole-v1"), name="sb3", env="CartPole-v1")
import_policy(torch.nn.Linear(4, 2), name="module", env="CartPole-v1", output="logits")
"""
TRAFFIC = """
import subprocess, sys
from actserve_cli.main import main
from actserve_client import Client

serve = [sys.executable, "-m", "actserve_cli", "serve", "--address=127.0.0.1:0", "--decisions=log"]
assert main(["canary", "cliffwalking-sarsa@2", "--percent=50"]) == 0
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
    try:
        with Client(server.stdout.readline().split()[-1]) as client:
            for _ in range(500):
                with client.policy("cliffwalking-sarsa").episode() as episode:
                    episode.reward(episode.sample(36).action, terminated=True)
    finally:
        server.terminate()
assert main(["decisions", "cliffwalking-sarsa", "--decisions=log", "--replay=2"]) == 0
assert main(["compare", "cliffwalking-sarsa@2", "cliffwalking-sarsa@1", "--decisions=log"]) in (0, 3)
"""


class Venv:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", "--without-pip", folder / "venv"], check=True)

    def install(self, *arguments, pinned=True):
        pip = [sys.executable, "-m", "pip", "--python", self.folder / "venv" / "bin" / "python"]
        constraints = ["--constraint", ROOT / "constraints.txt"] if pinned else []
        subprocess.run([*pip, "install", "--quiet", "--no-cache-dir", *constraints, *arguments], check=True)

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

    def check_other_commands(self):
        """After the demo, what it leaves out. These use more of each library."""
        (self.folder / "sweep.toml").write_text(SWEEP)
        for command in COMMANDS.strip().splitlines():
            done = self.run("actserve", *shlex.split(command))
            assert (done.returncode, "Traceback" in done.stderr) == (0, False), command + done.stdout + done.stderr
        for script in (IMPORTS, TRAFFIC):
            done = self.run("python", "-c", script)
            assert done.returncode == 0, done.stderr


@pytest.fixture
def large_folder(tmp_path):
    """pytest keeps its folders, but an install can take several GB."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_every_package(wheel):
    """Hatchling skips a missing folder silently."""
    listed = PROJECT["tool"]["importlinter"]["root_packages"]
    packages = [next(ROOT.glob(f"*/{name}/__init__.py")).parent for name in listed]
    paths = (path.relative_to(package.parent) for package in packages for path in package.rglob("*.*"))
    files = {path.as_posix() for path in paths if "__pycache__" not in path.parts}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name} == files


def test_the_demo_runs_from_the_wheel(wheel, tmp_path):
    venv = Venv(tmp_path)
    venv.install("--no-deps", wheel)
    # The libraries are borrowed. That leaves out the editable install, as a borrowed folder's .pth files are not read.
    (next(tmp_path.glob("venv/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    assert venv.run("python", "-c", "import actserve_cli as c; print(c.__file__)").stdout.startswith(str(tmp_path))
    venv.check_demo()


@pytest.mark.slow
def test_the_base_install_from_git_is_light_and_names_what_a_command_lacks(tmp_path):
    venv = Venv(tmp_path)
    venv.install(f"git+{ROOT.as_uri()}")
    assert venv.run("python", "-c", "from actserve_client import AsyncClient, Client").returncode == 0
    assert venv.run("python", "-c", "import gymnasium").returncode == 1
    extras = {
        "demo": "all",
        "train sarsa Taxi-v4": "trainer",
        "sweep x": "trainer",
        "export x --out x.onnx": "trainer",
        "serve": "server",
        "eval": "client",
    }
    for command, extra in extras.items():
        done = venv.run("actserve", *command.split())
        assert (done.returncode, done.stderr.split()[-3:]) == (1, ["pip", "install", f'".[{extra}]"'])


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_after_a_whole_install(wheel, large_folder, source):
    venv = Venv(large_folder)
    venv.install(f"{wheel}[all]" if source == "wheel" else f"actserve[all] @ git+file://localhost{ROOT}")
    venv.check_demo()


def lowest_versions():
    """Each requirement that users can get, pinned to its lower bound, which it must have."""
    project = PROJECT["project"]
    texts = project["dependencies"] + [text for extra in EXTRAS for text in project["optional-dependencies"][extra]]
    for requirement in map(Requirement, texts):
        if requirement.name != "actserve":
            (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
            yield f"{requirement.name}=={lowest}"


@pytest.mark.slow
def test_the_lowest_versions_that_are_declared_work(wheel, large_folder):
    venv = Venv(large_folder)
    venv.install(f"{wheel}[{','.join(EXTRAS)}]", *lowest_versions(), pinned=False)
    venv.check_demo()
    venv.check_other_commands()


@pytest.mark.slow
def test_the_newest_versions_work_on_python_3_13(wheel, large_folder):
    python = ROOT / ".tools" / "python3.13" / "bin" / "python"
    require(python.exists(), "Python 3.13")
    venv = Venv(large_folder, python)
    venv.install(f"{wheel}[{','.join(EXTRAS)}]", pinned=False)
    venv.check_demo()
    venv.check_other_commands()
