"""Tasks with goals, in gymnasium-robotics' convention."""

from typing import Any, NamedTuple

import numpy as np

from actserve_evaluation.environments.instance import EnvFailed, Instance
from actserve_evaluation.environments.user_code import running_user_code
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Dict, leaves
from actserve_trainer.envs.task import Task

_ENTRIES = "achieved_goal", "desired_goal"


class GoalRewards(NamedTuple):
    """What steps would have given, had they had other goals."""

    rewards: Array
    terminated: Array


class Goals:
    def __init__(self, task: Task) -> None:
        if task.env.batch:
            raise InvalidInput(f"`her=True` asks a single environment for rewards, but {task.spec.id} is a batch")
        if task.env.game:
            raise InvalidInput(f"`her=True` is for one agent, but {task.spec.id} has several")
        self._pool = task.pool
        space = task.observation_space
        by_path = dict(leaves(space))
        paths = [f"observation.{entry}" for entry in _ENTRIES]
        if not isinstance(space, Dict) or not by_path.keys() >= set(paths):
            raise InvalidInput(
                f"`her=True` needs a Dict observation with the arrays achieved_goal and desired_goal, but"
                f" {task.spec.id} has ({space})"
            )
        achieved, desired = (by_path[path] for path in paths)
        if achieved.shape != desired.shape:
            raise InvalidInput(f"`her=True` needs goals of one shape, but they are ({achieved}) and ({desired})")
        self.achieved = list(by_path).index(paths[0])
        """The index of that leaf."""
        self.desired = list(by_path).index(paths[1])
        if not self._pool.call(0, _has_compute_reward):
            raise InvalidInput(
                f"`her=True` needs the method compute_reward(achieved_goal, desired_goal, info), which {task.spec.id}"
                " lacks"
            )

    def judge(self, achieved: Array, desired: Array) -> GoalRewards:
        """Asks the environment about each pair. A request to stop waits for this, as the steps have been taken."""
        should_stop = self._pool.should_stop
        self._pool.should_stop = lambda: False
        try:
            result: GoalRewards = self._pool.call(0, _compute_rewards, (achieved, desired))
        finally:
            self._pool.should_stop = should_stop
        return result


def _method(instance: Instance, name: str) -> Any:
    return instance.env.get_wrapper_attr(name) if instance.env.has_wrapper_attr(name) else None


def _has_compute_reward(instance: Instance, _: None) -> bool:
    return callable(_method(instance, "compute_reward"))


def _compute_rewards(instance: Instance, goals: tuple[Array, Array]) -> GoalRewards:
    """One pair at a time, as many environments' methods take no batches."""
    reward_of = _method(instance, "compute_reward")
    terminates = _method(instance, "compute_terminated") or (lambda *_: False)
    pairs = list(zip(*goals, strict=True))
    with running_user_code(f"compute_reward or compute_terminated of {instance.name}, with an empty info,"):
        rewards = np.array([reward_of(*pair, {}) for pair in pairs], np.float32).reshape(len(pairs))
        terminated = np.array([terminates(*pair, {}) for pair in pairs], bool).reshape(len(pairs))
    if not np.isfinite(rewards).all():
        raise EnvFailed(f"compute_reward of {instance.name} gave a reward that is not finite")
    return GoalRewards(rewards, terminated)
