import gymnasium
import numpy as np
import pytest

from actserve_trainer.networks import export
from tests.commands import actserve_process
from tests.trainer.traffic.played import served, setup_for

POLE = gymnasium.make("CartPole-v1")


@pytest.fixture
def graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "actserve" / "graphs"


def probabilities(algorithm="ppo", **settings):
    policy = served(setup_for(algorithm, POLE, **settings))
    return policy.predict(np.float32([1, 2, 3, 4]), details=True).details.probabilities.tolist()


def test_another_seed_takes_the_same_graph_with_its_own_weights(graphs, monkeypatch):
    first = probabilities(hidden=(300, 300))
    monkeypatch.setattr(export, "trace", pytest.fail)
    assert probabilities(hidden=(300, 300)) == first
    assert probabilities(hidden=(300, 300), seed=1) != first
    (file,) = graphs.iterdir()
    assert file.stat().st_size < 300 * 300 / 10


def test_a_setting_that_is_a_constant_of_the_graph_gets_a_graph_of_its_own(graphs):
    for exploration in 1, 2:
        probabilities("bandit", exploration=exploration)
    assert len({file.read_bytes() for file in graphs.iterdir()}) == 2


def test_a_damaged_file_is_replaced_and_a_folder_that_cannot_be_made_is_done_without(graphs, monkeypatch):
    expected = probabilities()
    (file,) = graphs.iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:-9])
    assert probabilities() == expected
    assert file.read_bytes() == whole
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert probabilities() == expected


@pytest.mark.slow
def test_another_process_finds_the_graph(graphs, tmp_path):
    for seed in 0, 1:
        actserve_process("train", "ppo", "Pendulum-v1", "--steps", 100, "--frames", 2, "--seed", seed, cwd=tmp_path)
    assert len(list(graphs.iterdir())) == 1
