"""Short episodes of random actions, played again and again to see whether they come out the same."""

import hashlib
import itertools
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.environments.instance import Instance, TimeStep
from actserve_evaluation.environments.making import layers
from actserve_evaluation.environments.pool import Pool
from actserve_policy.actions import action_parts, packed
from actserve_policy.spaces import Array, Box, Leaf, Space, choices, flatten

FIRST_SEED = 1_070_000_000
"""Apart from the seeds of scores and of training."""

_EPISODES = 32
_STEPS = 100
_SECONDS = 0.25
"""Episodes are recorded until one of these is reached, but there are at least two."""
_MOST_STEPS = 1000
_SCHEDULING = Path("/proc/thread-self/schedstat")

SLOW_STEP_SECONDS = 0.0005
"""A step this slow gains more from a worker process than the messages cost."""


@dataclass
class Recording:
    seed: int
    actions: list[Any] = field(default_factory=list)
    results: list[bytes] = field(default_factory=list)
    """A digest of the reset, and of each step."""


class Speed(NamedTuple):
    """The time of one step, with its share of the resets."""

    seconds: float
    cpu_seconds: float

    @property
    def slow(self) -> bool:
        return self.seconds >= SLOW_STEP_SECONDS


def record(pool: Pool, observations: Space, actions: Space, check_step: Callable[[TimeStep], None]) -> list[Recording]:
    """Plays in slot 0, to each episode's end if that is quick. `check_step` gets the start of each."""
    recordings: list[Recording] = []
    began = time.monotonic()
    choose = _random_actions(actions)
    while len(recordings) < 2 or (
        len(recordings) < _EPISODES
        and sum(len(recording.actions) for recording in recordings) < _STEPS
        and time.monotonic() < began + _SECONDS
    ):
        recording = Recording(FIRST_SEED + len(recordings))
        deadline = time.monotonic() + _SECONDS / 2
        step: TimeStep = pool.call(0, Instance.reset, recording.seed)
        while True:
            length = len(recording.actions)
            if length < 2 and not step.terminated:
                check_step(step)
            recording.results.append(digest(observations, step))
            if step.ended or length == _MOST_STEPS or (length >= 3 and time.monotonic() > deadline):
                break
            recording.actions.append(choose(step.mask))
            step = pool.call(0, Instance.step, recording.actions[-1])
        recordings.append(recording)
    return recordings


def repeats(pool: Pool, space: Space, *orders: Sequence[Recording]) -> tuple[bool, Speed]:
    """Whether the recorded results come again, and how fast. Each order of the recordings gets a slot, and the slots
    step alternately. The second starts three calls late, so that it is opened in the middle of an episode.
    """
    began = unhindered_seconds()
    cpu_began = time.process_time()
    steps = 0
    same = True
    delayed = (itertools.chain([None] * 3 * slot, _calls(order)) for slot, order in enumerate(orders))
    for calls in itertools.zip_longest(*delayed):
        # One after the other, and only then compared: instances may share even the array that they observe into.
        results = [(call, pool.call(slot, call.method, call.argument)) for slot, call in enumerate(calls) if call]
        steps += sum(call.method is Instance.step for call, _ in results)
        if not (same := all(digest(space, step) == call.digest for call, step in results)):
            break
    steps = max(steps, 1)
    return same, Speed((unhindered_seconds() - began) / steps, (time.process_time() - cpu_began) / steps)


def unhindered_seconds() -> float:
    """Wall time less the time spent waiting for a core.

    On a busy machine, computing would otherwise look like waiting.
    """
    queued = int(_SCHEDULING.read_text().split()[1]) if _SCHEDULING.exists() else 0
    return time.perf_counter() - queued / 1e9


class _RecordedCall(NamedTuple):
    method: Callable[[Instance, Any], TimeStep]
    argument: Any
    digest: bytes


def _calls(recordings: Sequence[Recording]) -> Iterator[_RecordedCall]:
    for recording in recordings:
        yield _RecordedCall(Instance.reset, recording.seed, recording.results[0])
        for action, expected in zip(recording.actions, recording.results[1:], strict=True):
            yield _RecordedCall(Instance.step, action, expected)


def digest(space: Space, step: TimeStep) -> bytes:
    summed = hashlib.md5(repr((step.reward, step.terminated, step.ended)).encode(), usedforsecurity=False)
    if not step.terminated:  # no policy sees the last observation
        for leaf in *flatten(space, step.observation), () if step.mask is None else step.mask:
            array = np.asarray(leaf)
            summed.update((array if array.dtype.itemsize == 1 else array.astype(np.float64)).tobytes())
    return summed.digest()


def _random_actions(space: Space) -> Callable[[Array | None], Any]:
    """In the form that `Instance.step` takes."""
    python_rng = random.Random(0)
    rng = np.random.default_rng(0)
    parts = action_parts(space)
    choosers = [_random_values(part.leaf, python_rng, rng) for part in parts]

    def choose(mask: Array | None) -> Any:
        pairs = zip(parts, choosers, strict=True)
        values = [chooser(None if mask is None else mask[part.columns]) for part, chooser in pairs]
        return packed([np.array([value]) for value in values])[0].tolist()

    return choose


def _random_values(space: Leaf, python_rng: random.Random, rng: np.random.Generator) -> Callable[[Array | None], Any]:
    counts, starts = choices(space)
    offsets = list(itertools.accumulate(counts, initial=0))

    def choose(mask: Array | None) -> Any:
        picks = [
            start
            + (
                python_rng.randrange(n)
                if mask is None
                else int(python_rng.choice(mask[at : at + n].nonzero()[0].tolist()))
            )
            for n, start, at in zip(counts, starts, offsets, strict=False)
        ]
        return np.reshape(picks, space.shape)

    if not isinstance(space, Box):
        return choose
    low, high = space.bounds()
    near = np.clip(0, low, high)  # where a side has no real bound, actions stay close to 0
    low = np.where(low > -1e18, low, near - 1)
    high = np.where(high < 1e18, high, near + 1)
    return lambda _: space.fitted(rng.uniform(low, high, space.shape))


def _fingerprint(value: Any) -> bytes:
    if isinstance(value, dict | tuple | list):
        return b"".join(map(_fingerprint, value.values() if isinstance(value, dict) else value))
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode()


def stateful_wrapper(instance: Instance, recording: Recording) -> str | None:
    """The name of a wrapper whose output differs between two plays of a recording, though its input does not.

    This leaves the instance unfit for any other use.
    """
    stack = layers(instance.env)
    seen: list[list[bytes]] = [[] for _ in stack]

    def spy(method: Callable[..., Any], results: list[bytes]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            result = method(*arguments, **keywords)
            results.append(_fingerprint(tuple(result[:-1])))
            return result

        return call

    for layer, results in zip(stack, seen, strict=True):
        vars(layer).update(reset=spy(layer.reset, results), step=spy(layer.step, results))
    plays = []
    for _ in range(2):
        step = instance.reset(recording.seed)
        choose = _random_actions(instance.action_space)
        for _ in recording.actions:
            if not step.ended:
                step = instance.step(choose(step.mask))
        plays.append([results.copy() for results in seen])
        for results in seen:
            results.clear()
    differing = [layer for layer, first, second in zip(stack, *plays, strict=True) if first != second]
    return type(differing[-1]).__name__ if differing and differing[-1] is not stack[-1] else None
