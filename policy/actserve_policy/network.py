"""Runs `policy.onnx`.

The graph takes one input per leaf of the observation, in the space's order and the leaf's dtype, with a leading batch
axis. Its outputs go by the names in `manifest.OUTPUT_NAMES`.
"""

import math
import os

import numpy as np
import onnxruntime

from actserve_policy.errors import BrokenBundle, InvalidInput
from actserve_policy.manifest import OUTPUT_NAMES, Description
from actserve_policy.spaces import Array, leaves

_SMALL = 64  # up to this many outputs, Python's own sum is quicker than a numpy reduction


class Network:
    def __init__(self, data: bytes, description: Description, threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        # Left alone, onnxruntime starts a thread for each of the host's cores, and spins them while idle.
        options.intra_op_num_threads = threads
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # A graph can name a file that holds its weights. A bundle's must not, so there is nowhere to look.
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
        options.log_severity_level = 4
        try:
            self._session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no other base
            raise BrokenBundle(f"policy.onnx does not load: {str(error)[:500]}") from None
        self._inputs = [node.name for node in self._session.get_inputs()]
        parts = len(leaves(description.observation_space))
        if len(self._inputs) != parts:
            raise BrokenBundle(f"policy.onnx has {len(self._inputs)} inputs, but the observation has {parts} parts")
        given = {node.name for node in self._session.get_outputs()}
        self.names: tuple[str, ...] = OUTPUT_NAMES[description.output] + (("value",) if "value" in given else ())
        if missing := set(self.names) - given:
            raise BrokenBundle(f"policy.onnx has no output named {min(missing)}")
        self._names = list(self.names)

    def __call__(self, observations: list[Array]) -> list[Array]:
        outputs: list[Array] = self._session.run(self._names, dict(zip(self._inputs, observations, strict=True)))
        for output in outputs:
            # NaN would pass through argmax as action 0.
            if not (
                math.isfinite(sum(output.ravel().tolist())) if output.size <= _SMALL else np.isfinite(output).all()
            ):
                raise InvalidInput(
                    "an observation is so far from what training saw that the network's output is not finite"
                )
        return outputs
