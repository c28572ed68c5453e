"""What users stored with a release opens whole in every later one. The samples beside this file are never edited."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from actserve_policy import Store
from actserve_trainer import train


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_bundles_give_the_answers_that_they_gave(stored):
    store, answers = Store(stored / "models"), json.loads((stored / "answers.json").read_text())
    policies = [store.load(name) for name in store.names()]
    assert [f"{policy.info.name}@{policy.info.version}" for policy in policies] == list(answers)
    for policy, cases in zip(policies, answers.values(), strict=True):
        assert store.bundle(policy.info.name, policy.info.version).history().training.returns
        for step, case in enumerate(cases):
            drawn = policy.sample(case["observation"], seed=7, step=step)
            given = np.hstack([policy.predict(case["observation"]).action, drawn.action, drawn.log_prob])
            assert given == pytest.approx(np.hstack([case["action"], case["drawn"], case["log_prob"]]), abs=1e-5)


def test_releases_keep_their_state_and_evidence(stored):
    store, name = Store(stored / "models"), "cliffwalking-q-learning"
    _, current = store.releases(name).current()
    assert (current.live, current.canary.version, current.canary.percent) == (2, 1, 25)
    assert store.releases(name).read(1).evidence["comparison"]["candidate"] == f"{name}@2"
    assert [store.rollback(name).live for _ in range(2)] == [2, 1]


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("sarsa", "FrozenLake-v1", {"episodes": 200, "evaluations": 4}),
        ("a2c", "CartPole-v1", {"hidden": [8], "envs": 4, "steps": 4000, "evaluations": 4, "eval_episodes": 4}),
    ],
)
def test_checkpoints_resume(stored, algorithm, env, settings):
    seen, where = [], {"name": f"unfinished-{algorithm}", "models": stored / "models"}
    result = train(algorithm, env, resume=True, on_progress=seen.append, **where, **settings)
    assert (result.run_folder.name, len(result.history.evaluation.returns)) == ("stored", 4)
    assert seen[0].share > 0.5
