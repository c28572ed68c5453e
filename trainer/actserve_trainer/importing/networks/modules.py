"""torch modules, TorchScript included."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import distributions
from torch.jit._fuser import optimized_execution
from torch.utils import _pytree as pytree

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Array, Box, Dict, Space, Tuple, leaves, mask_size, unflatten
from actserve_trainer.importing.conversion import Converted, ImportOptions, summary
from actserve_trainer.importing.given_spaces import random_leaves
from actserve_trainer.importing.networks import module_state
from actserve_trainer.importing.networks.conversion import SourceNetwork, convert_network
from actserve_trainer.importing.networks.feeds import Feed, GraphInput, is_categorical, width
from actserve_trainer.importing.networks.masks import is_mask
from actserve_trainer.importing.networks.memories import Memory
from actserve_trainer.importing.networks.robots import RSL_RL_EXPORTERS, with_own_actions
from actserve_trainer.importing.networks.torch_export import export, frozen_copy

Arguments: TypeAlias = Callable[[list[torch.Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]
"""Arranges the tensors of some feeds as a module's positional and named arguments."""

_FLOAT = np.dtype(np.float32)
_INDEX = np.dtype(np.int64)


class _TensorsOnly(torch.nn.Module):
    """The module with tensors alone going in and coming out: the feeds', any mask, then its state.

    Making one runs the module, and so raises whatever that does if the arguments do not suit it.
    """

    def __init__(
        self, module: torch.nn.Module, space: Space, feeds: list[Feed], arguments: Arguments, mask: GraphInput | None
    ) -> None:
        super().__init__()
        self.module = frozen_copy(module)
        self.feeds = feeds
        self._arguments = arguments
        self.first_output = "actions" if _is_rsl_rl(module) else "output"
        observation = [torch.tensor(feed.values(random_leaves(space, 1))) for feed in feeds]
        positional, named = arguments(observation)
        further = module_state.further_arguments(module, len(positional), list(named))
        self._mask_name = next((name for name in further if is_mask(name)), "") if mask else ""
        self.mask = mask if self._mask_name else None
        further.pop(self._mask_name, None)
        tensors = observation + ([torch.tensor(np.ones_like(self.mask.zeros()))] if self.mask else [])

        self._returned = module_state.find_returned(self.module, lambda more: self._call(tensors, more), further)
        start = self._returned.start if self._returned else {}
        self.module = frozen_copy(module)
        self.kept = module_state.find_kept(self.module, lambda: self._call(tensors, start))
        kept = [module_state.get_kept(self.module, path) for path in self.kept]
        state, self._layout = pytree.tree_flatten((self._returned.example if self._returned else [], kept))
        self.memories = [
            Memory(f"state_in_{i}", f"state_out_{i}", tuple(tensor.shape), tensor.detach().numpy().dtype)
            for i, tensor in enumerate(state)
        ]
        from_zeros = self._named([*tensors, *map(torch.zeros_like, state)])
        self.names = list(from_zeros)
        if state:
            self._check_starts_at_zero(module, tensors, start, from_zeros)

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        outputs = self._named([torch.tensor(inputs[name]) for name in self.input_names])
        return {name: tensor.detach().numpy() for name, tensor in outputs.items()}

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._named(list(tensors)).values())

    @property
    def input_names(self) -> list[str]:
        masks = [self.mask.name] if self.mask else []
        return [feed.name for feed in self.feeds] + masks + [memory.input for memory in self.memories]

    def _call(self, tensors: list[torch.Tensor], more: Mapping[str, Any]) -> Any:
        positional, named = self._arguments(tensors[: len(self.feeds)])
        mask = {self._mask_name: tensors[len(self.feeds)]} if self.mask else {}
        # TorchScript would specialise on the arguments of failed tries, and fuse operators that the export must see.
        with optimized_execution(False):
            return self.module(*positional, **named, **mask, **pytree.tree_map_only(torch.Tensor, torch.clone, more))

    def _named(self, tensors: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        passed, kept = pytree.tree_unflatten(tensors[len(tensors) - len(self.memories) :], self._layout)
        for path, value in zip(self.kept, kept, strict=True):
            module_state.set_kept(self.module, path, pytree.tree_map(torch.clone, value))
        keys = self._returned.keys if self._returned else {}
        result = self._call(tensors, dict(zip(keys, passed, strict=True)))
        state = [result[key] for key in keys.values()] + [module_state.get_kept(self.module, p) for p in self.kept]
        following = (tensor.clone() for tensor in pytree.tree_leaves(state))
        return self._outputs(result) | {m.output: tensor for m, tensor in zip(self.memories, following, strict=True)}

    def _outputs(self, result: Any) -> dict[str, torch.Tensor]:
        return _by_name(result, self.first_output, list(self._returned.keys.values()) if self._returned else [])

    def _check_starts_at_zero(
        self, original: torch.nn.Module, tensors: list[torch.Tensor], start: dict[str, Any], zero: Mapping[str, Any]
    ) -> None:
        """A bundle's memory starts at zero, so a first state that the module makes from None must be zeros too."""
        for path in self.kept:
            made_later = path not in dict(module_state.tensors_of(original))
            zeros = pytree.tree_map(torch.zeros_like, module_state.get_kept(self.module, path))
            module_state.set_kept(self.module, path, None if made_later else zeros)
        own = self._outputs(self._call(tensors, start))
        if not module_state.same(own, {name: zero[name] for name in own}):
            raise InvalidInput(
                "the module starts an episode with a state that is not zeros, or answers at random, and a bundle's"
                " memory starts at zero. Have it carry the difference from its first state, and give its distribution"
            )


def convert_module(module: torch.nn.Module, given: ImportOptions) -> Converted:
    space = given.observation_space or _space_of(module, given)
    wrapped = _fitting_call(module, space, given)
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())

    def inputs(rows: int) -> dict[str, Array]:
        mask = {wrapped.mask.name: np.ones_like(wrapped.mask.zeros()).repeat(rows, axis=0)} if wrapped.mask else {}
        state = {memory.input: np.zeros(memory.shape, memory.dtype) for memory in wrapped.memories}
        return {feed.name: feed.values(random_leaves(space, rows)) for feed in wrapped.feeds} | mask | state

    model = None
    if not (scripted or wrapped.memories):
        with contextlib.suppress(InvalidInput):  # it may have been written for one observation at a time
            model = export(wrapped, inputs(3), wrapped.names, any_batch=True)
    model = model or export(wrapped, inputs(1), wrapped.names, any_batch=False, record=scripted or bool(wrapped.kept))
    source = SourceNetwork(
        algorithm="torch",
        model=model,
        run=wrapped.run,
        space=space,
        feeds=wrapped.feeds,
        memories=wrapped.memories,
        mask=wrapped.mask,
    )
    return convert_network(source, with_own_actions(given) if _is_rsl_rl(module) else given)


