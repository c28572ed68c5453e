"""Every way to reach a policy gives the answers, the types and the errors of the policy in this process."""

import asyncio
import contextlib
import dataclasses
import inspect

import numpy as np
import pytest

from actserve_client import AsyncClient, InvalidInput, NotFound
from actserve_policy.spaces import mask_size, stack
from tests.bundles import random_observations
from tests.server.catalogue import NAMES

ROWS = 6


class Awaited:
    """Makes an asyncio policy, or its episode, look like a blocking one."""

    def __init__(self, runner, target):
        self._runner = runner
        self._target = target

    def __getattr__(self, name):
        member = getattr(self._target, name)
        if inspect.iscoroutinefunction(member):
            return lambda *args, **kwargs: self._runner.run(member(*args, **kwargs))
        return member

    @contextlib.contextmanager
    def episode(self, **options):
        stack = contextlib.AsyncExitStack()
        yield Awaited(self._runner, self._runner.run(stack.enter_async_context(self._target.episode(**options))))
        self._runner.run(stack.aclose())


@pytest.fixture(scope="module", params=["local", "blocking", "async"])
def open_policy(request, catalogue_store, catalogue_server, catalogue_client):
    if request.param != "async":
        yield catalogue_store.load if request.param == "local" else catalogue_client.policy
        return
    client = AsyncClient(catalogue_server.address, timeout=60)

    async def opened(name):
        return await client.policy(name)

    with asyncio.Runner() as runner:
        yield lambda name: Awaited(runner, runner.run(opened(name)))
        runner.run(client.close())


@pytest.fixture(params=["unary", "streamed"])
def open_caller(request, open_policy):
    with contextlib.ExitStack() as stack:
        yield open_policy if request.param == "unary" else lambda name: stack.enter_context(open_policy(name).episode())


def cases(policy):
    info = policy.info
    size = mask_size(info.action_space)
    masks = [None] * ROWS
    if size:
        masks = [np.arange(size) != row % size for row in range(ROWS)]
    return random_observations(info.observation_space, ROWS, seed=1), masks


def assert_same(given, expected):
    assert type(given) is type(expected)
    if dataclasses.is_dataclass(given):
        for field in dataclasses.fields(given):
            assert_same(getattr(given, field.name), getattr(expected, field.name))
    elif isinstance(given, dict):
        assert_same(tuple(given.items()), tuple(expected.items()))
    elif isinstance(given, tuple):
        for ours, theirs in zip(given, expected, strict=True):
            assert_same(ours, theirs)
    elif isinstance(given, np.ndarray):
        np.testing.assert_array_equal(given, expected, strict=True)
        assert given.flags.writeable
    else:
        assert given == expected


@pytest.mark.parametrize("name", NAMES)
def test_single_calls_and_episodes(open_policy, catalogue_store, name):
    policy = open_policy(name)
    local = catalogue_store.load(name)
    assert policy.info.model_dump_json() == local.info.model_dump_json()
    with policy.episode(seed=0) as episode:
        for row, (observation, mask) in enumerate(zip(*cases(local), strict=True)):
            options = {"mask": mask if row % 3 or local.info.needs_mask else None, "details": bool(row % 2)}
            greedy = local.predict(observation, **options)
            drawn = local.sample(observation, seed=0, step=2 * row + 1, **options)
            assert_same(policy.predict(observation, **options), greedy)
            assert_same(policy.sample(observation, seed=0, step=2 * row + 1, **options), drawn)
            assert_same(episode.predict(observation, **options), greedy)
            assert_same(episode.sample(observation, **options), drawn)


@pytest.mark.parametrize("name", NAMES)
def test_batches(open_policy, catalogue_store, name):
    policy = open_policy(name)
    local = catalogue_store.load(name)
    observations, masks = cases(local)
    batch = stack(local.info.observation_space, observations), None if masks[0] is None else np.array(masks)
    draw = {"seeds": [0, 1, 2, 3, 2**63, 2**64 - 1], "steps": range(ROWS)}
    for details in (False, True):
        assert_same(policy.predict_batch(*batch, details=details), local.predict_batch(*batch, details=details))
        assert_same(
            policy.sample_batch(*batch, **draw, details=details), local.sample_batch(*batch, **draw, details=details)
        )


