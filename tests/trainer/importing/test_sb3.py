"""Each served policy is compared with the model's own `predict` and `log_prob`."""

import functools
import importlib
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from sb3_contrib import ARS, QRDQN, TQC, TRPO, CrossQ, MaskablePPO
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.vec_env import VecNormalize

from actserve_policy import InvalidInput
from tests.marks import slow, slow_but
from tests.trainer.importing.sb3_models import (
    IMAGE,
    MIXED,
    SMALL_CNN,
    UNEVEN,
    UNIT,
    VECTOR,
    MaskedNoise,
    Noise,
    noise,
    random_masks,
    trained,
)


def saved(model, folder):
    model.save(folder / "model.zip")
    if statistics := model.get_vec_normalize_env():
        statistics.save(folder / "statistics.pkl")
    return folder / "model.zip"


def own_log_probs(model, observations, drawn, masks):
    tensors = model.policy.obs_to_tensor(observations)[0]
    space = model.action_space
    actions = drawn.actions if drawn.unclipped_actions is None else drawn.unclipped_actions
    actions = np.float32(actions) if isinstance(space, MultiBinary) else actions
    if isinstance(model, SAC | TQC):
        mean, log_std, latent = model.actor.get_action_dist_params(tensors)
        distribution = model.actor.action_dist.proba_distribution(mean, log_std, **latent)
    else:
        distribution = model.policy.get_distribution(tensors, **({} if masks is None else {"action_masks": masks}))
    if not model.policy.squash_output:
        return distribution.log_prob(torch.tensor(actions)).numpy(), slice(None)
    # The model's density is of the action in [-1, 1], and it rounds near the ends, where tanh is flat.
    scaled = model.policy.scale_action(actions)
    log_probs = distribution.log_prob(torch.tensor(scaled)).numpy() - np.log((space.high - space.low) / 2).sum()
    return log_probs, np.abs(scaled).max(axis=1) < 0.99


def check_agreement(model, policy, space, count):
    batches = batch_space(space, count)
    batches.seed(1)
    raw = batches.sample()
    statistics = model.get_vec_normalize_env()
    seen = statistics.normalize_obs(raw) if statistics else raw
    masks = random_masks(model.action_space, count, np.random.default_rng(0)) if policy.info.needs_mask else None
    expected = model.predict(seen, deterministic=True, **({} if masks is None else {"action_masks": masks}))[0]
    served = policy.predict_batch(raw, masks, details=True)
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(served.actions, expected, rtol=0, atol=1e-5)
    drawn = policy.sample_batch(raw, masks, seeds=range(count))
    with torch.no_grad():
        if isinstance(model, TD3 | ARS):
            assert drawn.log_probs is None
        elif isinstance(model, DQN | QRDQN):
            assert policy.info.epsilon == model.exploration_rate
            tensors = model.policy.obs_to_tensor(seen)[0]
            q_values = model.q_net(tensors) if isinstance(model, DQN) else model.quantile_net(tensors).mean(dim=1)
            np.testing.assert_allclose(served.details.q_values, q_values, atol=1e-4)
        else:
            log_probs, exact = own_log_probs(model, seen, drawn, masks)
            assert len(log_probs[exact]) > count // 4
            np.testing.assert_allclose(drawn.log_probs[exact], log_probs[exact], atol=1e-3)
        if isinstance(model, A2C | PPO | TRPO | MaskablePPO) and not (statistics and statistics.norm_reward):
            values = model.policy.predict_values(model.policy.obs_to_tensor(seen)[0]).flatten()
            np.testing.assert_allclose(served.details.value, values, atol=1e-4)
        elif not isinstance(model, DQN | QRDQN):
            assert served.details.value is None


