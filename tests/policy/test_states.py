"""Policies with memory, in this process."""

import json

import numpy as np
import pytest

from actserve_policy import BrokenBundle, Incompatible, InvalidInput, Store, load, spaces
from actserve_policy.bundle import make_probes, probe_model
from actserve_policy.description import Description, StateTensor
from tests.bundles import FOUR_FLOATS, TWO_ACTIONS, network_bundle, random_observations
from tests.recurrent import Recurrent

IMAGES = spaces.Box.of(0, 255, [84, 84, 1], np.uint8)
X = [0.1, 0.2, 0.3, 0.4]


@pytest.fixture(scope="module")
def policy():
    return Recurrent().bundle().open("maze", 3)


@pytest.mark.parametrize("space", [FOUR_FLOATS, IMAGES, spaces.Discrete(3)], ids=str)
def test_episodes_calls_and_batches_carry_the_state(space, tmp_path):
    model = Recurrent(space)
    Store(tmp_path).publish("maze", model.bundle())
    policy = load(tmp_path / "maze")
    observations = random_observations(space, 30)
    expected = model.play(observations)
    episode = policy.episode(seed=1)
    state = b""
    states = [b"", b""]
    for step, observation in enumerate(observations):
        decision = policy.predict(observation, details=True, state=state)
        assert decision.action == expected["logits"][step].argmax()
        assert decision.details.value == pytest.approx(expected["value"][step, 0], abs=1e-4)
        assert episode.sample(observation) == policy.sample(observation, seed=1, step=step, state=state)
        batch = policy.predict_batch([observation] * 2, details=True, states=states)
        first = model.play([observation])["value"][0, 0]
        assert batch.details.value == pytest.approx([first, decision.details.value], abs=1e-4)
        state = decision.state
        states = [b"", batch.states[1]]
    assert len(state) == 25 + sum(tensor.nbytes for tensor in policy.info.state)


def test_a_refused_step_leaves_the_episode_where_it_was(policy):
    episode = policy.episode()
    state = episode.predict(X).state
    with pytest.raises(InvalidInput):
        episode.predict(X[:3])
    assert episode.predict(X).state == policy.predict(X, state=state).state != state


def test_a_state_must_be_there_whole_and_this_models(policy):
    state = policy.predict(X, state=b"").state
    for given, problem in [
        (None, "state is missing, but maze@3 has memory"),
        (state.hex(), "but the bytes of the last reply are needed"),
        (state[:-1], "state has 73 bytes, but those of maze@3 have 74"),
        (state + b"\0", "state has 75 bytes"),
        (b"hello", "is no state that a policy gave"),
        (Recurrent().bundle().open("maze", 4).predict(X, state=b"").state, "from version 4, but maze@3 was chosen"),
        (Recurrent(seed=1).bundle().open("maze", 3).predict(X, state=b"").state, "from another model than maze@3"),
    ]:
        with pytest.raises(InvalidInput, match=problem):
            policy.predict(X, state=given)
    for place in range(len(state)):
        damaged = bytearray(state)
        damaged[place] ^= 1
        with pytest.raises(InvalidInput, match="state is damaged"):
            policy.predict(X, state=damaged)
    for states, problem in [
        (None, "states are missing"),
        ([state], "states has 1 items, but a list of 2"),
        (state, "but a list of 2"),
        ([state, None], r"states\[1\] is None"),
        ([b"", state[:-1]], r"states\[1\] has 73 bytes"),
    ]:
        with pytest.raises(InvalidInput, match=problem):
            policy.predict_batch([X, X], states=states)


def test_a_state_with_a_right_checksum_is_still_checked_for_its_values(policy):
    rows = np.zeros((2, 4), np.float32)
    started = np.zeros(2, bool)
    memory = np.zeros((2, 8), np.float32)
    memory[1, 5] = np.inf  # tanh would make an ordinary number of it
    with pytest.raises(InvalidInput, match=r"states\[1\] holds a value in memory that is no finite float32"):
        policy.predict_batch([X, X], states=policy.states.encode([rows, started, memory], 2))


