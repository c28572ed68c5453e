import itertools
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch

from actserve_policy import InvalidInput
from actserve_policy.errors import ActserveError
from actserve_trainer import Diverged, train
from actserve_trainer.run import simulator_learner
from actserve_trainer.settings.networks import A2CSettings
from actserve_trainer.settings.resolving import resolve_settings
from tests.commands import ROOT
from tests.trainer.deep.tasks import (
    SHOP,
    TENSOR_SHOP,
    Cue,
    Lamp,
    Lock,
    Tank,
    Tolls,
    Wages,
    advance,
    collected,
    learning,
)

TENSOR_WAGES = {"tensor_env": f"{ROOT}/tests/trainer/deep/tasks.py:TensorWages"}
WAYS = {
    "gymnasium": {},
    "tensors": TENSOR_WAGES,
    "n-step": {"returns": "n-step", "network": "shared", "learning_rate": 0.02, "normalize_advantages": False},
    "monte-carlo": {"returns": "monte-carlo", "steps": 600},
    "ppo": {"algorithm": "ppo", "minibatches": 2, "epochs": 2, "steps": 600},
    "raw rewards": TENSOR_WAGES | {"normalize_rewards": False, "critic_learning_rate": 0.05},
}


VALUE_BY_DAYS = {0: 1 + 0.5 * 3 / (1 - 0.5), 1: 1, 3: 1 + 0.5 * 3 + 0.25 * 3}


@pytest.mark.parametrize(
    ("way", "days"), [*((way, 0) for way in WAYS), ("gymnasium", 3), ("tensors", 3), ("monte-carlo", 3), ("ppo", 1)]
)
def test_the_value_is_in_reward_units_and_only_termination_ends_it(way, days):
    """With 3 days, an episode terminates and reaches its limit in the same step."""
    settings = {"envs": 2, "rollout_steps": 6, "steps": 1200, "hidden": (16,), "discount": 0.5}
    settings |= {"critic_learning_rate": 0.02} | WAYS[way]
    with learning(Wages, env_kwargs={"days": days}, max_episode_steps=3, **settings) as learner:
        returns = advance(learner)
        found = learner.outputs(learner.parameters())([np.array([0])])["value"]
    assert found == pytest.approx([VALUE_BY_DAYS[days]], abs=0.05)
    assert set(returns) == {1 if days == 1 else 7}


@pytest.mark.parametrize("way", ["gymnasium", "tensors"])
@pytest.mark.parametrize("remembering", [{"memory": "gru"}, {"memory": "lstm"}, {"frames": 3}])
def test_the_value_after_a_time_limit_is_that_of_the_episode_that_was_cut_off(way, remembering):
    with learning(Wages, max_episode_steps=3, envs=2, rollout_steps=4, **WAYS[way], **remembering) as learner:
        outputs = learner.outputs(learner.parameters())
        state = [np.zeros((1, *tensor.shape), tensor.dtype) for tensor in learner.state_tensors]
        values = []
        for day in 0, 1, 1, 1:
            given = outputs([np.array([day]), *state])
            state = [given[f"next_state.{tensor.name}"] for tensor in learner.state_tensors]
            values += given["value"].tolist()
        data = learner.collector.next(learner.policy)
        batch, final_inputs = learner.policy.prepare(data)
        prediction = learner.policy.predict(batch)
        next_values = learner.policy.next_values(data, final_inputs, prediction)
    assert prediction.values[::2].tolist() == pytest.approx([*values[:3], values[0]], abs=1e-6)
    assert next_values[:, 1].tolist() == pytest.approx([*values[1:], values[1]], abs=1e-6)
    assert abs(values[3] - values[1]) > 1e-4


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_a_minibatch_of_sequences_repeats_the_probabilities_that_were_drawn_from(memory):
    settings = {"envs": 3, "rollout_steps": 12, "sequence_steps": 4, "minibatches": 2, "epochs": 1, "steps": 360}
    with learning(Cue, "ppo", memory=memory, env_kwargs={"delay": 4}, learning_rate=0.05, **settings) as learner:
        advance(learner)
        data, batch = collected(learner)
        whole = learner.policy.predict(batch)
        minibatches = list(learner.algorithm.minibatches(data))
        for indices in minibatches:
            part = learner.policy.predict(batch.sequences(indices, whole.memories))
            torch.testing.assert_close(part.log_probs, whole.log_probs[indices.flatten()])
    assert sorted(torch.cat(minibatches, 1).flatten().tolist()) == list(range(36))


