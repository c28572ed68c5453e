"""The version that a run goes on from."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from actserve_policy.bundle import Bundle
from actserve_policy.errors import InvalidInput
from actserve_policy.signature import Signature
from actserve_policy.spaces import Space
from actserve_policy.store import Store, parse_reference


class Start(NamedTuple):
    name: str
    version: int
    bundle: Bundle

    @classmethod
    def load(cls, store: Store, reference: str) -> "Start":
        """`NAME@VERSION`, or a name's live version."""
        name, version = parse_reference(reference)
        version = store.load(name, version).info.version
        return cls(name, version, store.bundle(name, version))

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this version in a refusal."""
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(f"cannot go on from {self}: {error}") from None

    def check_spaces(self, observation_space: Space, action_space: Space) -> None:
        if other := Signature.of(self.bundle.manifest).other_spaces(observation_space, action_space):
            raise InvalidInput(f"cannot go on from {self}: it has {other[0]}")
