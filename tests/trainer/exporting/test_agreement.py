"""For every kind of policy, on 1,000 observations, the file's actions are those of a real server."""

import contextlib
import functools
import json
import subprocess
import tomllib

import numpy as np
import onnx
import pytest

from actserve_client import Client
from actserve_policy import Store
from actserve_policy.description import OUTPUT_NAMES
from actserve_trainer.exporting import export_policy
from actserve_trainer.importing import import_policy
from tests.commands import ROOT
from tests.programs import program, require
from tests.servers import Server
from tests.trainer.exporting import play
from tests.trainer.exporting.episodes import OBSERVATIONS, Episodes, assert_same
from tests.trainer.exporting.policies import KINDS, publish

TOOLS = ROOT / ".tools"
every_kind = pytest.mark.parametrize("kind", KINDS)


class Case:
    """One policy, its file, and the server's actions."""

    def __init__(self, kind, folder, served):
        self.kind = kind
        self.models = folder / "models"
        self.file = folder / f"{kind}.onnx"
        self.exported = export_policy(f"{kind}@1", self.file, models=self.models)
        self.stored = Store(self.models).load(kind, 1)
        self.episodes = Episodes(self.stored.info)
        self.served = [list(self.episodes.served(served, way)) for way in self.episodes.ways()]
        self.plan = folder / f"{kind}.json"
        self.episodes.write_plan(self.plan, self.file, self.exported)


@contextlib.contextmanager
def cases_in(folder):
    """A function from a policy's name to its case."""
    with Server(folder / "models") as server, Client(server.address, timeout=60) as client:
        yield functools.cache(lambda kind: Case(kind, folder, client.policy(f"{kind}@1")))


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for kind in KINDS:
        publish(kind, folder / "models")
    with cases_in(folder) as case:
        yield case


@pytest.fixture(scope="module")
def torch_cases(tmp_path_factory):
    from tests.trainer.exporting.torch_policies import publish_all

    folder = tmp_path_factory.mktemp("exported")
    kinds = publish_all(folder / "models")
    with cases_in(folder) as case:
        return [case(kind) for kind in kinds]


def check_file(case):
    onnx.checker.check_model(case.file, full_check=True)
    play.play(case.plan)
    assert_same(case.episodes.played(case.plan), case.served)


def check_imported_again(case, models):
    import_policy(case.file, name=case.kind, models=models)
    again = Store(models).load(case.kind)
    assert_same([list(case.episodes.served(again, way)) for way in case.episodes.ways()], case.served)
    lost = {"example", "env", "score"}
    assert again.info.model_dump(exclude=lost) == case.stored.info.model_dump(exclude=lost)
    assert type(again.model) is type(case.stored.model)


def test_the_kinds_have_every_meaning_that_an_output_can_have(case):
    assert {case(kind).stored.info.output for kind in KINDS} == set(OUTPUT_NAMES)


@every_kind
def test_the_file_gives_the_servers_actions(kind, case):
    check_file(case(kind))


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
    check_imported_again(case(kind), tmp_path)


@pytest.mark.slow
def test_so_it_is_with_the_graphs_of_torch(torch_cases, tmp_path):
    for case in torch_cases:
        print(case.kind)
        check_file(case)
        check_imported_again(case, tmp_path)


def check_runtime(command, cases, tmp_path):
    """What the command printed."""
    for case in cases:
        case.plan.with_name(f"{case.plan.name}.out").unlink(missing_ok=True)
    done = subprocess.run([*command, *(case.plan for case in cases)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not done.stderr
    for case in cases:
        print(case.kind)
        assert_same(case.episodes.played(case.plan), case.served)

    plan = json.loads(next(case.plan for case in cases if case.kind == "table-with-masks").read_text())
    plan["runs"][0][0] |= play.encoded({"observation": np.full(OBSERVATIONS, -1)})
    (tmp_path / "wrong").write_text(json.dumps(plan))
    refused = subprocess.run([*command, tmp_path / "wrong"], capture_output=True, text=True)
    assert refused.returncode == 1
    assert "observation is outside its space" in refused.stderr
    return done.stdout


@pytest.mark.slow
def test_so_it_is_with_the_oldest_onnxruntime_that_is_allowed(case, torch_cases, tmp_path):
    python = TOOLS / "oldest-onnxruntime" / "bin" / "python"
    require(python.exists(), "the oldest onnxruntime (make test-slow)")
    version = check_runtime([python, play.__file__], [*map(case, KINDS), *torch_cases], tmp_path)
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert f"onnxruntime>={version.strip().removesuffix('.0')}" in extras["server"]


@pytest.mark.slow
def test_so_it_is_with_onnxruntime_web(case, torch_cases, tmp_path):
    require((TOOLS / "onnxruntime-web" / "node_modules").exists(), "onnxruntime-web (make test-slow)")
    command = [program("node"), ROOT / "tests/trainer/exporting/play.mjs", TOOLS / "onnxruntime-web"]
    check_runtime(command, [*map(case, KINDS), *torch_cases], tmp_path)
