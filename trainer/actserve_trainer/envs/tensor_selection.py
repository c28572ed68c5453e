"""Which tensor environment, if any, a task is trained on: a built-in one if it is the same task, or the user's own."""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch

from actserve_evaluation.environments.user_code import find_function
from actserve_policy.errors import InvalidInput
from actserve_policy.inputs import Inputs, mask_leaves
from actserve_policy.spaces import Box, Space, flatten, leaves, stack, unflatten
from actserve_trainer.envs.classic_control import VERSIONS
from actserve_trainer.envs.task import Task
from actserve_trainer.envs.tensor_batch import masks_of
from actserve_trainer.envs.tensor_env import TensorEnv
from actserve_trainer.settings.networks import NetworkSettings

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_TRIAL_STEPS = 32


def find_tensor_env(
    task: Task, settings: NetworkSettings, inputs: Inputs
) -> Callable[[torch.device], TensorEnv] | None:
    """What makes the tensor environment on a device, or None if gymnasium's must be stepped."""
    if settings.tensor_env == "off" or settings.whole_episodes:
        return None
    if settings.tensor_env != "auto":
        make = partial(find_function(settings.tensor_env), **task.spec.kwargs)
        try:
            _try_out(make(_CPU), task, inputs)
        except Exception as error:  # users' code can raise anything
            cause = error if isinstance(error, InvalidInput) else f"{type(error).__name__}: {error}"
            raise InvalidInput(f"the tensor environment {settings.tensor_env} does not work: {cause}") from error
        return make
    if task.builtin not in VERSIONS or task.masked:
        return None
    with closing(task.make_env()) as env:
        original: Any = env.unwrapped
        make = partial(VERSIONS[task.builtin], original)
        if not any(map(callable, vars(original).values())) and _matches_gymnasium(make(_CPU), original):
            return make
    logger.info("%s differs from gymnasium's usual task, so its tensor version is not used", task.spec.id)
    return None


def _matches_gymnasium(version: TensorEnv, env: Any) -> bool:
    """Compares some steps with gymnasium's. That catches what the constants do not, such as another integrator."""
    states = []
    actions = []
    observations = []
    rewards = []
    env.action_space.seed(0)
    for seed in range(_TRIAL_STEPS):
        env.reset(seed=seed)
        env.state = env.np_random.uniform(-1, 1, len(env.state))  # far from the start, where all terms matter
        states.append(env.state.copy())
        actions.append(env.action_space.sample())
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    state, reward, _ = version.step(
        torch.tensor(np.array(states), dtype=torch.float32), torch.tensor(np.array(actions)), torch.Generator()
    )
    ours = np.column_stack([version.observe(state).numpy(), reward.numpy()])
    theirs = np.column_stack([observations, rewards])
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-4, atol=1e-4)


def _try_out(env: TensorEnv, task: Task, inputs: Inputs) -> None:
    """Refuses a wrong shape now: in a loss it would broadcast, and train on nonsense without any error."""
    count = 7
    generator = torch.Generator().manual_seed(0)
    state = env.reset(count, generator)
    _expect("the state from reset", state, (count, *state.shape[1:]))
    observations = inputs.observations(_as_arrays(task.observation_space, env.observe(state)))
    if len(observations[0]) != count:
        raise InvalidInput(f"observe gave {len(observations[0])} observations for {count} states")
    if task.masked:
        if not hasattr(env, "mask") and not mask_leaves(task.observation_space, task.action_space):
            raise InvalidInput(f"{task.spec.id} has action masks, so it needs a method mask(state)")
        if isinstance(by_name := env.mask(state) if hasattr(env, "mask") else None, dict):
            inputs.masks(by_name, observations)  # a misspelt name would leave its part without a mask
        inputs.masks(masks_of(env, state, task.action_space).numpy(), observations)
    with closing(task.make_env()) as original:
        original.action_space.seed(0)
        drawn = stack(task.action_space, [original.action_space.sample() for _ in range(count)])
    before = state.clone()
    held_before = _held_by(env)
    reached, rewards, terminated = env.step(state, _as_tensors(task.action_space, drawn), generator)
    _expect("the state from step", reached, state.shape, state.dtype)
    _expect("the reward", rewards, (count,))
    _expect("terminated", terminated, (count,), torch.bool)
    if not torch.equal(state, before):
        raise InvalidInput("step changed the state that it was given, but must return a new one")
    if changed := [name for name, held in _held_by(env).items() if held != held_before.get(name)]:
        raise InvalidInput(
            f"step changed self.{changed[0]}, but all that changes must be in the state: episodes are reset, evaluated"
            " and resumed through it alone"
        )


def _held_by(env: TensorEnv) -> dict[str, Any]:
    """Its numbers and tensors, as values that can be compared."""
    held: dict[str, Any] = {}
    for name, value in getattr(env, "__dict__", {}).items():
        if isinstance(value, torch.Tensor):
            held[name] = value.detach().to_dense().double().numpy().tobytes()
        elif isinstance(value, np.ndarray):
            held[name] = value.tobytes()
        elif isinstance(value, int | float):
            held[name] = repr(value)
    return held


def _as_arrays(space: Space, observations: Any) -> Any:
    return unflatten(space, (part.numpy() for part in flatten(space, observations)))


def _as_tensors(space: Space, actions: Any) -> Any:
    dtypes = [torch.float32 if isinstance(leaf, Box) else torch.int64 for _, leaf in leaves(space)]
    pairs = zip(flatten(space, actions), dtypes, strict=True)
    return unflatten(space, (torch.tensor(part).to(dtype) for part, dtype in pairs))


def _expect(what: str, tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
    if tensor.shape != shape:
        raise InvalidInput(f"{what} has shape {list(tensor.shape)}, but {list(shape)} is needed")
    if dtype not in (None, tensor.dtype):
        raise InvalidInput(f"{what} has dtype {tensor.dtype}, but {dtype} is needed")
