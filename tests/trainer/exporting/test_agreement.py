"""For every kind of policy, on 1,000 observations, the file's actions are those of a real server."""

import functools
import subprocess
import tomllib

import onnx
import pytest

from actserve_client import Client
from actserve_policy import Store
from actserve_trainer.exporting import export_policy
from actserve_trainer.importing import import_policy
from tests.commands import ROOT
from tests.programs import program, require
from tests.servers import Server
from tests.trainer.exporting import play
from tests.trainer.exporting.episodes import Episodes, assert_same
from tests.trainer.exporting.policies import KINDS, SLOW_KINDS, publish

TOOLS = ROOT / ".tools"
every_kind = pytest.mark.parametrize("kind", [*KINDS, *(pytest.param(k, marks=pytest.mark.slow) for k in SLOW_KINDS)])


class Case:
    """One policy, its file, and the server's actions."""

    def __init__(self, kind, folder, served):
        self.kind = kind
        self.models = folder / "models"
        self.file = folder / f"{kind}.onnx"
        self.exported = export_policy(f"{kind}@1", self.file, models=self.models)
        self.episodes = Episodes(served.info)
        self.served = [list(self.episodes.served(served, way)) for way in self.episodes.ways()]
        self.plan = folder / f"{kind}.json"
        self.episodes.write_plan(self.plan, self.file, self.exported)


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    slow = any(item.get_closest_marker("slow") for item in request.session.items if item.module is request.module)
    for kind in KINDS + SLOW_KINDS * slow:
        publish(kind, folder / "models")
    with Server(folder / "models") as server, Client(server.address, timeout=60) as client:
        yield functools.cache(lambda kind: Case(kind, folder, client.policy(f"{kind}@1")))


@every_kind
def test_the_file_gives_the_servers_actions(kind, case):
    case = case(kind)
    onnx.checker.check_model(case.file, full_check=True)
    play.play(case.plan)
    assert_same(case.episodes.played(case.plan), case.served)


@every_kind
def test_a_minimal_file_gives_the_greedy_ones(kind, case, tmp_path):
    case = case(kind)
    exported = export_policy(f"{kind}@1", tmp_path / "minimal.onnx", models=case.models, minimal=True)
    assert all(port.type.HasField("tensor_type") for port in onnx.load(tmp_path / "minimal.onnx").graph.input)
    case.episodes.write_plan(tmp_path / "plan", tmp_path / "minimal.onnx", exported, minimal=True)
    play.play(tmp_path / "plan")
    assert_same(case.episodes.played(tmp_path / "plan"), case.served[:1])


@every_kind
def test_the_file_imports_again_with_no_options(kind, case, tmp_path):
    case = case(kind)
    import_policy(case.file, name="again", models=tmp_path)
    again = Store(tmp_path).load("again")
    assert_same([list(case.episodes.served(again, way)) for way in case.episodes.ways()], case.served)
    lost = {"name", "version", "example", "env", "score"}
    assert again.info.model_dump(exclude=lost) == case.episodes.info.model_dump(exclude=lost)
    assert type(again.model) is type(Store(case.models).load(kind, 1).model)


def check_all(case, command):
    """What the command printed."""
    cases = [case(kind) for kind in KINDS + SLOW_KINDS]
    for each in cases:
        each.plan.with_name(f"{each.plan.name}.out").unlink(missing_ok=True)
    done = subprocess.run([*command, *(each.plan for each in cases)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    for each in cases:
        print(each.kind)
        assert_same(each.episodes.played(each.plan), each.served)
    return done.stdout


@pytest.mark.slow
def test_so_it_does_with_the_oldest_onnxruntime_that_is_allowed(case):
    python = TOOLS / "oldest-onnxruntime" / "bin" / "python"
    require(python.exists(), "the oldest onnxruntime (make test-slow)")
    version = check_all(case, [python, play.__file__]).strip().removesuffix(".0")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"onnxruntime>={version}" in extras["server"]


@pytest.mark.slow
def test_so_it_does_with_onnxruntime_web(case):
    require((TOOLS / "onnxruntime-web" / "node_modules").exists(), "onnxruntime-web (make test-slow)")
    check_all(case, [program("node"), ROOT / "tests/trainer/exporting/play.mjs", TOOLS / "onnxruntime-web"])
