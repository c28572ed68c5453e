import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actserve_evaluation.environments.instance import EnvFailed
from actserve_policy import InvalidInput, load
from actserve_policy.spaces import Discrete, MultiDiscrete
from actserve_trainer import train
from actserve_trainer.networks.choices import Choices
from actserve_trainer.networks.critics import ATOMS, Critics, projected
from actserve_trainer.networks.distributions import Categorical
from tests.trainer.deep.tasks import Cue, Lamp, Tank, Tolls, Wages, advance, collected, learning

SMALL = {"hidden": (16,), "critic_hidden": (32,), "batch_size": 32, "learning_rate": 0.02, "target_rate": 0.2}
TINY = {"hidden": (4,), "critic_hidden": (4,), "batch_size": 4, "steps": 48, "warm_up_steps": 8}


class Dial(gymnasium.Env):
    """One step. Turn the dial to 10 + 4 × what is shown, and pick the last gear of the 11 that is allowed."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict({"dial": spaces.Box(4, 20, (1,)), "gear": spaces.Discrete(11, start=1)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.shown, {"action_mask": self.mask(self.shown[0])}

    def step(self, action):
        gears = self.mask(self.shown[0]).sum()
        assert action["gear"] <= gears
        reward = 4 * (action["gear"] == gears) - abs(action["dial"][0] - 10 - 4 * self.shown[0])
        return self.shown, float(reward), True, False, {}

    @staticmethod
    def mask(shown):
        return np.arange(11) < (11 if shown > 0 else 3)


def test_a_return_is_shared_between_the_atoms_around_it():
    returns = torch.zeros(ATOMS, 1)
    probabilities = torch.zeros(ATOMS, 1)
    returns[:3, 0] = torch.tensor([0.125, -7, 5])
    probabilities[:3, 0] = torch.tensor([0.4, 0.5, 0.1])
    expected = torch.zeros(ATOMS)
    expected[[0, 51, 52, 100]] = torch.tensor([0.5, 0.3, 0.1, 0.1])
    torch.testing.assert_close(projected(returns, probabilities)[:, 0], expected)


def test_the_critics_agree_with_torchs_own_layers_in_both_modes():
    torch.manual_seed(0)
    critics = Critics(inputs=3, hidden=[5])
    rows = torch.randn(8, 3) * 3 + 1
    layer = critics.layers[0]
    normalized = torch.nn.functional.batch_norm(rows @ layer.weight[1].T, None, None, training=True, eps=1e-3)
    logits = critics.logits(rows, slice(2, None))
    torch.testing.assert_close(logits[1].T, normalized[2:].relu() @ critics.weight[1].T)
    for _ in range(1200):  # until the running statistics are this batch's
        layer.by_batch(rows.T.expand(2, -1, -1))
    lower = critics.means(logits.softmax(1)).amin(0)
    torch.testing.assert_close(critics.lower_value(rows)[2:], lower, atol=1e-3, rtol=0)


def test_critics_in_bfloat16_give_nearly_the_same_values_and_gradients():
    rows = torch.randn(64, 3, generator=torch.manual_seed(0))
    found = []
    for dtype in torch.float32, torch.bfloat16:
        torch.manual_seed(0)
        critics = Critics(inputs=3, hidden=[32, 32], dtype=dtype)
        loss = -critics.logits(rows, slice(None)).log_softmax(1)[:, 0].mean()
        (gradient,) = torch.autograd.grad(loss, critics.layers[0].weight)
        found.append((critics.lower_value(rows), gradient.flatten()))
    (values, gradient), (rounded_values, rounded_gradient) = found
    assert 0 < (rounded_values - values).abs().max() < 0.01  # atoms lie 0.1 apart
    assert torch.cosine_similarity(rounded_gradient, gradient, 0) > 0.99


def test_the_alternatives_of_a_small_discrete_space_are_all_allowed_actions():
    choices = Choices([Categorical(Discrete(3))])
    log_probs = choices.log_probs(torch.tensor([[1.0, 5, 3]]).log(), torch.tensor([[True, False, True]]))
    picks, weights = choices.alternatives(log_probs, torch.Generator().manual_seed(0))
    assert 1 not in picks
    assert (choices.one_hot(picks) * weights.exp()[..., None]).sum(0)[0].tolist() == pytest.approx([0.25, 0, 0.75])


def test_the_alternatives_of_several_elements_are_draws_from_the_policy():
    choices = Choices([Categorical(MultiDiscrete.of([2, 3]))])
    probabilities = torch.tensor([0.1, 0.9, 0.2, 0.3, 0.5])
    log_probs = choices.log_probs(probabilities.log().expand(4000, -1), torch.ones(4000, 5, dtype=torch.bool))
    picks, weights = choices.alternatives(log_probs, torch.Generator().manual_seed(0))
    found = (choices.one_hot(picks) * weights.exp()[..., None]).sum(0).mean(0)
    torch.testing.assert_close(found, probabilities, atol=0.02, rtol=0)


def test_it_finds_the_best_action_of_each_kind_and_serves_its_own_distribution(tmp_path):
    trained = train("sac", Dial, models=tmp_path, steps=800, evaluations=1, **SMALL)
    policy = load(tmp_path / trained.name)
    assert policy.manifest.output == "logits+squashed_gaussian"
    for shown, gear in (-0.5, 3), (0.5, 11):
        action = policy.predict([shown], Dial.mask(shown)).action
        assert action["gear"] == gear
        assert action["dial"][0] == pytest.approx(10 + 4 * shown, abs=0.8)


@pytest.mark.parametrize(("days", "expected"), [(2, [1 + 3 / 2, 3]), (0, [1 + 6 / 2, 6])])
def test_the_critics_bootstrap_at_a_time_limit_and_not_at_termination(days, expected):
    given = {"env_kwargs": {"days": days}, "max_episode_steps": 2, "discount": 0.5, "initial_temperature": 1e-6}
    with learning(Wages, "sac", steps=200, **given, **SMALL) as learner:
        advance(learner)
        sac = learner.algorithm
        values = sac.critics.lower_value(torch.tensor([[1.0, 0, 1, 0], [0, 1, 1, 0]])) * sac.return_scale.unit
    assert values.tolist() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("env", "frames"), [(Lamp, 2), (Tolls, 3), (Cue, 1)])
def test_a_replayed_step_gives_the_network_the_inputs_that_it_acted_on(env, frames):
    with learning(env, "sac", frames=frames, envs=2, max_episode_steps=4, **TINY) as learner:
        data, batch = collected(learner)
        buffer = learner.algorithm.buffer
        rows = buffer.add(data).flatten()
        replayed = buffer._transitions(rows, rows)
        torch.testing.assert_close(learner.policy.preprocessor.of_stacks(replayed.observations), batch.inputs)


def test_the_critics_train_the_image_encoder():
    with learning(Lamp, "sac", max_episode_steps=4, **TINY) as learner:
        advance(learner)
        name = "encoder.images.0.layers.0.weight"
        assert not np.array_equal(learner.parameters()[name], learner.untrained()[name])


class Flaky(Tank):
    steps_left = -1

    def step(self, action):
        Flaky.steps_left -= 1
        assert Flaky.steps_left, "the simulator broke"
        return super().step(action)


def test_a_run_resumes_exactly_with_its_buffer_after_the_simulator_broke_off_a_rollout():
    settings = TINY | {"frames": 2, "buffer_megabytes": 0.001}
    with learning(Flaky, "sac", **settings) as whole, learning(Flaky, "sac", **settings) as broken:
        advance(whole)
        Flaky.steps_left = 37
        with pytest.raises(EnvFailed):
            advance(broken)
        with learning(Flaky, "sac", **settings) as resumed:
            resumed.restore(broken.state())
            assert resumed.algorithm.buffer.capacity < resumed.steps == 32
            advance(resumed)
            np.testing.assert_equal(resumed.state(), whole.state())


def test_it_learns_while_the_simulator_steps(monkeypatch):
    """Each waits for the other in the middle of its work, which would never end if they took turns."""
    meeting = threading.Barrier(2, timeout=30)

    def after_meeting(function):
        def call(*arguments):
            meeting.wait()
            return function(*arguments)

        return call

    with learning(Tank, "sac", rollout_steps=1, **TINY | {"steps": 16}) as learner:
        monkeypatch.setattr(Tank, "step", after_meeting(Tank.step))
        learner.algorithm.learn = after_meeting(learner.algorithm.learn)
        advance(learner)
        assert learner.algorithm.critic_steps == 6


class Free(Tank):
    action_space = spaces.Box(2, np.inf, (1,))


@pytest.mark.slow
def test_actions_without_bounds_need_a_limit_which_the_served_policy_keeps(tmp_path):
    with pytest.raises(InvalidInput, match="Give `action_limit=`"):
        train("sac", Free, models=tmp_path, **TINY)
    policy = load(tmp_path / train("sac", Free, models=tmp_path, action_limit=10, **TINY).name)
    assert all(2 <= policy.predict([level]).action[0] <= 10 for level in (0.0, 1000.0, 1e9))


def test_many_environments_get_few_large_batches():
    with learning("Pendulum-v1", "sac", envs=64) as many, learning("Pendulum-v1", "sac") as one:
        assert one.algorithm.sizes == (256, (256, 256), 1)
        assert many.algorithm.sizes == (2048, (256, 256), 1 / 32)
        assert one.algorithm.discount == 0.975