def test_epsilon_zero_is_greedy_and_not_the_default(open_caller):
    caller = open_caller("cliffwalking-sarsa")
    assert caller.sample(36, epsilon=0).log_prob == 0
    assert caller.sample(36, epsilon=1.0).log_prob == pytest.approx(np.log(1 / 4))


def test_unseeded_draws_differ(open_caller):
    caller = open_caller("squashed")
    assert len({caller.sample(np.zeros(4)).log_prob for _ in range(5)}) == 5


@pytest.mark.parametrize(
    ("name", "observation", "options", "message"),
    [
        ("cartpole-a2c", None, {}, "observation is missing"),
        ("cartpole-a2c", [0, 0, 0], {}, "observation has 3 values, but cartpole-a2c takes 4"),
        ("cartpole-a2c", [0, np.nan, 0, 0], {}, r"observation\[1\] is nan"),
        ("cartpole-a2c", [0, 0, 1e39, 0], {}, r"observation\[2\] is 1e\+39"),
        ("cartpole-a2c", [0, 0, 3e38, 0], {}, "output is not finite"),
        ("cartpole-a2c", [0, 0, 0, 0], {"epsilon": 0.5}, "epsilon is for Q-value policies"),
        ("cliffwalking-sarsa", -1, {}, "observation is -1.*0 to 47"),
        ("cliffwalking-sarsa", 0, {"epsilon": 1.5}, "epsilon is 1.5"),
        ("masked", 0, {}, "mask is missing, but masked was trained with masks"),
        ("masked", 0, {"mask": [0, 0, 0]}, "mask allows no action"),
        ("masked", 0, {"mask": []}, r"mask has shape \[0\]"),
        ("stock", {"stock": [1]}, {}, "takes a dict of stock, day"),
    ],
)
def test_a_mistake_gets_its_message_and_the_next_call_its_answer(
    open_caller, catalogue_store, name, observation, options, message
):
    caller = open_caller(name)
    local = catalogue_store.load(name)
    for call in [caller.sample] if "epsilon" in options else [caller.sample, caller.predict]:
        with pytest.raises(InvalidInput, match=message):
            call(observation, **options)
    example = local.info.example
    assert_same(caller.predict(example.observation, example.mask), local.predict(example.observation, example.mask))


def test_a_refused_step_does_not_count(open_policy):
    policy = open_policy("squashed")
    with policy.episode(seed=3) as episode:
        with pytest.raises(InvalidInput):
            episode.sample(np.zeros(4), epsilon=0.5)
        assert_same(episode.sample(np.zeros(4)), policy.sample(np.zeros(4), seed=3, step=0))


def test_an_unknown_policy_is_told_what_there_is(open_policy):
    with pytest.raises(NotFound, match=r'no policy "cartpole"; .* has cartpole-a2c, cliffwalking-sarsa'):
        open_policy("cartpole")


def test_an_async_policy_needs_no_await_and_serves_many_tasks(catalogue_server):
    async def main():
        async with AsyncClient(catalogue_server.address, timeout=60) as client:
            assert await client.is_ready()
            assert [info.name for info in await client.list_policies()] == NAMES
            assert (await client.describe("deep")).versions == [1]
            policy = client.policy("cliffwalking-sarsa")
            with pytest.raises(InvalidInput, match=r"await client\.policy"):
                _ = policy.info
            async with policy.episode() as episode:
                calls = [caller.predict(state) for caller in (policy, episode) for state in (36, 12, 23)]
                return [decision.action_name for decision in await asyncio.gather(*calls)]

    assert asyncio.run(main()) == ["Up", "Right", "Down"] * 2
