"""A policy's network on Triton's Python backend. Triton runs this file, in its own environment."""

import json
import os
import sys

sys.path.insert(0, os.environ["TRITON_PACKAGES"])  # ahead of any numpy 2, with which Triton gives empty outputs

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

WIDE_ELEMENTS = 512


class TritonPythonModel:
    """Small inputs are quickest on one thread, and large ones on all."""

    def initialize(self, arguments):
        network = json.loads(arguments["model_config"])["parameters"]["network"]["string_value"]
        self._narrow = _session(network, 1)
        self._wide = _session(network, len(os.sched_getaffinity(0)))

    def execute(self, requests):
        """Takes the requests that dynamic batching has gathered, and runs them as one batch."""
        parts = [triton.get_input_tensor_by_name(request, "observation").as_numpy() for request in requests]
        batch = np.concatenate(parts) if len(parts) > 1 else parts[0]
        session = self._wide if batch.size >= WIDE_ELEMENTS else self._narrow
        actions = session.run(None, {"observation": batch})[0].argmax(axis=1)[:, None]
        replies = []
        row = 0
        for part in parts:
            replies.append(triton.InferenceResponse([triton.Tensor("action", actions[row : row + len(part)])]))
            row += len(part)
        return replies


def _session(network, threads):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(network, options)
