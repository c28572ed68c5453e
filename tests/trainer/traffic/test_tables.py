"""Q-tables on episodes that are held in memory."""

import gymnasium
import numpy as np
import pytest

from actserve_policy.spaces import Box, Discrete
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.policy_spec import PolicySpec
from tests.trainer.traffic.played import cliff, episodes_of, fit, followed, greedy_return, served, setup_for


def fitted(algorithm, steps, **settings):
    learner = LearnerSetup.new(
        PolicySpec(algorithm, Discrete(3), Discrete(2)), {"discount": 0.5} | settings, None
    ).learner
    fit(learner, steps)
    return learner.parameters()["q"]


def fork(chance_of_best, count):
    """From state 0 to state 1, where action 1 earns 10 and action 0 nothing. The policy takes action 1 so often."""
    best = round(count * chance_of_best)
    ways = [(1, chance_of_best, 10)] * best + [(0, 1 - chance_of_best, 0)] * (count - best)
    return [[(0, 0, 0.5, 0), (1, *way)] for way in ways]


@pytest.mark.parametrize(("algorithm", "value"), [("sarsa", 4.5), ("expected-sarsa", 4.5), ("q-learning", 5)])
def test_values_are_those_of_the_policy_that_will_be_served_whoever_played(algorithm, value):
    """With an epsilon of 0.2 it takes action 1 nine times in ten. Taken at face value, the log would give 1.5."""
    q = fitted(algorithm, episodes_of(fork(0.1, 100) + fork(0.5, 100)), sample_epsilon=0.2, final_learning_rate=1e-4)
    assert q[1] == pytest.approx([0, 10])
    assert q[0, 0] == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize(("last", "value"), [(None, 1), (1, 1 + 0.5 * 10), (2, 1 + 0.5 * 2)])
def test_a_time_limit_bootstraps_and_termination_does_not(last, value):
    steps = episodes_of([[(0, 0, 0.5, 1)], [(1, 0, 0.5, 10)], [(2, 0, 0.5, 2)]], cut_at={0: last} if last else {})
    assert fitted("sarsa", steps)[0, 0] == pytest.approx(value)


def test_a_last_observation_outside_the_table_counts_as_the_nearest_inside():
    steps = episodes_of([[([0], 0, 0.5, 1)], [([2], 0, 0.5, 10)]], cut_at={0: [7]})
    setup = LearnerSetup.new(PolicySpec("sarsa", Box.of(0, 2, [1], int), Discrete(1)), {"discount": 0.5}, None)
    fit(setup.learner, steps)
    assert served(setup).predict([0], details=True).details.value == pytest.approx(6)


def test_a_forbidden_action_lends_no_value():
    steps = episodes_of([*fork(0.5, 10), [(2, 0, 0.5, 0), (1, 0, 1, 0)]], masks={21: [True, False]})
    q = fitted("q-learning", steps)
    assert (q[0, 0], q[2, 0]) == pytest.approx((5, 0))


def test_a_fixed_log_never_makes_an_action_the_best_that_it_has_hardly_tried():
    """Left at 0, the untried action would beat every tried one."""
    q = fitted("q-learning", episodes_of([[(0, 1, 0.9, -1), (1, 1, 0.9, -4)]] * 20 + [[(1, 0, 0.1, 50)]]))
    assert q.argmax(axis=1)[:2].tolist() == [1, 1]
    assert q[0, 1] == pytest.approx(-1 - 0.5 * 4)


def test_sarsa_walks_round_the_cliff_though_its_versions_arrive_late():
    env = cliff()
    policy = next(policy for policy, steps in followed(setup_for("sarsa", env), env, 2000) if steps > 14_000)
    assert greedy_return(policy, env, 1) >= -17


def test_it_explores_until_the_first_reward_and_breaks_ties_at_random():
    setup = setup_for("q-learning", gymnasium.make("FrozenLake-v1"))
    setup.learner.learn(episodes_of([[(state, 0, 0.25, 0)] for state in range(16)]), 50_000, None)
    policy = served(setup)
    assert policy.info.epsilon == 1
    assert set(policy.predict_batch(np.arange(16)).actions.tolist()) == {0, 1, 2, 3}
    setup.learner.learn(episodes_of([[(14, 2, 0.25, 1)]]), 52_000, None)
    assert served(setup).info.epsilon == pytest.approx(0.05 + 0.95 / np.e)


def test_only_the_newest_steps_are_remembered():
    learner = LearnerSetup.new(PolicySpec("q-learning", Discrete(3), Discrete(2)), {}, None).learner
    learner.steps_remembered = 10
    for reward in (5, 7):
        learner.learn(episodes_of([[(0, 0, 0.5, reward)]] * 10), 0, None)
    assert learner.parameters()["q"][0, 0] == pytest.approx(7)
