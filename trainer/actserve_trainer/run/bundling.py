"""Makes a bundle from a learner, whatever its source of experience."""

from collections.abc import Mapping, Sequence
from typing import Any

from actserve_policy.bundle import Bundle
from actserve_policy.bundle.manifest import Ending, History, Probe, Provenance, Range, TrainedRows
from actserve_policy.description import Description
from actserve_trainer.run.learner import Arrays, Exporter
from actserve_trainer.run.scoring import without_rounding_noise


def bundle_of(
    learner: Exporter,
    parameters: Arrays,
    description: Description,
    probes: list[Probe],
    *,
    settings: Mapping[str, Any],
    history: History,
    ending: Ending | None,
    provenance: Provenance | None = None,
    ranges: Mapping[str, Range] | None = None,
    trained_on: Sequence[TrainedRows] = (),
) -> Bundle:
    """`ranges` take the place of those that the learner has seen."""
    return Bundle.build(
        description,
        learner.export(parameters),
        without_rounding_noise(probes, description.action_space),
        value_unit=learner.value_unit(parameters),
        seed=settings["seed"],
        settings=settings,
        observation_ranges=learner.observation_ranges() if ranges is None else ranges,
        history=history,
        provenance=provenance,
        ending=ending,
        trained_on=trained_on,
    )
