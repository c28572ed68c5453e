"""actserve.v1.RewardService."""

import functools

from actserve.v1 import policy_pb2 as pb
from actserve_policy.errors import InvalidInput
from actserve_policy.rewards import MAX_PER_CALL, Reward
from actserve_policy.wire import read_value
from actserve_server.core.rewards import Rewards
from actserve_server.core.served import Served
from actserve_server.protocols.grpc import GrpcCall, Method
from actserve_server.protocols.parsing import parse

NAME = pb.DESCRIPTOR.services_by_name["RewardService"].full_name
_METHOD = "ReportRewards"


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


def _decode(request: pb.ReportRewardsRequest, served: Served) -> list[Reward]:
    if not 1 <= len(request.rewards) <= MAX_PER_CALL:
        raise InvalidInput(f"the request has {len(request.rewards)} rewards, but 1 to {MAX_PER_CALL} fit")
    rewards: list[Reward] = []
    try:
        for given in request.rewards:
            reward = Reward.checked(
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
            rewards.append(reward)
    except InvalidInput as error:
        raise InvalidInput(f"rewards[{len(rewards)}]: {error}") from None
    return rewards
