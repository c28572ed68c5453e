"""Interrupted runs with each kind of layer, in format 2: their checkpoints and versions. The samples are never edited.

resumed.json holds what their own release reached when it resumed them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from actserve_policy import Store
from actserve_trainer import train
from tests.stored.network_tasks import RUNS

SAMPLES = Path(__file__).parent / "networks"


@pytest.fixture
def store(tmp_path):
    return Store(shutil.copytree(SAMPLES / "models", tmp_path / "models"))


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_resumes_to_the_policy_that_its_own_release_reached(store, name):
    algorithm, env, settings = RUNS[name]
    expected = json.loads((SAMPLES / "resumed.json").read_text())[name]
    result = train(algorithm, env, name=name, models=store.root, resume=True, **settings)
    assert (result.run_folder.name, result.steps) == ("stored", expected["steps"])
    assert result.history.training.returns == pytest.approx(expected["returns"], abs=1e-3)
    outputs = result.bundle.manifest.probes[0].outputs
    assert outputs.keys() == expected["outputs"].keys()
    for output, values in outputs.items():
        assert values == pytest.approx(expected["outputs"][output], rel=1e-4, abs=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_version_is_a_start_that_answers_as_it_does(store, name):
    """The run ends with the rollout that tells it the rewards' unit, so it makes no update."""
    algorithm, env, settings = RUNS[name]
    still = settings | {"steps": 1, "evaluations": 1}
    for start in 1, 2:  # a stored graph, and then the one that was just exported
        train(algorithm, env, models=store.root, start_from=f"{name}@{start}", **still)
    with store.load(name, 1).episode(seed=0) as first, store.load(name, 3).episode(seed=0) as last:
        for probe in store.manifest(name, 1).probes:
            expected = first.sample(probe.observation, details=True)
            found = last.sample(probe.observation, details=True)
            np.testing.assert_allclose(found.action, expected.action, atol=1e-5)
            assert found.log_prob == pytest.approx(expected.log_prob, abs=1e-5)
            if name != "dial":  # whose critic is not exported
                assert found.details.value == pytest.approx(expected.details.value, rel=1e-4, abs=1e-4)
