"""Spaces that a user gives directly."""

import ast
from collections import OrderedDict
from functools import partial
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Space

SpaceLike: TypeAlias = str | gymnasium.Space[Any] | Space


def _box(low: Any, high: Any, shape: Any = None, dtype: Any = "float32") -> Any:
    low, high = (np.array(bound, dtype) if isinstance(bound, tuple) else bound for bound in (low, high))
    return gymnasium.spaces.Box(low, high, shape, dtype)


_CONSTRUCTORS: dict[str, Any] = {
    "Discrete": gymnasium.spaces.Discrete,
    "MultiDiscrete": gymnasium.spaces.MultiDiscrete,
    "MultiBinary": gymnasium.spaces.MultiBinary,
    "Dict": gymnasium.spaces.Dict,
    "Tuple": lambda *items: gymnasium.spaces.Tuple(items[0] if isinstance(items[0], tuple) else items),
    "Box": _box,
}


def read_space(space: SpaceLike, *, sort_keys: bool = True) -> Space:
    """Text is gymnasium's spelling, such as `Box(-1, 1, (3,))`. It is parsed, never run.

    gymnasium sorts the entries of `Dict({...})`. Without `sort_keys`, they stay in the order that they are written in.
    """
    if isinstance(space, Space):
        return space
    if not isinstance(space, str):
        return from_gymnasium(space)
    try:
        return from_gymnasium(_value(ast.parse(space.strip(), mode="eval").body, dict if sort_keys else OrderedDict))
    except InvalidInput:
        raise
    except Exception as error:  # gymnasium's constructors can raise anything
        why = " ".join(str(error).split())[:400] or type(error).__name__
        raise InvalidInput(
            f'{brief(space)} is not a space such as "Discrete(4)" or "Box(-1, 1, (3,))": {why}'
        ) from error


def _value(node: ast.expr, mapping: type[dict[Any, Any]]) -> Any:
    inner = partial(_value, mapping=mapping)
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), arguments, keywords) if name in _CONSTRUCTORS:
            return _CONSTRUCTORS[name](*map(inner, arguments), **{str(k.arg): inner(k.value) for k in keywords})
        case ast.Name(name) | ast.Attribute(_, name):
            return np.inf if name == "inf" else np.dtype(name)
        case ast.UnaryOp(ast.USub(), operand):
            return -inner(operand)
        case ast.Tuple(items) | ast.List(items):
            return tuple(map(inner, items))
        case ast.Dict(keys, values):
            return mapping((key and inner(key), inner(value)) for key, value in zip(keys, values, strict=True))
        case ast.Constant(value):
            return value
    raise ValueError(f"{ast.unparse(node)} is none of {', '.join(_CONSTRUCTORS)}, a number or a dtype")
