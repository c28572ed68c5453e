"""Plays episodes on an exported file with onnxruntime alone. As a script: `play.py PLAN...`, each to `PLAN.out`.

A plan is JSON with the `file` and its `runs`. A run is a list of steps, each the inputs other than the state. What
comes out is laid out alike, with the actions. play.mjs does the same.
"""

import base64
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def encoded(arrays):
    return {
        name: {"type": array.dtype.name, "dims": array.shape, "data": base64.b64encode(array.tobytes()).decode()}
        for name, array in arrays.items()
    }


def decoded(tensors):
    return {
        name: np.frombuffer(base64.b64decode(tensor["data"]), tensor["type"]).reshape(tensor["dims"])
        for name, tensor in tensors.items()
    }


def play(plan_file):
    plan = json.loads(Path(plan_file).read_text())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(plan["file"], options)
    names = [output.name for output in session.get_outputs()]
    runs = []
    for steps in plan["runs"]:
        state = decoded(plan["zeros"])
        runs.append([])
        for step in steps:
            outputs = dict(zip(names, session.run(None, decoded(step) | state), strict=True))
            state = {name: outputs[f"next_{name}"] for name in state}
            runs[-1].append(encoded({name: outputs[name] for name in names if name.startswith("action")}))
    Path(f"{plan_file}.out").write_text(json.dumps(runs))


if __name__ == "__main__":
    print(onnxruntime.__version__)
    for argument in sys.argv[1:]:
        play(argument)
