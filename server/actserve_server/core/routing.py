"""Finds the version that answers a call, and waits for one that has to be loaded."""

import asyncio
import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from actserve_policy.decisions.chosen_by import ChosenBy
from actserve_policy.errors import NotFound
from actserve_policy.states import version_of
from actserve_server.core.limits import Limits, seconds_to_wait, too_late
from actserve_server.core.registry import Registry
from actserve_server.core.routes import InForce, Route
from actserve_server.core.served import Served

_STREAM = ChosenBy.STREAM  # looking up an enum's member is slow, and each step of a stream needs this one


class VersionRequest(Protocol):
    """The fields of a request that choose a version. A version of 0 and an empty key are not set."""

    @property
    def policy(self) -> str: ...
    @property
    def version(self) -> int: ...
    @property
    def episode_key(self) -> str: ...


class ActionRequest(VersionRequest, Protocol):
    @property
    def evaluation(self) -> bool: ...


class Target(NamedTuple):
    """An `ActionRequest` for HTTP and the Open Inference Protocol, whose requests have other fields."""

    policy: str
    version: int = 0
    episode_key: str = ""
    evaluation: bool = False


class StreamVersions(dict[str, Served]):
    """The version that a stream keeps, for each policy that it has called."""

    def __init__(self) -> None:
        self.key = secrets.token_hex(8)
        """The episode key of requests that have none."""


class Router:
    """docs/api.md lists the rules, under "Which version answers"."""

    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry = registry
        self._limits = limits
        self._loading = ThreadPoolExecutor(1, "load")  # one, so that many calls for a version load it once

    async def route(
        self, target: VersionRequest, deadline: float, stream: StreamVersions | None = None, state: bytes | None = None
    ) -> Route:
        """A state that is damaged, or is not from the call's own version, is left for the policy to refuse."""
        name = target.policy
        version = target.version
        by_state = False
        if state and not version:
            version = version_of(state) or 0
            by_state = version > 0

        if stream and (served := stream.get(name)) and version in (0, served.version):
            return self._route_to(name, served, _STREAM)
        if version:
            served = self._registry.loaded(name, version) or await self._fetch(name, version, deadline, by_state)
            route = self._route_to(name, served, ChosenBy.STATE if by_state else ChosenBy.VERSION)
        else:
            while (released := self._registry.released.get(name)) is None:
                await self._fetch(name, 0, deadline, by_state=False)
            route = released.live
            if released.trial and (key := target.episode_key or ("" if stream is None else stream.key)):
                route = released.trial.draw(name, key)
        if stream is not None:
            stream.setdefault(name, route.served)
        return route

    def _route_to(self, name: str, served: Served, chosen_by: ChosenBy) -> Route:
        released = self._registry.released.get(name)
        return Route(served, chosen_by, released.live.in_force if released else InForce())

    async def _fetch(self, name: str, version: int, deadline: float, by_state: bool) -> Served:
        with self._limits.taken():
            try:
                async with asyncio.timeout(None if deadline == math.inf else seconds_to_wait(deadline)):
                    return await asyncio.wrap_future(self._loading.submit(self._registry.fetch, name, version))
            except TimeoutError:
                raise too_late() from None
            except NotFound as error:
                if by_state:
                    raise NotFound(f"the model that gave this state is gone, so start a new episode: {error}") from None
                raise
