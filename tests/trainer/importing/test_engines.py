"""Files with the inputs, outputs and last operators of Unity ML-Agents, Godot RL, rsl_rl and MuJoCo Playground."""

import numpy as np
import onnx
import pytest
from scipy.special import softmax
from scipy.stats import norm

from actserve_policy import InvalidInput, Store, spaces
from tests.trainer.importing.graphs import graph

RNG = np.random.default_rng(0)
W2, W3, W4, X = (np.float32(RNG.normal(size=shape)) for shape in [(4, 2), (4, 3), (4, 4), (60, 4)])
MASKS = np.hstack(
    [draw >= np.minimum(draw.max(1, keepdims=True), 0.5) for draw in (RNG.random((60, n)) for n in (2, 3))]
)
STD = np.float32([[0.5, 2]])


def unity(inputs, outputs, body, version=3, continuous=0, branches=(0,), **weights):
    facts = {
        "version_number": [version],
        "memory_size": [0],
        "continuous_action_output_shape": [continuous],
        "discrete_action_output_shape": [branches] if version == 3 else [sum(branches)],
    }
    numbers = {"one": 1, "three": 3, "huge": 1e8, "tiny": 1e-7, "std": STD}
    declared = "".join(f", float[] {name}" for name in facts)
    weights |= {name: np.float32(value) for name, value in (facts | numbers).items()}
    return graph(f"({inputs}) => ({outputs}{declared}) {{ {body} }}", 9, **weights)


def branch(i, start, end, ending):
    return f"""
        allowed{i} = Slice<axes=[1], starts=[{start}], ends=[{end}]>(action_masks)
        raw{i} = MatMul(x, w{i})  kept{i} = Mul(raw{i}, allowed{i})
        barred{i} = Sub(one, allowed{i})  penalty{i} = Mul(barred{i}, huge)
        logits{i} = Sub(kept{i}, penalty{i})  p{i} = Softmax<axis=1>(logits{i})  {ending.format(i=i)}"""


DRAWN = "log{i} = Log(p{i})  part{i} = Multinomial<dtype=7>(log{i})"
OLD = "safe{i} = Add(p{i}, tiny)  part{i} = Log(safe{i})"
NOISY = "m = MatMul(obs_0, w)  z = RandomNormalLike(m)  e = Mul(z, std)  a = Add(m, e)"
CLAMPED = NOISY + " c = Clip<min=-3.0, max=3.0>(a)  continuous_actions = Div(c, three)"


@pytest.mark.parametrize(("version", "kind", "ending"), [(3, "int64", DRAWN), (2, "float", OLD)], ids=["new", "old"])
def test_unitys_branches_follow_the_calls_mask_even_to_unlikely_actions(version, kind, ending, imported):
    body = "x = Concat<axis=1>(obs_0, obs_1)" + branch(0, 0, 2, ending) + branch(1, 2, 5, ending)
    model = unity(
        "float[N, 3] obs_0, float[N, 1] obs_1, float[N, 5] action_masks",
        f"{kind}[N, M] discrete_actions",
        body + " discrete_actions = Concat<axis=1>(part0, part1)",
        version,
        branches=(2, 3),
        w0=W2,
        w1=20 * W3,
    )
    policy = imported(model)
    assert (policy.info.algorithm, policy.info.action_space) == ("ml-agents", spaces.MultiDiscrete.of([2, 3]))
    logits = np.where(MASKS, X @ np.hstack([W2, 20 * W3]), -np.inf)
    expected = np.hstack([softmax(part, axis=1) for part in np.hsplit(logits, [2])])
    served = policy.predict_batch({"obs_0": X[:, :3], "obs_1": X[:, 3:]}, MASKS, details=True)
    np.testing.assert_allclose(served.details.probabilities, expected, atol=1e-4)
    assert policy.predict({"obs_0": X[0, :3], "obs_1": X[0, 3:]}).action[0] == (X[0] @ W2).argmax()


