"""`--critic-only`: the critic learns from entries that the served policy never takes."""

import json
from unittest.mock import MagicMock

import gymnasium
import numpy as np
import onnx
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation

from actserve_cli.main import main
from actserve_policy import InvalidInput, Store
from actserve_policy.bundle import NETWORK
from actserve_policy.spaces import leaves
from actserve_trainer import train
from actserve_trainer.run import simulator_run
from actserve_trainer.settings.networks import A2CSettings
from tests.trainer.deep.tasks import advance, collected, learning

SMALL = {"envs": 16, "rollout_steps": 4, "hidden": (16,), "learning_rate": 0.01, "critic_learning_rate": 0.01}


class Weather(gymnasium.Env):
    """Naming the cue pays 1. The wind adds to that, and the policy cannot measure it."""

    observation_space = spaces.Dict(
        {
            "cue": spaces.Discrete(2),
            "a": spaces.Dict({"wind": spaces.Box(-3, 3, (1,)), "clock": spaces.Box(0, 1, (1,))}),
        }
    )
    action_space = spaces.Discrete(2)
    metadata = {"observation_names": ["clock", "wind", "cue"]}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(2))
        self.wind = self.np_random.uniform(-3, 3)
        return self.seen(), {}

    def step(self, action):
        return self.seen(), float(action == self.cue) + self.wind, True, False, {}

    def seen(self):
        return {"cue": self.cue, "a": {"wind": np.float32([self.wind]), "clock": np.zeros(1, np.float32)}}


@pytest.mark.parametrize(
    "settings", [{}, {"algorithm": "ppo", "epochs": 2, "minibatches": 1, "memory": "gru", "frames": 2}]
)
def test_only_the_critic_sees_its_entries(settings):
    with learning(Weather, critic_only="a.wind", steps=4000, **SMALL | settings) as learner:
        advance(learner)
        data, batch = collected(learner)
    policy = learner.policy
    prediction = policy.predict(batch)
    assert (prediction.values * policy.value_unit - data.rewards.flatten()).abs().mean() < 0.4  # 1.5 without the wind
    data.observations[1].neg_()
    in_other_wind = policy.predict(policy.prepare(data)[0])
    assert torch.equal(in_other_wind.log_probs, prediction.log_probs)
    assert not torch.allclose(in_other_wind.values, prediction.values)


def test_the_bundle_lacks_them_and_is_scored_and_continued_without_them(tmp_path, capsys):
    env = f"{__file__}:Weather"
    given = {"models": tmp_path, "name": "weather", "critic_only": "a.wind"} | SMALL
    train("a2c", env, steps=4000, **given)
    store = Store(tmp_path)
    policy = store.load("weather")
    assert [path for path, _ in leaves(policy.info.observation_space)] == ["observation.a.clock", "observation.cue"]
    assert policy.info.observation_names == ("clock", "cue")
    graph = onnx.load_from_string(store.bundle("weather", 1).files[NETWORK]).graph
    assert [output.name for output in graph.output] == ["logits"]
    assert not [weights.name for weights in graph.initializer if "critic" in weights.name]
    assert [policy.predict({"cue": cue, "a": {"clock": [0]}}).action for cue in (0, 1)] == [0, 1]

    assert main(["eval", "weather", "--models", str(tmp_path), "--env", env, "--episodes", "400", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == pytest.approx(1, abs=0.3)

    train("a2c", env, steps=128, start_from="weather", **given)
    assert [store.load("weather", 2).predict({"cue": cue, "a": {"clock": [0]}}).action for cue in (0, 1)] == [0, 1]


@pytest.mark.parametrize(
    ("env", "given", "cause"),
    [
        (Weather, {"critic_only": "wind"}, "names 'wind', but the observation's entries are a, a.clock, a.wind"),
        (Weather, {"critic_only": ["a", "cue"]}, "the policy would see nothing"),
        (Weather, {"critic_only": "a", "network": "shared"}, "needs a separate critic"),
        ("CartPole-v1", {"critic_only": "a"}, "the observation is no Dict"),
    ],
)
def test_entries_that_cannot_be_the_critics_are_refused(env, given, cause, tmp_path):
    with pytest.raises(InvalidInput, match=cause):
        train("ppo", env, models=tmp_path, steps=100, **given)


@pytest.mark.parametrize(("given", "warns"), [({}, True), ({"critic_only": "critic"}, False)])
def test_a_run_says_so_if_callers_would_have_to_send_a_critics_entry(given, warns, monkeypatch):
    def make():
        space = spaces.Dict({"policy": spaces.Discrete(2), "critic": Weather.observation_space["a"]})
        return TransformObservation(Weather(), lambda seen: {"policy": seen["cue"], "critic": seen["a"]}, space)

    monkeypatch.setattr(simulator_run, "logger", MagicMock())
    simulator_run.SimulatorRun("a2c", make, A2CSettings(steps=100, **given)).close()
    assert simulator_run.logger.warning.called == warns
