"""Finds the state of a torch module by running it: in an argument that it returns, or in tensors that it keeps."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.utils import _pytree as pytree

from actserve_policy.errors import InvalidInput, listed

ModuleCall: TypeAlias = Callable[[dict[str, Any]], Any]
"""Calls the module on one observation, with these further arguments."""

_STATE = re.compile(
    r"state|hidden|mem|carry|rnn|lstm|gru|cell|past|cache|history|^(h|c|hc|hx|cx|hxs)(_?(in|0|t|prev))?$"
)
_STATISTIC = re.compile(r"mean|var|std|count")
_MOST_LAYERS = 4


@dataclass(frozen=True)
class ReturnedState:
    """Arguments whose next values are items of the result."""

    keys: dict[str, Any]
    """By argument: the item's place in a tuple, or its key in a dict."""
    example: list[Any]
    start: dict[str, Any]
    """What the arguments are when an episode starts."""


def further_arguments(module: torch.nn.Module, positional: int, named: Sequence[str]) -> dict[str, bool]:
    """The arguments beyond the observation that are required or default to None, each with whether it is required."""
    if isinstance(module, torch.jit.ScriptModule):
        schema: Any = module.forward
        defaults = {a.name: a.default_value if a.has_default_value() else ... for a in schema.schema.arguments[1:]}
    else:
        parameters = inspect.signature(module.forward).parameters.values()
        plain = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        defaults = {p.name: ... if p.default is p.empty else p.default for p in plain}
    left = list(defaults.items())[positional:]
    return {name: value is ... for name, value in left if (value is None or value is ...) and name not in named}


def find_returned(module: torch.nn.Module, step: ModuleCall, arguments: Mapping[str, bool]) -> ReturnedState | None:
    required = [name for name in arguments if arguments[name]]
    names = [name for name in arguments if arguments[name] or _STATE.search(name.lower())] or list(arguments)[:1]
    start, result = _first_call(module, step, required)
    items = _items_of(result)
    keys = [key for key, item in items.items() if item is not None]
    found = []
    failed = 0
    windows = (
        [keys[i : i + len(names)] for i in range(len(keys) - len(names) + 1)] if len(keys) > len(names) > 0 else []
    )
    for window in windows:
        try:
            fed = {name: pytree.tree_map(_perturbed, items[key]) for name, key in zip(names, window, strict=True)}
            other = step(fed)
            changed = {key for key in keys if not same(items[key], other[key])}
        except Exception:  # users' code can raise anything
            failed += 1
            continue
        if [tensor.shape for tensor in _numbers(other)] != [tensor.shape for tensor in _numbers(result)]:
            failed += 1
            continue
        # A state affects both its own next value and the other outputs. If it is named like one, either will do.
        affected = changed & set(window), changed - set(window)
        if all(affected) or (any(affected) and all(_STATE.search(name.lower()) for name in names)):
            found.append(ReturnedState(dict(zip(names, window, strict=True)), [items[key] for key in window], start))
    if found:  # a smaller tensor, such as a value, may pass for a state by broadcasting
        return max(reversed(found), key=lambda state: sum(t.numel() for t in pytree.tree_leaves(state.example)))
    if required or (failed == len(windows) > 0 and _STATE.search(names[0].lower())):
        raise InvalidInput(
            f"the module takes {listed(names)}, which is neither the observation, its mask, nor a state that the module"
            " returns as tensors of a fixed size. Make it a part of the observation, or wrap"
            " the module in one that supplies it"
        )
    return None


def _items_of(result: Any) -> dict[Any, Any]:
    if isinstance(result, tuple | list):
        return dict(enumerate(result))
    return dict(result) if isinstance(result, Mapping) else {}


def _first_call(module: torch.nn.Module, step: ModuleCall, required: Sequence[str]) -> tuple[dict[str, Any], Any]:
    """Finds a first state that the module accepts. Its shape is unknown, so this tries zeros as wide as each layer."""
    if not required:
        return {}, step({})
    widths = sorted({size for weights in module.parameters() for size in weights.shape})
    shapes = [(*layers, 1, width) for layers in [*((n + 1,) for n in range(_MOST_LAYERS)), ()] for width in widths]
    zeros = [torch.zeros(shape) for shape in sorted(shapes, key=len)]
    for guess in (None, *zeros, *((tensor, tensor) for tensor in zeros)):
        start = dict.fromkeys(required, guess)
        with contextlib.suppress(Exception):  # users' code can raise anything
            return start, step(start)
    return {}, step({})


def find_kept(module: torch.nn.Module, step: Callable[[], Any]) -> list[str]:
    """The paths of the buffers and attributes that a call changes, if any of them reaches an output."""
    before = pytree.tree_map(torch.clone, dict(tensors_of(module)))
    step()
    step()
    now = dict(tensors_of(module))
    paths = [path for path, value in now.items() if path not in before or not same(before[path], value)]

    def with_values(change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        for path in paths:
            set_kept(module, path, pytree.tree_map(change, now[path]))
        return step()

    if not paths or same(with_values(torch.clone), with_values(_perturbed)):
        return []
    if statistics := [path for path in paths if _STATISTIC.search(path.rpartition(".")[2].lower())]:
        raise InvalidInput(
            f"the module changes {listed(statistics)} at every call, even in evaluation mode. A normaliser that goes on"
            " learning is no memory of an episode: freeze it first"
        )
    return paths


def get_kept(module: torch.nn.Module, path: str) -> Any:
    return getattr(*_holder(module, path))


def set_kept(module: torch.nn.Module, path: str, value: Any) -> None:
    setattr(*_holder(module, path), value)


def same(first: Any, second: Any) -> bool:
    """Whether two results hold the same tensors, to rounding."""
    ours, theirs = (list(_numbers(result)) for result in (first, second))
    return len(ours) == len(theirs) and all(
        a.shape == b.shape and torch.allclose(a.double(), b.double(), atol=1e-7, rtol=1e-6, equal_nan=True)
        for a, b in zip(ours, theirs, strict=True)
    )


def _numbers(result: Any) -> Iterator[torch.Tensor]:
    for leaf in pytree.tree_leaves(result):
        if isinstance(leaf, torch.distributions.Distribution):
            yield leaf.logits if isinstance(leaf, torch.distributions.Categorical) else leaf.mean
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def _holder(module: torch.nn.Module, path: str) -> tuple[torch.nn.Module, str]:
    owner, _, name = path.rpartition(".")
    return dict(module.named_modules())[owner], name


def tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    yield from module.named_buffers()
    for prefix, owner in module.named_modules():
        for name, value in vars(owner).items():
            parts = value if isinstance(value, tuple) and value else (value,)
            if all(isinstance(part, torch.Tensor) for part in parts):
                yield f"{prefix}.{name}".removeprefix("."), value


def _perturbed(tensor: torch.Tensor) -> torch.Tensor:
    """Other values of the same shape and type."""
    if not tensor.is_floating_point():
        return (tensor == 0).to(tensor.dtype)
    return tensor + 3 * torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor.dtype)
