"""SAC on a fixed log, on a log beside a simulator, and on a growing log."""

import gymnasium
import numpy as np
import pytest

from actserve_cli.main import main
from actserve_policy import InvalidInput, load
from actserve_policy.spaces import Box, Discrete
from actserve_trainer import train, train_on_traffic
from actserve_trainer.run.replay_learner import ReplayLearner
from tests.logs import LogWriter
from tests.trainer.algorithms.test_sac import SMALL, TINY


class Safe(gymnasium.Env):
    """It opens, and pays 1, only for a turn of the dial between 0.7 and 0.9."""

    observation_space = gymnasium.spaces.Discrete(2)
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(0.7 < action[0] < 0.9), True, False, {}


def write_turns(folder, turns, reward):
    """Greedy calls, which have no probabilities."""
    log = LogWriter(folder / "log", "safe", (Discrete(2), Box.of(-1, 1, [1])))
    for number, turn in enumerate(turns):
        log.episode(f"e{number}", [reward(turn)], action=[turn])
    log.flush()
    return folder / "log"


def test_from_a_log_alone_it_does_better_than_the_log_but_stays_near_it(tmp_path):
    """The log only shows that further is better, up to 0.2. The critics guess that this goes on."""
    log = write_turns(tmp_path, np.linspace(-0.6, 0.2, 200), reward=float)
    settings = SMALL | {"name": "safe", "models": tmp_path, "passes": 50}
    train_on_traffic("sac", log, imitation_weight=2, **settings)
    train_on_traffic("sac", log, imitation_weight=0, **settings)
    held, free = (load(tmp_path / f"safe@{version}").predict(0).action[0] for version in (1, 2))
    assert -0.1 < held < 0.4 < free


@pytest.mark.slow
def test_a_log_beside_the_simulator_stays_in_the_buffer(tmp_path, monkeypatch):
    log = write_turns(tmp_path, [0.8] * 5, reward=lambda _: 7)
    batches = []
    close = ReplayLearner.close

    def look_and_close(learner):
        batches.append(learner.algorithm.buffer.sample(100, learner.algorithm.generator))
        close(learner)

    monkeypatch.setattr(ReplayLearner, "close", look_and_close)
    options = f"--steps 48 --buffer-megabytes 0.001 --name safe --hidden 16 --critic-hidden 4 --models {tmp_path}"
    assert main(["train", "sac", f"{__file__}:Safe", "--decisions", str(log), *options.split()]) == 0
    assert (batches[0].rewards == 7).sum() == 50
    assert [rows.log for rows in load(tmp_path / "safe").manifest.trained_on] == ["safe"]


def test_a_log_of_another_task_is_refused(tmp_path):
    log = write_turns(tmp_path, [0.8], reward=float)
    with pytest.raises(InvalidInput, match="the log of safe does not fit: Pendulum-v1 has the observation space"):
        train("sac", "Pendulum-v1", name="safe", decisions=log, models=tmp_path, **TINY)
    with pytest.raises(InvalidInput, match="ppo cannot learn from a log and an environment at once"):
        train("ppo", Safe, name="safe", decisions=log, models=tmp_path)


@pytest.mark.slow
def test_a_follower_learns_from_any_version_and_goes_on_after_a_restart(traffic):
    def pay_for_action_2(releases):
        wanted = traffic.live + releases
        for _ in traffic.until(lambda: traffic.live >= wanted):
            for action in range(4):
                traffic.play(15, reward=float(action == 2), action=action, version=1, log_prob=None)
            yield

    traffic.follow(pay_for_action_2(releases=1), "sac", warm_up_steps=50, **SMALL)
    assert traffic.store.load("shop").predict(0).action == 2
    traffic.follow(pay_for_action_2(releases=1), "sac")
    assert traffic.store.load("shop").predict(0).action == 2