CASES = {
    "a2c": (A2C, UNIT, Discrete(3), {}),
    "a2c-normalised-clipped": (A2C, VECTOR, UNEVEN, {"normalize": {"clip_obs": 1.0}}),
    "a2c-bits": (A2C, UNIT, MultiBinary(3), {}),
    "a2c-discrete": (A2C, Discrete(20), MultiDiscrete([3, 2]), {}),
    "ppo-dict": (PPO, MIXED, Discrete(4), {"normalize": {"norm_obs_keys": ["stock"], "norm_reward": False}}),
    "ppo-sde": (PPO, MultiBinary(6), UNEVEN, {"use_sde": True}),
    "ppo-squashed": (
        PPO,
        UNIT,
        UNEVEN,
        {"use_sde": True, "policy_kwargs": {"squash_output": True, "log_std_init": -2}},
    ),
    "dqn": (DQN, MultiDiscrete([4, 5]), Discrete(3), {}),
    "dqn-normalised": (DQN, VECTOR, Discrete(3), {"normalize": {}}),
    "sac-normalised": (SAC, VECTOR, UNEVEN, {"normalize": {}}),
    "sac-sde": (SAC, MultiDiscrete([4, 5]), UNEVEN, {"use_sde": True}),
    "td3-normalised": (TD3, VECTOR, UNEVEN, {"normalize": {}}),
    "td3": (TD3, MultiBinary(6), UNEVEN, {}),
    "trpo": (TRPO, UNIT, UNEVEN, {}),
    "tqc": (TQC, UNIT, UNEVEN, {}),
    "qr-dqn": (QRDQN, UNIT, Discrete(3), {"policy_kwargs": {"n_quantiles": 5}}),
    "ars": (ARS, VECTOR, UNEVEN, {"normalize": {}}),
    "maskable": (MaskablePPO, VECTOR, Discrete(5), {"normalize": {}}),
    "maskable-multi": (MaskablePPO, UNIT, MultiDiscrete([3, 4]), {}),
}


@pytest.mark.parametrize(
    "case", slow_but(CASES, "a2c-normalised-clipped", "ppo-squashed", "dqn", "sac-normalised", "maskable")
)
def test_a_saved_model_is_served_as_it_predicts_on_10000_observations(case, imported, tmp_path):
    algorithm, observations, actions, settings = CASES[case]
    env = functools.partial(MaskedNoise if algorithm is MaskablePPO else Noise, observations, actions)
    model = trained(algorithm, env, "MultiInputPolicy" if isinstance(observations, Dict) else "MlpPolicy", **settings)
    statistics = tmp_path / "statistics.pkl" if "normalize" in settings else False
    policy = imported(saved(model, tmp_path), env=env, vec_normalize=statistics, trust_pickle=True)
    assert policy.info.algorithm == {MaskablePPO: "maskable-ppo", QRDQN: "qr-dqn"}.get(
        algorithm, algorithm.__name__.lower()
    )
    assert policy.info.needs_mask == (algorithm is MaskablePPO)
    check_agreement(model, policy, observations, 10_000)


CHANNELS_FIRST = Box(0, 255, (3, 36, 40), np.uint8)
CAMERA_CASES = {
    "channels-last": (PPO, IMAGE, UNEVEN, {"policy_kwargs": SMALL_CNN}),
    "in-a-dict": (PPO, Dict(view=IMAGE, speed=UNIT), UNEVEN, {"normalize": {"norm_obs_keys": ["speed"]}}),
    "normalised": (
        A2C,
        CHANNELS_FIRST,
        UNEVEN,
        {"normalize": {}, "policy_kwargs": {"normalize_images": False, **SMALL_CNN}},
    ),
    "dqn": (DQN, IMAGE, Discrete(12), {"policy_kwargs": SMALL_CNN}),
    "sac": (SAC, IMAGE, UNEVEN, {"policy_kwargs": SMALL_CNN}),
    "td3": (TD3, CHANNELS_FIRST, UNEVEN, {"policy_kwargs": SMALL_CNN}),
    "maskable": (MaskablePPO, IMAGE, Discrete(5), {"policy_kwargs": SMALL_CNN}),
}


@pytest.mark.parametrize(
    ("case", "from_file", "count"),
    [
        ("channels-last", True, 200),
        slow("in-a-dict", True, 200),
        ("in-a-dict", False, 200),
        *(pytest.param(case, True, 10_000, marks=pytest.mark.slow) for case in list(CAMERA_CASES)[:3]),
        *(pytest.param(case, True, 500, marks=pytest.mark.slow) for case in list(CAMERA_CASES)[3:]),
        pytest.param("normalised", False, 200, marks=pytest.mark.slow),
    ],
)
def test_a_model_takes_images_as_the_environment_gives_them(case, from_file, count, imported, tmp_path):
    algorithm, observations, actions, settings = CAMERA_CASES[case]
    env = functools.partial(MaskedNoise if algorithm is MaskablePPO else Noise, observations, actions)
    model = trained(algorithm, env, "MultiInputPolicy" if isinstance(observations, Dict) else "CnnPolicy", **settings)
    if algorithm is DQN:  # all noise looks much the same to it, so one action would always win
        with torch.no_grad():
            model.q_net.q_net[-1].bias -= model.q_net(model.policy.obs_to_tensor(observations.sample())[0])[0]
    if from_file:
        statistics = tmp_path / "statistics.pkl" if "normalize" in settings else False
        policy = imported(saved(model, tmp_path), env=env, vec_normalize=statistics, trust_pickle=True)
    else:
        policy = imported(model)
    check_agreement(model, policy, observations, count)


