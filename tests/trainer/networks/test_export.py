import copy

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces

from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_policy import Store, load
from actserve_policy.spaces import flatten, stack
from actserve_trainer import train
from actserve_trainer.networks.encoders import ImageEncoder
from actserve_trainer.networks.layout import ObservationLayout
from actserve_trainer.networks.rows import Rows
from actserve_trainer.settings.networks import A2CSettings
from tests.marks import slow
from tests.trainer.deep.tasks import advance, learning

OBSERVATIONS = {
    "discrete": spaces.Discrete(5, start=2**30),
    "scalar": spaces.Box(-3, 50, (), np.float64),
    "image": spaces.Box(0, 255, (6, 6, 3), np.uint8),
    "pictures": spaces.Dict(
        front=spaces.Box(0, 255, (16, 18, 2), np.uint8),
        rear=spaces.Box(0, 255, (3, 17, 16), np.uint8),
        map=spaces.Box(0, 255, (64, 70), np.uint8),
        film=spaces.Box(0, 1, (2, 16, 16, 3), np.uint8),
        speed=spaces.Box(0, 9, (1,)),
    ),
    "nested": spaces.Dict(
        [
            ("z", spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -1], [3, 0]])),
            ("a", spaces.Tuple([spaces.Box(-1e3, 1e4, (2,)), spaces.MultiBinary([2, 2])])),
            ("m", spaces.Dict(flag=spaces.Box(0, 1, (2,), bool), half=spaces.Box(0, 9, (1,), np.float16))),
            ("board", spaces.Box(-9, 9, (2, 3), np.int8)),
            ("k", spaces.Box(0, 9, (2,), np.uint16)),
        ]
    ),
}
ACTIONS = {
    "discrete": spaces.Discrete(3, start=-1),
    "multi": spaces.MultiDiscrete([[2, 3], [1, 4]], start=[[5, 0], [0, -2]]),
    "uneven": spaces.Box(np.array([[0.1, -np.inf], [3, 5]]), np.array([[0.3, np.inf], [np.inf, 5]]), dtype=np.float64),
    "scalar": spaces.Box(-2, 7, ()),
}


