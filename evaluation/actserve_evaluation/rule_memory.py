"""Inspects a user's rule for state that outlives a call, such as a global or a closure, which episodes would share."""

import dis
import gc
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

import gymnasium
import numpy as np

from actserve_evaluation.environments.generators import Generator
from actserve_evaluation.environments.user_code import is_library

_CONSTANTS = NoneType, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, np.ufunc
_WRAPPERS = tuple, frozenset, staticmethod, classmethod, property
_COLLECTIONS = list, dict, set, np.ndarray
_STATELESS_PACKAGES = {"builtins", "math", "numpy", "scipy", "random", "statistics", "time", "gymnasium"}
_CHANGING_OPERATIONS = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"}
_CHANGING_NAMES = {
    *("append", "extend", "insert", "pop", "popitem", "remove", "clear", "sort", "reverse", "update", "setdefault"),
    *("add", "discard", "fill", "put", "place", "putmask", "copyto", "resize", "shuffle", "at", "out", "__setitem__"),
}
_REFLECTING_NAMES = {"globals", "vars", "setattr", "getattr", "exec", "eval", "open", "__dict__", "__class__"}


def may_remember(rule: Any) -> bool:
    """Errs towards True. False means that the rule assigns nothing shared, and reads only constants."""
    reached = list(_reached(rule))
    functions = [value for value in reached if isinstance(value, FunctionType) and _is_users(value)]
    if not all(map(_is_plain, reached)) or any(map(_assigns_outside, functions)):
        return True
    code = [instruction for function in functions for instruction in _instructions(function.__code__)]
    attributes = {instruction.argval for instruction in code if instruction.opname in ("STORE_ATTR", "DELETE_ATTR")}
    # A class may set attributes of its instance, which no function or class has.
    owners = [value for value in reached if isinstance(value, FunctionType | type)]
    if attributes and not isinstance(rule, type):
        return True
    if any(hasattr(owner, name) for owner in owners for name in attributes):
        return True
    return any(isinstance(value, _COLLECTIONS) for value in reached) and any(map(_changes_a_collection, code))


def generators_of(rule: Any) -> list[Generator]:
    return [value for value in _reached(rule) if isinstance(value, Generator)]


def _reached(rule: Any) -> Iterator[Any]:
    """The rule, and every object that its own code can reach."""
    waiting = [rule]
    seen = {}  # holds each object, so that no other gets its id
    while waiting:
        value = waiting.pop()
        if id(value) not in seen and not isinstance(value, _CONSTANTS):
            seen[id(value)] = value
            yield value
            waiting += _parts(value)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        parts = [part for cell in value.__closure__ or () for part in gc.get_referents(cell)]
        if _is_users(value):
            names = [
                instruction.argval
                for instruction in _instructions(value.__code__)
                if instruction.opname == "LOAD_GLOBAL"
            ]
            parts += [value.__globals__.get(name) for name in names]
            parts += [value.__defaults__, *(value.__kwdefaults__ or {}).values(), *vars(value).values()]
        return parts
    if isinstance(value, type | ModuleType):
        if not _is_users(value):
            return []
        own = [part for name, part in vars(value).items() if callable(part) or not name.startswith("__")]
        return [*own, *getattr(value, "__bases__", ())]
    if isinstance(value, gymnasium.Space | Generator):
        return []
    if isinstance(value, BuiltinFunctionType):
        return [value.__self__]
    return gc.get_referents(value)


def _is_plain(value: Any) -> bool:
    """Whether any state in this object would be found by the checks of the user's own code."""
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _STATELESS_PACKAGES
    if isinstance(value, FunctionType | type):
        return _is_users(value) or str(value.__module__).partition(".")[0] in _STATELESS_PACKAGES
    if isinstance(value, np.ndarray):
        return not value.dtype.hasobject
    if isinstance(value, BuiltinFunctionType):
        return not isinstance(value.__self__, _COLLECTIONS)
    return type(value) in (*_WRAPPERS, *_COLLECTIONS) or isinstance(value, gymnasium.Space)


def _assigns_outside(function: FunctionType) -> bool:
    for instruction in _instructions(function.__code__):
        if instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            return True
        if instruction.opname == "STORE_DEREF" and instruction.argval in function.__code__.co_freevars:
            return True
        if instruction.opname == "IMPORT_NAME" and instruction.argval.partition(".")[0] not in _STATELESS_PACKAGES:
            return True
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and instruction.argval in _REFLECTING_NAMES:
            return True
    return False


def _changes_a_collection(instruction: dis.Instruction) -> bool:
    in_place = instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("=")
    words = (
        instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    )  # a tuple holds a call's keywords
    return in_place or instruction.opname in _CHANGING_OPERATIONS or any(str(word) in _CHANGING_NAMES for word in words)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_users(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        scope = value.__globals__
    else:
        scope = vars(value if isinstance(value, ModuleType) else sys.modules.get(value.__module__, value))
    file = scope.get("__file__")
    return file is not None and not is_library(str(scope.get("__name__")), Path(str(file)))
