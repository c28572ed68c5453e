"""PPO on episodes that are held in memory."""

import gymnasium
import numpy as np
import pytest
import torch

from actserve_policy.bundle.manifest import Curve
from actserve_policy.spaces import Discrete
from actserve_trainer.run.starting import Start
from actserve_trainer.sources.logged_steps import trajectory_of
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.policy_spec import PolicySpec
from tests.marks import slow
from tests.trainer.deep.tasks import Cue, Lock, Tank, Tolls
from tests.trainer.traffic.played import episodes_of, fit, followed, greedy_return, play, served, setup_for

SMALL = {"envs": 8, "rollout_steps": 16, "epochs": 4, "minibatches": 2, "hidden": (16,), "learning_rate": 0.01}


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (Tolls(), {}),
        slow(Lock(), {"memory": "lstm"}),
        (Tank(), {"initial_std": 2}),
        (gymnasium.make("CartPole-v1"), {"frames": 3}),
        (gymnasium.make("CartPole-v1"), {"memory": "gru", "frames": 3, "sequence_steps": 4}),
    ],
)
def test_the_agent_agrees_with_the_logged_probabilities_of_its_own_version(env, settings):
    """After an update, so that the normaliser and the weights have moved. Half of the tank's draws are clipped."""
    setup = setup_for("ppo", env, **SMALL, **settings)
    policy, _ = next(followed(setup, env, 128, lag=0))
    steps = play(policy, env, np.random.default_rng(1), 70)
    learner = setup.learner
    data = trajectory_of(steps, 16, learner.policy)
    batch, _ = learner.policy.prepare(data)
    whole = learner.policy.predict(batch)
    logged = data.log_probs.flatten()
    torch.testing.assert_close(whole.log_probs, logged, atol=1e-4, rtol=0)
    for indices in learner.algorithm.minibatches(data):
        part = learner.policy.predict(batch.sequences(indices, whole.memories))
        torch.testing.assert_close(part.log_probs, logged[indices.flatten()], atol=1e-4, rtol=0)


@pytest.mark.parametrize("memory", [None, "gru"])
def test_a_return_bootstraps_from_where_its_own_episode_was_cut_off(memory):
    settings = {"rollout_steps": 2, "discount": 0.5, "gae_lambda": 1, "normalize_rewards": False, "memory": memory}
    setup = LearnerSetup.new(PolicySpec("ppo", Discrete(3), Discrete(2)), settings, None)
    steps = episodes_of([[(0, 0, 0.5, 1)], [(1, 0, 0.5, 2), (0, 0, 0.5, 4)], [(1, 0, 0.5, 8), (1, 0, 0.5, 0)]], {1: 2})
    episode = served(setup).episode()
    _, second, last = (episode.predict(observation, details=True).details.value for observation in (1, 0, 2))
    policy = setup.learner.policy
    data = trajectory_of(steps, 2, policy)
    batch, final_inputs = policy.prepare(data)
    next_values = policy.next_values(data, final_inputs, policy.predict(batch))
    returns = setup.learner.algorithm.returns(data, next_values).view(2, 3).T.flatten()
    assert data.valid.T.flatten().tolist() == [True] * 5 + [False]
    # Columns of two steps: the second episode is split between two, and the first comes again to pad the last.
    assert returns[[0, 1, 2, 4, 5]].tolist() == pytest.approx([1, 2 + second / 2, 4 + last / 2, 0, 1], abs=1e-6)


def test_each_step_counts_by_the_probability_of_the_version_that_drew_it():
    """Action 1 always earns 1 more. But the version that preferred action 0 served on better days."""
    good_days = [[(0, 0, 0.8, 3)]] * 400 + [[(0, 1, 0.2, 4)]] * 100
    bad_days = [[(0, 0, 0.2, 0)]] * 100 + [[(0, 1, 0.8, 1)]] * 400
    setup = LearnerSetup.new(PolicySpec("ppo", Discrete(1), Discrete(2)), SMALL | {"envs": 64}, None)
    fit(setup.learner, episodes_of(good_days + bad_days))
    assert served(setup).predict(0, details=True).details.probabilities[1] > 0.7


def test_a_memory_is_learnt_though_its_versions_arrive_late():
    env = Cue()
    setup = setup_for("ppo", env, **SMALL, memory="gru", memory_size=16, sequence_steps=8)
    policy = next(policy for policy, steps in followed(setup, env, 512) if steps > 4000)
    assert greedy_return(policy, env) == 1


def test_going_on_keeps_the_values_in_rewards():
    env = Tank()
    rng = np.random.default_rng(0)
    first = setup_for("ppo", env, **SMALL)
    policy = next(policy for policy, steps in followed(first, env, 256) if steps > 1000)
    start = Start("tank", 1, first.bundle(10**9, Curve()))  # so many steps that its normaliser stays put
    second = setup_for("ppo", env, start, learning_rate=1e-9, critic_learning_rate=1e-9, envs=1)
    assert second.learner.learn(play(policy, env, rng, 128), 128, None)
    before, after = (p.predict([1020], details=True).details.value for p in (policy, served(second)))
    assert before < -10
    assert after == pytest.approx(before, rel=1e-3)


def test_initial_std_is_for_a_new_start_and_not_for_a_restart():
    first = setup_for("ppo", Tank(), **SMALL, initial_std=0.25)
    start = Start("tank", 1, first.bundle(100, Curve()))
    setups = [
        LearnerSetup.new(first.spec, {}, start),
        LearnerSetup.new(first.spec, {"initial_std": 2}, start),
        LearnerSetup.resumed(first.spec, {"initial_std": 2}, start, steps=100),
    ]
    stds = [setup.learner.policy.heads.gaussians[0].log_std.exp().item() for setup in setups]
    assert stds == pytest.approx([0.25, 2, 0.25])