class Anything(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space = copy.deepcopy(OBSERVATIONS[observations])
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(np.sin(np.sum(action))), False, False, {}


@pytest.mark.parametrize(
    ("observations", "actions", "network", "activation"),
    [
        ("discrete", "uneven", "shared", "tanh"),
        slow("scalar", "multi", "separate", "tanh"),
        ("image", "discrete", "shared", "relu"),
        slow("pictures", "scalar", "separate", "relu"),
        ("nested", "multi", "separate", "elu"),
    ],
)
def test_the_served_action_is_the_one_that_the_learner_takes(observations, actions, network, activation, tmp_path):
    settings = {"env_kwargs": {"observations": observations, "actions": actions}, "max_episode_steps": 5}
    settings |= {"network": network, "activation": activation, "hidden": (8,), "learning_rate": 0.1}
    settings |= {"steps": 64, "envs": 2, "evaluations": 1, "eval_episodes": 1, "score_episodes": 2, "concurrency": 1}
    space = OBSERVATIONS[observations]
    name = train("a2c", Anything, models=tmp_path, **settings).name
    policy = load(tmp_path / name)
    onnx.checker.check_model(tmp_path / name / "1" / "policy.onnx", full_check=True)
    assert b".py" not in (tmp_path / name / "1" / "policy.onnx").read_bytes(), "it tells of the source code"

    space.seed(0)
    with learning(Anything, **settings) as learner:
        advance(learner)
        batch = stack(policy.info.observation_space, [space.sample() for _ in range(100)])
        parts = flatten(policy.info.observation_space, batch)
        trained = learner.outputs(learner.parameters())(parts)
        drawn, _ = learner.policy.act([torch.tensor(part) for part in parts], None, {})
        taken = learner.policy.heads.clip(drawn)[0].detach().numpy()
    served = policy.predict_batch(batch, details=True)
    np.testing.assert_allclose(served.actions, taken, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(served.details.value, trained["value"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("observations", "remembering"),
    [
        ("scalar", {"memory": "lstm", "frames": 2}),
        slow("pictures", {"frames": 3}),
        slow("nested", {"memory": "gru"}),
    ],
)
def test_a_served_episode_of_a_thousand_steps_is_the_trained_one(observations, remembering, tmp_path):
    settings = {"env_kwargs": {"observations": observations, "actions": "scalar"}, "max_episode_steps": 5}
    settings |= {"steps": 32, "envs": 2, "rollout_steps": 8, "epochs": 2, "hidden": (8,), "memory_size": 8}
    settings |= {"evaluations": 1, "eval_episodes": 1, "score_episodes": 2, "concurrency": 1} | remembering
    space = OBSERVATIONS[observations]
    policy = load(tmp_path / train("ppo", Anything, models=tmp_path, **settings).name)
    with learning(Anything, "ppo", **settings) as learner, policy.episode() as episode:
        learner.start_from(Store(tmp_path).bundle(policy.info.name, 1))
        trained = learner.outputs(learner.parameters())
        tensors = learner.state_tensors
        state = [np.zeros((1, *tensor.shape), tensor.dtype) for tensor in tensors]
        for _ in range(1000 if observations == "scalar" else 20):
            observation = space.sample()
            parts = flatten(policy.info.observation_space, stack(policy.info.observation_space, [observation]))
            given = trained([*parts, *state])
            served = episode.predict(observation, details=True)
            state = [given[f"next_state.{tensor.name}"] for tensor in tensors]
            assert served.action == pytest.approx(given["mean"].clip(-2, 7).item(), abs=1e-4)
            assert served.details.value == pytest.approx(given["value"].item(), abs=1e-4)
    assert policy.info.state == tensors


def test_an_outlier_is_clipped_as_in_training(tmp_path):
    settings = {"steps": 2000, "evaluations": 1, "eval_episodes": 1, "score_episodes": 1, "activation": "relu"}
    policy = load(tmp_path / train("a2c", "Pendulum-v1", models=tmp_path, **settings).name)
    near, far, further = (policy.predict([1, 0, rate], details=True).details.value for rate in (5, 1e3, 1e6))
    assert near != far == further


def test_ranges_are_those_of_raw_observations():
    with learning(Anything, env_kwargs={"observations": "nested", "actions": "discrete"}, steps=512) as learner:
        advance(learner)
        seen = learner.observation_ranges()["observation.z"]
    assert (seen.low, seen.high) == ([0, -1, 3, 0], [1, 1, 6, 4])


@pytest.mark.parametrize(("cell_bits", "bits"), [(True, [1, 0, 1, 0, 1, 1, 1, 1, 1]), (False, [])])
def test_a_grids_cells_are_given_with_their_lowest_bits(cell_bits, bits):
    space = from_gymnasium(spaces.Tuple([spaces.Box(-9, 9, shape, np.int8) for shape in [(1, 3), (1,)]]))
    layout = ObservationLayout(space, A2CSettings(cell_bits=cell_bits))
    features = Rows(layout, normalize=False)(torch.tensor([[5.0, 6, -1, 7]]))
    assert features.tolist() == [[5, 6, -1, 7, *bits]]
    assert layout.features == features.shape[1]


@pytest.mark.parametrize(("shape", "high"), [((16, 16), 1), ((16, 16, 3), 255), ((4, 16, 16, 3), 7)])
def test_an_image_or_a_stack_of_them_is_convolved_from_0_to_1_whatever_its_bound(shape, high):
    layout = ObservationLayout(from_gymnasium(spaces.Box(0, high, shape, np.uint8)), A2CSettings())
    (image,) = layout.images
    encoder = ImageEncoder(image, frames=1)
    encoder.layers = torch.nn.Identity()
    assert image.shape == (np.prod(shape) // 256, 16, 16)
    assert encoder(torch.full((1, *image.shape), high, dtype=torch.uint8)).unique().tolist() == [1]