@pytest.mark.parametrize(
    ("algorithm", "normalize", "message"),
    [
        (PPO, {}, "was trained under VecNormalize"),
        (DQN, {}, "does not say whether"),
        (DQN, None, "does not say whether"),
    ],
)
def test_statistics_are_asked_for_unless_the_model_had_none_for_certain(
    algorithm, normalize, message, imported, tmp_path
):
    file = saved(trained(algorithm, "CartPole-v1", normalize=normalize), tmp_path)
    for options in ({}, {"env": "CartPole-v1"}):
        with pytest.raises(InvalidInput, match=rf'{message}.*`vec_normalize="FILE"`.*`vec_normalize=False`'):
            imported(file, trust_pickle=True, **options)
    assert not (tmp_path / "models").exists()


def test_a_model_whose_rewards_alone_were_normalised_needs_no_statistics(imported, tmp_path):
    model = trained(A2C, noise(UNIT, Discrete(3)), normalize={"norm_obs": False})
    check_agreement(model, imported(saved(model, tmp_path), vec_normalize=False, trust_pickle=True), UNIT, 100)


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 1 - super()._predict(observation, deterministic)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: CrossQ("MlpPolicy", "Pendulum-v1", buffer_size=9), {}, "ARS can be imported"),
        (
            lambda: A2C("MlpPolicy", "CartPole-v1"),
            {"env": "MountainCar-v0"},
            "action space of the model .*0 to 1.*0 to 2",
        ),
        (
            lambda: A2C("MlpPolicy", noise(UNIT, UNEVEN)()),
            {"env": noise(UNIT, Box(-1, 3, (2,)))},
            r"'high': \[3.0, 0.5\]",
        ),
        (lambda: A2C("MlpPolicy", noise(UNIT, UNEVEN)()), {"env": noise(VECTOR, UNEVEN)}, "observation space of the"),
        (lambda: A2C("MlpPolicy", noise(UNIT, Discrete(3, start=-1))()), {}, "does not start at 0"),
        (lambda: A2C("MlpPolicy", noise(UNIT, Box(0, 9, (2,), int))()), {}, "does not round"),
        (lambda: MaskablePPO("MlpPolicy", "CartPole-v1"), {"env": "CartPole-v1"}, "needs action masks"),
        (lambda: A2C(Contrary, "CartPole-v1"), {}, "a way of its own"),
    ],
)
def test_a_model_that_would_be_served_wrongly_is_refused(make, options, message, imported, tmp_path):
    model = make()
    for source in (model, saved(model, tmp_path)):
        with pytest.raises(InvalidInput, match=message):
            imported(source, trust_pickle=True, **options)
    assert not (tmp_path / "models").exists()


def test_statistics_that_are_not_the_models_are_refused(imported):
    with pytest.raises(InvalidInput, match="does not fit the model's observations"):
        imported(A2C("MlpPolicy", "CartPole-v1"), vec_normalize=VecNormalize(make_vec_env("Pendulum-v1")))
    with pytest.raises(InvalidInput, match="not trained under VecNormalize"):
        imported(trained(A2C, "CartPole-v1"), vec_normalize=VecNormalize(make_vec_env("CartPole-v1")))


def test_a_new_vec_normalize_does_not_pass_for_the_one_trained_under(imported, tmp_path):
    file = saved(trained(A2C, "CartPole-v1", normalize={}), tmp_path)
    with pytest.raises(InvalidInput, match="has seen no observation"):
        imported(A2C.load(file, VecNormalize(make_vec_env("CartPole-v1"))))


def test_a_class_of_the_users_own_is_found_or_missed_aloud(imported, tmp_path, monkeypatch):
    (tmp_path / "own_layers.py").write_text("import torch\nclass Bend(torch.nn.Softsign): pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        settings = {"activation_fn": importlib.import_module("own_layers").Bend}
        model = trained(A2C, noise(UNIT, UNEVEN), policy_kwargs=settings)
        file = saved(model, tmp_path)
    del sys.modules["own_layers"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    check_agreement(model, imported(file, trust_pickle=True), UNIT, 100)
    del sys.modules["own_layers"].Bend
    with pytest.raises(InvalidInput, match=r"policy_kwargs.*Bend"):
        imported(file, trust_pickle=True)


def test_a_truncated_file_is_refused(imported, tmp_path):
    file = saved(A2C("MlpPolicy", "CartPole-v1"), tmp_path)
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(InvalidInput, match="cut short"):
        imported(file, trust_pickle=True)
