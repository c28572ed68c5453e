"""One task, learnt from its environment and from a log."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from actserve_client import Client
from actserve_policy import InvalidInput, Store
from actserve_policy.signature import Signature
from actserve_trainer import train, train_on_traffic
from tests.servers import Server
from tests.trainer.traffic.callers import play_episode

SETTINGS = {"envs": 4, "rollout_steps": 32, "epochs": 4, "minibatches": 1, "hidden": (16,)}
SETTINGS |= {"learning_rate": 0.02, "critic_learning_rate": 0.02}


class Doors(gymnasium.Env):
    """One choice among three doors, of which the one that is shown is locked. Door k pays 100 k."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.locked = int(self.np_random.integers(3))
        return self.locked, {"action_mask": np.arange(3) != self.locked}

    def step(self, action):
        assert action != self.locked
        return self.locked, 100.0 * action, True, False, {}


def test_the_two_bundles_agree_in_all_that_callers_rely_on(tmp_path):
    store = Store(tmp_path)
    log = tmp_path / ".log"
    where = {"name": "doors", "models": tmp_path}
    train("ppo", Doors, steps=1, **where, **SETTINGS | {"learning_rate": 1e-9})  # it plays at random
    with Server(tmp_path, "--decisions", log) as server, Client(server.address) as client:
        for seed in range(300):
            play_episode(client.policy("doors"), Doors(), seed)
    from_env = train("ppo", Doors, steps=3000, evaluations=1, **where, **SETTINGS).version
    from_log = train_on_traffic("ppo", log, passes=12, **where, **SETTINGS).version

    first, second = (store.manifest("doors", version) for version in (from_env, from_log))
    assert Signature.of(first) == Signature.of(second)
    assert first.observation_ranges == second.observation_ranges
    assert (first.env, first.output, first.state) == (second.env, second.output, second.state)
    for version in from_env, from_log:
        policy = store.load("doors", version)
        answers = [policy.predict(locked, np.arange(3) != locked, details=True) for locked in range(3)]
        assert [answer.action for answer in answers] == [2, 2, 1]
        assert [answer.details.probabilities[locked] for locked, answer in enumerate(answers)] == [0, 0, 0]
        # A log's critic values the play that was logged, which lies between random play and the best.
        assert [answer.details.value for answer in answers] == pytest.approx([175, 150, 75], abs=60)
        with pytest.raises(InvalidInput, match="mask"):
            policy.predict(0)
