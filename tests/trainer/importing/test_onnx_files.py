import gymnasium
import numpy as np
import onnx
import pytest
from scipy.special import softmax
from scipy.stats import norm

from actserve_policy import InvalidInput, Store
from tests.trainer.importing.graphs import graph

RNG = np.random.default_rng(0)
W = np.float32(RNG.normal(size=(4, 2)))
X = np.float32(RNG.normal(size=(50, 4)))
BOUNDED = "Box([-1, 0], [3, 0.5])"
LINEAR = "(float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }"


def network(text, opset=17, **weights):
    return graph(text, opset, **{"w": W} | weights)


def operators(tmp_path):
    return {node.op_type for node in onnx.load(tmp_path / "models/net/1/policy.onnx").graph.node}


def test_a_controller_is_scored_in_its_environment(imported):
    gains = np.float32([[0, 0.5], [0, 1], [0, 10], [0, 2]])
    policy = imported(network(LINEAR, w=gains), env="CartPole-v1", output="q_values", score_episodes=2)
    assert policy.info.score.mean_return == 500
    assert policy.predict([0, 0, 0.1, 0]).action_name == "Right"


@pytest.mark.parametrize("opset", [8, 9, 13, 21])
@pytest.mark.parametrize(
    "text",
    [
        "(float[N, 4] x) => (float[N, 2] y) { z = MatMul(x, w) y = Softmax(z) }",
        "(float[N, 4] logits) => (float[N, 2] value) { z = MatMul(logits, w) value = LogSoftmax(z) }",
        "(float[1, 4] x, float[4, 2] w) => (float[1, 2] other, float[1, 2] logits)"
        " { logits = MatMul(x, w) other = Neg(logits) }",
    ],
)
def test_a_certain_meaning_and_the_spaces_need_not_be_given(text, opset, imported):
    details = imported(network(text, opset)).predict_batch(X, details=True).details
    np.testing.assert_allclose(details.probabilities, softmax(X @ W, axis=1), atol=1e-6)


@pytest.mark.parametrize(
    ("text", "row_by_row"),
    [
        ("(float[1, 4] x) => (float[1, 2] y) { y = MatMul(x, w) }", False),
        ("(float[1, 4] x) => (float[1, 2] y) <int64[2] s = {1, -1}> { f = Reshape(x, s) y = MatMul(f, w) }", False),
        ("(double[1, 1, 4] x) => (float[1, 1, 2] y) { f = Cast<to=1>(x) y = MatMul(f, w) }", False),
        ("(float[4] x) => (float[2] y) { y = MatMul(x, w) }", True),
        ("(float[1, 4] x) => (float[2] y) <int64[1] s = {4}> { f = Reshape(x, s) y = MatMul(f, w) }", True),
        # This one runs on a batch, and gives every row the same answer.
        (
            "(float[1, 4] x) => (float[1, 2] y)"
            " { m = ReduceMean<axes=[0]>(x) s = Shape(x) e = Expand(m, s) y = MatMul(e, w) }",
            True,
        ),
    ],
)
def test_a_graph_for_one_observation_answers_batches(text, row_by_row, imported, tmp_path):
    policy = imported(network(text), output="q_values", observation_space="Box(-inf, inf, (4,))")
    np.testing.assert_allclose(policy.predict_batch(X, details=True).details.q_values, X @ W, atol=1e-5)
    assert ("Scan" in operators(tmp_path)) == row_by_row


BOTH_KINDS = "Dict(steer=Box([-1], [3]), gear=Discrete(2, start=1), pedal=Box([0], [0.5]))"
TWO_OUTPUTS = "(float[N, 4] x) => (float[N, 2] y, float[N, 2] {0}) {{ y = MatMul(x, w) {0} = Neg(y) }}"


