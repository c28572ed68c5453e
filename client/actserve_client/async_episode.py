"""An episode of the asyncio client."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable
from typing import TYPE_CHECKING, Any

import grpc

from actserve.v1 import policy_pb2 as pb
from actserve_client.errors import Unavailable, error_for
from actserve_client.messages import EpisodeCodec, PolicyCodec
from actserve_client.retries import Attempts
from actserve_policy.episode import EpisodeProgress
from actserve_policy.errors import ActserveError
from actserve_policy.query import Decision, Query

if TYPE_CHECKING:
    from actserve_client.async_client import AsyncClient


class AsyncEpisode:
    """`Episode`, with calls to await, on one stream that is opened again if it is lost. Its calls run in order."""

    def __init__(self, client: "AsyncClient", progress: EpisodeProgress, codec: PolicyCodec, key: str | None) -> None:
        self._client = client
        self._progress = progress
        self._codec = EpisodeCodec(codec, key)
        self.id = progress.episode_id
        self._report = functools.partial(client._report, codec)
        self._endpoint = client._endpoint
        self._method = client._stub.StreamActions
        self._call: Any = None
        self._lock = asyncio.Lock()

    def close(self) -> None:
        if self._call:
            self._client._half_close(self._call)
            self._call = None

    async def predict(self, observation: Any, mask: Any = None, *, details: bool = False) -> Decision:
        async with self._lock:
            return await self._step(self._progress.predict(observation, mask, details))

    async def sample(
        self, observation: Any, mask: Any = None, *, epsilon: float | None = None, details: bool = False
    ) -> Decision:
        async with self._lock:
            return await self._step(self._progress.sample(observation, mask, epsilon, details))

    def reward(
        self,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        *,
        observation: Any = None,
        durable: bool = False,
        reward_id: str | None = None,
    ) -> Awaitable[None]:
        """Queues the reward at once. Only a `durable` one has anything to await."""
        return self._report(self._progress.reward(reward, terminated, truncated, observation, reward_id), durable)

    async def _step(self, query: Query) -> Decision:
        request = self._codec.request(query)
        attempts = Attempts(self._endpoint.timeout)
        while True:
            try:
                reply = await self._exchange(request, attempts.seconds_left())
                return self._progress.answered(self._codec.read(reply, query, self._endpoint.name))
            except ActserveError as error:
                if isinstance(error, Unavailable):
                    self.close()
                await asyncio.sleep(attempts.pause_after(error))

    async def _exchange(self, request: pb.StreamActionsRequest, seconds: float) -> Any:
        """The stream is kept only once the reply is in, or a late one would be taken for the next request's."""
        call = self._call or self._method(metadata=self._endpoint.metadata)
        self._call = None
        try:
            async with asyncio.timeout(seconds):
                with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # the status below says why
                    await call.write(request)
                    if (reply := await call.read()) is not grpc.aio.EOF:
                        self._call = call
                        return reply
                code = await call.code()
                message = await call.details()
        except TimeoutError:
            code = grpc.StatusCode.DEADLINE_EXCEEDED
            message = ""
        finally:
            if self._call is None:
                call.cancel()
        # grpc.aio reports INTERNAL for a write to a stream that has just ended, whatever the server's status was.
        lost = code in (grpc.StatusCode.OK, grpc.StatusCode.INTERNAL)
        raise error_for(grpc.StatusCode.UNAVAILABLE if lost else code, message, self._endpoint.name)
