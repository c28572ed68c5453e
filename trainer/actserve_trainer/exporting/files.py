"""From a version in a store to a checked file."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from actserve_policy import states
from actserve_policy.bundle import NETWORK
from actserve_policy.bundle.bundle import MANIFEST
from actserve_policy.bundle.probes import check_probes
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.local import LocalPolicy
from actserve_policy.models.network import Network
from actserve_policy.models.table import QTable
from actserve_policy.spaces import Array, stack
from actserve_policy.store import Store
from actserve_policy.store.names import parse_reference
from actserve_trainer.exporting import ports
from actserve_trainer.exporting.checks import check_actions
from actserve_trainer.exporting.graph import bundle_model, exported_model
from actserve_trainer.exporting.metadata import metadata_of
from actserve_trainer.exporting.ports import Port
from actserve_trainer.onnx.graphs import serialised


@dataclass(frozen=True)
class Exported:
    name: str
    version: int
    digest: str
    inputs: list[Port]
    outputs: list[Port]
    """The action and the next state."""


def export_policy(
    policy: str, out: str | os.PathLike[str], *, models: str | os.PathLike[str] = "models", minimal: bool = False
) -> Exported:
    """Writes `NAME@VERSION`, or the live version of `NAME`, as an ONNX file.

    Args:
        minimal: Leave out the optional inputs. The file then gives only greedy actions, and has no branches of its own.
    """
    path = _destination(Path(out))
    store = Store(models)
    loaded = store.load(*parse_reference(policy))
    info = loaded.info
    source: bytes | Array
    if isinstance(loaded.model, QTable):
        source = loaded.model.q_values
    else:
        source = store.bundles(info.name).bundle(info.version, loaded.digest).files[NETWORK]
    model = exported_model(info, source, minimal)
    try:
        inputs = _probed(loaded, serialised(bundle_model(model, info)))
        data = serialised(model, metadata_of(loaded))
        check_actions(data, info, inputs)
    except BrokenBundle as error:
        raise BrokenBundle(f"the export of {info.name}@{info.version} is not written, as {error}") from None
    _write(path, data)
    return Exported(
        name=info.name,
        version=info.version,
        digest=loaded.digest,
        inputs=ports.model_inputs(info) + ports.choice_inputs(info, minimal),
        outputs=ports.action_outputs(info) + ports.state_outputs(info),
    )


def _probed(policy: LocalPolicy, network: bytes) -> list[Array]:
    """Checks the file's model against the probes, as a load does.

    Returns their observations' leaves and a zero state.
    """
    manifest = policy.manifest
    model = Network(network, manifest)
    check_probes(LocalPolicy(policy.info.name, policy.info.version, policy.digest, manifest, model))
    observations = stack(manifest.observation_space, [probe.observation for probe in manifest.probes])
    return policy.inputs.observations(observations) + states.zeros(manifest.state, len(manifest.probes))


def _destination(out: Path) -> Path:
    if out.exists() and not out.is_file():
        raise InvalidInput(f"{out} is no file: name one, such as policy.onnx")
    path = out.resolve()
    if not path.parent.is_dir():
        raise InvalidInput(f"there is no folder {out.parent}")
    if path.exists() and path.parent.name.isdigit() and (path.parent / MANIFEST).exists():
        raise InvalidInput(f"{out} is part of a version in a store, which must never change: name another file")
    return path


def _write(path: Path, data: bytes) -> None:
    """A program that reads the file meanwhile gets the old one or the new one, whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".export-") as folder:
        written = Path(folder) / path.name
        written.write_bytes(data)
        written.replace(path)
