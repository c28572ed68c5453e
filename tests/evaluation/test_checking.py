import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from actserve_evaluation.comparison import Terms, compare
from actserve_evaluation.environments.checking import check
from actserve_evaluation.environments.instance import EnvRecipe
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_evaluation.scoring import evaluate
from actserve_evaluation.tasks import Variant
from actserve_policy.errors import ActserveError, InvalidInput
from tests.bundles import table_bundle
from tests.evaluation import simulators
from tests.evaluation.simulators import FILE, Walk
from tests.servers import running


def maker(name, **kwargs):
    return EnvMaker(f"{FILE}:{name}", kwargs)


def walker(space=Walk.observation_space):
    return table_bundle([[0, 1]] * 6, from_gymnasium(space)).open("walker", 1)


def returns(env, episodes=40, space=Walk.observation_space, **options):
    evaluation = evaluate(walker(space), env, range(episodes), **options)
    assert evaluation.error is None
    return evaluation.returns.tolist()


@pytest.fixture(scope="module")
def true_returns():
    """By a plain loop over one instance."""
    env = Walk()
    totals = []
    for seed in range(40):
        env.reset(seed=seed)
        while not any(env.step(1)[2:4]):
            pass
        totals.append(-env.steps)
    assert len(set(totals)) > 3
    return totals


@pytest.mark.parametrize(
    ("name", "kwargs", "in_workers"),
    [
        ("Walk", {}, False),
        ("normalized_rewards", {}, False),
        ("Curriculum", {}, False),
        ("Walk", {"wait": 0.001}, True),
        ("SharedWorld", {}, True),
        ("SharedArray", {}, True),
        ("OnePerProcess", {}, True),
        ("Wanders", {}, True),
    ],
)
def test_the_same_task_gives_the_same_returns_however_it_is_written(
    name, kwargs, in_workers, true_returns, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    space = getattr(getattr(simulators, name), "observation_space", Walk.observation_space)
    checked = check(maker(name, **kwargs))
    assert (checked.seeded, checked.layout.workers > 0) == (True, in_workers)
    for concurrency in 1, 5:
        assert returns(maker(name, **kwargs), space=space, concurrency=concurrency) == true_returns
    assert Path.cwd() == tmp_path


def test_an_environment_of_which_the_machine_holds_one_needs_no_option(tmp_path, true_returns):
    env = maker("Licensed", folder=str(tmp_path))
    assert check(env).only_one
    assert returns(env) == true_returns
    assert not list(tmp_path.glob("seat-*"))


@pytest.mark.parametrize("wait", [0, 0.001])
@pytest.mark.parametrize("concurrency", [1, 3])
def test_concurrency_limits_the_open_instances(tmp_path, concurrency, wait):
    returns(maker("Licensed", folder=str(tmp_path), seats=9, wait=wait), concurrency=concurrency)
    assert len(list(tmp_path.glob("used-*"))) == concurrency


@pytest.mark.parametrize("name", ["GlobalNumpy", "GlobalRandom", "CountingGlobalNumpy"])
def test_a_seed_replays_an_episode_that_draws_from_a_global_generator(name):
    many = returns(maker(name), concurrency=4)
    assert len(set(many)) > 3
    assert evaluate(walker(), maker(name), range(7, 12), concurrency=1).returns.tolist() == many[7:12]


@pytest.mark.parametrize(
    ("name", "kwargs", "mean", "generator"),
    [
        ("OwnGenerator", {}, -6.25, "OwnGenerator.rng"),
        ("OwnGenerator", {"own_seed": None}, -6.25, "OwnGenerator.rng"),
        ("RareAccident", {}, -6.75, "RareAccident.luck"),
        ("Diary", {}, -6.25 * 1.5, None),
    ],
)
def test_an_environment_that_ignores_seeds_is_played_in_sequence(name, kwargs, mean, generator):
    checked = check(maker(name, **kwargs))
    assert not checked.seeded
    assert checked.in_process.unseeded_generators == ((generator,) if generator else ())
    episodes = 4000 if name == "RareAccident" else 1000
    assert np.mean(returns(maker(name, **kwargs), episodes)) == pytest.approx(mean, abs=0.3)


def test_a_generator_that_the_check_never_sees_in_use_does_not_give_every_instance_the_same_luck():
    assert check(maker("Prize")).recipe.idle_generators == ("Prize.simulator.parts.lottery",)
    prizes = returns(maker("Prize"))
    assert len(set(prizes)) == 40
    assert prizes == returns(maker("Prize"), concurrency=1)


@pytest.mark.parametrize("concurrency", [None, 1])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("RandomCosts", "two instances of .* differ for one seed.*fixed seed"),
        ("own_normalizer", "the wrapper RunningMean of .* keeps state.*take it off"),
    ],
)
def test_where_no_score_would_be_right_the_cause_and_the_mend_are_named(name, message, concurrency):
    with pytest.raises(InvalidInput, match=message):
        check(maker(name), concurrency)


