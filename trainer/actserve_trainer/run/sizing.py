"""What the size of a job decides: whether it is refused, and what `--device auto` and `--precision auto` take."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from actserve_policy.actions import continuous_size
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import mask_size
from actserve_trainer.envs.task import Spaces, Task
from actserve_trainer.networks.encoders import IMAGE_FEATURES, convolutions, encoded_width
from actserve_trainer.networks.layout import ObservationLayout
from actserve_trainer.run.devices import Device, choose_device
from actserve_trainer.settings.networks import NetworkSettings

_MOST_INPUTS = 2**20
_MOST_PARAMETERS = 2**26
_MOST_ACTIVATIONS = 2**30
_MOST_GYMNASIUM_ENVS = 4096
_GPU_WORK = 5_000_000
"""Environments × the multiplications in one step of each, from which a GPU is taken.

Below it, the launches that each step of a simulator outside a CUDA graph needs cost more than the GPU saves.
"""
_GPU_BATCH_STEPS = 10_000
_GPU_RUN_WORK = 10**10
"""A tensor environment is quicker on a GPU at any size. From either of these, a run outlasts the start of CUDA."""
_GPU_REPLAYED_STEPS = 2000
"""Each of these steps replays a batch of hundreds, which is quicker on a GPU whatever the simulator."""
_WIDE_LAYER = 256
_LARGE_ROLLOUT = 2**14


class _Size(NamedTuple):
    """A network's size, computed before it is made. Activations and multiplications are for one step."""

    inputs: int
    parameters: int
    activations: int
    multiplications: int


def _size(spaces: Spaces, settings: NetworkSettings) -> _Size:
    """A user's encoder counts as the built-in one."""
    layout = ObservationLayout(spaces.observation_space, settings)
    encoded = encoded_width(layout, settings.frames)
    trunk = (encoded + (settings.memory_size if settings.memory else 0), *settings.hidden)
    actions = mask_size(spaces.action_space) + continuous_size(spaces.action_space)
    perceptrons = [(*trunk, actions + 1)] if settings.network == "shared" else [(*trunk, actions), (*trunk, 1)]
    if settings.memory:
        perceptrons.append((encoded, settings.memory_size, 8 * settings.memory_size))
    pixels = 0
    convolving = 0
    for image in layout.images:
        channels = image.shape[0] * settings.frames
        pixels += math.prod(image.shape) * settings.frames
        for layer in convolutions(*image.shape[1:]):
            convolving += layer.outputs * channels * layer.kernel**2
            pixels += layer.outputs
            channels = layer.channels
        perceptrons.append((layer.outputs, IMAGE_FEATURES))
    parameters = sum((inputs + 1) * outputs for widths in perceptrons for inputs, outputs in pairwise(widths))
    return _Size(
        inputs=layout.features * settings.frames,
        parameters=parameters,
        activations=pixels + sum(map(sum, perceptrons)),
        multiplications=parameters + convolving,
    )


def check_network_size(spaces: Spaces, settings: NetworkSettings, steps: int) -> None:
    """Refuses a network that is too large for updates on this many steps."""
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


def check_size(task: Task, settings: NetworkSettings, on_tensors: bool) -> None:
    steps = settings.envs * (task.spec.max_episode_steps if settings.whole_episodes else settings.rollout_steps)
    check_network_size(task, settings, steps)
    if not on_tensors and not task.env.batch and settings.envs > _MOST_GYMNASIUM_ENVS:
        raise InvalidInput(f"envs is {settings.envs:,}, but without a tensor environment {_MOST_GYMNASIUM_ENVS:,} fit")


def device_for(task: Task, settings: NetworkSettings, on_tensors: bool) -> Device:
    return choose_device(settings.device, _too_small(task, settings, on_tensors), _lacking)


def uses_bfloat16(settings: NetworkSettings, device: Device) -> bool:
    """bfloat16 is faster only where the multiplications take longer than launching the casts."""
    if settings.precision != "auto":
        return settings.precision == "bfloat16"
    is_wide = max(settings.hidden, default=0) >= _WIDE_LAYER
    is_large = settings.envs * settings.rollout_steps >= _LARGE_ROLLOUT
    return device.kind == "cuda" and is_wide and is_large and torch.cuda.is_bf16_supported(including_emulation=False)


def critic_dtype(precision: str, hidden: Sequence[int], device: torch.device) -> torch.dtype:
    """For SAC's critics, whose multiplications take most of its time on a CPU."""
    if precision == "auto":
        is_native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16")
        precision = "bfloat16" if is_native and max(hidden, default=0) >= _WIDE_LAYER else "float32"
    return torch.bfloat16 if precision == "bfloat16" else torch.float32


def _too_small(task: Task, settings: NetworkSettings, on_tensors: bool) -> str | None:
    if task.env.batch and task.env.batch.device.startswith("cuda"):
        return None  # its tensors are there already
    if settings.replays:
        return None if settings.steps >= _GPU_REPLAYED_STEPS else "the run is too short to gain from a GPU"
    multiplications = _size(task, settings).multiplications
    if on_tensors:
        is_long = (
            settings.steps >= _GPU_BATCH_STEPS * settings.envs or settings.steps * multiplications >= _GPU_RUN_WORK
        )
        return None if is_long else "the run is too short to gain from a GPU"
    work = (1 if settings.whole_episodes or task.env.game else settings.envs) * multiplications
    if work >= _GPU_WORK:
        return None
    return f"environments × multiplications is {work:,}, and a GPU is taken from {_GPU_WORK:,}"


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
