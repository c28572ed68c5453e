"""Layers with orthogonal first weights (Saxe et al., 2014), which keep a signal's size from layer to layer."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import elu_, linear

from actserve_trainer.networks.modules import Linear

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh_, "relu": torch.relu_, "elu": elu_}

Layer = TypeVar("Layer", bound=nn.Linear | nn.Conv2d)


def orthogonal(layer: Layer, gain: float = math.sqrt(2)) -> Layer:
    assert layer.bias is not None
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class HiddenLayers(nn.ModuleList):
    """Linear layers, each followed by the activation. The first width is the input's."""

    def __init__(self, widths: Sequence[int], activation: str) -> None:
        super().__init__(orthogonal(Linear(inputs, outputs)) for inputs, outputs in pairwise(widths))
        self.activate = _ACTIVATIONS[activation]
        self.in_bfloat16 = False

    def forward(self, x: Tensor) -> Tensor:
        if self.in_bfloat16:
            x = x.bfloat16()
            for layer in self:
                weight, bias = layer.parameters()
                x = self.activate(linear(x, weight.bfloat16(), bias.bfloat16()))
            return x.float()
        for layer in self:
            x = self.activate(layer.forward(x))
        return x


@contextmanager
def in_bfloat16(stacks: Sequence[HiddenLayers]) -> Iterator[None]:
    """Within the block these layers compute in bfloat16. Their weights stay float32, and so do all later layers."""
    for layers in stacks:
        layers.in_bfloat16 = True
    try:
        yield
    finally:
        for layers in stacks:
            layers.in_bfloat16 = False
