"""The blocking client."""

import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client.channels import DEFAULT_TARGET, DEFAULT_TIMEOUT, Endpoint, Tls
from actserve_client.errors import Unavailable, unready
from actserve_client.messages import EpisodeCodec, PolicyCodec, PolicyStatus, get_request
from actserve_client.retries import Attempts, call
from actserve_client.rewards import RewardSender
from actserve_client.stream import Stream
from actserve_policy.description import PolicyInfo
from actserve_policy.episode import Episode, EpisodeProgress
from actserve_policy.errors import ActserveError
from actserve_policy.interface import Policy
from actserve_policy.query import Decisions, Query
from actserve_policy.rewards import Reward
from actserve_policy.wire import decode_info


class Client:
    """A connection to one server, or to several replicas. Threads may share it, and its policies.

    `target` is HOST:PORT, a list of those, or any gRPC target. `timeout` is each call's deadline in seconds, with all
    of its retries. A `token` leaves this machine only over `tls`, unless `tls` is False. With `evaluation`, a server's
    decision log marks this client's calls as tests, which verdicts and learning leave out.
    """

    def __init__(
        self,
        target: str | Sequence[str] = DEFAULT_TARGET,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        tls: Tls | bool | None = None,
        token: str | None = None,
        evaluation: bool = False,
    ) -> None:
        self._endpoint = Endpoint(target, timeout, tls, token)
        self._evaluation = evaluation
        channel = self._endpoint.open(grpc)
        self._channel = channel
        self._rewards = RewardSender(self._endpoint, lambda: channel)
        self._stub: Any = PolicyServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Sends the rewards that are left first, and raises if any were lost."""
        with contextlib.closing(self._channel):
            self._rewards.flush(close=True).result()

    def flush(self) -> None:
        """Waits until a server has taken every reward so far. Raises if any were lost, or are still to be sent."""
        self._rewards.flush().result()

    def policy(self, reference: str, *, key: str | None = None) -> "RemotePolicy":
        """`NAME` follows the live version, and `NAME@VERSION` stays. A `key` is the episode key of every call."""
        request = get_request(reference, key)
        info = decode_info(self._call(self._stub.GetPolicy, request).policy)
        return RemotePolicy(self, PolicyCodec(info, request, self._evaluation))

    def describe(self, reference: str, *, key: str | None = None) -> PolicyStatus:
        return PolicyStatus.read(self._call(self._stub.GetPolicy, get_request(reference, key)))

    def list_policies(self) -> list[PolicyInfo]:
        """The live version of each policy, by name."""
        reply = self._call(self._stub.ListPolicies, pb.ListPoliciesRequest(all_examples=True))
        return [decode_info(info) for info in reply.policies]

    def is_ready(self) -> bool:
        """Whether any replica is ready, with no retry. If none can be reached, raises `Unavailable`."""
        try:
            reply = HealthStub(self._channel).Check(HealthCheckRequest(), timeout=self._endpoint.timeout)
        except grpc.RpcError as failure:
            return unready(failure, self._endpoint.name)
        return bool(reply.status == HealthCheckResponse.SERVING)

    def _call(self, method: Any, request: Any) -> Any:
        return call(method, request, self._endpoint)


class RemotePolicy(Policy):
    """`info` is of the version that answered when it was made."""

    def __init__(self, client: Client, codec: PolicyCodec) -> None:
        self._client = client
        self._codec = codec
        self.info = codec.info
        self.inputs = codec.inputs

    def act(self, query: Query) -> Decisions:
        method, request = self._codec.request(query)
        return self._codec.read(self._client._call(getattr(self._client._stub, method), request), query)

    def report(self, reward: Reward, durable: bool) -> None:
        if stored := self._client._rewards.add(self._codec.name, self._codec.reward(reward), durable):
            stored.result()

    def episode(
        self, seed: int | None = None, key: str | None = None, *, episode_id: str | None = None
    ) -> "RemoteEpisode":
        stream = _EpisodeStream(self._client, EpisodeCodec(self._codec, key))
        return RemoteEpisode(EpisodeProgress(self.inputs, seed, episode_id), stream, self.report)


class _EpisodeStream:
    """An episode's stream, which is opened again if it is lost, and closed if the episode is dropped."""

    def __init__(self, client: Client, codec: EpisodeCodec) -> None:
        self._endpoint = client._endpoint
        self._method = client._stub.StreamActions
        self._codec = codec
        self._stream: Stream | None = None

    def act(self, query: Query) -> Decisions:
        request = self._codec.request(query)
        attempts = Attempts(self._endpoint.timeout)
        while True:
            try:
                return self._codec.read(self._exchange(request, attempts.deadline), query, self._endpoint.name)
            except ActserveError as error:
                if isinstance(error, Unavailable):
                    self.close()
                time.sleep(attempts.pause_after(error))

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None

    def _exchange(self, request: pb.StreamActionsRequest, deadline: float) -> pb.StreamActionsResponse:
        self._stream = self._stream or Stream(self._method, self._endpoint, deadline)
        try:
            return self._stream.exchange(request, deadline)
        except BaseException:
            self.close()
            raise


class RemoteEpisode(Episode):
    """An episode on a stream of its own."""

    def __init__(
        self, progress: EpisodeProgress, stream: _EpisodeStream, report: Callable[[Reward, bool], None]
    ) -> None:
        super().__init__(progress, stream.act, report)
        self._stream = stream
        weakref.finalize(self, stream.close).atexit = False

    def close(self) -> None:
        self._stream.close()
