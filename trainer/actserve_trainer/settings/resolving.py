"""Where settings come from. Later sources win: defaults, the environment's preset, a TOML file, flags."""

import difflib
import importlib.resources
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from actserve_policy.bundle.manifest import Manifest
from actserve_policy.errors import InvalidInput, brief, first_problem
from actserve_trainer.catalogue import algorithm_named
from actserve_trainer.settings.networks import BatchTraits, NetworkSettings
from actserve_trainer.settings.run import RunSettings
from actserve_trainer.settings.toml_files import read_toml

_ENDLESS = 2**52

Settings = TypeVar("Settings", bound=RunSettings)


def setting_names(algorithm: str, given: Mapping[str, Any], kind: type[RunSettings] | None = None) -> dict[str, Any]:
    """Keys as the settings spell them, whether they came as `learning-rate` or `learning_rate`."""
    known = (kind or algorithm_named(algorithm).settings).model_fields
    spelt: dict[str, Any] = {}
    for key, value in given.items():
        name = key.replace("-", "_")
        if name not in known:
            close = difflib.get_close_matches(name.lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"actserve train {algorithm} --help lists them"
            raise InvalidInput(f"{algorithm} has no setting {brief(key)}; {hint}")
        if name in spelt:
            raise InvalidInput(f"the setting {name} is given twice")
        spelt[name] = value
    return spelt


def given_settings(
    algorithm: str, given: Mapping[str, Any] | None, config: Path | None, kind: type[RunSettings] | None = None
) -> dict[str, Any]:
    """What the user chose, in a file or directly. `kind` replaces the algorithm's own class of settings."""
    in_file = setting_names(algorithm, read_toml(config) if config else {}, kind)
    return in_file | setting_names(algorithm, given or {}, kind)


def resolve_settings(
    algorithm: str,
    env_id: str,
    given: Mapping[str, Any] | None = None,
    config: Path | None = None,
    start: Manifest | None = None,
) -> RunSettings:
    """`start` is the version that the run goes on from, whose settings win over the preset's."""
    chosen = algorithm_named(algorithm)
    presets = importlib.resources.files("actserve_trainer") / "presets"
    preset = tomllib.loads((presets / chosen.presets).read_text("utf-8")).get(env_id, {}) if chosen.presets else {}
    own = given_settings(algorithm, given, config)
    if own.get("env_kwargs") or own.get("max_episode_steps"):
        preset.pop("target_return", None)  # a variant of the task has other returns
    if start:
        preset.pop("initial_std", None)  # the version has learnt its own
        preset |= chosen.settings.continuing(start)
    if own.get("max_seconds"):
        preset[chosen.settings.BUDGET] = _ENDLESS
    settings = validated(chosen.settings, preset | own)
    budget = getattr(settings, settings.BUDGET)
    has_critic = start is not None and "discount" in start.settings  # which must go on seeing as far
    defaults = preset if has_critic or not budget else settings.for_budget(budget) | preset
    return _sized(chosen.settings, defaults, own)


def on_a_batch(settings: Settings, batch: BatchTraits) -> Settings:
    """A simulator's size is known only once it is made. What is set stays, so a resumed run keeps all its settings."""
    if not isinstance(settings, NetworkSettings):
        return settings.model_copy(update={"envs": batch.slots})
    defaults = settings.for_batch(batch)
    if settings.start_from:
        defaults.pop("initial_std", None)  # the version has learnt its own
    slots = {"envs": batch.slots} if "envs" in type(settings).model_fields else {}
    return _sized(type(settings), defaults, settings.model_dump(exclude_unset=True) | slots)


def on_an_ordinary_env(settings: Settings) -> Settings:
    """One with one agent and no batch. A run that is timed, or goes on from a version, keeps the usual defaults."""
    if not isinstance(settings, NetworkSettings) or settings.max_seconds or settings.start_from:
        return settings
    return validated(type(settings), settings.for_long_run() | settings.model_dump(exclude_unset=True))


def _sized(kind: type[Settings], defaults: dict[str, Any], own: dict[str, Any]) -> Settings:
    """With defaults that fit the number of environments."""
    settings = validated(kind, defaults | own)
    if not isinstance(settings, NetworkSettings):
        return settings
    defaults = defaults | settings.for_size()
    sized = validated(type(settings), defaults | own)
    if sized.fewest_steps > (sized.steps or 0):
        defaults["steps"] = sized.fewest_steps
    return validated(kind, defaults | own)


def validated(kind: type[Settings], fields: Mapping[str, Any]) -> Settings:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        came = f", but it is {brief(problem['input'])}" if problem["loc"] else ""
        raise InvalidInput(f"setting {first_problem(error)}{came}") from None
