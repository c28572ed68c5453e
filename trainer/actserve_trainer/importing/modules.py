"""torch modules."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import distributions

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array, Dict, Discrete, MultiDiscrete, Space, Tuple, leaves, unflatten
from actserve_trainer.importing.conversion import Converted, Given, summary
from actserve_trainer.importing.feeds import Feed, width
from actserve_trainer.importing.given_spaces import random_leaves
from actserve_trainer.importing.networks import convert_network
from actserve_trainer.importing.torch_export import export, frozen_copy

Call: TypeAlias = Callable[[torch.nn.Module, tuple[torch.Tensor, ...]], Any]
"""Passes the tensors of some feeds to a module."""

_FLOAT, _INDEX = np.dtype(np.float32), np.dtype(np.int64)


class _Plain(torch.nn.Module):
    """The module with tensors alone going in and coming out."""

    def __init__(self, module: torch.nn.Module, call: Call) -> None:
        super().__init__()
        self.module, self._call = module, call

    def named(self, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs = _by_name(self._call(self.module, tuple(map(torch.tensor, inputs.values()))))
        return {name: tensor.detach().numpy() for name, tensor in outputs.items()}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(_by_name(self._call(self.module, tensors)).values())


def convert_module(module: torch.nn.Module, given: Given) -> Converted:
    space = given.observation_space
    if space is None:
        raise InvalidInput("a torch module does not say what the observations are: pass env, or observation_space")
    module = frozen_copy(module)
    plain, feeds, names = _fitting_call(module, space)

    def inputs(rows: int) -> dict[str, Array]:
        return {feed.name: feed.values(random_leaves(space, rows)) for feed in feeds}

    try:
        model = export(plain, inputs(3), names, any_batch=True)
    except InvalidInput:  # it may have been written for one observation at a time
        model = export(plain, inputs(1), names, any_batch=False)
    return convert_network("torch", model, plain.named, feeds, space, given)


def _fitting_call(module: torch.nn.Module, space: Space) -> tuple[_Plain, list[Feed], list[str]]:
    """The first way of passing an observation that the module accepts, and the names of what it gives."""
    observation = random_leaves(space, 1)
    failures = []
    for label, feeds, call in _calls(space):
        plain = _Plain(module, call)
        try:
            return plain, feeds, list(plain.named({feed.name: feed.values(observation) for feed in feeds}))
        except InvalidInput:
            raise
        except Exception as error:  # users' code can raise anything
            failures.append(f"{label}: {summary(error)[:200]}")
    raise InvalidInput(f"the module does not take a batch of observations ({space}). {'; '.join(failures)}")


def _calls(space: Space) -> Iterator[tuple[str, list[Feed], Call]]:
    parts = {i: leaf for i, (_, leaf) in enumerate(leaves(space))}
    countable = [isinstance(leaf, Discrete | MultiDiscrete) for leaf in parts.values()]
    own = [
        Feed(f"input_{i}", _INDEX if countable[i] else _FLOAT, (-1, *leaf.shape), {i: leaf}, one_hot=False)
        for i, leaf in parts.items()
    ]
    yield "As it is", own, lambda module, tensors: module(unflatten(space, iter(tensors)))
    if isinstance(space, Dict):
        yield "as keywords", own, lambda module, tensors: module(**unflatten(space, iter(tensors)))
    if isinstance(space, Tuple):
        yield "as arguments", own, lambda module, tensors: module(*unflatten(space, iter(tensors)))
    for one_hot in (True, False) if any(countable) else (False,):
        flat = Feed("input", _FLOAT, (-1, width(parts, one_hot)), parts, one_hot)
        yield "one-hot" if one_hot else "as flat floats", [flat], lambda module, tensors: module(*tensors)


def _by_name(result: Any, name: str = "output") -> dict[str, torch.Tensor]:
    match result:
        case torch.Tensor():
            return {name: result}
        case distributions.Independent():
            return _by_name(result.base_dist)
        case distributions.Categorical():
            return {"logits": result.logits}
        case distributions.Normal():
            return {"mean": result.loc, "log_std": result.scale.log()}
        case Mapping():
            items = [(str(key), part) for key, part in result.items()]
        case tuple() | list():
            keys = getattr(result, "_fields", [f"{name}_{i}" for i in range(len(result))])
            items = list(zip(keys, result, strict=True))
        case _:
            raise InvalidInput(f"the module gives {brief(result)}, but tensors, a Categorical or a Normal are needed")
    return {inner: tensor for key, part in items if part is not None for inner, tensor in _by_name(part, key).items()}