def _is_rsl_rl(module: torch.nn.Module) -> bool:
    return getattr(module, "original_name", type(module).__name__) in RSL_RL_EXPORTERS


def _space_of(module: torch.nn.Module, given: ImportOptions) -> Space:
    """A row of floats, if the module takes rows of just one length: that of a layer's inputs."""
    lengths = {weights.shape[1] for weights in module.parameters() if weights.dim() == 2}

    def takes(length: int) -> bool:
        with contextlib.suppress(InvalidInput):
            return _fitting_call(module, Box.of(-np.inf, np.inf, (length,)), given) is not None
        return False

    fitting = [length for length in lengths | {length + 1 for length in lengths} if takes(length)]
    if len(fitting) != 1:
        raise InvalidInput("the module does not say what the observations are: pass `env=`, or `observation_space=`")
    return Box.of(-np.inf, np.inf, fitting)


def _fitting_call(module: torch.nn.Module, space: Space, given: ImportOptions) -> _TensorsOnly:
    """The first way of passing an observation, and a mask, that the module accepts."""
    actions = mask_size(given.action_space) if given.action_space else 0
    masks = [GraphInput("mask", np.dtype(dtype), (1, actions)) for dtype in (np.float32, bool)] if actions else [None]
    failures = {}
    for label, feeds, arguments in _calls(space):
        for mask in masks:
            try:
                return _TensorsOnly(module, space, feeds, arguments, mask)
            except InvalidInput:
                raise
            except Exception as error:  # users' code can raise anything
                failures[label] = f"{label}: {_cause(error)}"
    raise InvalidInput(
        f"the module does not take a batch of observations ({space}): give the space that it was trained on, or wrap"
        f" it in a module that takes this one. Several images for one list need a Tuple. If its trainer also wrote an"
        f" ONNX file, import that, which names its inputs. {'; '.join(failures.values())}"
    )


