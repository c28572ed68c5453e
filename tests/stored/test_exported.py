"""Files that `actserve export` wrote, in format 1."""

import json
from pathlib import Path

import numpy as np
import pytest

from actserve_policy import Store
from actserve_policy.spaces import flatten
from actserve_trainer.importing import import_policy

SAMPLES = Path(__file__).parent / "exported"
ANSWERS = json.loads((SAMPLES / "answers.json").read_text())


@pytest.mark.parametrize("name", ANSWERS)
def test_they_import_and_give_the_answers_that_their_policies_gave(name, tmp_path):
    import_policy(SAMPLES / f"{name}.onnx", name=name, models=tmp_path)
    policy = Store(tmp_path).load(name)
    state = b""
    for step, case in enumerate(ANSWERS[name]):
        greedy = policy.predict(case["observation"], state=state)
        drawn = policy.sample(case["observation"], seed=7, step=step, state=state)
        for key, decision in ("action", greedy), ("drawn", drawn):
            elements = np.concatenate([np.ravel(leaf) for leaf in flatten(policy.info.action_space, decision.action)])
            assert elements.tolist() == pytest.approx(case[key], abs=1e-5)
        state = drawn.state
