"""From a preprocessor's inputs to one vector of features."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from actserve_trainer.networks.layers import orthogonal
from actserve_trainer.networks.layout import Image, ObservationLayout
from actserve_trainer.networks.rows import joined

IMAGE_FEATURES = 256


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int
    outputs: int
    """How many values it gives."""


def convolutions(height: int, width: int) -> list[Convolution]:
    """A narrower form of the network of Mnih et al. (2015), with smaller first strides for small images."""
    plan = [(16, 8, 4), (32, 4, 2), (32, 3, 1)] if min(height, width) >= 64 else [(16, 4, 2), (32, 3, 2), (32, 3, 1)]
    layers = []
    for channels, kernel, stride in plan:
        height = (height - kernel) // stride + 1
        width = (width - kernel) // stride + 1
        layers.append(Convolution(channels, kernel, stride, channels * height * width))
    return layers


class ImageEncoder(nn.Module):
    """Three convolutions and a linear layer, each followed by ReLU."""

    def __init__(self, image: Image, frames: int) -> None:
        super().__init__()
        self.brightest = nn.Buffer(torch.tensor(float(image.brightest)))
        channels = image.shape[0] * frames
        plan = convolutions(*image.shape[1:])
        self.layers = nn.Sequential()
        for layer in plan:
            self.layers.append(orthogonal(nn.Conv2d(channels, layer.channels, layer.kernel, layer.stride)))
            self.layers.append(nn.ReLU(inplace=True))
            channels = layer.channels
        self.layers.append(nn.Flatten())
        self.layers.append(orthogonal(nn.Linear(plan[-1].outputs, IMAGE_FEATURES)))
        self.layers.append(nn.ReLU(inplace=True))

    def forward(self, pixels: Tensor) -> Tensor:
        shades = pixels.to(torch.float32, memory_format=torch.channels_last).div_(self.brightest)
        features: Tensor = self.layers(shades)
        return features


class BuiltInEncoder(nn.Module):
    """The row's features as they are, beside those of each image."""

    def __init__(self, layout: ObservationLayout, frames: int) -> None:
        super().__init__()
        self.width = encoded_width(layout, frames)
        self.first_image = 1 if layout.elements else 0
        self.images = nn.ModuleList(ImageEncoder(image, frames) for image in layout.images)

    def forward(self, inputs: list[Tensor]) -> Tensor:
        features = inputs[: self.first_image]
        for number, pixels in enumerate(inputs[self.first_image :]):
            features.append(self.images[number](pixels))
        return joined(features)


def encoded_width(layout: ObservationLayout, frames: int) -> int:
    return layout.features * frames + IMAGE_FEATURES * len(layout.images)
