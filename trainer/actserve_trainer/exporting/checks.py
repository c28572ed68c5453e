"""Checks an exported file's actions against the server's own heads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from actserve_policy import noise
from actserve_policy.actions import action_parts
from actserve_policy.description import OUTPUT_NAMES, Description
from actserve_policy.errors import BrokenBundle, brief
from actserve_policy.heads import head_for
from actserve_policy.spaces import Array, Space, choices, flatten
from actserve_trainer.exporting import ports
from actserve_trainer.exporting.ports import MASK, RANDOM, RAW
from actserve_trainer.onnx.graphs import session_for

# A few observations are repeated to this many rows, to meet more masks and draws, unless they are large.
_ROWS = 256
_ELEMENTS = 2**18


class _Call(NamedTuple):
    """A way to call the file, with what the server would be given for it."""

    feeds: dict[str, Array]
    masks: Array | None
    seeds: Array | None


def check_actions(data: bytes, description: Description, inputs: list[Array]) -> None:
    """Raises `BrokenBundle` unless the file's actions are those that the server makes of the file's raw outputs.

    Both start from the same outputs, so a near tie cannot set them apart. `inputs` are the leaves of a batch of
    observations, and then a state.
    """
    rows = min(_ROWS, _ELEMENTS // sum(values[0].size for values in inputs))
    inputs = [np.resize(values, (max(rows, len(values)), *values.shape[1:])) for values in inputs]
    head = head_for(description)
    try:
        session = session_for(data)
        names = [output.name for output in session.get_outputs()]
        calls = list(_calls(description, inputs, {port.name for port in session.get_inputs()}))
        answers = [dict(zip(names, session.run(names, call.feeds), strict=True)) for call in calls]
    except Exception as error:  # onnxruntime's errors share no other base
        raise BrokenBundle(f"it does not run: {str(error)[:500]}") from None
    for call, answer in zip(calls, answers, strict=True):
        raw = [answer[RAW + name] for name in OUTPUT_NAMES[description.output]]
        if call.seeds is None:
            served = head.greedy(raw, call.masks)
        else:
            served = head.sample(raw, call.masks, call.seeds, np.zeros_like(call.seeds), None).actions
        space = description.action_space
        for part, actions in zip(action_parts(space), flatten(space, served), strict=True):
            if not _same(answer[part.path], actions):
                raise BrokenBundle(
                    f"its {part.path} is {brief(answer[part.path].tolist())}, but the server's would be"
                    f" {brief(actions.tolist())}"
                )


def random_masks(space: Space, rows: int) -> Array:
    """Masks that allow about half of the actions, and at least one for each part. They are the same each time."""
    rng = np.random.default_rng(0)
    draws = [rng.random((rows, count)) for count in choices(space)[0]]
    return np.hstack([part >= np.minimum(part.max(axis=1, keepdims=True), 0.5) for part in draws])


def _calls(description: Description, inputs: list[Array], taken: set[str]) -> Iterator[_Call]:
    """One with only the inputs that the file needs, and one with a mask and random numbers if it takes them."""
    rows = len(inputs[0])
    feeds = {port.name: values for port, values in zip(ports.model_inputs(description), inputs, strict=True)}
    choice = {port.name: port for port in ports.choice_inputs(description, minimal=False)}
    masks = random_masks(description.action_space, rows) if MASK in choice else None
    if masks is not None:
        held = masks
        for path, leaf in ports.mask_leaves(description).items():
            columns, held = np.hsplit(held, [math.prod(leaf.shape)])
            feeds[path] = columns.reshape(rows, *leaf.shape).astype(leaf.dtype)
        if not choice[MASK].optional:
            feeds[MASK] = masks
    yield _Call(feeds, masks if description.needs_mask else None, None)

    if RANDOM in taken:
        seeds = np.arange(rows, dtype=np.uint64)
        more = {RANDOM: noise.uniform(seeds, np.zeros_like(seeds), choice[RANDOM].shape[0])}
        if masks is not None:
            masks = masks[::-1].copy()
            more[MASK] = masks
        yield _Call(feeds | more, masks, seeds)


def _same(own: Array, served: Array) -> bool:
    """Allows for the last bits, in which different libraries' sines and exponentials differ."""
    if own.shape != served.shape or own.dtype != served.dtype:
        return False
    if served.dtype.kind != "f":
        return np.array_equal(own, served)
    scale = 1 + float(np.abs(served[np.isfinite(served)]).max(initial=0))
    return np.allclose(own, served, rtol=2 * float(np.finfo(served.dtype).eps), atol=1e-12 * scale)
