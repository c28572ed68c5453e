"""The random generators that an environment holds. Their states reveal randomness that short episodes would miss."""

import hashlib
import itertools
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from actserve_evaluation.environments.making import Env, layers

Generator: TypeAlias = np.random.Generator | np.random.RandomState | random.Random

GLOBAL = "numpy.random", "random", "torch"
_MOST_OBJECTS = 1000
_MOST_ITEMS = 200
_NOT_SEARCHED = gymnasium.Space, ModuleType, FunctionType, type, random.SystemRandom, np.ndarray, str, int, float


def find_generators(env: Env) -> dict[str, Generator]:
    """The generators reachable from the environment, its class or its module, by the shortest path to each."""
    waiting: deque[tuple[str, Any]] = deque()
    for layer in reversed(layers(env)):
        kind = type(layer)
        waiting.append((kind.__name__, layer))
        for scope in (*map(vars, kind.__mro__), getattr(sys.modules.get(kind.__module__), "__dict__", {})):
            waiting += [(name, value) for name, value in scope.items() if isinstance(value, Generator)]
    found = {}
    seen = set[int]()
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value = waiting.popleft()
        if id(value) not in seen and not isinstance(value, _NOT_SEARCHED):
            seen.add(id(value))
            if isinstance(value, Generator):
                found[path] = value
            else:
                waiting += [(f"{path}.{key}", part) for key, part in itertools.islice(_parts(value), _MOST_ITEMS)]
    return found


def _parts(value: Any) -> Iterable[tuple[Any, Any]]:
    if type(value) is list or type(value) is tuple:
        return enumerate(value[:8])
    if type(value) is dict:
        return ((key, part) for key, part in itertools.islice(value.items(), _MOST_ITEMS) if isinstance(key, str))
    return vars(value).items() if type(value).__dictoffset__ else ()


def generator_states(env: Env) -> dict[str, bytes]:
    """A digest of the state of each generator that the environment holds, and of the global ones."""
    states: dict[str, Any] = {"numpy.random": np.random.get_state(legacy=False), "random": random.getstate()}
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy()
    for path, generator in find_generators(env).items():
        match generator:
            case np.random.Generator():
                states[path] = generator.bit_generator.state
            case np.random.RandomState():
                states[path] = generator.get_state(legacy=False)
            case random.Random():
                states[path] = generator.getstate()
    return {name: hashlib.md5(pickle.dumps(state), usedforsecurity=False).digest() for name, state in states.items()}


def reseed(generators: Iterable[Generator], seed: int) -> None:
    """Seeds each with an independent stream, which also differs from that of `np_random`."""
    for number, generator in enumerate(generators, 1):
        words = np.random.SeedSequence([seed, number]).generate_state(2)
        match generator:
            case np.random.Generator():
                generator.bit_generator.state = type(generator.bit_generator)(words).state
            case np.random.RandomState():
                generator.seed(words)
            case random.Random():
                generator.seed(words.tobytes())


def reseed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed([seed % 2**32, seed >> 32])
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