def test_a_greedy_unity_file_gives_its_best_allowed_action_and_never_explores(imported):
    body = "x = Flatten(obs_0)  q = MatMul(x, w)  kept = Mul(q, action_masks)  discrete_actions = ArgMax<axis=1>(kept)"
    inputs = "float[N, 1, 2, 2] obs_0, float[N, 3] action_masks"
    model = unity(inputs, "int64[N, 1] discrete_actions", body, branches=(3,), w=W3)
    policy = imported(model)
    images = X.reshape(-1, 1, 2, 2)
    masks = MASKS[:, 2:]
    expected = np.where(masks, X @ W3, -np.inf).argmax(axis=1).tolist()
    assert policy.predict_batch(images, masks).actions.tolist() == expected
    assert policy.sample_batch(images, masks, seeds=range(60)).actions.tolist() == expected
    with pytest.raises(InvalidInput, match="images as floats from 0 to 1"):
        imported(model, observation_space="Box(0, 255, (1, 2, 2), uint8)")


def test_unitys_continuous_actions_are_drawn_from_the_files_own_gaussian(imported):
    policy = imported(unity("float[N, 4] obs_0", "float[N, 2] continuous_actions", CLAMPED, continuous=2, w=W2))
    assert policy.info.action_space == spaces.Box.of(-1, 1, (2,))
    np.testing.assert_allclose(policy.predict_batch(X).actions, np.clip(X @ W2, -3, 3) / 3, atol=1e-6)
    drawn = policy.sample_batch(X, seeds=range(60))
    expected = norm.logpdf(drawn.unclipped_actions, X @ W2 / 3, STD / 3).sum(axis=1)
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-4)


def test_unitys_soft_actor_critic_is_squashed(imported):
    body = NOISY + " continuous_actions = Tanh(a)"
    policy = imported(unity("float[N, 4] obs_0", "float[N, 2] continuous_actions", body, continuous=2, w=W2))
    assert policy.info.output == "squashed_gaussian"
    np.testing.assert_allclose(policy.predict_batch(X).actions, np.tanh(X @ W2), atol=1e-6)


def hybrid():
    return unity(
        "float[N, 4] obs_0, float[N, 5] action_masks",
        "float[N, 2] continuous_actions, int64[N, 2] discrete_actions",
        f"{CLAMPED} x = Identity(obs_0) {branch(0, 0, 2, DRAWN)} {branch(1, 2, 5, DRAWN)}"
        " discrete_actions = Concat<axis=1>(part0, part1)",
        continuous=2,
        branches=(2, 3),
        w=W2,
        w0=-W2,
        w1=W3,
    )


def test_a_hybrid_unity_file_gives_both_kinds_of_action(imported):
    policy = imported(hybrid())
    entries = {"continuous": spaces.Box.of(-1, 1, (2,)), "discrete": spaces.MultiDiscrete.of([2, 3])}
    assert policy.info.action_space == spaces.Dict(entries)
    parts = np.hsplit(np.where(MASKS, X @ np.hstack([-W2, W3]), -np.inf), [2])
    actions = policy.predict_batch(X, MASKS).actions
    np.testing.assert_allclose(actions["continuous"], np.clip(X @ W2 / 3, -1, 1), atol=1e-6)
    assert np.array_equal(actions["discrete"].T, [part.argmax(axis=1) for part in parts])

    drawn = policy.sample_batch(X, MASKS, seeds=range(60))
    expected = norm.logpdf(drawn.unclipped_actions["continuous"], X @ W2 / 3, STD / 3).sum(axis=1)
    for part, picks in zip(parts, drawn.actions["discrete"].T, strict=True):
        expected += np.log(softmax(part, axis=1)[range(60), picks])
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-4)


