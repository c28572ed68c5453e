"""A bundle: the files of one version, and the checks that it passes before it may answer."""

import hashlib
import importlib.metadata
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from actserve_policy.bundle.manifest import FORMAT, Ending, History, Manifest, Probe, Provenance, Range, TrainedRows
from actserve_policy.bundle.probes import check_probes
from actserve_policy.description import Description
from actserve_policy.errors import ActserveError, BrokenBundle, InvalidInput, first_problem
from actserve_policy.local import LocalPolicy, Model
from actserve_policy.models import table
from actserve_policy.records import MAX_RECORD_BYTES, digest_of, parse_record

if TYPE_CHECKING:
    from actserve_policy.store.blobs import Blobs

MANIFEST = "manifest.json"
NETWORK = "policy.onnx"
TABLE = table.FILE
HISTORY = "history.json"
MAX_MODEL_BYTES = 2**31  # protobuf's limit, and so ONNX's


class NoRuntime(ActserveError):
    """onnxruntime is not installed. The bundle itself may be fine."""


@dataclass(frozen=True)
class Bundle:
    """A bundle in memory: its manifest, and the bytes of each file that the manifest has a checksum for."""

    manifest: Manifest
    files: Mapping[str, bytes]
    stored_manifest: bytes | None = field(default=None, compare=False, repr=False)
    """The file that `manifest` was read from, which may have fields that this actserve does not know."""

    @classmethod
    def build(
        cls,
        description: Description,
        model: tuple[str, bytes],
        probes: Sequence[Probe],
        *,
        tolerance: float = 1e-4,
        value_unit: float = 1,
        seed: int | None = None,
        settings: Mapping[str, Any] | None = None,
        observation_ranges: Mapping[str, Range] | None = None,
        history: History | None = None,
        provenance: Provenance | None = None,
        ending: Ending | None = None,
        trained_on: Sequence[TrainedRows] = (),
    ) -> "Bundle":
        """`model` is `(TABLE, table.dumps(...))` or `(NETWORK, the ONNX file's bytes)`."""
        files = dict([model]) | ({HISTORY: history.model_dump_json().encode()} if history else {})
        fields = dict(description) | {
            "format": FORMAT,
            "created": datetime.now(UTC).replace(microsecond=0),
            "provenance": provenance or Provenance(actserve=importlib.metadata.version("actserve")),
            "ending": ending,
            "trained_on": trained_on,
            "seed": seed,
            "settings": settings or {},
            "observation_ranges": observation_ranges or {},
            "checksums": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()},
            "tolerance": 0 if model[0] == TABLE else tolerance,
            "value_unit": max(value_unit, 1),
            "probes": probes,
        }
        return cls(Manifest.checked(**fields), files)

    @classmethod
    def read(cls, blobs: "Blobs", folder: str) -> "Bundle":
        stored = blobs.get(folder + MANIFEST, MAX_RECORD_BYTES)
        manifest = _parse_manifest(stored)
        files: dict[str, bytes] = {name: blobs.get(folder + name, MAX_MODEL_BYTES) for name in manifest.checksums}
        for name, checksum in manifest.checksums.items():
            if hashlib.sha256(files[name]).hexdigest() != checksum:
                raise BrokenBundle(f"{name} does not match its checksum: it is damaged, edited or still being copied")
        return cls(manifest, files, stored)

    def as_stored(self) -> "Bundle":
        """The bundle as a server will read it. What cannot be read back, such as an oversized manifest, fails here."""
        stored = self.contents()[MANIFEST]
        return Bundle(_parse_manifest(stored), self.files, stored)

    @cached_property
    def digest(self) -> str:
        """Names the whole bundle, since the manifest holds the checksums of the other files."""
        return digest_of(MANIFEST, self.contents()[MANIFEST])

    def contents(self) -> dict[str, bytes]:
        """Every file as it is stored, with the manifest last."""
        if self.stored_manifest:
            return {**self.files, MANIFEST: self.stored_manifest}
        fields = {"format": self.manifest.format} | self.manifest.model_dump(mode="json")
        try:
            lines = [f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in fields.items()]
        except ValueError:
            raise InvalidInput("a setting or an environment argument is not finite, which JSON cannot hold") from None
        return {**self.files, MANIFEST: ("{\n" + ",\n".join(lines) + "\n}\n").encode()}

    def history(self) -> History | None:
        try:
            return History.model_validate_json(self.files[HISTORY]) if HISTORY in self.files else None
        except ValidationError as error:
            raise BrokenBundle(f"{HISTORY}: {first_problem(error)}") from None

    def open(self, name: str, version: int, threads: int = 1) -> LocalPolicy:
        """The policy, once it has answered its probes as the trained model did."""
        try:
            policy = LocalPolicy(name, version, self.digest, self.manifest, self._model(threads))
            check_probes(policy)
        except InvalidInput as error:
            raise BrokenBundle(f"the manifest does not fit the model or its probes: {error}") from None
        return policy

    def _model(self, threads: int) -> Model:
        if (TABLE in self.files) == (NETWORK in self.files):
            raise BrokenBundle(f"{MANIFEST} must list either {TABLE} or {NETWORK}")
        if TABLE in self.files:
            return table.QTable(self.files[TABLE], self.manifest)
        try:
            from actserve_policy.models.network import Network
        except ModuleNotFoundError as error:
            raise NoRuntime(
                f'a network needs {error.name}: in a clone of actserve, run pip install ".[client]"'
            ) from None
        return Network(self.files[NETWORK], self.manifest, threads)


def read_manifest(blobs: "Blobs", folder: str) -> Manifest:
    return _parse_manifest(blobs.get(folder + MANIFEST, MAX_RECORD_BYTES))


def _parse_manifest(data: bytes) -> Manifest:
    return parse_record(MANIFEST, data, Manifest, FORMAT)
