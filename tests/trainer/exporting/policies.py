"""A policy of every kind that can be made without torch, each published under the name of its kind."""

import shutil

import numpy as np
import onnx

from actserve_policy import Store
from actserve_policy.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from actserve_trainer.importing import import_policy
from tests.bundles import network_bundle, table_bundle
from tests.commands import ROOT
from tests.recurrent import Recurrent
from tests.trainer.importing.graphs import graph

UNEVEN = Box.of([-1, 0, -0.1], [3, 0.5, 0.1], [3])
DIALS = MultiDiscrete((2, 2), (3, 2, 4, 3), (-1, 0, 5, 0), np.dtype(np.int32))
SENSORS = Dict({"day": Discrete(7, 1), "stock": Box.of(0, 30, [2], np.float64), "open": MultiBinary((2, 2))})
MIXED = Dict({"steer": UNEVEN, "gear": Discrete(3, -1), "more": Tuple((MultiBinary((2,)), Box.of(0, 9, [], int)))})
STORED = ROOT / "tests" / "stored"


def _random(*shape):
    return np.random.default_rng(0).normal(size=shape)


def _half_unseen(states, actions):
    """Training leaves zeros in the states that it never met."""
    return _random(states, actions) * (np.arange(states) % 2)[:, None]


BUNDLES = {
    "table-with-ties": lambda: table_bundle(_random(40, 4).round(), Discrete(40, -5), Discrete(4, -2), epsilon=0.3),
    "table-beyond-float32": lambda: table_bundle(1e300 * (1 + 1e-12 * _random(40, 4))),
    "table-of-tuples": lambda: table_bundle(_half_unseen(60, 3), Tuple((Discrete(5, 2), MultiDiscrete.of([4, 3])))),
    "table-of-a-box": lambda: table_bundle(_random(100**2, 2), Box.of(0, 99, [2], np.uint8), epsilon=0),
    "table-with-masks": lambda: table_bundle(_half_unseen(20, 5), needs_mask=True, epsilon=1),
    "table-holding-masks": lambda: table_bundle(
        _random(9, 4), Dict({"action_mask": MultiBinary((4,)), "room": Discrete(9)}), needs_mask=True
    ),
    "logits": lambda: network_bundle(SENSORS, Discrete(5, 3), value=True, action_names=tuple("abcde")),
    "logits-with-masks": lambda: network_bundle(action_space=DIALS, needs_mask=True),
    "logits-holding-masks": lambda: network_bundle(
        Dict({"x": UNEVEN, "action_mask": Tuple((MultiBinary((3,)), MultiBinary((2,))))}),
        MultiDiscrete.of([3, 2]),
        needs_mask=True,
    ),
    "logits-far-apart": lambda: network_bundle(action_space=Discrete(3), hidden=(), weights=[1e30 * _random(4, 3)]),
    "bits": lambda: network_bundle(Box.of(0, 255, [6, 5, 3], np.uint8), MultiBinary((2, 3))),
    "q-network": lambda: network_bundle(action_space=Discrete(6), output="q_values"),
    "inverse-gap": lambda: network_bundle(
        action_space=Discrete(5, 1), output="inverse_gap", hidden=(), weights=[9 * _random(4, 5)]
    ),
    "gaussian": lambda: network_bundle(action_space=UNEVEN, output="gaussian"),
    "gaussian-unbounded": lambda: network_bundle(
        action_space=Box.of(-np.inf, np.inf, [2, 2], np.float64), output="gaussian"
    ),
    "gaussian-whole": lambda: network_bundle(action_space=Box.of(-2, 2, [3], np.int8), output="gaussian"),
    "gaussian-halves": lambda: network_bundle(
        Box.of(-9, 9, [4], np.float16), Box.of(-1, 1, [2], np.float16), output="gaussian"
    ),
    "squashed": lambda: network_bundle(action_space=UNEVEN, output="squashed_gaussian"),
    "action": lambda: network_bundle(action_space=UNEVEN, output="action"),
    "action-between-whole": lambda: network_bundle(
        Discrete(12, -6), Box.of(-2, 2, [1], np.int64), "action", hidden=(), weights=[[[0.5]]]
    ),
    "action-beyond-int64": lambda: network_bundle(
        action_space=Box((2,), np.dtype(np.int64), (-(2.0**63),), (2.0**63,)),
        output="action",
        hidden=(),
        weights=[1e30 * _random(4, 2)],
    ),
    "action-of-booleans": lambda: network_bundle(action_space=Box.of(0, 1, [3], bool), output="action"),
    "mixed": lambda: network_bundle(action_space=MIXED, output="logits+gaussian", needs_mask=True),
    "mixed-squashed": lambda: network_bundle(action_space=MIXED, output="logits+squashed_gaussian"),
    "mixed-deterministic": lambda: network_bundle(action_space=MIXED, output="logits+action"),
    "tuple-of-boxes": lambda: network_bundle(action_space=Tuple((UNEVEN, UNEVEN)), output="gaussian"),
    "memory": lambda: Recurrent(action_space=Discrete(4), needs_mask=True).bundle(),
    "memory-of-bytes": lambda: Recurrent(Box.of(0, 255, [3, 2], np.uint8), UNEVEN, "gaussian").bundle(),
}

FILES = {
    "imported-from-opset-9": (
        "(float[N, 4] x) => (float[N, 3] y)"
        " { z = MatMul(x, w) c = Clip<min=-2.0, max=2.0>(z) u = Unsqueeze<axes=[1]>(c) s = ReduceSum<axes=[1]>(u)"
        " m = Squeeze<axes=[1]>(s) y = Softmax(m) }",
        9,
        {},
    ),
    "imported-row-by-row": (
        "(float[4] x, float[3] h_in) => (float[3] y, float[3] h_out)"
        " { z = MatMul(x, w) y = Add(z, h_in) h_out = Tanh(y) }",
        11,
        {"output": "q_values", "epsilon": 0.2, "observation_space": "Box(-inf, inf, (4,))"},
    ),
    "imported-from-opset-23": (
        "(float[1, 4] obs) => (float[1, 3] actions) { z = MatMul(obs, w) actions = Elu(z) }",
        23,
        {},
    ),
}

RELEASED = {
    f"released-{folder.parent.parent.name}-{folder.name}": folder
    for kind in ("format-1", "memory", "networks", "ppo", "spaces")
    for folder in sorted((STORED / kind / "models").iterdir())
    if (folder / "1" / "manifest.json").exists()
}

KINDS = [*BUNDLES, *FILES, *RELEASED]


def publish(kind, models):
    if kind in BUNDLES:
        Store(models).publish(kind, BUNDLES[kind]())
    elif kind in FILES:
        text, opset, options = FILES[kind]
        onnx.save(graph(text, opset, w=np.float32(_random(4, 3))), file := models.parent / "source.onnx")
        import_policy(file, name=kind, models=models, **options)
    else:
        shutil.copytree(RELEASED[kind] / "1", models / kind / "1")
