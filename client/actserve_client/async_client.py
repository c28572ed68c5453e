"""The asyncio twin of the blocking client."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Generator, Sequence
from typing import Any, Self

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from actserve.v1 import policy_pb2 as pb
from actserve.v1.policy_pb2_grpc import PolicyServiceStub
from actserve_client.async_episode import AsyncEpisode
from actserve_client.channels import DEFAULT_TARGET, DEFAULT_TIMEOUT, Endpoint, Tls
from actserve_client.errors import error_of, unready
from actserve_client.messages import PolicyCodec, PolicyStatus, get_request
from actserve_client.retries import Attempts
from actserve_client.rewards import RewardSender
from actserve_policy.description import PolicyInfo
from actserve_policy.episode import EpisodeProgress
from actserve_policy.episode_ids import identified
from actserve_policy.errors import InvalidInput
from actserve_policy.query import Decision, Decisions, Query
from actserve_policy.rewards import Reward
from actserve_policy.wire import decode_info


class AsyncClient:
    """As `Client`, with the same arguments. It belongs to the event loop that first uses it."""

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
        self._blocking_channel = functools.cache(functools.partial(self._endpoint.open, grpc))
        self._rewards = RewardSender(self._endpoint, self._blocking_channel)
        self._ending: set[asyncio.Task[None]] = set()

    @functools.cached_property
    def _channel(self) -> Any:
        return self._endpoint.open(grpc.aio)

    @functools.cached_property
    def _stub(self) -> Any:
        return PolicyServiceStub(self._channel)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        try:
            await asyncio.wrap_future(self._rewards.flush(close=True))
        finally:
            if self._blocking_channel.cache_info().currsize:
                self._blocking_channel().close()
            await self._channel.close()
            await asyncio.gather(*self._ending, return_exceptions=True)

    async def flush(self) -> None:
        await asyncio.wrap_future(self._rewards.flush())

    def policy(self, reference: str, *, key: str | None = None) -> "AsyncPolicy":
        """The policy asks the server about itself on its first call, or at once if it is awaited."""
        return AsyncPolicy(self, get_request(reference, key))

    async def describe(self, reference: str, *, key: str | None = None) -> PolicyStatus:
        return PolicyStatus.read(await self._call(self._stub.GetPolicy, get_request(reference, key)))

    async def list_policies(self) -> list[PolicyInfo]:
        reply = await self._call(self._stub.ListPolicies, pb.ListPoliciesRequest(all_examples=True))
        return [decode_info(info) for info in reply.policies]

    async def is_ready(self) -> bool:
        try:
            reply = await HealthStub(self._channel).Check(HealthCheckRequest(), timeout=self._endpoint.timeout)
        except grpc.RpcError as failure:
            return unready(failure, self._endpoint.name)
        return bool(reply.status == HealthCheckResponse.SERVING)

    async def _call(self, method: Any, request: Any) -> Any:
        endpoint = self._endpoint
        attempts = Attempts(endpoint.timeout)
        while True:
            try:
                return await method(request, timeout=attempts.seconds_left(), metadata=endpoint.metadata)
            except grpc.RpcError as error:
                await asyncio.sleep(attempts.pause_after(error_of(error, endpoint.name)))

    def _report(self, codec: PolicyCodec, reward: Reward, durable: bool) -> Awaitable[None]:
        if stored := self._rewards.add(codec.name, codec.reward(reward), durable):
            return asyncio.wrap_future(stored)
        queued: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        queued.set_result(None)
        return queued

    def _half_close(self, call: Any) -> None:
        """Ends a stream without waiting. Cancelling would reset it, and too many resets close the connection."""

        async def end() -> None:
            with contextlib.suppress(grpc.RpcError, TimeoutError, asyncio.InvalidStateError):
                async with asyncio.timeout(self._endpoint.timeout):
                    await call.done_writing()
                    await call.code()
            call.cancel()

        task = asyncio.create_task(end())
        self._ending.add(task)
        task.add_done_callback(self._ending.discard)


class AsyncPolicy:
    """`Policy`, with calls to await."""

    def __init__(self, client: AsyncClient, choice: pb.GetPolicyRequest) -> None:
        self._client = client
        self._choice = choice
        self._codec: PolicyCodec | None = None
        self._asking = asyncio.Lock()

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._known().__await__()
        return self

    @property
    def info(self) -> PolicyInfo:
        if self._codec is None:
            raise InvalidInput("info is not known before the first call: use `policy = await client.policy(...)`")
        return self._codec.info

    async def act(self, query: Query) -> Decisions:
        codec = await self._known()
        method, request = codec.request(query)
        return codec.read(await self._client._call(getattr(self._client._stub, method), request), query)

    async def predict(
        self,
        observation: Any,
        mask: Any = None,
        *,
        details: bool = False,
        state: bytes | None = None,
        episode_id: str | None = None,
        step: int | None = None,
    ) -> Decision:
        inputs = (await self._known()).inputs
        query = identified(inputs.single(observation, mask, details, state), episode_id, step)
        return (await self.act(query)).row(0, inputs.action_space)

    async def sample(
        self,
        observation: Any,
        mask: Any = None,
        *,
        seed: int | None = None,
        step: int | None = None,
        epsilon: float | None = None,
        details: bool = False,
        state: bytes | None = None,
        episode_id: str | None = None,
    ) -> Decision:
        inputs = (await self._known()).inputs
        query = inputs.draw(inputs.single(observation, mask, details, state), seed, step, epsilon, episode_id)
        return (await self.act(query)).row(0, inputs.action_space)

    async def predict_batch(
        self,
        observations: Any,
        masks: Any = None,
        *,
        details: bool = False,
        states: Sequence[bytes] | None = None,
        episode_ids: Sequence[str] | None = None,
        steps: Any = None,
    ) -> Decisions:
        inputs = (await self._known()).inputs
        return await self.act(identified(inputs.batch(observations, masks, details, states), episode_ids, steps))

    async def sample_batch(
        self,
        observations: Any,
        masks: Any = None,
        *,
        seeds: Any = None,
        steps: Any = None,
        epsilon: float | None = None,
        details: bool = False,
        states: Sequence[bytes] | None = None,
        episode_ids: Sequence[str] | None = None,
    ) -> Decisions:
        inputs = (await self._known()).inputs
        query = inputs.batch(observations, masks, details, states)
        return await self.act(inputs.draw(query, seeds, steps, epsilon, episode_ids))

    async def reward(
        self,
        episode_id: str,
        step: int,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        observation: Any = None,
        durable: bool = False,
        reward_id: str | None = None,
        version: int | None = None,
    ) -> None:
        codec = await self._known()
        checked = Reward.checked(
            codec.inputs,
            episode_id=episode_id,
            step=step,
            value=reward,
            terminated=terminated,
            truncated=truncated,
            observation=observation,
            reward_id=reward_id,
            version=version,
        )
        await self._client._report(codec, checked, durable)

    @contextlib.asynccontextmanager
    async def episode(
        self, seed: int | None = None, key: str | None = None, *, episode_id: str | None = None
    ) -> AsyncIterator[AsyncEpisode]:
        codec = await self._known()
        episode = AsyncEpisode(self._client, EpisodeProgress(codec.inputs, seed, episode_id), codec, key)
        with contextlib.closing(episode):
            yield episode

    async def _known(self) -> PolicyCodec:
        if self._codec is None:
            async with self._asking:
                if self._codec is None:
                    reply = await self._client._call(self._client._stub.GetPolicy, self._choice)
                    self._codec = PolicyCodec(decode_info(reply.policy), self._choice, self._client._evaluation)
        return self._codec
