import math

import numpy as np
import pytest
from scipy import stats

from actserve_policy import noise, spaces
from tests.bundles import network_bundle, table_bundle

ONE_FLOAT = spaces.Box.of(-1, 1, [1])
DRAWS = 20_000


def constant(action_space, output, *rows):
    """A network whose outputs, for the observation [1], are these rows."""
    return network_bundle(ONE_FLOAT, action_space, output, hidden=(), weights=[[row] for row in rows]).open("demo", 1)


def draws(policy, observation, masks=None):
    return policy.sample_batch([observation] * DRAWS, masks and [masks] * DRAWS, seeds=np.arange(DRAWS))


def test_noise_is_the_documented_function():
    def h(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert h(0) == 0xE220A8397B1DCDAF  # splitmix64's first output from the state 0
    for seed, step in [(0, 0), (7, 3), (2**64 - 1, 2**64 - 1)]:
        expected = [((h(h(h(seed) + step) + i) >> 12) + 0.5) / 2**52 for i in range(3)]
        for rows in (1, 2):
            seeds = np.full(rows, seed, np.uint64)
            steps = np.full(rows, step, np.uint64)
            assert noise.uniform(seeds, steps, 3).tolist() == [expected] * rows


def test_ties_go_to_the_lowest_allowed_action():
    policy = table_bundle([[1, 5, 5, 5]]).open("demo", 1)
    assert policy.predict(0).action == 1
    assert policy.predict(0, [1, 0, 1, 1]).action == 2
    assert policy.predict_batch([0, 0], [[1, 0, 0, 1], [1, 0, 0, 0]]).actions.tolist() == [3, 0]


def test_epsilon_greedy_shares_epsilon_among_the_allowed_actions():
    policy = table_bundle([[9, 1, 2, 0]], epsilon=0.3).open("demo", 1)
    details = policy.predict(0, [0, 1, 1, 1], details=True).details
    assert details.probabilities == pytest.approx([0, 0.1, 0.8, 0.1])
    assert (details.q_values.tolist(), details.value) == ([9, 1, 2, 0], 2)
    drawn = draws(policy, 0, [0, 1, 1, 1])
    counts = np.bincount(drawn.actions)
    assert counts[0] == 0
    assert stats.chisquare(counts[1:], DRAWS * np.array([0.1, 0.8, 0.1])).pvalue > 0.001
    assert np.exp(drawn.log_probs) == pytest.approx(details.probabilities[drawn.actions])


def test_epsilon_zero_is_greedy_and_not_the_default():
    policy = table_bundle([[0, 1]], epsilon=1).open("demo", 1)
    assert {(d.action, d.log_prob) for d in (policy.sample(0, seed=s, epsilon=0) for s in range(30))} == {(1, 0)}


def test_the_parts_of_a_multi_discrete_action_are_drawn_independently():
    policy = constant(spaces.MultiDiscrete.of([2, 2], [5, -1]), "logits", np.log([1, 3, 1, 4]))
    assert policy.predict([1]).action.tolist() == [6, 0]
    drawn = draws(policy, [1])
    joint = (drawn.actions - [5, -1]) @ [2, 1]
    expected = np.outer([0.25, 0.75], [0.2, 0.8]).ravel()
    assert stats.chisquare(np.bincount(joint), DRAWS * expected).pvalue > 0.001
    assert np.exp(drawn.log_probs) == pytest.approx(expected[joint])


def test_a_masked_action_is_never_drawn_however_likely():
    drawn = draws(constant(spaces.Discrete(3), "logits", [1e4, 0, -1e4]), [1], [0, 0, 1])
    assert (set(drawn.actions), set(drawn.log_probs)) == ({2}, {0})


def test_a_clipped_gaussian_reports_the_density_of_the_unclipped_draw():
    policy = constant(spaces.Box.of([0, -1], [1, 5], [2]), "gaussian", [2, 0], [0, math.log(2)])
    assert policy.predict([1]).action.tolist() == [1, 0]
    drawn = draws(policy, [1])
    assert np.array_equal(drawn.actions, np.clip(drawn.unclipped_actions, [0, -1], [1, 5]).astype(np.float32))
    assert drawn.log_probs == pytest.approx(stats.norm([2, 0], [1, 2]).logpdf(drawn.unclipped_actions).sum(axis=1))
    assert stats.kstest(drawn.unclipped_actions[:, 1], stats.norm(0, 2).cdf).pvalue > 0.001
    assert abs(np.corrcoef(drawn.unclipped_actions.T)[0, 1]) < 0.03


def test_a_squashed_gaussian_includes_the_jacobian():
    policy = constant(spaces.Box.of(2, 8, [1], np.float64), "squashed_gaussian", [0.5], [-1])
    assert policy.predict([1]).action == pytest.approx([5 + 3 * math.tanh(0.5)])
    drawn = draws(policy, [1])
    squashed = (drawn.actions[:, 0] - 5) / 3
    density = stats.norm(0.5, math.exp(-1)).pdf(np.arctanh(squashed)) / (3 * (1 - squashed**2))
    assert np.exp(drawn.log_probs) == pytest.approx(density)


def test_a_deterministic_policy_has_no_log_probability():
    decision = constant(spaces.Box.of(-1, 1, [1]), "action", [0.25]).sample([1], seed=0)
    assert (decision.action.tolist(), decision.log_prob) == ([0.25], None)


@pytest.mark.parametrize(
    ("action_space", "output"), [(spaces.Discrete(5), "logits"), (spaces.Box.of(-2, 2, [3]), "gaussian")]
)
def test_a_draw_is_the_same_alone_in_a_batch_and_in_an_episode(action_space, output):
    policy = network_bundle(action_space=action_space, output=output).open("demo", 1)
    observations = np.random.default_rng(0).normal(size=(50, 4))
    batch = policy.sample_batch(observations, seeds=[0] * 50, steps=range(50))
    with policy.episode(seed=0) as episode:
        for step, observation in enumerate(observations):
            for decision in (policy.sample(observation, seed=0, step=step), episode.sample(observation)):
                assert np.array_equal(decision.action, batch.actions[step])
                assert decision.log_prob == batch.log_probs[step]


def test_unseeded_draws_are_independent():
    policy = table_bundle([[0] * 10], epsilon=1).open("demo", 1)
    assert len({policy.sample(0).action for _ in range(100)}) > 5
    assert len(set(policy.sample_batch([0] * 100).actions)) > 5


def given(policy, actions, masks=None, sampled=True, epsilon=None):
    """The probabilities of these actions, for the policy's example observation."""
    query = policy.inputs.batch([policy.info.example.observation] * len(actions), masks, False)
    query.epsilon = epsilon
    return np.exp(policy.log_probs(query, [np.array(actions)], sampled=sampled))


def test_the_probability_of_a_given_action_follows_mask_and_epsilon():
    policy = table_bundle([[9, 1, 2, 0]], action_space=spaces.Discrete(4, start=1), epsilon=0.3).open("demo", 1)
    actions = [0, 1, 2, 3, 4, 5]
    masks = [[0, 1, 1, 1]] * 6
    assert given(policy, actions, masks) == pytest.approx([0, 0, 0.1, 0.8, 0.1, 0])
    assert given(policy, actions, masks, epsilon=0.6) == pytest.approx([0, 0, 0.2, 0.6, 0.2, 0])
    assert given(policy, actions, masks, sampled=False).tolist() == [0, 0, 0, 1, 0, 0]


@pytest.mark.parametrize(("output", "sampled"), [("action", True), ("gaussian", False)])
def test_a_policy_that_draws_nothing_is_sure_of_its_continuous_action(output, sampled):
    policy = network_bundle(action_space=spaces.Box.of(-9, 9, [2]), output=output).open("demo", 1)
    own = policy.predict(policy.info.example.observation).action
    assert given(policy, [own, own + np.array([0, 0.01])], sampled=sampled).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("action_space", "output"),
    [
        (spaces.MultiDiscrete.of([[2, 3]], [[5, -1]]), "logits"),
        (spaces.Box.of(-1, 1, [2, 2]), "gaussian"),
        (spaces.Box.of(2, 8, [2], np.float64), "squashed_gaussian"),
    ],
)
def test_a_given_action_has_the_log_probability_of_its_draw(action_space, output):
    policy = network_bundle(action_space=action_space, output=output).open("demo", 1)
    observations = np.random.default_rng(0).normal(size=(50, 4)) / 2
    drawn = policy.sample_batch(observations, seeds=range(50))
    actions = drawn.actions if drawn.unclipped_actions is None else drawn.unclipped_actions
    query = policy.inputs.batch(observations, None, False)
    assert policy.log_probs(query, [actions], sampled=True) == pytest.approx(drawn.log_probs)
