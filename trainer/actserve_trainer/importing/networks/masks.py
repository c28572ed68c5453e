"""A network with a mask input is served with every action allowed, and the call's mask is applied to what it gives.

That is only right if the network uses its mask for nothing else, which is checked here.
"""

import re
from collections.abc import Callable, Mapping

import numpy as np

from actserve_policy.description import OUTPUT_NAMES
from actserve_policy.errors import InvalidInput
from actserve_policy.heads import Categorical
from actserve_policy.spaces import Array, Space, mask_size
from actserve_trainer.exporting.checks import random_masks
from actserve_trainer.importing.networks.composite import discrete_part
from actserve_trainer.importing.networks.feeds import GraphInput

_MASK = re.compile(
    r"((valid|legal|available|avail|allowed)_)?((action_?)?masks?|actions?_masks?)|(legal|avail)_actions"
)
_WAY_OUT = "give the observation space an entry for it, with `observation_space=` and `graph_inputs=`"
_SCORES = (*OUTPUT_NAMES["logits"], *OUTPUT_NAMES["q_values"])


def is_mask(name: str) -> bool:
    return _MASK.fullmatch(name.lower().partition(":")[0]) is not None


def check_mask(port: GraphInput, space: Space, rows: int, source: Callable[[Array], Mapping[str, Array]]) -> None:
    """`source` gives a bundle's outputs on some steps, with a mask for each of those rows."""
    discrete = discrete_part(space)
    if discrete is None or port.zeros().size != mask_size(space):
        raise InvalidInput(f"the input {port} does not have an entry for each action ({space}): {_WAY_OUT}")
    head = Categorical(discrete)
    masks = random_masks(space, rows)
    with np.errstate(invalid="ignore"):
        with_masks, all_allowed, none_allowed = (
            source(mask) for mask in (masks, np.ones_like(masks), np.zeros_like(masks))
        )
        name = next(name for name in _SCORES if name in with_masks)
        forbidden = head.greedy([with_masks[name]], None) != head.greedy([with_masks[name]], masks)
        if (
            forbidden.reshape(rows, -1).any(axis=1)[~masks.all(axis=1)].all()
            and np.ptp(none_allowed[name], axis=0).any()
        ):
            raise InvalidInput(f"the input {port} takes 1 for a forbidden action, not an allowed one: {_WAY_OUT}")
        # Large scores would put all the weight on one action, and hide any change that leaves it the best.
        scale = max(1.0, float(np.nan_to_num(all_allowed[name].std())))
        with_masks, all_allowed = (
            {**outputs, name: np.asarray(head.details([outputs[name] / scale], masks, None).probabilities)}
            for outputs in (with_masks, all_allowed)
        )
    if not all(np.allclose(with_masks[key], all_allowed[key], rtol=1e-4, atol=1e-4) for key in with_masks):
        raise InvalidInput(
            f"the network does more with its mask, the input {port}, than rule actions out. Have it give a score for"
            f" each action that does not depend on the others' masks, or {_WAY_OUT}"
        )
