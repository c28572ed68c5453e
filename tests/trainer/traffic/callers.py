"""A simulator that trains through a server:  python -m tests.trainer.traffic.callers ADDRESS NAME ENV SEED"""

import itertools
import sys

import gymnasium

from actserve_client import Client
from actserve_policy.errors import ActserveError


def play_episode(policy, env, seed, greedy=False, **options):
    """Its number of steps."""
    observation, info = env.reset(seed=seed)
    with policy.episode(seed) as episode:
        for step in itertools.count(1):
            decide = episode.predict if greedy else episode.sample
            observation, reward, terminated, truncated, info = env.step(
                decide(observation, info.get("action_mask"), **options).action
            )
            episode.reward(reward, terminated, truncated, observation=observation if truncated else None)
            if terminated or truncated:
                return step


def make(env_id):
    return gymnasium.make(env_id, **{"max_episode_steps": 200} if env_id.startswith("Cliff") else {})


def play_for_ever(address, name, env_id, seed, counter=None):
    """An episode that fails is given up, as after a crash."""
    env = make(env_id)
    with Client(address) as client:
        policy = client.policy(name)
        for number in itertools.count(int(seed) * 10**6):
            try:
                steps = play_episode(policy, env, number)
            except ActserveError:
                continue
            if counter is not None:
                counter.value += steps


if __name__ == "__main__":
    play_for_ever(*sys.argv[1:])
