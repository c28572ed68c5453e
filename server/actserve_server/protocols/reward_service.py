"""actserve.v1.RewardService."""

import contextlib
import functools
import math
import operator
from collections.abc import Sequence
from itertools import compress
from typing import Literal

from actserve.v1 import policy_pb2 as pb
from actserve_policy.episode_ids import MAX_LENGTH
from actserve_policy.errors import InvalidInput
from actserve_policy.rewards import MAX_PER_CALL, Reward, RewardColumns
from actserve_policy.spaces import Array
from actserve_policy.wire import read_value
from actserve_server.core.rewards import Rewards
from actserve_server.core.served import Served
from actserve_server.protocols.grpc import GrpcCall, Method
from actserve_server.protocols.parsing import parse

NAME = pb.DESCRIPTOR.services_by_name["RewardService"].full_name
_METHOD = "ReportRewards"
_FIELDS = operator.attrgetter("episode_id", "step", "reward", "terminated", "truncated", "version", "reward_id")


class RewardService:
    def __init__(self, rewards: Rewards) -> None:
        self._rewards = rewards

    def methods(self) -> dict[str, Method]:
        return {f"/{NAME}/{_METHOD}": Method(self._report)}

    async def _report(self, data: bytes, call: GrpcCall) -> bytes:
        request = parse(pb.ReportRewardsRequest, data, call.hold)
        decode = functools.partial(_decode, request)
        await self._rewards.report(_METHOD, request.policy, decode, request.durable, call.hold, call.deadline)
        return pb.ReportRewardsResponse().SerializeToString()


def _decode(request: pb.ReportRewardsRequest, served: Served) -> RewardColumns:
    if not 1 <= len(request.rewards) <= MAX_PER_CALL:
        raise InvalidInput(f"the request has {len(request.rewards)} rewards, but 1 to {MAX_PER_CALL} fit")
    with contextlib.suppress(InvalidInput):  # checked one by one below, the error can name the wrong reward
        return _columns(request.rewards[:], served)
    rewards: list[Reward] = []
    try:
        for given in request.rewards:
            rewards.append(_reward(given, served))
    except InvalidInput as error:
        raise InvalidInput(f"rewards[{len(rewards)}]: {error}") from None
    return RewardColumns.of(rewards)


def _columns(given: list[pb.Reward], served: Served) -> RewardColumns:
    """Checks a field of all the rewards at once, which takes a third of the time."""
    ids, steps, values, terminated, truncated, versions, reward_ids = zip(*map(_FIELDS, given), strict=True)
    if not (
        all(ids)
        and max(map(len, ids + reward_ids)) <= MAX_LENGTH
        and "".join(ids + reward_ids).isprintable()
        and math.isfinite(sum(values))
        and _are_given(given, "step", steps)
        and _are_given(given, "reward", values)
    ):
        raise InvalidInput("a reward may be wrong")
    observations: list[list[Array] | None] = [None] * len(given)
    for index in compress(range(len(given)), truncated):
        observations[index] = _reward(given[index], served).observation
    return RewardColumns(
        episode_ids=ids,
        steps=steps,
        values=values,
        terminated=terminated,
        truncated=truncated,
        observations=observations,
        versions=versions,
        reward_ids=[reward_id or None for reward_id in reward_ids],
    )


def _are_given(given: list[pb.Reward], field: Literal["step", "reward"], column: Sequence[float]) -> bool:
    """Only a 0 can be a field that is absent."""
    return all(one.HasField(field) for one in compress(given, map(operator.not_, column)))


def _reward(given: pb.Reward, served: Served) -> Reward:
    return Reward.checked(
        served.inputs,
        episode_id=given.episode_id or None,
        step=given.step if given.HasField("step") else None,
        value=given.reward if given.HasField("reward") else None,
        terminated=given.terminated,
        truncated=given.truncated,
        observation=read_value(given.observation, served.space, "observation") if given.truncated else None,
        reward_id=given.reward_id or None,
        version=given.version,
    )
