"""The layers of a network as it was stored before its weights had names, in bundles and checkpoints alike."""

import numpy as np
from torch import nn

from actserve_policy.spaces import Array
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays

LOG_STD = "heads.0.log_std"
_CONSTANT_SCALE = 0.999e6  # 1e-12 was added to each variance, so a constant was scaled by a million


def weight_names(policy: PolicyNetwork, *parts: str) -> list[str]:
    """Of those parts, in that order. Within a part the order has not changed."""
    modules: dict[str, nn.Module | None] = {part: getattr(policy, part) for part in parts}
    return [name for part, module in modules.items() if module for name, _ in module.named_parameters(part)]


def preprocessing(policy: PolicyNetwork, mean: Array | None, scale: Array | None) -> Arrays:
    """The normaliser, and the images' brightest value, which was always 255."""
    arrays: Arrays = {name: np.array(255, np.float32) for name in policy.state_dict() if name.endswith(".brightest")}
    if mean is not None and scale is not None:
        arrays["preprocessor.rows.normalizer.mean"] = mean
        arrays["preprocessor.rows.normalizer.scale"] = np.where(scale < _CONSTANT_SCALE, scale, 0)
    return arrays
