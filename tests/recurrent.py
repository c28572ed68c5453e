"""A network with memory, made without training: its ONNX graph, and the same sums in numpy to hold that to."""

import math

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from actserve_policy import spaces
from actserve_policy.bundle import NETWORK, Bundle, probe_model
from actserve_policy.description import OUTPUT_NAMES, Description, StateTensor
from tests.bundles import CARTPOLE, CARTPOLE_SPACE, FOUR_FLOATS, TWO_ACTIONS, random_observations


class Recurrent:
    """h' = tanh([x, the last x, started, h] W), and each output is linear in h'. The observation is one leaf."""

    def __init__(self, space=FOUR_FLOATS, action_space=TWO_ACTIONS, output="logits", width=8, seed=0, **described):
        self.description = Description(
            algorithm="ppo",
            observation_space=space,
            action_space=action_space,
            output=output,
            state=(
                StateTensor(name="frames.rows", shape=space.shape, dtype=space.dtype.name),
                StateTensor(name="started", shape=(), dtype="bool"),
                StateTensor(name="memory", shape=(width,), dtype="float32"),
            ),
            **described,
        )
        rng = np.random.default_rng(seed)
        size = math.prod(space.shape)
        scale = 1 / math.sqrt(size) / (100 if space.dtype == np.uint8 else 1)
        blocks = [(2 * size, scale), (1, 0.3), (width, 0.6 / math.sqrt(width))]
        self.cell = np.float32(np.vstack([rng.normal(0, spread, (rows, width)) for rows, spread in blocks]))
        widths = dict.fromkeys(OUTPUT_NAMES[output], self.description.output_width) | {"value": 1}
        self.heads = {name: np.float32(rng.normal(0, 0.5, (width, columns))) for name, columns in widths.items()}

    def __call__(self, batch):
        x = batch[0]
        memory = np.tanh(np.hstack([np.float32(part.reshape(len(x), -1)) for part in batch]) @ self.cell)
        state = {"next_state.frames.rows": x, "next_state.started": np.ones(len(x), bool), "next_state.memory": memory}
        return {name: memory @ head for name, head in self.heads.items()} | state

    def play(self, observations):
        """Each step's outputs over one episode, as [steps, width] arrays."""
        state = [np.zeros((1, *tensor.shape), tensor.dtype) for tensor in self.description.state]
        steps = []
        for observation in observations:
            steps.append(self([np.array([observation]), *state]))
            state = [steps[-1][f"next_state.{tensor.name}"] for tensor in self.description.state]
        return {name: np.vstack([step[name] for step in steps]) for name in self.heads}

    def graph(self):
        space = self.description.observation_space
        state = self.description.state
        node = helper.make_node

        def tensor(name, dtype, shape):
            return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["N", *shape])

        inputs = [tensor("observation", space.dtype, space.shape)]
        inputs += [tensor(f"state.{part.name}", part.dtype, part.shape) for part in state]
        nodes = [node("Cast", [given.name], [f"{given.name}/float"], to=TensorProto.FLOAT) for given in inputs]
        nodes += [node("Flatten", [f"{given.name}/float"], [f"{given.name}/flat"]) for given in inputs]
        nodes += [
            node("Concat", [f"{given.name}/flat" for given in inputs], ["features"], axis=1),
            node("Gemm", ["features", "cell"], ["sum"]),
            node("Tanh", ["sum"], ["next_state.memory"]),
            node("Identity", ["observation"], ["next_state.frames.rows"]),
            node("Or", ["state.started", "true"], ["next_state.started"]),
        ]
        constants = {"cell": self.cell, "true": np.array(True)}
        outputs = [tensor(f"next_state.{part.name}", part.dtype, part.shape) for part in state]
        for name, head in self.heads.items():
            constants[f"{name}/weights"] = weights = head[:, 0] if name == "value" else head
            nodes.append(node("MatMul", ["next_state.memory", f"{name}/weights"], [name]))
            outputs.append(tensor(name, np.float32, weights.shape[1:]))
        weights = [numpy_helper.from_array(array, name) for name, array in constants.items()]
        graph = helper.make_graph(nodes, "policy", inputs, outputs, weights)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        onnx.checker.check_model(model)
        return model

    def bundle(self, graph=None, probes=None):
        description = self.description
        observations = random_observations(description.observation_space, 4)
        masks = np.ones((4, spaces.mask_size(description.action_space)), bool) if description.needs_mask else None
        model = NETWORK, (graph or self.graph()).SerializeToString()
        return Bundle.build(description, model, probes or probe_model(description, self, observations, masks))


def balancer(sign=1):
    """It sees only the pole's angle, and so has to remember the last one. Its episodes differ in length."""
    model = Recurrent(CARTPOLE_SPACE, env=CARTPOLE)
    model.cell[:8] = 0
    model.cell[8:, 0] = 0
    model.heads["logits"][:] = 0
    model.cell[[2, 6, 9], 0] = (10, -5, 0.3)
    model.heads["logits"][0, 1] = sign
    return model
