"""Plays a model that is not yet a bundle, for its score and for the observations that become its probes."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from actserve_evaluation.episodes import Actor, Batch, Player, SlotStates, row_of
from actserve_policy import states
from actserve_policy.actions import boxes, packed
from actserve_policy.bundle.manifest import Probe
from actserve_policy.bundle.probes import Outputs, probe_model
from actserve_policy.description import OUTPUT_NAMES, Description, Score
from actserve_policy.heads import head_for
from actserve_policy.inputs import Inputs
from actserve_policy.spaces import Array, Space, element_count, flatten
from actserve_trainer.envs.seeds import scoring_seeds

_PROBES = 32
_PROBE_ELEMENTS = 100_000


def greedy_actor(description: Description, outputs: Outputs) -> Actor:
    """Chooses by the same checks and the same head as the server will. It draws if the description asks for that."""
    inputs = Inputs("the policy", description)
    head = head_for(description)
    names = OUTPUT_NAMES[description.output]
    state = description.state
    memory = SlotStates(tuple(array[0] for array in states.zeros(state, 1)))

    def act(batch: Batch) -> Array:
        parts = inputs.observations(batch.observations)
        if state:
            given = outputs([*parts, *map(np.array, zip(*memory.of(batch), strict=True))])
            memory.keep(batch, zip(*(given[tensor.output_name] for tensor in state), strict=True))
        else:
            given = outputs(parts)
        masks = inputs.masks(batch.masks, parts) if description.needs_mask else None
        arrays = [given[name] for name in names]
        if description.sample:
            actions = head.sample(arrays, masks, batch.seeds, batch.steps, None).actions
        else:
            actions = head.greedy(arrays, masks)
        return packed(flatten(description.action_space, actions))

    return act


def probe_count(space: Space) -> int:
    """Fewer for large observations, such as images, so that the manifest stays small."""
    return min(_PROBES, max(2, _PROBE_ELEMENTS // element_count(space)))


class SamplingActor:
    """Plays greedily, and keeps an even sample of the steps, to make probes of."""

    def __init__(self, description: Description, outputs: Outputs) -> None:
        self._description = description
        self._outputs = outputs
        self._act = greedy_actor(description, outputs)
        self._room = probe_count(description.observation_space)
        self._rng = random.Random(0)
        self._kept: dict[int, tuple[Any, Array | None]] = {}
        self._seen = 0

    def __call__(self, batch: Batch) -> Array:
        index = self._seen if self._seen < self._room else self._rng.randrange(self._seen + 1)  # reservoir sampling
        self._seen += 1
        if index < self._room:
            row = self._rng.randrange(len(batch.seeds))
            observation = row_of(self._description.observation_space, batch.observations, row)
            self._kept[index] = observation, None if batch.masks is None else batch.masks[row]
        return self._act(batch)

    def probes(self) -> list[Probe]:
        return probes_of(self._description, self._outputs, self._kept.values())


def score_and_sample(
    player: Player, description: Description, outputs: Outputs, episodes: int
) -> tuple[Score, list[Probe]]:
    """The score of greedy play, and probes drawn evenly from the steps of those episodes."""
    actor = SamplingActor(description, outputs)
    player.cut_off = 0
    mean = float(player.returns(actor, scoring_seeds(episodes)).mean())
    player.warn_of_default_limit(episodes)
    return Score(mean_return=mean, episodes=episodes), actor.probes()


def without_rounding_noise(probes: list[Probe], space: Space) -> list[Probe]:
    """Drops the probes that no export could repeat.

    A network's mean is scaled to the bounds, and so is its rounding error. Between wide bounds, a mean near 0 is mostly
    that error.
    """
    if not boxes(space):
        return probes
    sizes = np.abs(np.concatenate([np.ravel(box.bounds()) for box in boxes(space)]))
    largest = sizes.max(initial=0, where=sizes < 3e38)

    def size(probe: Probe) -> float:
        return 1 + max(map(abs, probe.outputs["mean"]))

    best = max(probes, key=lambda probe: (bool(probe.earlier), size(probe)))
    kept = [probe if probe is best or size(probe) > largest / 100 else None for probe in probes]
    if best.earlier:  # sequences need every probe's observation, so only its outputs go
        return [whole or probe.model_copy(update={"outputs": {}}) for whole, probe in zip(kept, probes, strict=True)]
    return [probe for probe in kept if probe]


def probes_of(description: Description, outputs: Outputs, seen: Iterable[tuple[Any, Array | None]]) -> list[Probe]:
    """From observations, each with its mask."""
    observations, masks = zip(*seen, strict=True)
    return probe_model(description, outputs, observations, masks if description.needs_mask else None)
