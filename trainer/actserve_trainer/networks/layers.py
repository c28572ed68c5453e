"""Layers with orthogonal first weights (Saxe et al., 2014), which keep a signal's size from layer to layer."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import elu_

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh_, "relu": torch.relu_, "elu": elu_}

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class HiddenLayers(nn.ModuleList):
    """Linear layers, each followed by the activation. The first width is the input's."""

    def __init__(self, widths: Sequence[int], activation: str) -> None:
        super().__init__(orthogonal(nn.Linear(inputs, outputs)) for inputs, outputs in pairwise(widths))
        self.activate = _ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = self.activate(layer.forward(x))
        return x