def _cause(error: Exception) -> str:
    """TorchScript follows a wrong argument with its values, and puts a listing of its code before other causes."""
    text = str(error)
    if text.startswith("forward()"):
        return text.partition("\n")[0].partition(" Declaration:")[0][:200]
    return summary(error, last_line=True)[:200]


def _calls(space: Space) -> Iterator[tuple[str, list[Feed], Arguments]]:
    parts = {i: leaf for i, (_, leaf) in enumerate(leaves(space))}
    own = [
        Feed(f"input_{i}", _INDEX if is_categorical(leaf) else _FLOAT, (-1, *leaf.shape), {i: leaf}, one_hot=False)
        for i, leaf in parts.items()
    ]
    yield "As it is", own, lambda tensors: ((unflatten(space, iter(tensors)),), {})
    if isinstance(space, Dict):
        yield "as keywords", own, lambda tensors: ((), unflatten(space, iter(tensors)))
    if isinstance(space, Tuple):
        yield "as arguments", own, lambda tensors: (unflatten(space, iter(tensors)), {})
    if camera := _vector_and_images(space, own):
        yield "as a vector and a list of images", camera, lambda tensors: ((tensors[0], tensors[1:]), {})
    for one_hot in (True, False) if any(map(is_categorical, parts.values())) else (False,):
        flat = Feed("input", _FLOAT, (-1, width(parts, one_hot)), parts, one_hot)
        yield "one-hot" if one_hot else "as flat floats", [flat], lambda tensors: (tuple(tensors), {})


def _vector_and_images(space: Space, feeds: list[Feed]) -> list[Feed]:
    """The feeds in the order of rsl_rl's `forward(vector, [images])`, if they are such and that order is certain."""
    vectors = [feed for feed in feeds if len(feed.shape) == 2]
    images = [feed for feed in feeds if len(feed.shape) == 4]
    if len(vectors) != 1 or not images or len(images) != len(feeds) - 1:
        return []
    if len(images) > 1 and not isinstance(space, Tuple):  # a Dict sorts its entries by name
        return []
    return vectors + images


def _by_name(result: Any, name: str = "output", skipped: Sequence[Any] = ()) -> dict[str, torch.Tensor]:
    """`skipped` are the keys, or places, of the items that are state."""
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
            items = [(str(key), part) for key, part in result.items() if key not in skipped]
        case tuple() | list():
            keys = getattr(result, "_fields", [f"{name}_{i}" for i in range(len(result))])
            items = [item for i, item in enumerate(zip(keys, result, strict=True)) if i not in skipped]
        case _:
            raise InvalidInput(f"the module gives {brief(result)}, but tensors, a Categorical or a Normal are needed")
    found = [(key, *named) for key, part in items if part is not None for named in _by_name(part, key).items()]
    uses = Counter(inner for _, inner, _ in found)  # two Categoricals both give "logits"
    return {inner if uses[inner] == 1 else f"{key}.{inner}": tensor for key, inner, tensor in found}
