"""Bundles of every kind, made without training, for tests that need something to load or serve."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from actserve_policy import spaces
from actserve_policy.bundle import NETWORK, TABLE, Bundle, make_probes
from actserve_policy.description import Description, EnvSpec
from actserve_policy.inputs import Inputs
from actserve_policy.models import table

CLIFF = EnvSpec(id="CliffWalking-v1", max_episode_steps=200)
CARTPOLE = EnvSpec(id="CartPole-v1", max_episode_steps=500)
CARTPOLE_SPACE = spaces.Box.of([-4.8, -np.inf, -0.41887903, -np.inf], [4.8, np.inf, 0.41887903, np.inf], [4])
FOUR_FLOATS = spaces.Box.of(-np.inf, np.inf, [4])
TWO_ACTIONS = spaces.Discrete(2)


def random_observations(space, count, seed=0):
    """Values that fit a space, as an environment would give them."""
    rng = np.random.default_rng(seed)

    def leaf_value(leaf):
        if isinstance(leaf, spaces.Box):
            values = rng.normal(size=leaf.shape) if leaf.dtype.kind == "f" else rng.integers(0, 100, leaf.shape)
            return np.asarray(values, leaf.dtype)
        counts, starts = spaces.choices(leaf)
        values = (rng.integers(counts) + starts).astype(leaf.dtype).reshape(leaf.shape)
        return int(values) if isinstance(leaf, spaces.Discrete) else values

    return [spaces.unflatten(space, (leaf_value(leaf) for _, leaf in spaces.leaves(space))) for _ in range(count)]


def _bundle(description, model, forward, **extra):
    space = description.observation_space
    observations = random_observations(space, 4)
    outputs = forward(Inputs("test", description).observations(spaces.stack(space, observations)))
    masks = np.ones((4, spaces.mask_size(description.action_space)), bool) if description.needs_mask else None
    return Bundle.build(description, model, make_probes(description, observations, masks, outputs), **extra)


def table_bundle(q_values, observation_space=None, action_space=None, epsilon=0.1, **described):
    q_values = np.asarray(q_values, float)
    description = Description(
        algorithm="sarsa",
        observation_space=observation_space or spaces.Discrete(len(q_values)),
        action_space=action_space or spaces.Discrete(q_values.shape[1]),
        output="q_values",
        epsilon=epsilon,
        **described,
    )
    index = table.StateIndex(description.observation_space)
    return _bundle(description, (TABLE, table.dumps(q_values)), lambda parts: {"q_values": q_values[index(parts)]})


def cliff_bundle(row=1):
    """Walks CliffWalking along a row: -13 for row 2 (the edge), -15 for row 1 and -17 for row 0."""
    q_values = np.zeros((4, 12, 4))
    q_values[row + 1 :, :11, 0] = q_values[: row + 1, :11, 1] = q_values[:, 11, 2] = 1
    return table_bundle(q_values.reshape(48, 4), env=CLIFF, action_names=("Up", "Right", "Down", "Left"))


def network_bundle(
    observation_space=FOUR_FLOATS,
    action_space=TWO_ACTIONS,
    output="logits",
    hidden=(16,),
    seed=0,
    value=False,
    weights=None,
    observation_ranges=None,
    **described,
):
    """A ReLU network over the flattened leaves, with random weights unless a list of matrices is given."""
    description = Description(
        algorithm="a2c",
        observation_space=observation_space,
        action_space=action_space,
        output=output,
        epsilon=0.1 if output == "q_values" else None,
        **described,
    )
    leaves = spaces.leaves(observation_space)
    rng = np.random.default_rng(seed)
    widths = [sum(math.prod(leaf.shape) for _, leaf in leaves), *hidden]
    heads = description.output_widths | ({"value": 1} if value else {})
    shapes = [*zip(widths, hidden, strict=False), *((widths[-1], width) for width in heads.values())]
    matrices = [np.float32(m) for m in weights or [rng.normal(size=shape) / math.sqrt(shape[0]) for shape in shapes]]

    def forward(parts):
        x = np.hstack([part.reshape(len(part), -1) for part in parts]).astype(np.float32)
        for matrix in matrices[: len(hidden)]:
            x = np.maximum(x @ matrix, 0)
        return {name: x @ matrix for name, matrix in zip(heads, matrices[len(hidden) :], strict=True)}

    nodes = []
    names = []
    for path, leaf in leaves:
        name = path
        if leaf.dtype != np.float32:
            nodes.append(helper.make_node("Cast", [name], [name := f"{path}/float"], to=TensorProto.FLOAT))
        if len(leaf.shape) != 1:
            nodes.append(helper.make_node("Flatten", [name], [name := f"{path}/flat"], axis=1))
        names.append(name)
    x = names[0]
    if len(names) > 1:
        nodes.append(helper.make_node("Concat", names, [x := "features"], axis=1))
    for i in range(len(hidden)):
        nodes.append(helper.make_node("Gemm", [x, f"w{i}"], [f"sum{i}"]))
        nodes.append(helper.make_node("Relu", [f"sum{i}"], [x := f"hidden{i}"]))
    for i, name in enumerate(heads, len(hidden)):
        nodes.append(helper.make_node("Gemm", [x, f"w{i}"], ["column" if name == "value" else name]))
    constants = [numpy_helper.from_array(matrix, f"w{i}") for i, matrix in enumerate(matrices)]
    if value:
        constants.append(numpy_helper.from_array(np.array([-1]), "rows"))
        nodes.append(helper.make_node("Reshape", ["column", "rows"], ["value"]))
    graph = helper.make_graph(
        nodes,
        "policy",
        [
            helper.make_tensor_value_info(path, helper.np_dtype_to_tensor_dtype(leaf.dtype), ["N", *leaf.shape])
            for path, leaf in leaves
        ],
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N"] if name == "value" else ["N", width])
            for name, width in heads.items()
        ],
        constants,
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.checker.check_model(model)
    return _bundle(description, (NETWORK, model.SerializeToString()), forward, observation_ranges=observation_ranges)


def cartpole_bundle(gains=(0.5, 1.0, 10.0, 2.0)):
    """A linear controller: it pushes right when gains . observation > 0. The default balances for all 500 steps."""
    weights = [np.stack([np.zeros(4), gains], axis=1)]
    return network_bundle(CARTPOLE_SPACE, hidden=(), weights=weights, env=CARTPOLE, action_names=("Left", "Right"))