def test_a_hybrid_unity_file_may_have_the_games_own_entries(imported):
    space = "Tuple(Discrete(2), Box(-1, 1, (1,)), Discrete(3), Box(-1, 1, (1,)))"
    jump, left, gear, right = imported(hybrid(), action_space=space).predict_batch(X).actions
    np.testing.assert_allclose(np.hstack([left, right]), np.clip(X @ W2 / 3, -1, 1), atol=1e-6)
    assert np.array_equal([jump, gear], [(X @ -W2).argmax(axis=1), (X @ W3).argmax(axis=1)])


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("Box(-1, 1, (2,))", "both continuous and discrete actions"),
        ("Tuple(Box(-1, 1, (2,)), MultiDiscrete([3, 2]))", "action space of the network"),
        ("Tuple(Box(-2, 2, (2,)), MultiDiscrete([2, 3]))", "action space of the network"),
    ],
)
def test_other_actions_than_a_hybrid_unity_files_are_refused(space, message, imported):
    with pytest.raises(InvalidInput, match=message):
        imported(hybrid(), action_space=space)


def test_one_kind_of_a_hybrid_unity_file_can_be_served_alone(imported):
    actions = imported(hybrid(), graph_outputs=["continuous_actions"]).predict_batch(X).actions
    np.testing.assert_allclose(actions, np.clip(X @ W2 / 3, -1, 1), atol=1e-6)


def godot(weights="w"):
    signature = "(float[N, 4] obs, float[N] state_ins) => (float[N, 4] output, float[N] state_outs)"
    return graph(
        f'{signature} {{ output = MatMul(obs, "{weights}")  state_outs = Identity(state_ins) }}', **{weights: W4}
    )


def test_a_continuous_godot_file_needs_only_its_kind_and_has_no_memory(imported):
    policy = imported(godot(), output="action")
    assert (policy.info.action_space, policy.info.state) == (spaces.Box.of(-1, 1, (4,)), ())
    np.testing.assert_allclose(policy.predict_batch(X).actions, np.clip(X @ W4, -1, 1), atol=1e-6)


def test_a_godot_files_inputs_may_have_the_games_own_names(imported):
    model = graph(
        "(float[N, 4] rays, uint8[N, 1, 2, 2] camera, float[N] state_ins) => (float[N, 4] output, float[N] state_outs)"
        " { c = Cast<to=1>(camera) f = Flatten(c) m = MatMul(rays, w) output = Sub(m, f)"
        " state_outs = Identity(state_ins) }",
        w=W4,
    )
    camera = RNG.integers(2, size=(60, 1, 2, 2), dtype=np.uint8)
    actions = imported(model, output="action").predict_batch({"rays": X, "camera": camera}).actions
    np.testing.assert_allclose(actions, np.clip(X @ W4 - camera.reshape(60, 4), -1, 1), atol=1e-6)


def test_rllibs_file_on_other_bounds_is_asked_for_its_scale(imported):
    file = godot("_logits._model.0.weight")
    with pytest.raises(InvalidInput, match="normalized_gaussian"):
        imported(file, action_space="Box(-2, 2, (2,))")
    for output in "normalized_gaussian", "normalized_action":
        actions = imported(file, action_space="Box(-2, 2, (2,))", output=output).predict_batch(X).actions
        np.testing.assert_allclose(actions, 2 * np.clip(X @ W4[:, :2], -1, 1), atol=1e-5)


@pytest.mark.parametrize("layer", ["_logits", "logits_layer"])
def test_rllibs_godot_file_gives_means_and_then_log_deviations(layer, imported):
    policy = imported(godot(f"{layer}._model.0.weight"), output="action")
    mean, log_std = np.hsplit(X @ W4, 2)
    np.testing.assert_allclose(policy.predict_batch(X).actions, np.clip(mean, -1, 1), atol=1e-6)
    drawn = policy.sample_batch(X, seeds=range(60))
    expected = norm.logpdf(drawn.unclipped_actions, mean, np.exp(log_std)).sum(axis=1)
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-3)


