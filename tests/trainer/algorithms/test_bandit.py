"""The bandit, on made-up tasks whose best actions are known."""

import json
import signal
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actserve_cli.main import main
from actserve_policy import InvalidInput, Store
from actserve_policy.bundle.manifest import Curve
from actserve_policy.decisions.held_back import was_trained_on
from actserve_policy.heads import InverseGap
from actserve_policy.spaces import Box, Discrete
from actserve_policy.wire import encode_info
from actserve_trainer import Interrupted, train
from actserve_trainer.data.changes import steps_since_change
from actserve_trainer.envs.seeds import training_seed
from actserve_trainer.networks.reward_model import inverse_gap_probabilities
from actserve_trainer.run.starting import Start
from actserve_trainer.traffic.learner_setup import LearnerSetup
from actserve_trainer.traffic.policy_spec import PolicySpec
from tests.trainer.traffic.played import episodes_of, served
from tests.trainer.traffic.scripted import Traffic

SPEC = PolicySpec("bandit", Box.of(-1, 1, (2,)), Discrete(2))
CORNERS = np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32)


def test_the_trainer_and_the_server_draw_by_the_gaps_to_the_best_allowed_action():
    scores = np.array([[0.0, 7, 17], [0, 8, 100], [5, 5, 5]])
    masks = np.array([[True, True, True], [True, True, False], [False, True, True]])
    wanted = np.array([[1 / 20, 1 / 13, 1 - 1 / 20 - 1 / 13], [0.1, 0.9, 0], [0, 0.5, 0.5]])
    assert InverseGap(Discrete(3)).details([scores], masks, None).probabilities == pytest.approx(wanted)
    assert inverse_gap_probabilities(torch.tensor(scores), torch.tensor(masks)).numpy() == pytest.approx(wanted)


def test_a_change_is_found_near_its_place_and_noise_is_not_taken_for_one():
    rng = np.random.default_rng(0)
    choices = rng.integers(4, size=20_000)
    errors = (rng.random(20_000) < 0.02) - 0.02
    assert steps_since_change(errors, choices, 4, earlier=0, least_shift=0) is None
    assert steps_since_change(errors + 0.03, choices, 4, earlier=0, least_shift=0) is None
    assert steps_since_change(errors + 0.03, choices, 4, earlier=100_000, least_shift=0) == 20_000
    errors[-2000:] += 0.2 * (choices[-2000:] == 3)
    assert 1500 < steps_since_change(errors, choices, 4, earlier=0, least_shift=0) < 2500
    assert steps_since_change(errors, choices, 4, earlier=0, least_shift=0.3) is None


def follow(setup, rounds, reward_of, corners=CORNERS):
    """Rounds of 100 decisions, whose rewards depend on the corner of the observation and on the action."""
    rng = np.random.default_rng(rounds)
    for _ in range(rounds):
        seen = corners[rng.integers(len(corners), size=100)]
        drawn = served(setup).sample_batch(seen, seeds=rng.integers(2**31, size=100))
        steps = episodes_of([[(x, a, 1, reward_of(x, a, rng))] for x, a in zip(seen, drawn.actions, strict=True)])
        setup.learner.learn(replace(steps, log_probs=drawn.log_probs), 0, None)
    return served(setup).predict_batch(CORNERS).actions.tolist()


def clicks_if_signs_differ(observation, action, rng):
    return float(rng.random() < (0.7 if action == (observation.prod() < 0) else 0.2))


def test_it_learns_what_no_linear_model_can_and_forgets_it_when_the_rewards_change():
    setup = LearnerSetup.new(SPEC, {}, None, follows=True)
    assert follow(setup, 15, clicks_if_signs_differ) == [0, 1, 1, 0]
    assert setup.learner.policy.evidence == 1500
    assert follow(setup, 7, lambda seen, action, rng: clicks_if_signs_differ(seen, 1 - action, rng)) == [1, 0, 0, 1]
    assert setup.learner.policy.evidence < 800


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, -10_000)])
def test_the_rewards_unit_and_offset_make_no_difference(unit, offset):
    setup = LearnerSetup.new(SPEC, {}, None, follows=True)
    assert follow(setup, 3, lambda seen, action, rng: offset + unit * rng.normal(action * seen[0])) == [1, 1, 0, 0]
    assert 0.9 < served(setup).predict(CORNERS[0], details=True).details.probabilities[1] < 0.999


def test_until_the_first_click_all_actions_are_equally_likely():
    setup = LearnerSetup.new(SPEC, {}, None, follows=True)
    follow(setup, 2, lambda *_: 0.0)
    assert served(setup).predict(CORNERS[0], details=True).details.probabilities.tolist() == [0.5, 0.5]


def test_going_on_from_a_version_keeps_what_the_new_traffic_does_not_show():
    def reward_of(seen, action, rng):
        return float(rng.random() < (0.7 if action == (seen[0] > 0) else 0.2))

    first = LearnerSetup.new(SPEC, {}, None, follows=True)
    assert follow(first, 8, reward_of) == [1, 1, 0, 0]
    second = LearnerSetup.new(SPEC, {}, Start("shop", 1, first.bundle(800, Curve())), follows=True)
    assert follow(second, 3, reward_of, CORNERS[:1]) == [1, 1, 0, 0]
    assert second.learner.policy.evidence == 1100


