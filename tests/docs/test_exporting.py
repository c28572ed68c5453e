"""docs/exporting.md, on a policy that has hardly been trained."""

import re
import subprocess

import pytest

from actserve_policy import load
from actserve_trainer import train
from tests.commands import ROOT
from tests.docs.pages import blocks, follow
from tests.programs import program, require

PAGE = "docs/exporting.md"
OBSERVATIONS = [0.0, 0.0, 0.1, 0.5], [0.0, 0.2, 0.0, -0.5], [0.0, 0.0, -0.1, -0.8]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exporting")
    briefly = {"steps": 64, "eval_episodes": 1, "score_episodes": 1}
    train("ppo", "CartPole-v1", name="pole", models=folder / "models", memory="gru", **briefly)
    return folder


@pytest.fixture(scope="module")
def served(folder):
    """The actions, and then the last state's first value, which only a state that was carried gives."""
    policy = load(folder / "models" / "pole")
    state = b""
    actions = []
    for observation in OBSERVATIONS:
        decision = policy.predict(observation, state=state)
        state = decision.state
        actions.append(decision.action)
    return pytest.approx([*actions, policy.states.decode([state], single=True)[0][0, 0]], abs=1e-6)


def numbers(printed):
    return [float(line) for line in printed.splitlines() if re.fullmatch(r"[-\d.e]+", line)]


def test_in_python(folder, served):
    export, (_, code) = blocks(PAGE, "console|python")
    assert numbers(follow([export, ("python", f"{code}print(memory[0, 0])\n")], folder)) == served


@pytest.mark.slow
def test_in_javascript(folder, served):
    modules = ROOT / ".tools" / "onnxruntime-web" / "node_modules"
    require(modules.exists(), "onnxruntime-web (make test-slow)")
    (folder / "node_modules").symlink_to(modules)
    ((_, code),) = blocks(PAGE, "js")
    (folder / "pole.mjs").write_text(f"{code}console.log(memory.data[0]);\n")
    follow(blocks(PAGE, "console"), folder)
    done = subprocess.run([program("node"), "pole.mjs"], cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    assert numbers(done.stdout) == served