@pytest.mark.parametrize("way", ["gymnasium", "tensors"])
@pytest.mark.parametrize("limit", [1, 4, 5, 13])
def test_episodes_run_to_the_limit_across_rollouts(way, limit):
    with learning(Wages, max_episode_steps=limit, envs=3, rollout_steps=5, steps=300, **WAYS[way]) as learner:
        assert set(advance(learner)) == {1 + 3 * (limit - 1)}
        assert (learner.steps, learner.progress) == (300, 1)


RUNS = [
    ("Acrobot-v1", {"max_episode_steps": 30}),
    ("Pendulum-v1", {"noise_steps": 3, "network": "shared", "max_episode_steps": 30}),
    ("CartPole-v1", {"returns": "monte-carlo", "standardize_returns": True, "envs": 2}),
    (SHOP, {"tensor_env": TENSOR_SHOP}),
    (Tolls, {}),
    (Lock, {}),
    (Tank, {}),
    (Tank, {"algorithm": "ppo", "epochs": 2, "memory": "lstm", "frames": 2}),
    (Tolls, {"algorithm": "ppo", "epochs": 2}),
    (Lamp, {"algorithm": "ppo", "epochs": 1, "frames": 2, "max_episode_steps": 5, "steps": 140}),
    ("CartPole-v1", {"memory": "gru", "frames": 3}),
]


@pytest.mark.parametrize(("env", "settings"), RUNS)
def test_pausing_evaluating_and_resuming_change_nothing(env, settings, tmp_path, caplog):
    settings = {"envs": 4, "rollout_steps": 7, "steps": 400, "eval_episodes": 2} | settings
    with learning(env, **settings) as whole, learning(env, **settings) as first, learning(env, **settings) as second:
        returns = advance(first, 0.1)
        first.evaluate(lambda _: 0.0)
        returns += advance(first, 0.45)
        np.savez(tmp_path / "state", **first.state())
        second.restore(dict(np.load(tmp_path / "state.npz", allow_pickle=False)))
        assert returns + advance(second) == advance(whole)
        np.testing.assert_equal(second.state(), whole.state())
    assert not caplog.records


def test_an_environment_that_ignores_its_seed_resumes_with_new_episodes():
    starts = itertools.count()

    class Restless(Tank):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(starts))

    with learning(Restless, steps=1000) as first, learning(Restless, steps=1000) as second:
        advance(first, 0.5)
        second.restore(first.state())
        assert second.state()["open_episodes"].any()
        second.advance(0)
        assert not second.state()["open_episodes"].any()
        np.testing.assert_equal(second.parameters(), first.parameters())


def test_every_episode_has_a_seed_of_its_own():
    seeds = []

    class Recording(Lock):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    with learning(Recording, envs=4, steps=600) as learner:
        advance(learner)
    seeds = [seed for seed in seeds if seed >= 2**30]  # the check repeats its own
    assert len(set(seeds)) == len(seeds) > 200


def test_the_seed_decides_the_policy_and_torchs_global_state_is_left_alone():
    def actor(seed):
        with learning("CartPole-v1", steps=1000, seed=seed, eval_episodes=1) as learner:
            advance(learner)
            return learner.parameters()["actor_output.weight"].tobytes()

    first = actor(0)
    threads = torch.get_num_threads()
    random = torch.get_rng_state()
    torch.set_num_threads(2)
    torch.set_default_dtype(torch.float64)
    try:
        assert actor(0) == first != actor(2**32)
        assert (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()) == (2, torch.float64, True)
        assert torch.equal(torch.get_rng_state(), random)
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)


