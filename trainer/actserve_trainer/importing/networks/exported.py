"""Files that `actserve export` wrote. They hold their whole description, and a bundle's model before their heads."""

from pathlib import Path

import onnx

from actserve_policy.bundle import NETWORK, TABLE
from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.models import table
from actserve_policy.models.network import Network
from actserve_policy.spaces import Array
from actserve_trainer.exporting.checks import check_actions
from actserve_trainer.exporting.graph import bundle_model
from actserve_trainer.exporting.metadata import KEY, description_in
from actserve_trainer.exporting.models import table_of
from actserve_trainer.importing.conversion import Converted, ImportOptions
from actserve_trainer.importing.given_spaces import check_same
from actserve_trainer.importing.sequences import sample_steps
from actserve_trainer.onnx.graphs import serialised

_ORIGIN = "name", "version", "digest"


def is_exported(model: onnx.ModelProto) -> bool:
    return any(entry.key == KEY for entry in model.metadata_props)


def convert_exported(path: Path, model: onnx.ModelProto, given: ImportOptions) -> Converted:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    description = description_in(metadata, str(path))
    check_same("observation", description.observation_space, "the file", given.observation_space)
    action_space = check_same("action", description.action_space, "the file", given.action_space)
    try:
        data = serialised(bundle_model(model, description))
        network = Network(data, description)

        def forward(inputs: list[Array]) -> dict[str, Array]:
            return dict(zip(network.names, network(inputs), strict=True))

        steps = sample_steps(description.observation_space, description.state, forward)
        check_actions(serialised(model), description, steps)
    except (BrokenBundle, KeyError) as error:
        cause = f"it has no output {error}" if isinstance(error, KeyError) else error
        raise InvalidInput(f"{path} has been changed since actserve exported it: {cause}") from None
    q_values = table_of(model)
    return Converted(
        algorithm=description.algorithm,
        observation_space=description.observation_space,
        action_space=action_space,
        output=description.output,
        model=(NETWORK, data) if q_values is None else (TABLE, table.dumps(q_values)),
        forward=forward,
        epsilon=description.epsilon or 0.0,
        masked=description.needs_mask,
        settings={"exported_from": {key: metadata.get(key) for key in _ORIGIN}},
        state=description.state,
        action_names=description.action_names,
        observation_names=description.observation_names,
        categories=description.categories,
    )
