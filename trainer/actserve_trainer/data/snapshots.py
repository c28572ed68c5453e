"""Tensors as the plain arrays that checkpoints and candidates hold."""

from collections.abc import Mapping

import torch
from torch import Tensor

from actserve_policy.errors import InvalidInput
from actserve_trainer.run.learner import Arrays


def save(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}


def load(tensors: Mapping[str, Tensor], arrays: Arrays) -> None:
    """Copies in place, as a CUDA graph holds these tensors' addresses."""
    for name, tensor in tensors.items():
        if name not in arrays or arrays[name].shape != tensor.shape:
            raise InvalidInput(f"the checkpoint's {name} does not fit: the environment or the device has changed")
        tensor.copy_(torch.tensor(arrays[name]))