def test_rllibs_godot_file_with_several_entries_has_each_ones_deviations_after_its_means(imported):
    file = godot("_logits._model.0.weight")
    with pytest.raises(InvalidInput, match=r"several continuous entries.*entry_sizes"):
        imported(file)
    with pytest.raises(InvalidInput, match="add up to 2"):
        imported(file, output="action", entry_sizes=[2, 1])
    with pytest.raises(InvalidInput, match="only for a continuous Godot RL policy that RLlib exported"):
        imported(godot(), output="action", entry_sizes=[1, 1])
    policy = imported(file, output="action", entry_sizes=[1, 1])
    np.testing.assert_allclose(policy.predict_batch(X).actions, np.clip(X @ W4, -1, 1)[:, [0, 2]], atol=1e-6)


def test_a_discrete_godot_file_is_asked_for_its_parts(imported):
    for options in ({}, {"output": "logits"}):
        with pytest.raises(InvalidInput, match=r"Godot RL.*MultiDiscrete"):
            imported(godot(), **options)
    actions = imported(godot(), action_space="MultiDiscrete([2, 2])").predict_batch(X).actions
    assert np.array_equal(actions, (X @ W4).reshape(-1, 2, 2).argmax(axis=2))


@pytest.mark.parametrize(
    "space", ["Dict(turn=Box(-1, 1, (1,)), jump=Discrete(2))", "Dict({'turn': Box(-1, 1, (1,)), 'jump': Discrete(2)})"]
)
def test_a_hybrid_godot_file_has_each_entrys_numbers_in_turn(space, imported):
    policy = imported(godot("_logits._model.0.weight"), action_space=space)
    mean, log_std, logits = np.hsplit(X @ W4, [1, 2])
    actions = policy.predict_batch(X).actions
    np.testing.assert_allclose(actions["turn"], np.clip(mean, -1, 1), atol=1e-6)
    assert np.array_equal(actions["jump"], logits.argmax(axis=1))
    drawn = policy.sample_batch(X, seeds=range(60))
    expected = norm.logpdf(drawn.unclipped_actions["turn"], mean, np.exp(log_std))[:, 0]
    expected += np.log(softmax(logits, axis=1)[range(60), drawn.actions["jump"]])
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-3)


def test_stable_baselines3s_hybrid_godot_file_has_one_number_for_a_choice_of_two(imported):
    policy = imported(godot(), action_space="Dict(shoot=Discrete(2), move=Box(-1, 1, (2,)), jump=Discrete(2))")
    observations = np.vstack([X, np.zeros((1, 4), np.float32)])
    numbers = observations @ W4
    for actions in policy.predict_batch(observations).actions, policy.sample_batch(observations[:-1]).actions:
        rows = len(actions["move"])
        np.testing.assert_allclose(actions["move"], np.clip(numbers[:rows, 1:3], -1, 1), atol=1e-6)
        assert np.array_equal([actions["shoot"], actions["jump"]], numbers[:rows, [0, 3]].T > 0)


@pytest.mark.parametrize(
    ("layer", "space", "message"),
    [
        ("w", "Dict(move=Box(-1, 1, (3,)), gear=Discrete(3))", "gives 4 numbers, but the action space .* needs 9:"),
        ("w", "Dict(move=Box(-1, 1, (3,)), jump=Discrete(1))", r"Discrete\(2\) for a choice of yes or no"),
        ("_logits._model.0.weight", "Dict(move=Box(-1, 1, (3,)), jump=Discrete(2))", "needs 8:"),
        ("_logits._model.0.weight", "Dict(move=Box(-2, 2, (1,)), jump=Discrete(2))", "normalized_gaussian"),
    ],
)
def test_entries_that_do_not_settle_a_godot_files_numbers_are_refused(layer, space, message, imported):
    with pytest.raises(InvalidInput, match=message):
        imported(godot(layer), action_space=space)


def test_a_godot_files_entries_of_one_kind_may_have_names_too(imported):
    actions = imported(godot(), action_space="Dict(z=Discrete(2), a=Discrete(2))").predict_batch(X).actions
    assert np.array_equal([actions["z"], actions["a"]], (X @ W4).reshape(-1, 2, 2).argmax(axis=2).T)


