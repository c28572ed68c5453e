"""`--encoder FILE.py:NAME`: a user's own module in place of the built-in encoder."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from actserve_evaluation.environments.user_code import cause_of, find_function
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box, Dict, Shape, Space, Tuple, choices, unflatten
from actserve_trainer.networks.layout import ObservationLayout

_TRIAL_ROWS = 3


class UserEncoder(nn.Module):
    """Gives the module float32 tensors in the observation's own structure.

    The module stays in evaluation mode, so that an action never depends on the rest of its batch, and an update
    judges the very policy that acted.
    """

    def __init__(self, source: str, space: Space, layout: ObservationLayout, frames: int) -> None:
        super().__init__()
        self.space = space
        self.layout = layout
        self.frames = frames
        self.shapes = _shapes(layout, frames)
        # A row's features are the elements of all Boxes, and then all one-hot codes.
        self.feature_order = sorted(layout.in_rows, key=lambda index: not isinstance(layout.leaves[index][1], Box))
        make = find_function(source)
        try:
            self.module = self._made(make)
            self.width = self._checked_width()
        except Exception as error:  # users' code can raise anything
            cause = error if isinstance(error, InvalidInput) else cause_of(error)
            raise InvalidInput(f"the encoder {source} does not work: {cause}") from error

    def forward(self, inputs: list[Tensor]) -> Tensor:
        layout = self.layout
        parts = {}
        if layout.elements:
            rows, *inputs = inputs
            widths = [math.prod(self.shapes[index]) // self.frames for index in self.feature_order]
            columns = rows.reshape(-1, self.frames, layout.features).split_with_sizes(widths, 2)
            for index, features in zip(self.feature_order, columns, strict=True):
                parts[index] = features.reshape(-1, *self.shapes[index])
        for image, pixels in zip(layout.images, inputs, strict=True):
            parts[image.leaf] = pixels.float() / image.brightest
        encoded: Tensor = self.module(unflatten(self.space, (parts[index] for index in sorted(parts))))
        return encoded

    def batch_norms(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if getattr(layer, "track_running_stats", False)]

    def observe(self, inputs: list[Tensor]) -> None:
        """Takes a batch into the running statistics of any BatchNorm layers."""
        layers = self.batch_norms()
        if layers and len(inputs[0]) > 1:
            for layer in layers:
                layer.train()
            self(inputs)
            self.module.eval()

    def _made(self, make: Any) -> nn.Module:
        takes_space = any(given.default is given.empty for given in _named_parameters(make))
        module = make(_as_gymnasium(self.space, iter(self.shapes))) if takes_space else make()
        if not isinstance(module, nn.Module):
            raise InvalidInput(f"it gave a {type(module).__name__}, but a torch.nn.Module is needed")
        return module.eval()

    @torch.no_grad()
    def _checked_width(self) -> int:
        """Refuses now what would train on nonsense, or be served as another policy than was trained."""
        batch = unflatten(self.space, (torch.rand(_TRIAL_ROWS, *shape) for shape in self.shapes))
        features = self.module(batch)
        if not (isinstance(features, Tensor) and features.ndim == 2 and len(features) == _TRIAL_ROWS):
            found = f"shape {list(features.shape)}" if isinstance(features, Tensor) else f"a {type(features).__name__}"
            raise InvalidInput(f"it gave {found} for {_TRIAL_ROWS} observations, but [N, features] is needed")
        first = torch.utils._pytree.tree_map(lambda leaf: leaf[:1], batch)
        if not torch.allclose(self.module(first), features[:1], rtol=1e-3, atol=1e-4):
            raise InvalidInput(
                "its features for an observation depend on the rest of the batch, on earlier calls or on chance."
                " Keep axis 0 for the batch, as with batch_first=True, and leave memory to `memory=`"
            )
        return features.shape[1]


def _named_parameters(make: Any) -> list[inspect.Parameter]:
    parameters = inspect.signature(make).parameters.values()
    return [given for given in parameters if given.kind not in (given.VAR_POSITIONAL, given.VAR_KEYWORD)]


def _shapes(layout: ObservationLayout, frames: int) -> list[Shape]:
    """Of each leaf, as the module gets it."""
    stacked = (frames,) if frames > 1 else ()
    shapes = []
    for _, leaf in layout.leaves:
        shapes.append(stacked + (leaf.shape if isinstance(leaf, Box) else (sum(choices(leaf)[0]),)))
    for image in layout.images:
        shapes[image.leaf] = (frames * image.shape[0], *image.shape[1:])
    return shapes


def _as_gymnasium(space: Space, shapes: Iterator[Shape]) -> gymnasium.Space[Any]:
    if isinstance(space, Tuple):
        return gymnasium.spaces.Tuple([_as_gymnasium(item, shapes) for item in space.items])
    if isinstance(space, Dict):
        return gymnasium.spaces.Dict([(name, _as_gymnasium(entry, shapes)) for name, entry in space.entries.items()])
    return gymnasium.spaces.Box(-np.inf, np.inf, next(shapes))
