"""What lies beside a model's file: its VecNormalize statistics, and the settings that the RL Zoo trained it with."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from actserve_policy.errors import InvalidInput, brief, listed
from actserve_trainer.importing.conversion import explaining

_STATISTICS = re.compile(r"vec_?norm", re.IGNORECASE)
_CHECKPOINT = re.compile(r"(.+)_([0-9]+_steps)")
_OF_A_RUN = re.compile(r"best_model|rl_model_[0-9]+_steps")
# These change neither what a policy sees nor what its actions mean.
_HARMLESS = ("Monitor", "VecMonitor", "TimeLimit", "RecordEpisodeStatistics", "DoneOnSuccessWrapper")


@dataclass(frozen=True)
class ZooConfig:
    normalized: bool
    """Whether observations were normalised."""
    frames: int
    wrappers: tuple[str, ...]


@dataclass(frozen=True)
class SavedAgent:
    file: Path
    config: ZooConfig | None
    statistics: Path | None
    """Its VecNormalize file. None if the file might be another model's."""


def find_agent(path: Path) -> SavedAgent:
    """The Zoo keeps `ENV/config.yml` and `ENV/vecnormalize.pkl` beside `ENV.zip`. A model hub has all in one folder."""
    file = _model_in(path) if path.is_dir() else path
    folder = file.parent if len(_models(file.parent)) == 1 else None
    inner = "*" if _OF_A_RUN.fullmatch(file.stem) else glob.escape(file.stem)
    configs = list(file.parent.glob(f"{inner}/config.yml"))
    if len(configs) == 1:
        folder = configs[0].parent
    config = _read_config(folder / "config.yml") if folder and (folder / "config.yml").is_file() else None
    # CheckpointCallback's names, and then any that starts with the model's.
    own = [file.with_name(_CHECKPOINT.sub(r"\1_vecnormalize_\2", file.stem) + ".pkl")]
    own += [file.with_name(f"{file.stem}{ending}.pkl") for ending in ("_vecnormalize", "_vec_normalize")]
    own = [pickle for pickle in own if pickle.is_file() and _STATISTICS.search(pickle.name)]
    found = own or [pickle for pickle in (folder.glob("*.pkl") if folder else ()) if _STATISTICS.search(pickle.name)]
    return SavedAgent(file, config, found[0] if len(found) == 1 else None)


def _models(folder: Path) -> list[Path]:
    """A run saves its best model beside its last, and a hub adds an archive of metrics."""
    files = sorted(file for file in folder.glob("*.zip") if file.stem != "train_eval_metrics")
    return [file for file in files if file.stem != "best_model"] or files


def _model_in(folder: Path) -> Path:
    files = _models(folder)
    files = [file for file in files if (folder / file.stem / "config.yml").is_file()] or files
    if len(files) != 1:
        found = files or sorted(folder.glob("*/*.zip")) or sorted(folder.glob("*.*"))
        raise InvalidInput(
            f"the folder {folder} must hold one .zip of Stable-Baselines3. Name the file to import; it holds"
            f" {listed([file.relative_to(folder) for file in found], 5)}"
        )
    return files[0]


def _read_config(path: Path) -> ZooConfig | None:
    """None for a file of another program's. This loader gives text for every value, and builds no Python object."""
    with explaining(f"{path} is damaged, or not YAML"):
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    match content:
        case [[*pairs]] if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):  # an OrderedDict
            content = {str(key): value for key, value in pairs}
    if not isinstance(content, dict) or "n_timesteps" not in content:
        return None
    frames = str(content.get("frame_stack", 1))
    if not frames.isdecimal() and frames != "null":
        raise InvalidInput(f"{path} has the frame_stack {brief(frames)}, but a whole number is needed")
    normalize = str(content.get("normalize", "false")).lower()
    wrappers = [*_names(content.get("env_wrapper", [])), *_names(content.get("vec_env_wrapper", []))]
    return ZooConfig(
        normalized=normalize not in ("false", "null") and not re.search(r"norm_obs\W+false", normalize),
        frames=1 if frames == "null" else max(1, int(frames)),
        wrappers=tuple(name for name in wrappers if name not in _HARMLESS),
    )


def _names(wrappers: Any) -> list[str]:
    """Each is a class's path, alone or as the key of its arguments."""
    if isinstance(wrappers, list | dict):
        return [name for wrapper in wrappers for name in _names(wrapper)]
    return [] if wrappers == "null" else [wrappers.rpartition(".")[2] or "a wrapper of its own"]