RSL_RL = "(float[1, 4] obs) => (float[1, 2] actions) { actions = MatMul(obs, w) }"
PLAYGROUND = "(float[1, 4] obs) => (float[1, 2] continuous_actions) { m = MatMul(obs, w) continuous_actions = Tanh(m) }"


@pytest.mark.parametrize(("text", "bound", "expected"), [(RSL_RL, np.inf, X @ W2), (PLAYGROUND, 1, np.tanh(X @ W2))])
def test_a_robots_actions_are_served_as_they_are(text, bound, expected, imported):
    policy = imported(graph(text, w=W2))
    assert policy.info.action_space == spaces.Box.of(-bound, bound, (2,))
    np.testing.assert_allclose(policy.predict_batch(X).actions, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "space", "message"),
    [(RSL_RL, "Box(-1, 1, (2,))", "leave out `action_space=`"), (PLAYGROUND, "Box(-2, 2, (2,))", "normalized_action")],
)
def test_bounds_that_would_clip_or_rescale_are_asked_about(text, space, message, imported, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        imported(graph(text, w=W2), action_space=space)
    assert not (tmp_path / "models").exists()


def test_the_names_in_a_files_metadata_are_kept(imported, tmp_path):
    model = graph(RSL_RL, w=W2)
    metadata = {"joint_names": "hip,knee", "observation_names": "a,b,c,d", "run_path": "private/run"}
    onnx.helper.set_model_props(model, metadata)
    policy = imported(model)
    assert (policy.info.action_names, policy.info.observation_names) == (("hip", "knee"), ("a", "b", "c", "d"))
    assert policy.predict(X[0]).action_name is None
    onnx.helper.set_model_props(model, metadata | {"observation_names": "joint_pos,joint_vel"})
    assert imported(model).manifest.settings["observation_names"] == ["joint_pos", "joint_vel"]
    assert not any(b"private" in file.read_bytes() for file in Store(tmp_path / "models").root.glob("net/[12]/*"))


def test_an_input_that_only_other_outputs_read_is_left_out(imported):
    text = """(float[1, 4] obs, float[1, 1] time_step) => (float[1, 2] actions, float[1, 1] joint_pos)
        { actions = MatMul(obs, w)  joint_pos = Neg(time_step) }"""
    np.testing.assert_allclose(imported(graph(text, w=W2)).predict_batch(X).actions, X @ W2, atol=1e-5)


def masked(body):
    text = f"(float[N, 4] x, float[N, 3] mask) => (int64[N, 1] y) {{ q = MatMul(x, w) {body} y = ArgMax<axis=1>(s) }}"
    return graph(text, w=W3, one=np.float32(1), huge=np.float32(1e8), mixing=W3[:3])


def test_any_graph_with_a_mask_input_gets_the_calls_mask(imported):
    policy = imported(masked("b = Sub(one, mask)  p = Mul(b, huge)  s = Sub(q, p)"))
    expected = np.where(MASKS[:, 2:], X @ W3, -np.inf).argmax(axis=1)
    assert np.array_equal(policy.predict_batch(X, MASKS[:, 2:]).actions, expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("f = MatMul(mask, mixing)  s = Add(q, f)", "does more with its mask"),
        ("p = Mul(mask, huge)  s = Sub(q, p)", "takes 1 for a forbidden"),
    ],
)
def test_a_mask_that_is_used_in_another_way_is_refused(body, message, imported):
    with pytest.raises(InvalidInput, match=message):
        imported(masked(body))


def test_a_mask_that_is_a_feature_can_be_part_of_the_observation(imported):
    model = masked("f = MatMul(mask, mixing)  s = Add(q, f)")
    policy = imported(model, observation_space="Dict(x=Box(-9, 9, (4,)), action_mask=MultiBinary(3))", masks=True)
    masks = MASKS[:, 2:]
    expected = np.where(masks, X @ W3 + masks @ W3[:3], -np.inf).argmax(axis=1)
    assert np.array_equal(policy.predict_batch({"x": X, "action_mask": np.int8(masks)}).actions, expected)