def test_advance_pauses_in_a_long_run(monkeypatch):
    monkeypatch.setattr(simulator_learner, "_PAUSE_SECONDS", 0.01)
    with learning("CartPole-v1", steps=10**12) as learner:
        learner.advance(1)
        assert learner.progress < 1


def test_one_step_of_one_environment_is_enough_for_an_update():
    with learning(Tank, envs=1, rollout_steps=1, steps=30, hidden=()) as learner:
        advance(learner)
        assert np.isfinite(learner.parameters()["actor_output.weight"]).all()


@pytest.mark.parametrize("way", ["gymnasium", "tensors"])
def test_a_loss_that_overflows_stops_the_run_and_publishes_nothing(way, tmp_path):
    with pytest.raises(Diverged, match="loss is no longer finite"):
        train("a2c", Wages, models=tmp_path, env_kwargs={"later": 1e35}, normalize_rewards=False, **WAYS[way])
    assert not list(tmp_path.rglob("manifest.json"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda o, r: (o, np.nan), "gave a reward that is not finite"),
        (lambda o, r: (o | {"prices": o["prices"] * np.nan}, r), r"observations.prices\[0, 0\] is nan"),
        (lambda o, r: (o | {"vehicle": 9}, r), r"observations.vehicle\[0\] is 9"),
        (lambda o, r: (o | {"action_mask": np.zeros(4, np.int8)}, r), "allows no action"),
    ],
)
def test_an_environment_that_goes_wrong_is_named(spoil, message):
    class Spoilt(Tolls):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            training = self.np_random_seed >= 2**30  # so the check does not see it
            return *(spoil(observation, reward) if training else (observation, reward)), *rest

    with learning(Spoilt) as learner, pytest.raises(ActserveError, match=f"Spoilt.*{message}"):
        advance(learner)


class Vast(Wages):
    observation_space = gymnasium.spaces.Discrete(2**31 - 1)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Vast, {}, "2,147,483,647 inputs"),
        (Wages, {"hidden": (16_384,) * 3}, "narrower hidden layers"),
        ("CartPole-v1", {"envs": 2**20, "rollout_steps": 4096}, "fewer envs"),
        (Wages, {"envs": 5000}, "without a tensor environment 4,096 fit"),
    ],
)
def test_a_job_that_cannot_run_is_refused_at_once(env, settings, message):
    with pytest.raises(InvalidInput, match=message), learning(env, **settings):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"standardize_returns": True}, "needs monte-carlo"),
        ({"returns": "monte-carlo", "tensor_env": TENSOR_SHOP}, "cannot use a tensor_env"),
        ({"tensor_env": "shop.py"}, "auto, off or FILE.py:NAME"),
        ({"hidden": [64, 0]}, "hidden"),
    ],
)
def test_settings_that_do_not_fit_are_named(settings, message):
    with pytest.raises(InvalidInput, match=message):
        resolve_settings("a2c", "CartPole-v1", settings)


def test_the_settings_load_without_torch():
    code = f"import sys, {A2CSettings.__module__}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_environment_may_use_autograd(tmp_path):
    class Sloped(gymnasium.Wrapper):
        """Each reward is a gradient, of 2."""

        def __init__(self):
            super().__init__(gymnasium.make("CartPole-v1", max_episode_steps=3))
            self.weight = torch.ones((), requires_grad=True)

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, torch.autograd.grad(self.weight**2, self.weight)[0].item(), *rest

    trained = train("a2c", Sloped, models=tmp_path, steps=256, evaluations=1)
    assert set(trained.history.training.returns) == {6}
