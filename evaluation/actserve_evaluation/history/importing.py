"""`import_history`: from a file to a decision log."""

import contextlib
import os
import shlex
from pathlib import Path

from actserve_evaluation.environments.space_spelling import SpaceLike, read_space
from actserve_evaluation.history.columns import Columns
from actserve_evaluation.history.files import open_file
from actserve_evaluation.history.layouts import layout_for
from actserve_evaluation.history.rows import Source
from actserve_evaluation.history.survey import survey_of
from actserve_evaluation.history.tabular import Tabular
from actserve_evaluation.history.writing import Imported, write
from actserve_policy.decisions.imports import Import, Layout, imports_of
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.errors import BrokenBundle, InvalidInput, NotFound
from actserve_policy.signature import same_spaces
from actserve_policy.spaces import Space
from actserve_policy.store import Store
from actserve_policy.store.blobs import open_blobs
from actserve_policy.wire_spaces import told_apart

_ALL = Columns()


def import_history(
    file: str | os.PathLike[str],
    decisions: str | os.PathLike[str],
    name: str,
    columns: Columns = _ALL,
    *,
    observation_space: SpaceLike | None = None,
    action_space: SpaceLike | None = None,
    models: str | os.PathLike[str] = "models",
) -> Imported:
    """Adds a CSV or Parquet file, or a Minari data set, to the log of `name`. With a bad row, it adds nothing.

    Spaces are those that the policy already has in the log or the store `models`, or else given, or else inferred.
    """
    log = DecisionLog(decisions, name)
    store = Store(models)
    if log.blobs.location == open_blobs(models).location:
        raise InvalidInput("`decisions=` is the store of `models=`, but the log needs a place of its own")
    earlier = imports_of(log)
    known = _known_layout(log, store, earlier)
    observations = None if observation_space is None else read_space(observation_space)
    actions = None if action_space is None else read_space(action_space)
    _check_spaces(name, known, observations, actions)
    path = Path(file)
    try:
        with contextlib.ExitStack() as stack:
            if folder := _minari_folder(path):
                if columns != Columns(observation=columns.observation) or observations or actions:
                    raise InvalidInput("a Minari data set says what it holds, so only `observation=` can be given")
                source = _minari_source(folder, columns, name, known)
            else:
                columns.check()
                opened = stack.enter_context(open_file(path, columns.needed, columns.optional))
                survey = survey_of(opened, columns)
                layout = layout_for(survey, columns, known, observations, actions)
                set_missing = f"actserve rewards {name} --missing 0"
                set_missing += "" if os.fspath(models) == "models" else f" --models {shlex.quote(os.fspath(models))}"
                source = Tabular(opened, columns, survey, layout, store.reward_rules(name).missing, set_missing)
            return write(source, path.name, log, earlier)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def _known_layout(log: DecisionLog, store: Store, earlier: list[Import]) -> Layout | None:
    if earlier:
        return earlier[-1].layout
    for version in reversed(store.versions(log.name)):
        with contextlib.suppress(BrokenBundle, NotFound):
            manifest = store.manifest(log.name, version)
            if not log.has_decisions() or same_spaces(log.spaces, (manifest.observation_space, manifest.action_space)):
                return Layout(**{field: value for field, value in manifest if field in Layout.model_fields})
    return Layout(observation_space=log.spaces[0], action_space=log.spaces[1]) if log.has_decisions() else None


def _check_spaces(name: str, known: Layout | None, observations: Space | None, actions: Space | None) -> None:
    if known is None:
        return
    for role, own, new in (
        ("observation", known.observation_space, observations),
        ("action", known.action_space, actions),
    ):
        if new is not None and new != own:
            first, second = told_apart(own, new)
            raise InvalidInput(
                f"{name} has the {role} space ({first[:500]}), not ({second[:500]}): choose another name"
            )


def _minari_folder(path: Path) -> Path | None:
    """The folder with metadata.json, if the path is a Minari data set's folder or id."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()
    folders = [path / "data", path] if path.exists() else [root / path / "data"]
    found = next((folder for folder in folders if (folder / "metadata.json").is_file()), None)
    if found is None and path.is_dir():
        raise InvalidInput("it is a folder, but no Minari data set. Import the files in it one by one")
    return found


def _minari_source(folder: Path, columns: Columns, name: str, known: Layout | None) -> Source:
    from actserve_evaluation.history.minari_data import MinariData  # Minari is an extra

    data = MinariData(folder, columns.observation)
    _check_spaces(name, known, data.layout.observation_space, data.layout.action_space)
    data.layout = known or data.layout
    return data
