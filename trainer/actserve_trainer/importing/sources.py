"""Tells the kinds of source apart. Each converter is imported only for its kind, as torch takes seconds to load."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import webencodings

from actserve_policy.errors import InvalidInput, brief
from actserve_trainer.importing.conversion import Converted, ImportOptions
from actserve_trainer.importing.lfs import refuse_lfs_pointer
from actserve_trainer.importing.pickles import allow_code
from actserve_trainer.importing.tables.conversion import convert_table
from actserve_trainer.importing.tables.csv_files import read_csv
from actserve_trainer.importing.tables.files import read_bytes, read_json, read_npy, read_pickle

_MODULE_OPTIONS = ("output", "spread", "graph_outputs")
_ONNX_OPTIONS = (*_MODULE_OPTIONS, "graph_inputs", "graph_state", "memory", "entry_sizes")
_SB3_OPTIONS = ("vec_normalize", "frames")


def convert(source: Any, given: ImportOptions) -> Converted:
    if isinstance(source, str | os.PathLike):
        return _convert_file(Path(source), given)
    if isinstance(source, np.ndarray | list | tuple | Mapping):
        return convert_table(source, _only(given, "a Q-table"))
    ancestors = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(source).__mro__}
    if "pandas.DataFrame" in ancestors:
        return convert(read_csv(source.to_csv(), given), given)
    if "stable_baselines3.BaseAlgorithm" in ancestors:
        from actserve_trainer.importing.sb3.conversion import convert_sb3

        return convert_sb3(source, _only(given, "a Stable-Baselines3 model", *_SB3_OPTIONS))
    if ancestors & {"stable_baselines3.BaseModel", "stable_baselines3.VecNormalize"}:
        raise InvalidInput("this is a part of a Stable-Baselines3 model: pass the model itself, which knows the rest")
    if "torch.Module" in ancestors:
        from actserve_trainer.importing.networks.modules import convert_module

        return convert_module(source, _only(given, "a torch module", *_MODULE_OPTIONS))
    raise InvalidInput(
        f"{brief(source)} cannot be imported: a file, a Q-table, a torch module or a Stable-Baselines3 model can"
    )


def is_sb3_path(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".zip"


def takes_raw_observations(source: Any) -> bool:
    """Whether it is known to hold its own normalisation, as a file that actserve exported does."""
    if not isinstance(source, str | os.PathLike) or Path(source).suffix.lower() != ".onnx" or not Path(source).exists():
        return False
    from actserve_trainer.importing.networks.exported import is_exported
    from actserve_trainer.importing.networks.onnx_files import read_model

    refuse_lfs_pointer(Path(source))
    return is_exported(read_model(Path(source)))


def _convert_file(path: Path, given: ImportOptions) -> Converted:
    if not path.exists():
        raise InvalidInput(f"there is no file {brief(str(path))}")
    refuse_lfs_pointer(path)
    if is_sb3_path(path):
        from actserve_trainer.importing.sb3.folders import find_agent

        agent = find_agent(path)
        refuse_lfs_pointer(agent.file)
        allow_code(agent.file, given)
        from actserve_trainer.importing.sb3.conversion import convert_agent

        return convert_agent(agent, _only(given, "a Stable-Baselines3 model", *_SB3_OPTIONS))
    match path.suffix.lower():
        case ".npy":
            return convert_table(read_npy(path, given), _only(given, "a Q-table"))
        case ".json":
            return convert_table(read_json(path), _only(given, "a Q-table"))
        case ".csv" | ".tsv" | ".txt":
            return convert(read_csv(webencodings.decode(read_bytes(path), "utf-8")[0], given), given)
        case ".pkl" | ".pickle" | ".p":
            return convert(read_pickle(path, given), given)
        case ".onnx":
            return _convert_onnx(path, given)
        case ".pt" | ".pth" | ".jit":
            allow_code(path, given)
            from actserve_trainer.importing.networks.torch_files import read_torch

            return convert(read_torch(path), given)
        case ".nn" | ".sentis":
            raise InvalidInput(f"{path} is in a format of Unity's own: import the .onnx file that training wrote")
    raise InvalidInput(
        f"the name of {path} does not say what it is. These can be imported: .onnx, .pt (TorchScript), .zip or a"
        " folder (Stable-Baselines3), and .npy, .json, .csv or .pkl (a Q-table)"
    )


def _convert_onnx(path: Path, given: ImportOptions) -> Converted:
    from actserve_trainer.importing.networks.exported import convert_exported, is_exported
    from actserve_trainer.importing.networks.onnx_files import OnnxFile, read_model
    from actserve_trainer.importing.networks.onnx_formats import convert_onnx

    model = read_model(path)
    if is_exported(model):
        return convert_exported(path, model, _only(given, "a file that actserve exported, which describes itself"))
    return convert_onnx(OnnxFile(path, model), _only(given, "an ONNX file", *_ONNX_OPTIONS))


def _only(given: ImportOptions, source: str, *fitting: str) -> ImportOptions:
    """An option that would be ignored is refused: the user expects it to change the policy."""
    for option in (*_ONNX_OPTIONS, *_SB3_OPTIONS):
        if option not in fitting and getattr(given, option):
            raise InvalidInput(f"`{option}=` does not apply to {source}")
    return given
