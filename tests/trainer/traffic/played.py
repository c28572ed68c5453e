"""Episodes that a policy plays in this process, as a learner gets them from a log."""

import itertools

import gymnasium
import numpy as np

from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_policy.bundle.manifest import Curve
from actserve_policy.spaces import flatten, stack
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.policy_spec import PolicySpec
from actserve_trainer.traffic.steps import Steps


def setup_for(algorithm, env, start=None, **settings):
    spec = PolicySpec(algorithm, from_gymnasium(env.observation_space), from_gymnasium(env.action_space))
    return LearnerSetup.new(spec, settings, start)


def fit(learner, steps):
    learner.take_log(steps, None)
    while learner.progress < 1:
        learner.advance(1)


def served(setup, version=1):
    return setup.bundle(0, Curve()).open("learnt", version)


def play(policy, env, rng, least_steps, **options):
    """Whole episodes of drawn actions."""
    space = policy.info.observation_space
    rows = []
    last = []
    while len(rows) < least_steps:
        observation, info = env.reset(seed=int(rng.integers(2**31)))
        ended = False
        episode = policy.episode(seed=int(rng.integers(2**31)))
        while not ended:
            mask = observation.get("action_mask") if isinstance(observation, dict) else info.get("action_mask")
            decision = episode.sample(observation, mask, **options)
            seen = observation
            observation, reward, terminated, truncated, info = env.step(decision.action)
            ended = terminated or truncated
            drawn = decision.action if decision.unclipped_action is None else decision.unclipped_action
            rows.append((seen, mask, drawn, decision.log_prob, decision.version, float(reward), terminated, ended))
        last.append(observation)
    observations, masks, *plain = zip(*rows, strict=True)
    return Steps(
        flatten(space, stack(space, observations)),
        flatten(space, stack(space, last)),
        None if masks[0] is None else np.array(masks, bool),
        *map(np.array, plain),
    )


def greedy_return(policy, env, episodes=20):
    total = 0.0
    for seed in range(episodes):
        observation, info = env.reset(seed=seed)
        ended = False
        episode = policy.episode()
        while not ended:
            action = episode.predict(observation, info.get("action_mask")).action
            observation, reward, terminated, truncated, info = env.step(action)
            total = total + reward
            ended = terminated or truncated
    return total / episodes


def followed(setup, env, steps_a_round, lag=1, seed=0):
    """Each new version with the steps so far. The episodes of a round come from the version `lag` rounds before."""
    rng = np.random.default_rng(seed)
    versions = [served(setup)] * (lag + 1)
    total = 0
    while True:
        steps = play(versions.pop(0), env, rng, steps_a_round)
        total += len(steps)
        setup.learner.learn(steps, total, None)
        versions.append(served(setup))
        yield versions[-1], total


def cliff():
    return gymnasium.make("CliffWalking-v1", max_episode_steps=200)


def episodes_of(episodes, cut_at=None, masks=None):
    """Each step is an observation, an action, its probability and a reward.

    An episode terminates, unless `cut_at` has the observation that it was cut off at. `masks` is by a step's place.
    """
    observations, actions, chances, rewards = map(np.array, zip(*itertools.chain(*episodes), strict=True))
    ends = np.cumsum(list(map(len, episodes))) - 1
    cut_at = cut_at or {}
    ended = np.isin(np.arange(len(actions)), ends)
    terminated = ended.copy()
    last = observations[ends]
    for episode, observation in cut_at.items():
        terminated[ends[episode]] = False
        last[episode] = observation
    allowed = masks and np.array([masks.get(place, [True, True]) for place in range(len(actions))])
    versions = np.ones(len(actions), int)
    return Steps(
        [observations], [last], allowed, actions, np.log(chances), versions, rewards.astype(float), terminated, ended
    )