@pytest.mark.parametrize(
    ("by", "variable"),
    [
        ("steps", "Curriculum.counts.steps"),
        ("many steps", "Curriculum.counts.steps"),
        ("all steps", "Curriculum.steps_of_all"),
        ("round numbers", "Curriculum.counts.episodes"),
        ("wear", "Curriculum.wear"),
    ],
)
def test_an_environment_that_gets_harder_with_use_is_noticed(by, variable):
    assert variable in check(maker("Curriculum", by=by)).ageing


def test_such_an_environment_gets_no_score():
    with pytest.raises(InvalidInput, match=r"changes as an instance is used.*fixes the level"):
        returns(maker("Curriculum", by="steps"))
    with pytest.raises(InvalidInput, match="changes as an instance is used"):
        compare(walker(), "random", Terms(Variant(f"{FILE}:Curriculum", {"by": "steps"})))


@pytest.mark.parametrize("by", ["wins", "recent wins"])
def test_a_curriculum_that_only_good_play_sets_off_is_noticed(by):
    with pytest.raises(InvalidInput, match="changes as an instance is used"):
        compare(walker(), "random", Terms(Variant(f"{FILE}:Curriculum", {"by": by})))


def test_what_follows_a_normaliser_must_work_on_raw_observations():
    def make():
        env = wrappers.NormalizeObservation(simulators.Prices())
        return wrappers.TransformObservation(env, np.tanh, env.observation_space)

    with pytest.raises(InvalidInput, match="TransformObservation changes what NormalizeObservation gives"):
        check(EnvMaker(make))
    stacked = check(EnvMaker(lambda: wrappers.FrameStackObservation(simulators.normalized_prices(), 2)))
    assert stacked.example.observation.min() > 900


def made(reset=(0, {}), step=(0, 1.0, False, True, {}), **attributes):
    methods = {"reset": lambda self, seed=None, options=None: reset, "step": lambda self, action: step}
    given = {"observation_space": spaces.Discrete(1), "action_space": spaces.Discrete(3)} | methods | attributes
    return type("Made", (gymnasium.Env,), given)


def masked(mask, later=None):
    info = {"action_mask": mask}
    return made((0, info), (0, 1.0, False, False, info if later is None else later))


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (
            made(step=(0, 1.0, True, {})),
            r"step of .* gave 4 values.*\(observation, reward, terminated, truncated, info\)",
        ),
        (lambda: wrappers.ClipReward(made(step=(0, 1.0, True, {}))(), 0, 1), "expected 5, got 4.*must return"),
        (made(reset=0), r"reset of .* gave 0, .*\(observation, info\)"),
        (made(reset=(0, 0)), "info is a dict"),
        (made(step=(0, 1.0, True, False, None)), "info is a dict"),
        (type("Old", (made(),), {"reset": lambda self: 0}), "unexpected keyword argument 'seed'.*seed=None"),
        (made(step=(0, np.ones(1), True, False, {})), r"of shape \[1\] as the reward, but one number"),
        (made(step=(0, None, True, False, {})), "gave None as the reward"),
        (made(step=(0, 1.0, np.ones(2, bool), False, {})), "must return"),
        (made(reset=(5, {})), "wrong observation: observation is 5"),
        (made(observation_space=None), "observation_space None"),
        (made(action_space=spaces.Tuple([spaces.Text(2)])), "space Text.* is not supported"),
        (masked([0, 0, -np.inf]), "each 1 or true"),
        (masked([0, -1e9, 0]), "each 1 or true"),
        (masked([0, 1, 2]), "each 1 or true"),
        (masked([0, 1]), "takes 3 values"),
        (masked([0.5, 0.5, 0]), "each 1 or true"),
        (masked({0, 2}), "each 1 or true"),
        (masked([0, 0, 0]), "allows no action in reset"),
        (masked([1, 1, 0], {}), "an action mask on its first reset, but none from a later step"),
        (masked(None, {"action_mask": [0, 1, 1]}), "no action mask on its first reset, but one from a later step"),
    ],
)
def test_a_mistake_gets_one_line_with_what_came_and_what_is_needed(env, message):
    with pytest.raises(InvalidInput, match=message) as caught:
        check(EnvMaker(env))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "env",
    [
        masked((1.0, 0.0, 1.0)),
        masked(np.array([[1, 0, 1]], np.uint8)),
        made(action_masks=np.array([True, False, True])),
        made(action_masks=lambda self: [True, False, True]),
    ],
)
def test_a_mask_is_found_in_any_of_its_places(env):
    assert check(EnvMaker(env, {}, 3)).example.mask.tolist() == [True, False, True]