@pytest.mark.parametrize(("name", "options"), [("logits", {}), ("z", {"graph_outputs": ["z", "y"]})])
def test_a_mixed_action_takes_logits_and_then_its_continuous_outputs(name, options, imported):
    file = network(TWO_OUTPUTS.format(name))
    actions = imported(file, action_space=BOTH_KINDS, output="normalized_action", **options).predict_batch(X).actions
    assert np.array_equal(actions["gear"], 1 + (X @ W).argmin(axis=1))
    scaled = np.clip(X @ W, -1, 1) * [2, 0.25] + [1, 0.25]
    np.testing.assert_allclose(np.hstack([actions["steer"], actions["pedal"]]), scaled, atol=1e-5)


@pytest.mark.parametrize("text", [LINEAR, TWO_OUTPUTS.format("z")])
def test_a_mixed_action_is_asked_which_output_is_the_logits(text, imported):
    with pytest.raises(InvalidInput, match="first the logits"):
        imported(network(text), action_space=BOTH_KINDS, output="action")


def test_a_tuple_of_boxes_takes_one_output_end_to_end(imported):
    policy = imported(network(LINEAR), action_space="Tuple(Box(-1, 1, (1,)), Box(0, 9, (), int64))", output="action")
    first, second = policy.predict_batch(X).actions
    np.testing.assert_allclose(first, np.clip(X @ W[:, :1], -1, 1), atol=1e-6)
    assert np.array_equal(second, np.clip(X @ W[:, 1], 0, 9).round())


def test_a_branch_may_read_the_networks_weights(imported):
    text = """(float[N, 4] x) => (float[N, 2] y) <bool yes = {1}> { y = If(yes) <
        then_branch = first () => (float[N, 2] a) { a = MatMul(x, w) },
        else_branch = second () => (float[N, 2] b) { z = MatMul(x, w) b = Neg(z) }> }"""
    policy = imported(network(text), output="q_values")
    np.testing.assert_allclose(policy.predict_batch(X, details=True).details.q_values, X @ W, atol=1e-5)


def test_weights_in_a_side_file_move_into_the_bundle(imported, tmp_path):
    onnx.save(network(LINEAR), tmp_path / "net.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    imported(tmp_path / "net.onnx", output="logits")
    (tmp_path / "w.bin").write_bytes(b"cut")
    with pytest.raises(InvalidInput, match="side file"):
        imported(tmp_path / "net.onnx", output="logits")
    (tmp_path / "w.bin").unlink()
    with pytest.raises(InvalidInput, match=r"side file.*w\.bin"):
        imported(tmp_path / "net.onnx", output="logits")
    assert np.array_equal(Store(tmp_path / "models").load("net").predict_batch(X).actions, (X @ W).argmax(axis=1))


def test_the_exporters_notes_and_newest_format_stay_behind(imported, tmp_path):
    model = network(LINEAR)
    model.ir_version = 99
    model.graph.node[0].doc_string = "/home/private/train.py"
    imported(model, output="logits")
    assert b"private" not in (tmp_path / "models/net/1/policy.onnx").read_bytes()


@pytest.mark.parametrize(
    ("inputs", "options"),
    [(("b", "a"), {}), (("first", "second"), {"graph_inputs": ["b", "a"]})],
)
def test_dict_entries_reach_the_right_inputs(inputs, options, imported):
    text = "(float[N, 2] {0}, float[N, 2] {1}) => (float[N, 2] q_values) {{ q_values = Sub({0}, {1}) }}"
    space = "Dict(a=Box(-9, 9, (2,)), b=Box(-9, 9, (2,)))"
    policy = imported(network(text.format(*inputs)), observation_space=space, **options)
    assert policy.predict({"a": [1, 2], "b": [5, 3]}, details=True).details.q_values.tolist() == [4, 1]


def test_inputs_with_any_names_are_matched_by_shape(imported):
    text = "(float[N, 4] u, int64[N] v) => (float[N, 2] y) { a = MatMul(u, w) b = Gather(w, v) y = Add(a, b) }"
    space = "Dict(day=Discrete(3), stock=Box(-9, 9, (4,), float64))"
    policy = imported(network(text), observation_space=space, output="q_values")
    served = policy.predict({"day": 2, "stock": X[0]}, details=True).details.q_values
    np.testing.assert_allclose(served, X[0] @ W + W[2], atol=1e-6)


@pytest.mark.parametrize(
    "space",
    [
        gymnasium.spaces.Discrete(4, start=-1),
        gymnasium.spaces.MultiDiscrete([2, 2], start=[1, 5]),
        gymnasium.spaces.MultiBinary((2, 2)),
        gymnasium.spaces.Box(0, 255, (2, 2), np.uint8),
        gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(3), gymnasium.spaces.Box(-1, 1, (1,))]),
        gymnasium.spaces.Dict(z=gymnasium.spaces.Discrete(2), a=gymnasium.spaces.Box(-1, 1, (2,))),
    ],
    ids=lambda space: type(space).__name__,
)
def test_one_flat_input_gets_what_gymnasium_would_flatten_to(space, imported):
    policy = imported(network(LINEAR), observation_space=space, output="q_values")
    space.seed(0)
    for observation in (space.sample() for _ in range(10)):
        served = policy.predict(observation, details=True).details.q_values
        np.testing.assert_allclose(served, gymnasium.spaces.flatten(space, observation) @ W, rtol=1e-5, atol=1e-5)


