"""Which kind of batched simulator a factory has made, told without importing any of them."""

import pkgutil
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from actserve_evaluation.environments.batched.simulator import Simulator


def adapter_for(env: Any) -> "type[Simulator] | None":
    """None if it is no batch."""
    place = _place(env)
    if place is None:
        return None
    adapter: type[Simulator] = pkgutil.resolve_name(f"actserve_evaluation.environments.batched.{place}")
    return adapter


def _place(env: Any) -> str | None:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return "env_pool:EnvPoolSimulator" if hasattr(type(env), "all_env_ids") else "vector_env:VectorEnvSimulator"
    if all(hasattr(env, name) for name in ("num_envs", "step_wait", "env_method")):
        return "sb3:VecEnvSimulator"
    core = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
    if all(hasattr(core, name) for name in ("num_envs", "single_observation_space", "single_action_space", "step")):
        return "isaac_lab:IsaacLabSimulator"
    return None
