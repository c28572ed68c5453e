"""Keeps traced graphs in the user's cache folder, since tracing is half of a short run. They hold no weights."""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import pickle
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from torch import Tensor

from actserve_trainer.networks import export
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.networks.user_encoder import UserEncoder

_OWN_PACKAGES = "actserve_policy", "actserve_trainer"
_LIBRARIES = "torch", "onnx", "onnxscript"


def graph_of(policy: PolicyNetwork) -> bytes:
    """As `export.trace`, but only fit for use after `export.with_weights`."""
    if _has_users_code(policy):
        return export.trace(policy)
    path = platformdirs.user_cache_path("actserve") / "graphs" / _fingerprint(policy)
    with contextlib.suppress(OSError, zlib.error):  # zlib's checksum finds a damaged or half-written file
        return zlib.decompress(path.read_bytes())
    graph = export.with_weights(export.trace(policy), dict.fromkeys(policy.state_dict(), np.zeros(0)))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(zlib.compress(graph))
    return graph


def _has_users_code(policy: PolicyNetwork) -> bool:
    packages = {type(module).__module__.partition(".")[0] for module in policy.modules()}
    return not packages <= {"actserve_trainer", "torch"} or any(isinstance(m, UserEncoder) for m in policy.modules())


class _Design(pickle.Pickler):
    """Writes all that a network holds, except the values of its weights. Nothing ever loads it."""

    def __init__(self, file: io.BytesIO, policy: PolicyNetwork) -> None:
        super().__init__(file)
        self.fast = True  # so that equal parts give equal bytes, whether or not they are one object
        self._weights = {id(tensor) for tensor in policy.state_dict(keep_vars=True).values()}

    def persistent_id(self, part: Any) -> Any:
        if isinstance(part, Tensor):
            return str(part.dtype), part.shape, None if id(part) in self._weights else part.tolist()
        return sorted(part) if isinstance(part, set) else None


def _fingerprint(policy: PolicyNetwork) -> str:
    design = io.BytesIO()
    _Design(design, policy).dump(policy)
    return hashlib.sha256(_code_digest() + design.getvalue()).hexdigest()


@functools.cache
def _code_digest() -> bytes:
    digest = hashlib.sha256(repr([importlib.metadata.version(name) for name in _LIBRARIES]).encode())
    for package in _OWN_PACKAGES:
        for path in sorted(Path(importlib.import_module(package).__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.digest()