def test_a_discrete_action_is_served_as_it_is_and_one_outside_the_space_is_refused(imported):
    text = "(float[N, 1] x) => (int64[N, 1] y) { y = Cast<to=7>(x) }"
    policy = imported(network(text), observation_space="Box(2, 4.9, (1,))", action_space="Discrete(3, start=2)")
    assert policy.predict_batch([[2], [4], [3]]).actions.tolist() == [2, 4, 3]
    assert {policy.sample([4], seed=seed).action for seed in range(20)} == {4}
    with pytest.raises(InvalidInput, match="not finite"):
        policy.predict([5])


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("action", np.clip(np.tanh(X @ W), [-1, 0], [3, 0.5])),
        ("normalized_action", np.tanh(X @ W) * [2, 0.25] + [1, 0.25]),
    ],
)
def test_continuous_actions_keep_to_uneven_bounds(output, expected, imported):
    text = "(float[N, 4] x) => (float[N, 2] y) { z = MatMul(x, w) y = Tanh(z) }"
    policy = imported(network(text), action_space=BOUNDED, output=output)
    np.testing.assert_allclose(policy.predict_batch(X).actions, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("outputs", "body", "options"),
    [
        ("float[N, 2] m, float[2] s", "s = Log(c)", {}),
        ("float[2] std, float[N, 2] mu", "std = Identity(c) mu = Identity(m)", {}),
        ("float[2] log_std, float[N, 2] m", "log_std = Log(c)", {}),
        ("float[2] s, float[N, 2] action_mean", "s = Log(c) action_mean = Identity(m)", {}),
        ("float[N, 2] m, float[2] s", "s = Identity(c)", {"spread": "std"}),
        ("float[N, 4] y", "l = Log(c) d = Shape(m) s = Expand(l, d) y = Concat<axis=1>(m, s)", {}),
    ],
)
def test_a_gaussian_has_the_density_of_its_mean_and_spread(outputs, body, options, imported):
    model = network(f"(float[N, 4] x) => ({outputs}) {{ m = MatMul(x, w) {body} }}", c=np.float32([0.5, 2]))
    drawn = imported(model, action_space=BOUNDED, output="raw_gaussian", **options).sample_batch(X, seeds=range(50))
    expected = norm.logpdf(drawn.unclipped_actions, X @ W, [0.5, 2]).sum(axis=1)
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (LINEAR, {}, 'not certain.*pass `output="logits"`'),
        (LINEAR, {"output": "logits", "env": "Acrobot-v1"}, r"'x' of shape \[N, 4\] does not fit .*shape \[6\]"),
        (LINEAR, {"output": "logits", "action_space": "Discrete(3)"}, r"gives 'y' \(2 of float32\).* has 3 values"),
        (LINEAR, {"output": "logits", "action_space": BOUNDED}, "does not fit the action space"),
        (LINEAR, {"output": "probabilities"}, "not probabilities"),
        (LINEAR, {"output": "normalized_action"}, "pass `env=`, or `action_space=`"),
        (LINEAR, {"output": "action", "action_space": "MultiDiscrete([2, 2])"}, "which is no action"),
        (LINEAR, {"output": "normalized_action", "action_space": "Box(0, inf, (2,))"}, "finite action bounds"),
        (LINEAR, {"output": "gaussian", "action_space": BOUNDED}, "a mean and a spread"),
        (LINEAR, {"graph_outputs": ["z"]}, "no output 'z'"),
        (LINEAR, {"output": "softmax"}, "one of logits, probabilities"),
        ("(float[N, 4] x) => (float[N, 4] y) { y = Softmax(x) }", {"output": "logits"}, "probabilities, not logits"),
        ("(float[N, 4] x) => (float[N, 4] y) { y = own.Swizzle(x) }", {}, r"unknown operator own\.Swizzle"),
        ("(float[N, 4] x) => (float[N, 4] y) { y = Swizzle(x) }", {}, r"unknown operator ai\.onnx\.Swizzle"),
        ("(float[N, 4] x) => (float[N, 4] logits) { logits = RandomUniformLike(x) }", {}, "draws random numbers"),
        (
            "(float[N, 3] x) => (float[N, 1] action) { m = ReduceMax<axes=[1]>(x) action = Tanh(m) }",
            {"env": "Pendulum-v1"},
            "scale is not certain",
        ),
        ("(float[N, 4] x) => (float[N, 4] logits) { logits = Log(x) }", {}, "not finite"),
        ("(float[8, 4] x) => (float[8, 2] logits) { logits = MatMul(x, w) }", {"env": "CartPole-v1"}, "first axis"),
        (
            "(float[N, 4] x) => (float[N, 4] y, float[N, 4] z) { y = Neg(x) z = Abs(x) }",
            {"output": "logits"},
            "`graph_outputs=`",
        ),
        (
            "(float[N, 2] x) => (float[N, 2] y, float[N, 2] z) { y = Neg(x) z = Exp(x) }",
            {"output": "gaussian", "action_space": BOUNDED},
            '`spread="std"`',
        ),
        (
            "(float[N, 2] x) => (float[N, 2] mu, float[N, 2] logvar) { mu = Neg(x) logvar = Abs(x) }",
            {"output": "gaussian", "action_space": BOUNDED},
            "named as a variance",
        ),
        (
            "(float[1, 4] x) => (int32[1, 2] y) <int64[2] rows = {2, 2}, int64[2] row = {1, 2}>"
            " { logits = Reshape(x, rows) drawn = Multinomial(logits) y = Reshape(drawn, row) }",
            {},
            "several parts of its action in one operator",
        ),
        ("(float[N, 4] x, float[N, 4] h) => (float[N, 4] y) { y = Add(x, h) }", {"env": "CartPole-v1"}, "recurrent"),
        (
            "(float[N, 4] x, float[N, 4] h) => (float[N, 4] y) { y = Sub(x, h) }",
            {"observation_space": "Dict(a=Box(0, 1, (4,)), b=Box(0, 1, (4,)))"},
            "`graph_inputs=`",
        ),
        (
            "(float[N, 3, 8, 8] x) => (float[N, 192] logits) { logits = Flatten(x) }",
            {"observation_space": "Box(0, 255, (8, 8, 3), uint8)"},
            "does not fit the observation",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_network_is_refused_with_the_cause(text, options, message, imported, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        imported(network(text), **options)
    assert not (tmp_path / "models").exists()


def test_a_graph_that_draws_is_served_as_the_distribution_that_it_draws_from(imported):
    policy = imported(network("(float[N, 4] x) => (int32[N, 1] y) { z = MatMul(x, w) y = Multinomial(z) }"))
    details = policy.predict_batch(X, details=True).details
    np.testing.assert_allclose(details.probabilities, softmax(X @ W, axis=1), atol=1e-6)


HALVES = (
    "(float[N, 4] x) => (float[N, 4] y) { m = MatMul(x, w) d = Shape(m) s = Expand(l, d) y = Concat<axis=1>(m, s) }"
)
SHARED_SPREAD = "(float[N, 4] x) => (float[N, 2] mu, float[1] log_std) { mu = MatMul(x, w) log_std = Identity(l) }"
DRAWN = (
    "(float[N, 4] x) => (float[N, 2] y, float[N, 4] value)"
    " { m = MatMul(x, w) z = RandomNormalLike(m) s = Exp(l) n = Mul(z, s) y = Add(m, n) value = Neg(x) }"
)


@pytest.mark.parametrize(
    ("text", "output"), [(HALVES, "gaussian"), (SHARED_SPREAD, "gaussian"), (DRAWN, None)], ids=["one", "two", "drawn"]
)
def test_a_gaussian_on_other_bounds_than_1_is_asked_for_its_scale(text, output, imported):
    model = network(text, l=np.float32([-1]))
    with pytest.raises(InvalidInput, match=r'scale is not certain.*"normalized_gaussian".*"raw_gaussian"'):
        imported(model, action_space=BOUNDED, output=output)
    for answer, middle, reach in ("normalized_gaussian", [1, 0.25], np.array([2, 0.25])), ("raw_gaussian", 0, 1):
        policy = imported(model, action_space=BOUNDED, output=answer)
        mean = middle + reach * (X @ W)
        np.testing.assert_allclose(policy.predict_batch(X).actions, mean.clip([-1, 0], [3, 0.5]), atol=1e-5)
        drawn = policy.sample_batch(X, seeds=range(50))
        expected = norm.logpdf(drawn.unclipped_actions, mean, reach * np.exp(-1)).sum(axis=1)
        np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-3)


def test_a_newer_opset_than_the_oldest_server_runs_is_converted_or_refused(imported, tmp_path):
    text = "(float[N, 4] x) => (float[N, 2] y) { f = Flatten(x) m = MatMul(f, w) y = %s(m) }"
    with pytest.raises(InvalidInput, match=r"needs opset 24.*opset_version=21"):
        imported(network(text % "Swish", 24), output="action")
    policy = imported(network(text % "Tanh", 24), output="action")
    np.testing.assert_allclose(policy.predict_batch(X).actions, np.tanh(X @ W), atol=1e-5)
    opsets = onnx.load(tmp_path / "models/net/1/policy.onnx").opset_import
    assert [opset.version for opset in opsets if not opset.domain] == [21]


@pytest.mark.parametrize("file", ["policy.onnx", "policy.pt", "agent/model.zip", "q.csv", "weights.bin"])
def test_a_git_lfs_pointer_is_called_one(file, imported, tmp_path):
    (tmp_path / "agent").mkdir()
    onnx.save(
        network(LINEAR), tmp_path / "a.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0
    )
    (tmp_path / file).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 9\n")
    source = {"agent/model.zip": "agent", "weights.bin": "a.onnx"}.get(file, file)
    with pytest.raises(InvalidInput, match=f"{file} is a Git LFS pointer.*git lfs pull"):
        imported(tmp_path / source)


def test_a_squashed_gaussian_is_greedy_at_its_squashed_mean(imported):
    model = network(
        "(float[N, 4] x) => (float[N, 2] mean, float[N, 2] log_std) { mean = MatMul(x, w) log_std = Abs(mean) }"
    )
    actions = imported(model, action_space=BOUNDED, output="squashed_gaussian").predict_batch(X).actions
    np.testing.assert_allclose(actions, np.tanh(X @ W) * [2, 0.25] + [1, 0.25], atol=1e-5)


def test_a_file_that_is_cut_anywhere_is_refused(imported, tmp_path):
    model = network(LINEAR)
    del model.opset_import[1]
    data = model.SerializeToString()
    for length in range(len(data)):
        (tmp_path / "net.onnx").write_bytes(data[:length])
        with pytest.raises(InvalidInput, match="cut short"):
            imported(tmp_path / "net.onnx", output="logits")
    assert not (tmp_path / "models").exists()
