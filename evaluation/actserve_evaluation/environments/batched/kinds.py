"""Recognises the kind of a batched simulator, without importing any simulator."""

import pkgutil
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from actserve_evaluation.environments.batched.simulator import Simulator


def adapter_for(env: Any) -> "type[Simulator] | None":
    """None if it is no batch."""
    name = _adapter_name(env)
    if name is None:
        return None
    adapter: type[Simulator] = pkgutil.resolve_name(f"actserve_evaluation.environments.batched.{name}")
    return adapter


def _adapter_name(env: Any) -> str | None:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return "env_pool:EnvPoolSimulator" if hasattr(type(env), "all_env_ids") else "vector_env:VectorEnvSimulator"
    if all(hasattr(env, name) for name in ("num_envs", "step_wait", "env_method")):
        return "sb3:VecEnvSimulator"
    core = env.unwrapped if isinstance(env, gymnasium.Wrapper) else env
    if all(hasattr(core, name) for name in ("num_envs", "single_observation_space", "single_action_space", "step")):
        return "isaac_lab:IsaacLabSimulator"
    return None
