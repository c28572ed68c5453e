"""Q-tables in the files of numpy, JSON and pickle."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from actserve_policy.bundle import MAX_MODEL_BYTES
from actserve_policy.errors import InvalidInput
from actserve_trainer.importing.conversion import ImportOptions, explaining
from actserve_trainer.importing.pickles import allow_code


class Pairs(list[tuple[Any, Any]]):
    """A mapping that keeps repeated keys."""


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise InvalidInput(f"{path} is larger than the limit of {MAX_MODEL_BYTES // 2**30} GiB")
    return path.read_bytes()


def read_npy(path: Path, given: ImportOptions) -> Any:
    with explaining(f"{path} is damaged, cut short, or no .npy array"), path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
        allow_code(path, given)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=True).tolist()  # np.save wraps a dict in an array


def read_json(path: Path) -> Any:
    with explaining(f"{path} is damaged, cut short, or not JSON"):
        return json.loads(read_bytes(path), object_pairs_hook=Pairs)


class _TableUnpickler(pickle.Unpickler):
    """A `defaultdict` names its factory, a function of the training script, which reading the table never calls."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except AttributeError:
            if module != "__main__":
                raise

        def missing(*arguments: Any) -> None:
            raise ValueError(f"it needs {name} from the script that saved it")

        return missing


def read_pickle(path: Path, given: ImportOptions) -> Any:
    allow_code(path, given)
    with explaining(f"{path} is damaged, cut short, or no pickle that loads here"), path.open("rb") as file:
        return _TableUnpickler(file).load()
