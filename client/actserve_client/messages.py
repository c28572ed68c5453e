"""A policy's queries as requests and its replies as decisions, for the blocking client and the asyncio one alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from grpc import StatusCode

from actserve.v1 import policy_pb2 as pb
from actserve_client.actions import OtherActions, reader_for
from actserve_client.errors import CODES, error_for
from actserve_policy.description import PolicyInfo
from actserve_policy.errors import Incompatible, InvalidInput, brief
from actserve_policy.inputs import Inputs
from actserve_policy.query import Decisions, Details, Query
from actserve_policy.rewards import Reward
from actserve_policy.spaces import BRANCHES, Array, Discrete
from actserve_policy.store import parse_reference
from actserve_policy.store.releases import Canary
from actserve_policy.wire import decode_info, read_tensor, read_value, write_tensor, write_value

_CALLS: dict[tuple[bool, bool], tuple[str, Any]] = {  # by whether a query is single, and whether it is greedy
    (True, True): ("PredictAction", pb.PredictActionRequest),
    (True, False): ("SampleAction", pb.SampleActionRequest),
    (False, True): ("PredictActionBatch", pb.PredictActionBatchRequest),
    (False, False): ("SampleActionBatch", pb.SampleActionBatchRequest),
}


@dataclass(frozen=True)
class PolicyStatus:
    """What a server says of one policy."""

    info: PolicyInfo
    """The version that was asked for: by default, the live one."""
    versions: list[int]
    canary: Canary | None

    @classmethod
    def read(cls, reply: pb.GetPolicyResponse) -> "PolicyStatus":
        canary = Canary(version=reply.canary_version, percent=reply.canary_percent) if reply.canary_version else None
        return cls(info=decode_info(reply.policy), versions=list(reply.versions), canary=canary)


def get_request(reference: str, key: str | None) -> pb.GetPolicyRequest:
    name, version = parse_reference(reference)
    return pb.GetPolicyRequest(policy=name, version=version or 0, episode_key=checked_key(key))


def checked_key(key: Any) -> str:
    if key is not None and not isinstance(key, str):
        raise InvalidInput(f"key is {brief(key)}, but text is needed")
    return key or ""


class PolicyCodec:
    """Checks what all versions of a name share: the spaces. The server says whether a mask, state or epsilon fits."""

    def __init__(self, info: PolicyInfo, choice: pb.GetPolicyRequest, evaluation: bool = False) -> None:
        self._evaluation = evaluation
        self.info = info
        self.inputs = Inputs(info.name, info, any_version=True)
        self.name = choice.policy
        self.version = choice.version
        self.key = choice.episode_key
        self._space = info.observation_space
        self._actions = info.action_space
        self._nested = isinstance(self._actions, BRANCHES)
        self._reader = reader_for(self._actions)

    def request(self, query: Query) -> tuple[str, Any]:
        """The name of the unary call for a query, and its request."""
        method, kind = _CALLS[query.single, query.steps is None]
        return method, self.write(kind(), query, self.version, self.key)

    def write(self, request: Any, query: Query, version: int, key: str) -> Any:
        request.policy = self.name
        if version or key or query.details:
            request.version = version
            request.episode_key = key
            request.details = query.details
        if self._evaluation:
            request.evaluation = True
        if query.epsilon is not None:
            request.epsilon = query.epsilon
        if query.single:
            write_value(request.observation, self._space, iter(query.observations))
            if query.masks is not None:
                request.mask.extend(query.masks[0].tolist())
            if query.seeds is not None:
                request.seed = query.seeds[0]
            if query.episode_ids:
                request.episode_id = query.episode_ids[0]
                request.step = query.episode_steps[0]
            elif query.steps is not None:
                request.step = query.steps[0]
            if query.states:
                request.state = query.states[0]
        else:
            write_value(request.observations, self._space, iter(query.observations), batch=True)
            steps = query.steps if query.steps is not None and query.steps.any() else query.episode_steps
            if query.episode_ids:
                request.episode_ids.extend(query.episode_ids)
            for field, array in (("masks", query.masks), ("seeds", query.seeds), ("steps", steps)):
                if array is not None:
                    write_tensor(getattr(request, field), array)
            if query.states:
                request.states.extend(query.states)
        return request

    def reward(self, reward: Reward) -> pb.Reward:
        message = pb.Reward(episode_id=reward.episode_id, step=reward.step, reward=reward.value)
        message.version = reward.version or self.version
        if reward.terminated or reward.truncated:
            message.terminated = reward.terminated
            message.truncated = reward.truncated
        if reward.reward_id:
            message.reward_id = reward.reward_id
        if reward.observation:
            write_value(message.observation, self._space, iter(reward.observation))
        return message

    def read(self, reply: Any, query: Query) -> Decisions:
        try:
            return self._read_single(reply, query) if query.single else self._read_batch(reply, query)
        except (OtherActions, InvalidInput):
            raise Incompatible(
                f"{self.name} answered with an action outside ({self._actions}), so it has been made again with other"
                " actions: call client.policy() again"
            ) from None

    def _read_single(self, reply: Any, query: Query) -> Decisions:
        space = self._actions
        action = read_value(reply.action, space, "action")
        if isinstance(space, Discrete):
            if type(action) is not int or not 0 <= action - space.start < space.n:
                raise OtherActions
            decisions = Decisions(np.array((action,)), reply.version)
            decisions.names = {action: name} if (name := reply.action_name) else None
        else:
            decisions = Decisions(self._reader.one(action), reply.version)
        if query.details:
            details = reply.details
            decisions.details = Details(
                q_values=np.array([details.q_values[:]]) if details.q_values else None,
                probabilities=np.array([details.probabilities[:]]) if details.probabilities else None,
                value=_number(details, "value"),
            )
        if query.steps is not None:
            decisions.log_probs = _number(reply, "log_prob")
            if reply.HasField("unclipped_action"):
                unclipped = read_value(reply.unclipped_action, space, "action")
                decisions.unclipped_actions = self._reader.one_unclipped(unclipped)
        if query.states:
            decisions.states = [reply.state]
        return decisions

    def _read_batch(self, reply: Any, query: Query) -> Decisions:
        decisions = Decisions(self._reader.many(self._batch(reply, "actions")), reply.version)
        if query.details:
            decisions.details = Details(
                q_values=_tensor(reply.details, "q_values"),
                probabilities=_tensor(reply.details, "probabilities"),
                value=_tensor(reply.details, "values"),
            )
        if query.steps is not None:
            decisions.log_probs = _tensor(reply, "log_probs")
            if reply.HasField("unclipped_actions") or reply.HasField("nested_unclipped_actions"):
                decisions.unclipped_actions = self._reader.many_unclipped(self._batch(reply, "unclipped_actions"))
        if query.states:
            decisions.states = reply.states[:]
        return decisions

    def _batch(self, reply: Any, field: str) -> Any:
        if self._nested:
            return read_value(getattr(reply, f"nested_{field}"), self._actions, field)
        return read_tensor(getattr(reply, field), field)


def _number(message: Any, field: str) -> Array | None:
    return np.array((getattr(message, field),)) if message.HasField(field) else None


def _tensor(message: Any, field: str) -> Array | None:
    """A copy, which the caller may write to."""
    return read_tensor(getattr(message, field), field).copy() if message.HasField(field) else None


class EpisodeCodec:
    """An episode's messages. They pin the version of its first answer, which so survives a reconnect."""

    def __init__(self, codec: PolicyCodec, key: str | None) -> None:
        self._codec = codec
        self._version = codec.version
        self._key = checked_key(key) or codec.key

    def request(self, query: Query) -> pb.StreamActionsRequest:
        request = pb.StreamActionsRequest()
        self._codec.write(request.predict if query.steps is None else request.sample, query, self._version, self._key)
        return request

    def read(self, reply: pb.StreamActionsResponse, query: Query, target: str) -> Decisions:
        kind = reply.WhichOneof("response")
        if kind != "predict" and kind != "sample":
            raise error_for(CODES.get(reply.error.code, StatusCode.UNKNOWN), reply.error.message, target)
        decisions = self._codec.read(getattr(reply, kind), query)
        self._version = decisions.version
        return decisions
