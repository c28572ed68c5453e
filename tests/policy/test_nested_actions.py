"""Dict and Tuple actions in a policy of this process."""

import math

import numpy as np
import pytest
from scipy import stats

from actserve_policy import InvalidInput, Store, noise
from actserve_policy.spaces import Box, Dict, Discrete, MultiBinary, Tuple, flatten
from tests.bundles import network_bundle

ARM = Dict(
    {
        "tool": Discrete(3, start=1),
        "reach": Box.of(0, 1, [1]),
        "hand": Tuple((Discrete(2), Box.of(-5, 5, [2], np.float64))),
    }
)
LOGITS = np.log([1, 2, 5, 3, 1])
MEAN = [2, -1, 1]
DEVIATION = [1, 2, 0.5]
DRAWS = 20_000


@pytest.fixture(scope="module")
def arm():
    """Its outputs for the observation [1] are the constants above."""
    weights = [[LOGITS], [MEAN], [np.log(DEVIATION)]]
    return network_bundle(Box.of(-1, 1, [1]), ARM, "logits+gaussian", hidden=(), weights=weights).open("arm", 1)


def test_the_greedy_action_is_what_an_environment_takes(arm):
    decision = arm.predict([1], details=True)
    np.testing.assert_equal(decision.action, {"tool": 3, "reach": [1], "hand": (0, [-1, 1])})
    assert [type(part) for part in flatten(ARM, decision.action)] == [int, np.ndarray, int, np.ndarray]
    assert decision.action["reach"].dtype == np.float32
    assert decision.details.probabilities == pytest.approx([1 / 8, 2 / 8, 5 / 8, 3 / 4, 1 / 4])


def test_the_leaves_are_drawn_independently_and_their_log_probabilities_add_up(arm):
    query = arm.inputs.batch([[1]] * DRAWS, [[1, 1, 0, 1, 1]] * DRAWS, False)
    drawn = arm.act(arm.inputs.draw(query, np.arange(DRAWS), None, None))
    unclipped = flatten(ARM, drawn.unclipped_actions)
    tool, reach, grip, turn = unclipped
    joint = 2 * (tool - 1) + grip
    chances = np.outer([1 / 3, 2 / 3], [3 / 4, 1 / 4]).ravel()
    assert stats.chisquare(np.bincount(joint), DRAWS * chances).pvalue > 0.001
    densities = stats.norm(MEAN, DEVIATION).logpdf(np.hstack([reach, turn])).sum(axis=1)
    assert drawn.log_probs == pytest.approx(np.log(chances[joint]) + densities, abs=1e-5)
    correlations = np.corrcoef(np.column_stack([tool, grip, reach, turn, np.abs(reach - 2)]).T)
    assert np.abs(correlations - np.eye(6)).max() < 0.03
    assert np.array_equal(drawn.actions["reach"], reach.clip(0, 1).astype(np.float32))
    assert arm.log_probs(query, unclipped, sampled=True) == pytest.approx(drawn.log_probs)


def test_the_leaves_take_the_draws_numbers_in_order(arm):
    u = noise.uniform(np.array([7], np.uint64), np.array([3], np.uint64), 8)[0]
    z = [math.sqrt(-2 * math.log(u[i])) * math.cos(2 * math.pi * u[i + 1]) for i in (1, 4, 6)]
    tool, reach, grip, turn = flatten(ARM, arm.sample([1], seed=7, step=3).unclipped_action)
    assert (tool, grip) == (1 + (u[0] > 1 / 8) + (u[0] > 3 / 8), u[3] > 3 / 4)
    assert [*reach, *turn] == pytest.approx(np.add(MEAN, np.multiply(DEVIATION, z)))


def test_deterministic_leaves_add_nothing_to_the_log_probability():
    weights = [[LOGITS], [MEAN]]
    policy = network_bundle(Box.of(-1, 1, [1]), ARM, "logits+action", hidden=(), weights=weights).open("arm", 1)
    decision = policy.sample([1], {"tool": [0, 0, 1]}, seed=0)
    assert math.exp(decision.log_prob) == pytest.approx([3 / 4, 1 / 4][decision.action["hand"][0]])
    assert decision.unclipped_action is None


@pytest.mark.parametrize(
    "mask",
    [
        [1, 1, 0, 0, 1],
        {"hand": ([0, 1], None), "tool": np.array([1, 1, 0], np.int8), "reach": None},
        {"tool": [True, True, False], "hand": [[0, 1], None]},
        {"tool": [1, 1, 0], "hand": [0, 1]},
        ([1, 1, 0], [0, 1]),
    ],
)
def test_a_mask_is_flat_or_has_the_structure_of_the_action(arm, mask):
    action = arm.predict([1], mask).action
    assert (action["tool"], action["hand"][0]) == (2, 1)


def test_a_part_without_a_mask_allows_everything(arm):
    actions = arm.predict_batch([[1], [1]], {"hand": ([[0, 1], [1, 1]], None)}).actions
    assert (actions["tool"].tolist(), actions["hand"][0].tolist()) == ([3, 3], [1, 0])


def test_a_tuple_of_rows_is_not_taken_for_parts_where_it_is_square(arm):
    with pytest.raises(InvalidInput, match=r"a part of masks has shape \[5\], but \[5, its choices\] is needed"):
        arm.predict_batch([[1]] * 5, tuple(np.ones((5, 5))))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 1], r"mask has shape \[3\], but arm takes \[5\]"),
        ([1, 1, 1, 0, 0], r"mask allows no action for action.hand\[0\]"),
        ({"tools": [1, 1, 1]}, "mask has the entry 'tools', but the action's entries are tool, reach, hand"),
        ({"tool": [1, 1], "hand": [1, 1, 1]}, "mask.tool has 2 values, but that part of the action takes 3"),
        ({"reach": [1]}, r"mask.reach has 1 values, but that part of the action takes 0 \(Box"),
        ({"tool": "abc"}, "mask.tool is 'abc'"),
    ],
)
def test_a_bad_mask_is_named(arm, mask, message):
    with pytest.raises(InvalidInput, match=message):
        arm.predict([1], mask)


def test_masks_inside_the_observation_go_by_name():
    actions = Dict({"b": Discrete(2), "x": Box.of(0, 1, [1]), "a": Discrete(2)})
    seen = Dict({"action_mask": Dict({"a": MultiBinary((2,)), "b": MultiBinary((2,))})})
    policy = network_bundle(seen, actions, "logits+gaussian", needs_mask=True).open("demo", 1)
    for a, b in (0, 1), (1, 0):
        action = policy.predict({"action_mask": {"a": np.eye(2)[a], "b": np.eye(2)[b]}}).action
        assert (action["a"], action["b"]) == (a, b)


@pytest.mark.parametrize("output", ["logits", "gaussian", "q_values"])
def test_a_mixed_action_needs_outputs_of_both_kinds(output):
    with pytest.raises(ValueError, match=f"an output of {output} does not fit"):
        network_bundle(action_space=ARM, output=output)


def test_versions_share_the_order_of_the_entries_since_masks_follow_it(tmp_path):
    store = Store(tmp_path)
    entries = {"a": Discrete(2), "b": Discrete(3)}
    store.publish("p", network_bundle(action_space=Dict(entries)))
    with pytest.raises(InvalidInput, match=r"action space \(Dict of a .*this policy has \(Dict of b"):
        store.publish("p", network_bundle(action_space=Dict(dict(reversed(entries.items())))))
