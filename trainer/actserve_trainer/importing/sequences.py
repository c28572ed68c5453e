"""Short episodes of random observations, played by a source, to check its conversion on."""

from collections.abc import Mapping, Sequence

import numpy as np

from actserve_policy.bundle import TABLE
from actserve_policy.bundle.probes import Outputs
from actserve_policy.description import Description, StateTensor
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Space
from actserve_trainer.importing.conversion import Converted
from actserve_trainer.importing.given_spaces import random_leaves

_EPISODES = 2
_STEPS = 16


def sample_steps(space: Space, state: Sequence[StateTensor], source: Outputs) -> list[Array]:
    """A row for each step: the observation's leaves, then the state that the source had reached by then.

    A conversion that gives the source's outputs and next state at every row would have played the same episodes.
    """
    observations = random_leaves(space, _EPISODES * _STEPS)
    reached = [[np.zeros((_EPISODES, *tensor.shape), tensor.dtype) for tensor in state]]
    for step in range(_STEPS - 1 if state else 0):
        outputs = source([leaf[step * _EPISODES : (step + 1) * _EPISODES] for leaf in observations] + reached[-1])
        reached.append([outputs[tensor.output_name] for tensor in state])
    return observations + [np.concatenate(steps) for steps in zip(*reached, strict=True)]


def served_outputs(converted: Converted, description: Description) -> Outputs:
    """The conversion, which takes whole batches where its source may not."""
    file, data = converted.model
    if file == TABLE:
        return converted.forward
    from actserve_policy.models.network import Network

    network = Network(data, description)
    return lambda inputs: dict(zip(network.names, network(inputs), strict=True))


def first_difference(got: Mapping[str, Array], wanted: Mapping[str, Array], tolerance: float) -> str | None:
    """The name of an output that is off by more than `tolerance` times (1 + its largest magnitude)."""
    for name, values in wanted.items():
        allowed = tolerance * (1 + np.abs(values[np.isfinite(values)].astype(np.float64)).max(initial=0))
        if got[name].shape != values.shape or not np.allclose(got[name], values, rtol=0, atol=allowed, equal_nan=True):
            return name
    return None


def check_episodes(converted: Converted, description: Description) -> None:
    steps = sample_steps(converted.observation_space, converted.state, converted.forward)
    if name := first_difference(served_outputs(converted, description)(steps), converted.forward(steps), 1e-4):
        raise InvalidInput(
            f"in the course of an episode, the conversion's {name} differs from the source's. Export the policy to ONNX"
            " yourself, with its state as inputs and outputs, and import that"
        )