def test_a_policy_without_memory_takes_only_an_empty_state(policy):
    plain = network_bundle().open("plain", 3)
    assert (plain.predict(X).state, plain.episode().predict(X).state) == (None, None)
    assert (plain.predict(X, state=b"").state, plain.predict_batch([X], states=[b""]).states) == (b"", [b""])
    with pytest.raises(InvalidInput, match="plain@3 has no memory"):
        plain.predict(X, state=policy.predict(X, state=b"").state)


def rewired(model, output, source):
    graph = model.graph()
    (node,) = (node for node in graph.graph.node if node.output == [output])
    node.op_type = "Identity"
    node.input[:] = [source]
    return graph


@pytest.mark.parametrize("name", ["frames.rows", "started"])
def test_probes_find_an_export_that_does_not_move_its_state_on(name):
    model = Recurrent()
    with pytest.raises(BrokenBundle, match="answers differently"):
        model.bundle(rewired(model, f"next_state.{name}", f"state.{name}")).open("maze", 1)


@pytest.mark.parametrize(
    ("tensor", "problem"),
    [
        ({"name": "other"}, r"no input named state\.other"),
        ({"shape": (9,)}, "fails on its probes"),
        ({"dtype": "float64"}, "fails on its probes"),
    ],
)
def test_the_graph_must_have_the_state_that_the_manifest_says(tensor, problem):
    model = Recurrent()
    graph = model.graph()
    probes = model.bundle().manifest.probes
    *others, memory = model.description.state
    model.description = model.description.model_copy(update={"state": (*others, memory.model_copy(update=tensor))})
    with pytest.raises(BrokenBundle, match=problem):
        model.bundle(graph, probes).open("maze", 1)


def test_a_bundle_with_memory_needs_a_sequence_among_its_probes():
    model = Recurrent()
    probes = make_probes(model.description, [X], None, model.play([X]))
    with pytest.raises(InvalidInput, match="needs a probe with earlier steps"):
        model.bundle(probes=probes)
    with pytest.raises(InvalidInput, match="a probe that is not there"):
        model.bundle(probes=[probes[0].model_copy(update={"earlier": [-1]})])


def test_sequences_add_no_images_to_a_manifest():
    model = Recurrent(IMAGES)
    images = random_observations(IMAGES, 2)
    probes = probe_model(model.description, model, images, None)
    assert probes[0].outputs["logits"] == pytest.approx(model.play(images * 8 + images[:1])["logits"][-1], abs=1e-5)
    assert len(model.bundle(probes=probes).contents()["manifest.json"]) < 2.1 * len(json.dumps(images[0].tolist()))


@pytest.mark.parametrize(
    ("tensors", "problem"),
    [
        ([("a", (1,), "object")], "a state's dtype is 'object'"),
        ([("a", (0,), "uint8")], "greater than or equal to 1"),
        ([("a", (1,), "uint8")] * 2, "one name"),
        ([("a", (2**22 + 1,), "float32")], "the limit is 16 MiB"),
    ],
)
def test_a_description_refuses_a_state_that_cannot_travel(tensors, problem):
    state = [dict(zip(StateTensor.model_fields, tensor, strict=True)) for tensor in tensors]
    with pytest.raises(InvalidInput, match=problem):
        Description.checked(
            algorithm="ppo", observation_space=FOUR_FLOATS, action_space=TWO_ACTIONS, output="logits", state=state
        )


def test_memory_breaks_callers_that_carry_no_state(tmp_path):
    store = Store(tmp_path)
    for bundle in network_bundle(), Recurrent().bundle(), network_bundle(seed=1):
        store.publish("maze", bundle)
    with pytest.raises(Incompatible, match="needs a state with every call"):
        store.promote("maze", 2)
    store.promote("maze", 2, force=True)
    assert store.promote("maze", 3).live == 3
