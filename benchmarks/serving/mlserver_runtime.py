"""The same network behind MLServer, as its documentation builds a custom runtime. It runs in MLServer's environment."""

import os

import onnxruntime
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Runtime(MLModel):
    """One row is quickest on one thread, and a batch on all of them."""

    async def load(self):
        self._narrow, self._wide = self._session(1), self._session(len(os.sched_getaffinity(0)))
        return True

    async def predict(self, payload):
        observations = NumpyCodec.decode_input(payload.inputs[0])
        (logits,) = (self._narrow if len(observations) == 1 else self._wide).run(None, {"observation": observations})
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output("action", logits.argmax(1))])

    def _session(self, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(self.settings.parameters.uri, options)
