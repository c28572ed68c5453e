"""Folders laid out as the RL Zoo's are, and models with a memory, against the library's own loop."""

import base64
import collections
import json
import pickle
import zipfile

import gymnasium
import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from actserve_policy import InvalidInput
from tests.trainer.importing.sb3_models import IMAGE, SMALL_CNN, UNEVEN, noise, trained


def agent_folder(model, tmp_path, **config):
    folder = tmp_path / "Task-v1_1"
    (folder / "Task-v1").mkdir(parents=True)
    model.save(folder / "Task-v1.zip")
    (folder / "best_model.zip").touch()
    (folder / "Task-v1/config.yml").write_text(yaml.dump(collections.OrderedDict(n_timesteps=1e3, **config)))
    if statistics := model.get_vec_normalize_env():
        statistics.save(folder / "Task-v1/vecnormalize.pkl")
    return folder


def check_episodes(model, policy, steps=300):
    """The model plays behind its wrappers, and the bundle is shown the raw observations of the same episodes."""
    envs = model.env
    raw = model.env.unwrapped
    if statistics := model.get_vec_normalize_env():
        statistics.training = False
    seen = envs.reset()
    memory = None
    ended = np.ones(1, bool)
    state = b""
    actions = set()
    for _ in range(steps):
        own, memory = model.predict(seen, memory, ended, deterministic=True)
        decision = policy.predict(raw.buf_obs[None][0], state=b"" if ended[0] else state)
        np.testing.assert_allclose(decision.action, own[0], atol=1e-4)
        state = decision.state or b""
        seen, _, ended, _ = envs.step(own)
        actions.add(own.tobytes())
    assert len(actions) > 1


def test_an_agents_statistics_and_frames_are_found_in_its_folder(imported, tmp_path):
    model = trained(PPO, "Pendulum-v1", wrap=lambda envs: VecFrameStack(VecNormalize(envs), 3))
    folder = agent_folder(model, tmp_path, normalize=True, frame_stack=3)
    policy = imported(folder, trust_pickle=True)
    assert policy.info.observation_space.shape == (3,)
    check_episodes(model, policy)
    (folder / "Task-v1/vecnormalize.pkl").unlink()
    with pytest.raises(InvalidInput, match="would answer wrongly without its statistics"):
        imported(folder, trust_pickle=True)


def test_a_file_alone_is_asked_whether_it_stacked_frames(imported, tmp_path):
    model = trained(PPO, "Pendulum-v1", wrap=lambda envs: VecNormalize(VecFrameStack(envs, 2)))
    model.save(tmp_path / "model.zip")
    model.get_vec_normalize_env().save(tmp_path / "vec_normalize.pkl")
    with pytest.raises(InvalidInput, match="VecFrameStack, pass `frames=2`"):
        imported(tmp_path / "model.zip", trust_pickle=True, env="Pendulum-v1")
    check_episodes(model, imported(tmp_path / "model.zip", trust_pickle=True, env="Pendulum-v1", frames=2))


@pytest.mark.slow
@pytest.mark.parametrize("from_file", [True, False])
def test_images_are_stacked_by_channel(from_file, imported, tmp_path):
    env = noise(IMAGE, UNEVEN)
    model = trained(PPO, env, "CnnPolicy", policy_kwargs=SMALL_CNN, wrap=lambda envs: VecFrameStack(envs, 2))
    if from_file:
        policy = imported(agent_folder(model, tmp_path, frame_stack=2), env=env, trust_pickle=True)
    else:
        policy = imported(model)
    check_episodes(model, policy, 60)


@pytest.mark.slow
def test_a_saved_recurrent_model_may_take_images(imported, tmp_path):
    env = noise(IMAGE, UNEVEN)
    model = trained(RecurrentPPO, env, "CnnLstmPolicy", policy_kwargs={"lstm_hidden_size": 8, **SMALL_CNN})
    check_episodes(model, imported(agent_folder(model, tmp_path), env=env, trust_pickle=True), 60)


def test_a_recurrent_model_remembers_as_it_does_in_the_library(imported, tmp_path):
    settings = {"lstm_hidden_size": 8, "n_lstm_layers": 2}
    model = trained(RecurrentPPO, "Pendulum-v1", "MlpLstmPolicy", normalize={}, policy_kwargs=settings)
    policy = imported(agent_folder(model, tmp_path, normalize=True), trust_pickle=True, env="Pendulum-v1")
    assert policy.info.algorithm == "recurrent-ppo"
    check_episodes(model, policy)


def with_time():
    return TimeFeatureWrapper(gymnasium.make("Pendulum-v1"))


def test_a_wrapper_is_named_until_the_user_says_that_callers_apply_it(imported, tmp_path):
    model = trained(PPO, with_time)
    folder = agent_folder(model, tmp_path, env_wrapper=[{"sb3_contrib.common.wrappers.TimeFeatureWrapper": {"a": 1}}])
    for options in ({}, {"env": "Pendulum-v1"}, {"env": lambda: gymnasium.make("Pendulum-v1")}):
        with pytest.raises(InvalidInput, match=r"behind TimeFeatureWrapper.*Box\(-inf, inf, \(4,\)\)"):
            imported(folder, trust_pickle=True, **options)
    assert not (tmp_path / "models").exists()
    check_episodes(model, imported(folder, trust_pickle=True, env=with_time), 20)


def as_gym_saved_it(data):
    return pickle.dumps(pickle.loads(data), protocol=0).replace(b"cgymnasium.spaces", b"cgym.spaces")


def test_an_old_gym_agent_opens_without_gym_and_its_bounds_need_not_match(imported, tmp_path):
    model = trained(
        DQN, "CartPole-v1", optimize_memory_usage=True, replay_buffer_kwargs={"handle_timeout_termination": False}
    )
    model.observation_space = Box(-3.4e38, 3.4e38, (4,))
    file = agent_folder(model, tmp_path) / "Task-v1.zip"
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    data = json.loads(members["data"])
    for space in (data["observation_space"], data["action_space"]):
        space[":serialized:"] = base64.b64encode(as_gym_saved_it(base64.b64decode(space[":serialized:"]))).decode()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in (members | {"data": json.dumps(data)}).items():
            archive.writestr(name, content)
    policy = imported(file, trust_pickle=True, env="CartPole-v1")
    observations = np.float32(np.random.default_rng(0).normal(size=(100, 4)))
    assert np.array_equal(
        policy.predict_batch(observations).actions, model.predict(observations, deterministic=True)[0]
    )


def test_statistics_that_could_be_another_models_are_not_taken(imported, tmp_path):
    model = trained(DQN, "CartPole-v1", normalize={})
    for name in ("first.zip", "second.zip"):
        model.save(tmp_path / name)
    model.get_vec_normalize_env().save(tmp_path / "vec_normalize.pkl")
    with pytest.raises(InvalidInput, match="`vec_normalize=False`"):
        imported(tmp_path / "first.zip", trust_pickle=True)
    with pytest.raises(InvalidInput, match=r"Name the file to import; it holds first\.zip, second\.zip"):
        imported(tmp_path, trust_pickle=True)
