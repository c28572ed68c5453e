"""A checkpoint of format 1 or 2, which held the actor and the critic of A2C or PPO as a flat vector each."""

import numpy as np

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Space
from actserve_trainer.algorithms.actor_critic import ActorCritic
from actserve_trainer.algorithms.adam import BETA_1, BETA_2
from actserve_trainer.algorithms.algorithm import Algorithm
from actserve_trainer.data.snapshots import save
from actserve_trainer.migrations.bounds import change_of_units, rebounded
from actserve_trainer.migrations.layers import LOG_STD, preprocessing, weight_names
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays
from actserve_trainer.settings.networks import PPOSettings

_RENAMED = {
    "seen.low": "policy.preprocessor.rows.lowest",
    "seen.high": "policy.preprocessor.rows.highest",
    "seen.count": "policy.preprocessor.rows.normalizer.moments.count",
    "seen.mean": "policy.preprocessor.rows.normalizer.moments.mean",
    "seen.variance": "policy.preprocessor.rows.normalizer.moments.variance",
    "sums.count": "reward_scale.count",
}


def migrated_parameters(old: Arrays, policy: PolicyNetwork, declared: Space) -> Arrays:
    """Converts a candidate's parameters. Statistics that affect no output were not stored, and come from `policy`.

    `declared` is the outermost wrapper's action space, which those formats used.
    """
    current = save(policy.state_dict())
    found = rebounded(_by_name(old["actor"], old.get("critic"), policy), declared, policy.heads)
    found |= preprocessing(policy, old["features.mean"], old["features.scale"])
    found["value_unit"] = old["reward_scale"]
    return {name: found.get(name, array).astype(array.dtype) for name, array in current.items()}


def migrated_state(old: Arrays, algorithm: Algorithm, declared: Space) -> Arrays:
    """The generator, the environments and the carried state keep their names."""
    assert isinstance(algorithm, ActorCritic)
    policy = algorithm.policy
    settings = algorithm.settings
    state = old | {f"policy.{name}": array for name, array in migrated_parameters(old, policy, declared).items()}
    state |= {new: old[name] for name, new in _RENAMED.items()}

    names = {id(weights): name for name, weights in policy.named_parameters()}
    scale, _ = change_of_units(declared, policy.heads)
    for moment, power in ("mean", 1), ("square", 2):
        parts = _by_name(old[f"actor.adam_{moment}"], old.get(f"critic.adam_{moment}"), policy)
        parts["actor_output.weight"] = parts["actor_output.weight"] / scale[:, None] ** power
        parts["actor_output.bias"] = parts["actor_output.bias"] / scale**power
        in_order = [parts[names[id(weights)]].ravel() for weights in algorithm.optimizer.trained]
        state[f"optimizer.{moment}"] = np.concatenate(in_order)
    steps, updates = old["counts"]
    steps_per_update = settings.epochs * settings.minibatches if isinstance(settings, PPOSettings) else 1
    state["optimizer.decays"] = np.array([BETA_1, BETA_2]) ** (updates * steps_per_update)
    state["steps"] = np.array(steps)

    returns, discounted_sums = old["open_sums"]
    lengths = old.get("open_lengths", np.zeros_like(returns))  # format 1 did not count them
    state["open_episodes"] = np.stack([returns, lengths])
    state["reward_scale.open_sums"] = discounted_sums
    state["reward_scale.mean_square"] = (old["sums.variance"] + old["sums.mean"] ** 2).reshape(())
    state["reward_scale.largest"] = np.zeros(())
    return state


def _by_name(actor: Array, critic: Array | None, policy: PolicyNetwork) -> Arrays:
    """The actor's vector had its own layers, log σ, and then all that it shares with the critic."""
    shapes = {name: tuple(weights.shape) for name, weights in policy.named_parameters()}
    names = weight_names(policy, "actor", "actor_output")
    names += [LOG_STD] if policy.heads.gaussians else []
    names += weight_names(policy, "encoder", "memory")
    if critic is None:  # in a shared network, the value was the last row of the actor's last layer
        for kind in "weight", "bias":
            names.insert(names.index(f"actor_output.{kind}") + 1, f"critic_output.{kind}")
        vector = actor
    else:
        names += weight_names(policy, "critic", "critic_output")
        vector = np.concatenate([actor, critic])
    ends = np.cumsum([np.prod(shapes[name]) for name in names])
    if ends[-1] != len(vector):
        raise InvalidInput("the checkpoint's network does not fit: the environment has changed")
    return {name: part.reshape(shapes[name]) for name, part in zip(names, np.split(vector, ends[:-1]), strict=True)}
