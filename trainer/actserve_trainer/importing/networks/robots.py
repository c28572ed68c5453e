"""Files of rsl_rl (Isaac Lab, legged_gym, mjlab) and MuJoCo Playground, which give the joints' actions themselves."""

import math
from dataclasses import replace

from actserve_policy.spaces import Box, element_count
from actserve_trainer.importing.conversion import Converted, ImportOptions
from actserve_trainer.importing.networks.onnx_files import OnnxFile

RSL_RL_EXPORTERS = (
    "PolicyExporterLSTM",
    "_TorchPolicyExporter",
    "_TorchMLPModel",
    "_TorchGRUModel",
    "_TorchLSTMModel",
    "_TorchCNNModel",
)
"""The classes of its TorchScript files."""

_ACTIONS = ("actions", "continuous_actions")
# What a controller needs to build observations and to apply actions. Other keys may name private places.
_KEPT = (
    "joint_names",
    "joint_stiffness",
    "joint_damping",
    "default_joint_pos",
    "action_scale",
    "observation_names",
    "command_names",
)


def is_robot(file: OnnxFile) -> bool:
    """An integer output of the same name is another program's."""
    named = file.ports[0].name == "obs" and file.outputs[0] in _ACTIONS
    return named and file.evaluate(file.outputs[:1])[0].dtype.kind == "f"


def robot_options(file: OnnxFile, given: ImportOptions) -> ImportOptions:
    if given.graph_outputs or given.output not in (None, "action", "normalized_action"):
        return given
    return with_own_actions(replace(given, graph_outputs=file.outputs[:1]))


def with_own_actions(given: ImportOptions) -> ImportOptions:
    """With no action space, actions are served as the network gives them. With one, a doubtful scale is asked about."""
    return given if given.action_space else replace(given, output=given.output or "action")


def with_metadata(converted: Converted, metadata: dict[str, str]) -> Converted:
    """Names become the bundle's own where there is one for each element. An observation's often name whole terms."""
    kept = {key: [part.strip() for part in metadata[key].split(",")] for key in _KEPT if metadata.get(key)}
    joints, terms = (tuple(kept.get(key, ())) for key in ("joint_names", "observation_names"))
    actions = converted.action_space
    return replace(
        converted,
        action_names=joints if isinstance(actions, Box) and len(joints) == math.prod(actions.shape) else (),
        observation_names=terms if len(terms) == element_count(converted.observation_space) else (),
        settings={**converted.settings, **kept},
    )
