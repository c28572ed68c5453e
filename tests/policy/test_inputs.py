import numpy as np
import pytest

from actserve_policy import InvalidInput, spaces
from tests.bundles import network_bundle, random_observations, table_bundle

NESTED = spaces.Dict(
    {
        "stock": spaces.Box.of(0, 50, [2]),
        "day": spaces.Discrete(7, start=1),
        "pair": spaces.Tuple((spaces.MultiBinary((2,)), spaces.MultiDiscrete.of([3, 2], [-1, 0]))),
    }
)
GOOD = {"stock": [1, 2], "day": 3, "pair": ([0, 1], [-1, 1])}


def policy_for(*arguments, **described):
    return network_bundle(*arguments, **described).open("demo", 1)


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (None, "observation is missing"),
        ([0, 0, 0], r"observation has 3 values, but demo takes 4 \(Box, shape \[4\]\)"),
        ([[0, 0, 0, 0]], r"has shape \[1, 4\], but demo takes shape \[4\]"),
        ([0, float("nan"), 0, 0], r"observation\[1\] is nan"),
        ([0, 0, float("-inf"), 0], r"observation\[2\] is -inf"),
        ([0, 0, 0, 1e39], r"observation\[3\] is 1e\+39"),
        (["0", "0", "0", "0"], "numbers"),
        ([0, [0, 0], 0, 0], "rows of equal length"),
    ],
)
def test_a_bad_box_observation_is_named(observation, message):
    with pytest.raises(InvalidInput, match=message):
        policy_for().predict(observation)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e39, -1e39])
def test_one_bad_number_in_a_large_batch_is_found(value):
    rows = np.zeros((5000, 4))
    rows[4321, 2] = value
    with pytest.raises(InvalidInput, match=r"observations\[4321, 2\] is"):
        policy_for().predict_batch(rows)


def test_a_finite_observation_outside_the_bounds_is_answered():
    policy = policy_for(spaces.Box.of(-1, 1, [2]), hidden=(), weights=[[[0, 1], [0, 0]]])
    assert policy.predict([1.5, 0]).action == 1


def test_an_observation_that_overflows_the_network_is_refused():
    policy = policy_for(spaces.Box.of(-1, 1, [2]), hidden=(), weights=[[[10, 10], [0, 0]]])
    with pytest.raises(InvalidInput, match="not finite"):
        policy.predict([3e38, 0])


@pytest.mark.parametrize("state", [-3, 2, 0.5, 2**70, np.uint64(2**64 - 1), float("nan"), [0], "0"])
def test_a_state_outside_a_discrete_space_is_refused(state):
    policy = table_bundle(np.eye(4), spaces.Discrete(4, start=-2)).open("demo", 1)
    with pytest.raises(InvalidInput, match="observation"):
        policy.predict(state)
    with pytest.raises(InvalidInput, match="observations"):
        policy.predict_batch([state])


@pytest.mark.parametrize("state", [1, np.int8(1), np.uint64(1), np.array(1), 1.0, True])
def test_any_whole_number_is_a_state(state):
    policy = table_bundle(np.eye(4), spaces.Discrete(4, start=-2), spaces.Discrete(4, start=10)).open("demo", 1)
    assert policy.predict(state).action == 13


@pytest.mark.parametrize("pixel", [256, -1, 1.5])
def test_an_integer_box_never_wraps_or_rounds(pixel):
    with pytest.raises(InvalidInput, match="whole numbers from 0 to 255"):
        policy_for(spaces.Box.of(0, 255, [2], np.uint8)).predict([0, pixel])


def test_dict_entries_go_by_name():
    policy = policy_for(NESTED)
    forwards, backwards = (policy.predict(o, details=True) for o in (GOOD, dict(reversed(GOOD.items()))))
    assert forwards.details.probabilities.tolist() == backwards.details.probabilities.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"day": 0}, "observation.day is 0"),
        ({"pair": ([0, 1],)}, "observation.pair has 1 parts"),
        ({"pair": ([0, 2], [0, 0])}, r"observation.pair\[0\]\[1\] is 2"),
        ({"pair": ([0, 1], [2, 0])}, r"observation.pair\[1\]\[0\] is 2"),
    ],
)
def test_a_bad_part_is_named_by_its_path(change, message):
    with pytest.raises(InvalidInput, match=message):
        policy_for(NESTED).predict(GOOD | change)


def test_a_dict_may_have_more_entries_but_no_fewer():
    policy = policy_for(NESTED)
    assert policy.predict(GOOD | {"mission": "fetch the key"}).action == policy.predict(GOOD).action
    with pytest.raises(InvalidInput, match="takes a dict of stock, day, pair"):
        policy.predict({"stok" if name == "stock" else name: value for name, value in GOOD.items()})


def test_a_batch_needs_rows_and_as_many_in_each_part():
    batch = spaces.stack(NESTED, random_observations(NESTED, 3))
    with pytest.raises(InvalidInput, match="different lengths"):
        policy_for(NESTED).predict_batch(batch | {"day": batch["day"][:2]})
    with pytest.raises(InvalidInput, match="N of at least 1"):
        policy_for().predict_batch(np.zeros((0, 4)))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, "mask is missing, but demo was trained with masks"),
        ([0, 0, 0], "mask allows no action"),
        ([1, 1], r"mask has shape \[2\], but demo takes \[3\]"),
        ([0, 2, 0], r"mask\[1\] is 2"),
        ([1, float("nan"), 0], r"mask\[1\] is nan"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(InvalidInput, match=message):
        table_bundle([[3, 2, 1]], needs_mask=True).open("demo", 1).predict(0, mask)


def test_each_part_of_an_action_needs_something_allowed():
    policy = policy_for(action_space=spaces.MultiDiscrete.of([2, 3]))
    assert policy.predict(np.zeros(4), (np.array([0, 1]), np.array([0, 0, 1]))).action.tolist() == [1, 2]
    with pytest.raises(InvalidInput, match=r"masks\[1\] allows no action for part 1"):
        policy.predict_batch(np.zeros((2, 4)), [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])


def test_a_mask_inside_the_observation_is_used_and_is_no_part_of_a_table_state():
    space = spaces.Dict({"action_mask": spaces.MultiBinary((3,)), "cell": spaces.Discrete(2)})
    policy = table_bundle([[3, 2, 1], [1, 2, 3]], space, needs_mask=True).open("demo", 1)
    assert policy.predict({"cell": 0, "action_mask": [0, 1, 1]}).action == 1
    assert policy.predict({"cell": 1, "action_mask": [1, 0, 1]}).action == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"seed": -1}, "seed is -1"), ({"step": 2**64}, "step is"), ({"seed": 1.5}, "seed"), ({"epsilon": 1.5}, "0 to 1")],
)
def test_bad_sampling_options_are_named(options, message):
    with pytest.raises(InvalidInput, match=message):
        table_bundle([[1, 2]]).open("demo", 1).sample(0, **options)


def test_options_that_a_policy_cannot_honour_are_refused():
    with pytest.raises(InvalidInput, match="epsilon is for Q-value policies"):
        policy_for().sample(np.zeros(4), epsilon=0)
    with pytest.raises(InvalidInput, match="continuous"):
        policy_for(action_space=spaces.Box.of(-1, 1, [1]), output="action").predict(np.zeros(4), [1])
