import io
import json

import gymnasium
import numpy as np
import pytest

from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_evaluation.episodes import Player
from actserve_evaluation.grids import grid_map
from actserve_evaluation.scoring import evaluate, seed_range
from actserve_evaluation.tasks import Variant
from actserve_evaluation.traces import Trace
from actserve_policy.description import EnvSpec
from actserve_policy.errors import ActserveError, InvalidInput
from tests.bundles import cartpole_bundle, cliff_bundle, network_bundle, table_bundle

WOBBLY = (0, 0, 1, 0)


class Countdown(gymnasium.Env):
    """Lasts 1 step for an even seed and 50 for an odd one, and pays the action. It reuses its observation's array."""

    observation_space = gymnasium.spaces.MultiDiscrete([51])
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, crash=False):
        self.left = np.zeros(1, int)
        self.crash = crash

    def reset(self, *, seed=None, options=None):
        self.left[0] = 50 if seed % 2 else 1
        self.seed = seed
        return self.left, {"action_mask": [1, 0]}

    def step(self, action):
        self.left -= 1
        if self.crash and self.seed < 10 and self.left[0] == 10:
            raise RuntimeError("out of fuel")
        return self.left, action, not self.left[0], False, {"action_mask": [1, 0]}


def countdown_policy(**described):
    return table_bundle([[0, 1]] * 51, from_gymnasium(Countdown.observation_space), **described).open("count", 1)


def plain_loop(policy, env, seed, sample):
    observation = env.reset(seed=seed)[0]
    total = 0.0
    over = False
    with policy.episode(seed=seed) as episode:
        while not over:
            decision = episode.sample(observation) if sample else episode.predict(observation)
            observation, reward, terminated, truncated, _ = env.step(decision.action)
            total = total + float(reward)
            over = terminated or truncated
    return total


def pendulum_bundle():
    env = gymnasium.make("Pendulum-v1")
    return network_bundle(*map(from_gymnasium, (env.observation_space, env.action_space)), "gaussian", (64, 64))


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize(
    ("bundle", "env"), [(lambda: cartpole_bundle(WOBBLY), "CartPole-v1"), (pendulum_bundle, "Pendulum-v1")]
)
def test_returns_depend_on_the_seed_alone(bundle, env, sample):
    policy = bundle().open("policy", 1)
    seeds = range(5, 16)
    expected = [plain_loop(policy, gymnasium.make(env), seed, sample) for seed in seeds]
    assert len(set(expected)) > 5
    for concurrency in 1, 3, 256:
        assert (
            evaluate(policy, EnvMaker(env), seeds, sample=sample, concurrency=concurrency).returns.tolist() == expected
        )


def test_short_episodes_are_not_over_counted():
    assert evaluate(countdown_policy(), EnvMaker(Countdown), range(20), concurrency=4).returns.tolist() == [1, 50] * 10


def test_only_a_policy_trained_with_masks_gets_them():
    assert evaluate(countdown_policy(), EnvMaker(Countdown), range(2)).returns.tolist() == [1, 50]
    assert evaluate(countdown_policy(needs_mask=True), EnvMaker(Countdown), range(2)).returns.tolist() == [0, 0]


def test_an_episode_that_ends_on_its_last_allowed_step_is_not_cut_off():
    for limit, cut_off in (49, True), (50, False):
        episodes = evaluate(countdown_policy(), EnvMaker(Countdown, {}, limit), range(2)).episodes
        assert episodes["truncated"].tolist() == [False, cut_off]


def test_a_failure_midway_keeps_the_finished_episodes():
    evaluation = evaluate(countdown_policy(), EnvMaker(Countdown, {"crash": True}), range(6))
    assert "RuntimeError: out of fuel" in str(evaluation.error)
    assert evaluation.episodes["seed"].tolist() == [0, 2, 4]
    with pytest.raises(ActserveError, match="out of fuel"):
        evaluate(countdown_policy(), EnvMaker(Countdown, {"crash": True}), range(1, 2))


def test_a_trace_is_in_seed_order_and_holds_what_the_policy_saw():
    policy = countdown_policy(needs_mask=True)
    file = io.BytesIO()
    trace = Trace(file.write, policy.info, range(1, 3))
    evaluate(policy, EnvMaker(Countdown), range(1, 3), record=True, on_episode=trace.add)
    lines = [json.loads(line) for line in file.getvalue().splitlines()]
    assert [line["observation"] for line in lines] == [[left] for left in [*range(50, 0, -1), 1]]
    assert lines[-1] == {
        "policy": "count",
        "version": 1,
        "seed": 2,
        "step": 0,
        "observation": [1],
        "mask": [True, False],
        "action": 0,
        "reward": 0,
        "terminated": True,
        "truncated": False,
        "last_observation": [0],
    }


def test_large_observations_get_fewer_slots():
    class Camera(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 255, (500, 500, 3), np.uint8)
        action_space = Countdown.action_space

        def reset(self, *, seed=None, options=None):
            return self.observation_space.low, {}

        def step(self, action):
            return self.observation_space.low, 0, True, False, {}

    rows = []
    with Player(check(EnvMaker(Camera))) as player:
        player.returns(lambda batch: rows.append(len(batch.seeds)) or np.zeros(rows[-1], int), range(5))
    assert rows == [2, 2, 1]


def test_an_environment_with_other_spaces_is_refused():
    with pytest.raises(InvalidInput, match=r"observation space \(Discrete, 0 to 47\).*\(Discrete, 0 to 15\)"):
        evaluate(cliff_bundle().open("cliff", 1), EnvMaker("FrozenLake-v1"), range(1))


@pytest.mark.parametrize(("first", "episodes"), [(0, 0), (0, 10**9), (-1, 5), (2**64 - 1, 2)])
def test_seeds_and_episodes_have_limits(first, episodes):
    with pytest.raises(InvalidInput):
        seed_range(first, episodes)


@pytest.mark.parametrize("recorded", ["old/shop.py:make", "C:\\code\\shop.py:make", "shop:make"])
def test_code_that_moved_keeps_its_arguments_and_limit(recorded):
    info = countdown_policy(env=EnvSpec(id=recorded, kwargs={"a": 1, "b": 1}, max_episode_steps=9)).info
    assert Variant("new/shop.py:make", {"b": 2}).maker(info) == EnvMaker("new/shop.py:make", {"a": 1, "b": 2}, 9)
    assert Variant("shop.py:other").maker(info) == EnvMaker("shop.py:other")
    with pytest.raises(InvalidInput, match="`env=`"):
        Variant().maker(info)


def test_a_grid_map_has_the_arrows_and_the_whole_path():
    policy = cliff_bundle(row=2).open("cliff", 1)
    evaluation = evaluate(policy, Variant().maker(policy.info), range(1))
    grid = grid_map(policy, evaluation, evaluation.episodes[0])
    assert grid.path.tolist() == [[3, 0], *([2, column] for column in range(12)), [3, 11]]
    assert grid.moves[[3, 2, 2, 3], [0, 0, 11, 5]].tolist() == [[-1, 0], [0, 1], [1, 0], [0, 0]]
    assert np.isnan(grid.values).sum() == 11  # the cliff and the goal
