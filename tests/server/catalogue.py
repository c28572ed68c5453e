"""One policy for each kind of space and output, in a store that tests only read."""

import numpy as np

from actserve_policy import Store
from actserve_policy.bundle.manifest import Range
from actserve_policy.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from tests.bundles import cartpole_bundle, cliff_bundle, network_bundle, table_bundle

STOCK = Dict({"stock": Box.of(0, 100, [1]), "day": Discrete(7)})
NESTED = Tuple((Discrete(3, start=-1), Dict({"flags": MultiBinary((3,)), "dice": MultiDiscrete.of([[2, 3], [4, 5]])})))
UNEVEN = Box.of([-1, 0], [0.5, 3], [2])
MIXED = Dict({"move": Discrete(3, start=-1), "hand": Tuple((UNEVEN, MultiDiscrete.of([2, 2])))})


def bundles():
    q_values = np.random.default_rng(0).normal(size=(5, 3))
    return {
        "cliffwalking-sarsa": cliff_bundle(),
        "cartpole-a2c": cartpole_bundle(),
        "masked": table_bundle(q_values, Discrete(5, start=-2), Discrete(3, start=10), needs_mask=True),
        "deep": network_bundle(
            action_space=Discrete(5, start=-2),
            hidden=(256, 256),
            value=True,
            observation_ranges={"observation": Range(low=[-1], high=[1])},
        ),
        "stock": network_bundle(STOCK, Discrete(3), "q_values"),
        "nested": network_bundle(NESTED, MultiDiscrete.of([2, 3], start=1)),
        "image": network_bundle(Box.of(0, 255, [12, 12, 3], np.uint8)),
        "clipped": network_bundle(Box.of(-1, 1, [2, 2], np.float64), UNEVEN, "gaussian", value=True),
        "mixed": network_bundle(action_space=MIXED, output="logits+gaussian", value=True),
        "squashed": network_bundle(action_space=UNEVEN, output="squashed_gaussian"),
        "steady": network_bundle(Box.of(-1, 1, []), Box.of(-1, 1, [9, 9]), "action"),
    }


BUNDLES = bundles()
NAMES = sorted(BUNDLES)
EXAMPLES = {name: dict(bundle.manifest.info(name, 1).example) for name, bundle in BUNDLES.items()}


def publish(models):
    store = Store(models)
    for name, bundle in BUNDLES.items():
        store.publish(name, bundle)
    return store
