"""Episodes that are played side by side each keep their own state."""

import gymnasium
import numpy as np
import pytest

from actserve_evaluation import gate
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.episodes import Player
from actserve_evaluation.scoring import evaluate
from actserve_policy import Store, spaces
from actserve_trainer.envs.seeds import scoring_seeds
from actserve_trainer.run.scoring import score_and_sample, without_rounding_noise
from tests.bundles import random_observations
from tests.recurrent import Recurrent, balancer

ENV = EnvMaker("CartPole-v1")


def played_alone(policy, seed, sample=False):
    env = gymnasium.make("CartPole-v1")
    episode = policy.episode(seed)
    total = 0
    ended = False
    observation, _ = env.reset(seed=seed)
    while not ended:
        decision = episode.sample(observation) if sample else episode.predict(observation)
        observation, reward, terminated, truncated, _ = env.step(decision.action)
        total = total + reward
        ended = terminated or truncated
    return total


@pytest.mark.parametrize("sample", [False, True])
def test_an_evaluation_gives_the_returns_of_episodes_played_alone(sample):
    policy = balancer().bundle().open("pole", 1)
    alone = [played_alone(policy, seed, sample) for seed in range(20)]
    assert len(set(alone)) > 10
    assert evaluate(policy, ENV, range(20), sample=sample, concurrency=4).returns.tolist() == alone


def test_a_model_is_scored_and_probed_before_it_is_a_bundle():
    model = balancer()
    policy = model.bundle().open("pole", 1)
    with Player(evaluate(policy, ENV, range(1)).checked, width=3) as player:
        score, probes = score_and_sample(player, model.description, model, 10)
    assert score.mean_return == np.mean([played_alone(policy, seed) for seed in scoring_seeds(10)])
    assert model.bundle(probes=probes).open("pole", 1).info.example.observation == probes[0].observation


def test_probes_of_rounding_noise_still_lend_their_observations():
    wide = spaces.Box.of(-1e6, 1e6, [1])
    model = Recurrent(action_space=wide, output="gaussian")
    probes = without_rounding_noise(model.bundle().manifest.probes, wide)
    assert sorted(bool(probe.outputs) for probe in probes) == [False, False, False, True]
    (observation,) = random_observations(model.description.observation_space, 1)
    action = model.bundle(probes=probes).open("wide", 1).predict(observation, state=b"").action
    assert action == pytest.approx(model.play([observation])["mean"][0], abs=1e-5)


def test_the_gate_plays_versions_with_memory(tmp_path):
    store = Store(tmp_path)
    for sign in -1, 1:
        store.publish("pole", balancer(sign).bundle())
    assert gate.promote(store, "pole", 2).comparison.verdict == "better"
