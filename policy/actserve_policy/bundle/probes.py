"""Probes: outputs that are recorded from the trained model, and that its export must reproduce."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from actserve_policy import states
from actserve_policy.bundle.manifest import Probe
from actserve_policy.description import Description
from actserve_policy.errors import BrokenBundle, InvalidInput, brief
from actserve_policy.inputs import Inputs
from actserve_policy.local import LocalPolicy
from actserve_policy.spaces import Array, plain, stack

Outputs: TypeAlias = Callable[[list[Array]], Mapping[str, Array]]
"""A model on the CPU: from the leaves of a batch of raw observations, and then its state arrays, to outputs by name."""

_EARLIER_STEPS = (16, 0, 1, 2, 4, 8)


def probe_model(
    description: Description, model: Outputs, observations: Sequence[Any], masks: Sequence[Any] | None
) -> list[Probe]:
    """Probes from real observations, by asking the source model and not its export.

    With memory, each ends a short sequence that is made of the others' observations, so the manifest is no larger.
    """
    count = len(observations)
    lengths = [_EARLIER_STEPS[i % len(_EARLIER_STEPS)] if description.state else 0 for i in range(count)]
    earlier = [[j % count for j in range(i - length, i)] for i, length in enumerate(lengths)]
    leaves = Inputs("the policy", description).observations(stack(description.observation_space, observations))
    outputs = _last_outputs(description, model, leaves, [[*steps, i] for i, steps in enumerate(earlier)])
    probes = make_probes(description, observations, masks, outputs)
    return [probe.model_copy(update={"earlier": steps}) for probe, steps in zip(probes, earlier, strict=True)]


def make_probes(
    description: Description,
    observations: Sequence[Any],
    masks: Sequence[Any] | None,
    outputs: Mapping[str, Array],
) -> list[Probe]:
    """As `probe_model`, for a model without memory whose [N, ...] outputs are at hand."""
    if not all(np.isfinite(output).all() for output in outputs.values()):
        raise InvalidInput("the model gives outputs that are not finite")
    return [
        Probe(
            observation=plain(description.observation_space, observation),
            mask=None if masks is None else np.asarray(masks[i], bool).tolist(),
            outputs={name: np.ravel(output[i]).tolist() for name, output in outputs.items()},
        )
        for i, observation in enumerate(observations)
    ]


def _last_outputs(
    description: Description, model: Outputs, leaves: list[Array], sequences: list[list[int]]
) -> dict[str, Array]:
    """The outputs at each sequence's last row, from a state of zeros. They run as one batch, aligned at their ends."""
    state = states.zeros(description.state, len(sequences))
    names = [t.output_name for t in description.state]
    for left in range(max(map(len, sequences)), 0, -1):
        playing = [i for i, sequence in enumerate(sequences) if len(sequence) >= left]
        rows = [sequences[i][-left] for i in playing]
        outputs = model([*(leaf[rows] for leaf in leaves), *(array[playing] for array in state)])
        for array, name in zip(state, names, strict=True):
            array[playing] = outputs[name]
    return {name: output for name, output in outputs.items() if name not in names}


def check_probes(policy: LocalPolicy) -> None:
    """Runs the probes as one batch and the first alone, since a graph can have a batch size frozen into it."""
    manifest = policy.manifest
    inputs = policy.inputs
    for probe in manifest.probes:
        inputs.mask(probe.mask, inputs.observation(probe.observation))
    leaves = inputs.observations(stack(manifest.observation_space, [probe.observation for probe in manifest.probes]))
    compared = [(i, probe) for i, probe in enumerate(manifest.probes) if probe.outputs or not manifest.state]
    for probes in (compared, compared[:1]):
        sequences = [[*probe.earlier, i] for i, probe in probes]
        for name, output in _last_outputs(manifest, lambda batch: _run(policy, batch), leaves, sequences).items():
            unit = manifest.value_unit if name == "value" else 1
            for (i, probe), row in zip(probes, output, strict=True):
                _compare(f"{name} of probe {i}", row.ravel(), probe.outputs.get(name, []), manifest.tolerance, unit)


def _run(policy: LocalPolicy, batch: list[Array]) -> dict[str, Array]:
    """The model's outputs, if they have the shapes and dtypes that the manifest says."""
    try:
        outputs = dict(zip(policy.model.names, policy.model(batch), strict=True))
    except Exception as error:  # onnxruntime's errors share no other base
        raise BrokenBundle(f"the model fails on its probes: {str(error)[:500]}") from None
    tensors = {tensor.output_name: tensor for tensor in policy.manifest.state}
    for name, output in outputs.items():
        if tensor := tensors.get(name):
            shape = tensor.shape
            kind = tensor.dtype
            typed = output.dtype == tensor.dtype
        else:
            shape = () if name == "value" else (policy.manifest.output_widths[name],)
            kind = "floats"
            typed = output.dtype.kind == "f"
        if not typed or output.shape != (len(batch[0]), *shape):
            raise BrokenBundle(
                f"{name} is {output.dtype} {list(output.shape)}, but {kind} {[len(batch[0]), *shape]} are needed"
            )
    return outputs


def _compare(what: str, served: Array, trained: list[float], tolerance: float, unit: float) -> None:
    error = np.abs(served - np.array(trained)).max() if len(trained) == len(served) else math.inf
    if error > tolerance * (unit + max(map(abs, trained), default=0)):
        raise BrokenBundle(
            f"the model answers differently from the one trained: {what} is {brief(served.tolist())},"
            f" but was {brief(trained)}"
        )
