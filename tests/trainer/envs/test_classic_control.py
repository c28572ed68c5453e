import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv
from scipy.stats import ks_2samp

from actserve_trainer.envs.classic_control import VERSIONS
from tests.trainer.deep.tasks import learning

CPU = torch.device("cpu")
# Policies that reach the goals, walls and speed limits, which chance alone does not.
PUSHES = {
    "CartPole-v1": lambda o: int(o[2] + o[3] > 0),
    "Acrobot-v1": lambda o: 2 * int(o[5] > 0),
    "MountainCar-v0": lambda o: 2 * int(o[1] > 0),
    "MountainCarContinuous-v0": lambda o: np.sign(o[1:]) * 1.5,
    "Pendulum-v1": lambda o: np.sign(o[2:]) * 3,
}


def altered(env_id, **attributes):
    def make():
        env = gymnasium.make(env_id)
        vars(env.unwrapped).update(attributes)
        return env

    return make


def version_of(env):
    return VERSIONS[type(env).__name__](env, CPU)


@pytest.mark.parametrize(
    ("env_id", "attributes"),
    [
        *((env_id, {}) for env_id in PUSHES),
        ("CartPole-v1", {"_sutton_barto_reward": True, "length": 0.7, "gravity": 12, "x_threshold": 0.3}),
        ("Acrobot-v1", {"LINK_MASS_2": 0.5, "LINK_COM_POS_1": 0.6, "MAX_VEL_1": 4, "MAX_VEL_2": 7}),
        ("MountainCar-v0", {"goal_velocity": 0.03, "max_speed": 0.05}),
        ("MountainCarContinuous-v0", {"goal_velocity": 0.05}),
        ("Pendulum-v1", {"g": 4.0, "m": 0.8, "l": 1.2}),
    ],
)
def test_step_for_step_against_gymnasium(env_id, attributes):
    env = altered(env_id, **attributes)().unwrapped
    rng = np.random.default_rng(0)
    steps = []
    env.action_space.seed(0)
    for episode in range(12):
        observation, _ = env.reset(seed=episode)
        for _ in range(200):
            action = env.action_space.sample() if rng.random() < episode / 11 else PUSHES[env_id](observation)
            state = np.array(env.state, np.float32)
            observation, reward, terminated, _, _ = env.step(action)
            steps.append((state, action, observation, np.float32(reward), terminated))
            if terminated:
                break
    states, actions, observations, rewards, terminated = (torch.tensor(np.array(c)) for c in zip(*steps, strict=True))
    version = version_of(env)
    reached, our_rewards, our_terminated = version.step(states, actions, torch.Generator())
    torch.testing.assert_close(version.observe(reached), observations, rtol=1e-5, atol=2e-5)
    torch.testing.assert_close(our_rewards, rewards, rtol=1e-5, atol=2e-5)
    assert torch.equal(our_terminated, terminated)
    assert terminated.any() == (env_id != "Pendulum-v1")


@pytest.mark.parametrize("env_id", PUSHES)
def test_episodes_start_as_gymnasiums_do(env_id):
    env = gymnasium.make(env_id).unwrapped
    env.reset(seed=0)
    theirs = np.array([env.reset()[0] for _ in range(2000)])
    version = version_of(env)
    ours = version.observe(version.reset(2000, torch.Generator().manual_seed(0))).numpy()
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001


class Windy(CartPoleEnv):
    pass


@pytest.mark.parametrize(
    ("env", "settings", "on_tensors"),
    [
        *((env_id, {}, True) for env_id in PUSHES),
        ("Pendulum-v1", {"env_kwargs": {"g": 3.0}, "max_episode_steps": 7}, True),
        (altered("CartPole-v1", gravity=20), {}, True),
        ("CartPole-v1", {"tensor_env": "off"}, False),
        ("CartPole-v1", {"returns": "monte-carlo"}, False),
        (Windy, {}, False),
        (lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), abs), {}, False),
        (altered("CartPole-v1", kinematics_integrator="semi-implicit"), {}, False),
        (altered("Acrobot-v1", torque_noise_max=0.1), {}, False),
        (altered("Acrobot-v1", book_or_nips="nips"), {}, False),
        (altered("Acrobot-v1", _terminal=lambda: False), {}, False),
    ],
)
def test_a_tensor_version_stands_in_only_for_the_same_task(env, settings, on_tensors):
    with learning(env, envs=2, **settings) as learner:
        assert (learner.engine != "gymnasium") == on_tensors
