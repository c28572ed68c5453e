"""What the size of a job decides: whether it is refused, and whether `--device auto` takes a GPU."""

from typing import NamedTuple

import torch

from actserve_policy.errors import InvalidInput
from actserve_trainer.deep.agent import encoded_width, head_widths
from actserve_trainer.deep.encoders import IMAGE_FEATURES, convolutions
from actserve_trainer.deep.observations import ObservationLayout
from actserve_trainer.deep.perceptron import parameter_count
from actserve_trainer.envs.task import Spaces, Task
from actserve_trainer.run.devices import Device, choose_device
from actserve_trainer.settings.networks import DeepSettings

_MOST_INPUTS = 2**20
_MOST_PARAMETERS = 2**26
_MOST_ACTIVATIONS = 2**30
_MOST_GYMNASIUM_ENVS = 4096
_GPU_WORK = 5_000_000
"""Environments × the multiplications in one step of each, from which a GPU is taken."""


class _Size(NamedTuple):
    """Of an agent, before it is made. Activations and multiplications are those of one step."""

    inputs: int
    parameters: int
    activations: int
    multiplications: int


def _size(spaces: Spaces, settings: DeepSettings) -> _Size:
    layout = ObservationLayout(spaces.observation_space, settings)
    networks, pixels, convolving = head_widths(spaces, layout, settings), 0, 0
    if settings.memory:
        networks.append((encoded_width(layout, settings), settings.memory_size, 8 * settings.memory_size))
    for _, (channels, height, width), _ in layout.images:
        channels *= settings.frames
        pixels += channels * height * width
        for outputs, kernel, _, values in convolutions(height, width):
            convolving += values * channels * kernel**2
            channels, pixels = outputs, pixels + values
        networks.append((values, IMAGE_FEATURES))
    parameters = sum(map(parameter_count, networks))
    return _Size(
        layout.features * settings.frames, parameters, pixels + sum(map(sum, networks)), parameters + convolving
    )


def check_agent_size(spaces: Spaces, settings: DeepSettings, steps: int) -> None:
    """For updates on so many steps."""
    inputs, parameters, activations, _ = _size(spaces, settings)
    if inputs > _MOST_INPUTS:
        raise InvalidInput(
            f"the observation space ({spaces.observation_space}) makes {inputs:,} inputs, one for each Box element and"
            f" discrete value, but at most {_MOST_INPUTS:,} fit"
        )
    if parameters > _MOST_PARAMETERS:
        raise InvalidInput(
            f"the networks would have {parameters:,} parameters, but at most {_MOST_PARAMETERS:,} fit:"
            " use narrower hidden layers, or smaller spaces"
        )
    if steps * activations > _MOST_ACTIVATIONS:
        raise InvalidInput(
            f"an update on {steps:,} steps would hold over {_MOST_ACTIVATIONS:,} activations:"
            " use fewer envs, shorter rollouts or narrower hidden layers"
        )


def check_size(task: Task, settings: DeepSettings, on_tensors: bool) -> None:
    steps = settings.envs * (task.spec.max_episode_steps if settings.whole_episodes else settings.rollout_steps)
    check_agent_size(task, settings, steps)
    if not on_tensors and settings.envs > _MOST_GYMNASIUM_ENVS:
        raise InvalidInput(f"envs is {settings.envs:,}, but without a tensor environment {_MOST_GYMNASIUM_ENVS:,} fit")


def device_for(task: Task, settings: DeepSettings) -> Device:
    side_by_side = 1 if settings.whole_episodes else settings.envs
    work = side_by_side * _size(task, settings).multiplications
    too_small = f"environments × multiplications is {work:,}, and a GPU is taken from {_GPU_WORK:,}"
    return choose_device(settings.device, too_small if work < _GPU_WORK else None, _lacking)


def _lacking() -> str | None:
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        return "this build of torch has no CUDA support"
    if not torch.cuda.is_available():
        return "torch finds no CUDA GPU, or its driver is too old for this build"
    try:
        torch.ones(1, device="cuda").item()
    except RuntimeError as error:  # such as a card that is older than any that this build has kernels for
        return f"torch cannot use the GPU: {str(error).splitlines()[0]}"
    return None