def test_a_terminal_observation_may_be_anything():
    env = made(({"day": 0}, {}), ({}, 1.0, True, False, {}), observation_space=spaces.Dict(day=spaces.Discrete(1)))
    policy = table_bundle([[0, 1, 0]], from_gymnasium(env.observation_space)).open("days", 1)
    assert evaluate(policy, EnvMaker(env), range(2)).returns.tolist() == [1, 1]


def test_masks_that_are_not_used_are_not_judged():
    assert not check(EnvRecipe(EnvMaker(masked([0, 1, 2]), {}, 3), masks=False)).facts.masked


def test_an_entry_that_no_policy_can_take_is_named_and_can_be_left_out():
    space = spaces.Dict(room=spaces.Dict(door=spaces.Discrete(2), sign=spaces.Text(9)))
    seen = {"room": {"door": 1, "sign": "open me"}}
    env = made((seen, {}), (seen, 1.0, True, False, {}), observation_space=space)
    with pytest.raises(InvalidInput, match=r'`leave_out="room\.sign"`'):
        check(EnvMaker(env))
    with pytest.raises(InvalidInput, match=r"names 'sing', but the observation's entries are room, room\.door"):
        check(EnvMaker(env, leave_out=["room.sign", "sing"]))
    checked = check(EnvMaker(env, leave_out=["room.sign"]))
    assert checked.example.observation == {"room": {"door": 1}}
    policy = table_bundle([[0, 1, 0]] * 2, checked.facts.observation_space).open("doors", 1)
    assert policy.predict(seen).action == 1
    assert evaluate(policy, EnvMaker(env), range(2)).returns.tolist() == [1, 1]


@pytest.mark.parametrize("wait", [0, 0.001])
@pytest.mark.parametrize(("how", "message"), [("exit", "SystemExit: 0"), ("pipe", "BrokenPipeError")])
def test_whatever_an_environment_raises_is_a_failure_with_its_line(tmp_path, how, message, wait):
    with pytest.raises(
        ActserveError, match=rf"the step of .*Fragile failed with {message}.*\(simulators\.py, line \d+\)"
    ):
        returns(maker("Fragile", how=how, trigger=str(tmp_path), wait=wait), concurrency=2)


@pytest.mark.parametrize(
    ("how", "message"), [("crash", "died in step, by SIGKILL"), ("hang", "no answer to step for 1 s")]
)
def test_a_worker_that_dies_or_hangs_is_named(tmp_path, how, message):
    with pytest.raises(ActserveError, match=rf"worker 0 of .*Fragile \(process (\d+)\) .*{message}") as caught:
        returns(maker("Fragile", how=how, trigger=str(tmp_path)), concurrency=1)
    with pytest.raises(ProcessLookupError):
        os.kill(int(str(caught.value).split("process ")[1].split(")")[0]), 0)


def test_a_script_with_no_main_guard_and_an_id_of_its_own_can_use_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        "import time, gymnasium\n"
        "from actserve_evaluation.environments.checking import EnvMaker, check\n"
        "class Slow(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(1)\n"
        "    def reset(self, seed=None, options=None): return 0, {}\n"
        "    def step(self, action): return 0, time.sleep(0.002) or 1, True, False, {}\n"
        "gymnasium.register('Slow-v0', Slow)\n"
        "print('workers', check(EnvMaker('Slow-v0')).layout.workers > 1)\n"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True) == "workers True\n"


def test_computing_on_a_busy_core_is_not_taken_for_waiting():
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        for _ in range(3):
            stack.enter_context(running(["sh", "-c", "while :; do :; done"]))
        speed = check(EnvRecipe(maker("Computing")), concurrency=1).speed
    assert speed.cpu_seconds > speed.seconds / 2
