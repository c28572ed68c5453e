"""`checkpoint.npz`: numeric arrays and one JSON header. Nothing in it is pickled, so opening one runs no code."""

import contextlib
import json
import math
import os
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import model_validator

from actserve_policy.description import Record
from actserve_policy.errors import ActserveError, BrokenBundle, TooNew
from actserve_policy.records import parse_record
from actserve_policy.spaces import Array
from actserve_trainer.run.learner import Arrays

FORMAT = 3
"""In formats 1 and 2, a network's weights were flat vectors."""
FILE = "checkpoint.npz"


class Job(Record):
    """What a run was asked to do."""

    format: int = FORMAT
    algorithm: str
    env: str
    settings: dict[str, Any]
    """Every setting as the run used it."""
    chosen: list[str]
    """The settings that the user gave. The others came from defaults and presets, which a later release may change."""
    source_sha256: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Format 1 does not say what was chosen, so take the settings whose defaults are fixed."""
        match fields:
            case {"format": 1, "job": {"algorithm": algorithm, "env": env, **settings}}:
                chosen = ["seed", "env_kwargs", "max_episode_steps", "masks"]
                return {"format": 2, "algorithm": algorithm, "env": env, "settings": settings, "chosen": chosen}
        return fields

    @classmethod
    def load(cls, folder: Path) -> "Job":
        with _opened(folder) as archive:
            return parse_record("its header", _read(archive, "header.npy").tobytes(), cls, FORMAT)


@dataclass(frozen=True)
class Checkpoint:
    job: Job
    parts: dict[str, Arrays]

    def save(self, folder: Path) -> None:
        """Replaces the folder's checkpoint, whole or not at all."""
        header = json.dumps(self.job.model_dump(mode="json")).encode()
        arrays = {f"{part}/{key}": array for part, held in self.parts.items() for key, array in held.items()}
        temporary = folder / f".{FILE}"
        try:
            with temporary.open("wb") as file:
                np.savez(file, allow_pickle=False, header=np.frombuffer(header, np.uint8), **arrays)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(folder / FILE)
        except OSError as error:
            raise ActserveError(f"cannot write to {folder / FILE}: {error.strerror or error}") from None
        finally:
            temporary.unlink(missing_ok=True)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint":
        job = Job.load(folder)
        parts = dict[str, Arrays]()
        with _opened(folder) as archive:
            for name in set(archive.namelist()) - {"header.npy"}:
                part, _, key = name.removesuffix(".npy").partition("/")
                parts.setdefault(part, {})[key] = _read(archive, name)
        return cls(job, parts)


def damaged(folder: Path, cause: object) -> ActserveError:
    return ActserveError(f"{folder / FILE} is damaged ({cause}): delete it, or start afresh")


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(folder / FILE) as archive:
            # Checkpoints are not compressed, so their arrays cannot be larger than the file.
            if sum(entry.file_size for entry in archive.infolist()) > (folder / FILE).stat().st_size:
                raise ValueError("it claims more bytes than it has")
            yield archive
    except TooNew:
        raise ActserveError(f"{folder / FILE} was written by a newer actserve: upgrade to resume it") from None
    except (ValueError, KeyError, EOFError, OSError, RuntimeError, zipfile.BadZipFile, BrokenBundle) as error:
        raise damaged(folder, error) from None


def _read(archive: zipfile.ZipFile, name: str) -> Array:
    """numpy allocates whatever size an array's header claims, so that is checked first."""
    with archive.open(name) as file:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if math.prod(shape) * dtype.itemsize > archive.getinfo(name).file_size:
            raise ValueError(f"{name} claims more bytes than it has")
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