class Doors(gymnasium.Env):
    """Door k pays k, and one door is locked. The observation does not tell which."""

    observation_space = spaces.Dict({"day": spaces.Discrete(7), "wind": spaces.Box(-1, 1, (1,))})
    action_space = spaces.Discrete(3, start=1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.open = np.arange(3) != self.np_random.integers(3)
        self.seen = {"day": int(self.np_random.integers(7)), "wind": self.np_random.uniform(-1, 1, 1).astype("f")}
        return self.seen, {"action_mask": self.open}

    def step(self, action):
        assert self.open[action - 1]
        return self.seen, float(action), True, False, {}


def test_it_learns_in_an_environment_and_is_as_sure_of_its_second_choice(tmp_path):
    published = train("bandit", Doors, name="doors", models=tmp_path, steps=500)
    assert published.score.mean_return == pytest.approx(8 / 3, abs=0.1)
    policy = Store(tmp_path).load("doors")
    answer = policy.predict({"day": 0, "wind": [0]}, [True, True, False], details=True)
    assert answer.details.probabilities[2] == 0
    assert 0.98 < answer.details.probabilities[1] < 1
    assert (policy.manifest.format, encode_info(policy.info).output) == (3, "logits")
    # An export is checked against the server's draws.
    assert main(["export", "doors", "--models", str(tmp_path), "--out", str(tmp_path / "doors.onnx")]) == 0


class Glitch(gymnasium.Env):
    """The action that matches the observation pays 1. One step of the whole run pays a billion."""

    observation_space = spaces.Discrete(2)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.is_wild = seed == training_seed(0, 150)
        self.seen = int(self.np_random.integers(2))
        return self.seen, {}

    def step(self, action):
        return self.seen, 1e9 if self.is_wild else float(action == self.seen), True, False, {}


def test_one_wild_reward_in_an_environment_does_not_spoil_it(tmp_path):
    published = train("bandit", Glitch, name="glitch", models=tmp_path, steps=1500, keep="last")
    assert published.score.mean_return == 1
    assert Store(tmp_path).load("glitch").predict(0, details=True).details.probabilities[0] > 0.9


def test_a_resumed_run_learns_the_same(tmp_path):
    settings = {"name": "doors", "steps": 300, "eval_episodes": 1, "score_episodes": 1}
    whole = train("bandit", Doors, models=tmp_path / "whole", **settings)
    with pytest.raises(Interrupted):
        train("bandit", Doors, models=tmp_path, on_progress=lambda _: signal.raise_signal(signal.SIGTERM), **settings)
    resumed = train("bandit", Doors, models=tmp_path, resume=True, **settings)
    assert resumed.bundle.files["policy.onnx"] == whole.bundle.files["policy.onnx"]


def test_a_follower_learns_from_greedy_calls_and_records_their_rows(tmp_path):
    traffic = Traffic(tmp_path)

    def script():
        for _ in range(2):
            live = traffic.live
            for action in range(4):
                traffic.play(25, float(action == 2), version=1, action=action, log_prob=None)
            yield from traffic.until(lambda: traffic.live != live)  # noqa: B023

    learnt = traffic.follow(script(), "bandit")
    assert (learnt.steps, any(learnt.left_out)) == (200, False)
    policy = traffic.store.load("shop")
    assert policy.predict(0).action == 2
    for decisions in traffic.log.batches("decisions", ["time", "episode_id", "episode_key", "digest", "version"]):
        assert was_trained_on(policy.manifest.trained_on, "shop", decisions).all()


def test_it_needs_discrete_actions(tmp_path):
    with pytest.raises(InvalidInput, match="a bandit needs Discrete actions"):
        train("bandit", "Pendulum-v1", models=tmp_path)


@pytest.mark.parametrize(("lift", "verdict"), [(0.5, "better"), (0, "unclear"), (0.5, None)])
def test_imported_history_gives_a_score_and_advice_that_follows_it(tmp_path, capsys, monkeypatch, lift, verdict):
    """A coin chose the offers. On phones the coupon adds `lift` to the chance of a sale, and on desks the gift."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    rows = ["device,offer,chance,sale"]
    for device, offer in zip(rng.choice(["phone", "desk"], 1500), rng.choice(["coupon", "gift"], 1500), strict=True):
        sale = rng.random() < 0.2 + lift * ((device == "phone") == (offer == "coupon"))
        rows.append(f"{device},{offer},0.5,{int(sale)}")
    (tmp_path / "history.csv").write_text("\n".join(rows))
    where = ["--decisions", "log", "--name", "offers"]
    columns = ["--observation", "device", "--action", "offer", "--reward", "sale"]
    assert main(["log", "import", "history.csv", *where, *columns, *(["--probability", "chance"] * bool(verdict))]) == 0
    capsys.readouterr()

    assert main(["train", "bandit", *where, "--json"]) == 0
    printed = capsys.readouterr()
    result = json.loads(printed.out)
    policy = Store("models").load("offers", 1)
    assert ("actserve promote offers@1" in printed.err) == (verdict == "better")
    assert result["episodes"] + result["held_back"] == 1500
    if lift:
        phone = policy.info.categories["device"].index("phone")
        assert policy.info.action_names[policy.predict(phone).action] == "coupon"
    if verdict is None:
        assert (result["score"], result["held_back"]) == (None, 0)
        assert result["why_no_estimate"] == "the log has no probabilities"
        return
    score = policy.manifest.score
    assert result["estimate"]["verdict"] == verdict
    assert score.episodes == result["held_back"] == pytest.approx(300, abs=50)
    assert score.interval[0] < 0.2 + lift < score.interval[1]
    assert main(["estimate", "offers@1", "--decisions", "log", "--sample", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean_return"] == pytest.approx(score.mean_return)
    assert main(["promote", "offers@1"]) == main(["train", "bandit", *where]) == 0
    assert ("actserve canary offers@2" in capsys.readouterr().out) == (verdict == "better")
