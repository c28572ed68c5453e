"""Other projects' environments, as they are, from training to a score through a server."""

import json

import pytest

from actserve_evaluation.environments import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_policy import load
from actserve_trainer import train
from tests.commands import actserve
from tests.marks import slow
from tests.servers import Server

ENVIRONMENTS = [
    slow("minigrid:MiniGrid-Empty-Random-5x5-v0", {"leave_out": ["mission"]}),
    ("Hopper-v5", {}),
    slow("popgym:popgym-RepeatFirstEasy-v0", {}),
    slow("popgym:popgym-BattleshipEasy-v0", {}),
    slow("highway_env:highway-fast-v0", {"max_episode_steps": 4}),
    slow("highway_env:parking-v0", {"max_episode_steps": 10}),
]


@pytest.mark.parametrize(("env", "settings"), ENVIRONMENTS)
def test_it_trains_is_served_and_is_scored(env, settings, tmp_path):
    brief = {"steps": 64, "envs": 2, "evaluations": 1, "eval_episodes": 2, "score_episodes": 2}
    train("a2c", env, name="theirs", models=tmp_path, **brief, **settings)
    policy = load(tmp_path / "theirs")
    with Server(tmp_path) as server:
        options = "--server", server.address, "--env", env, "--episodes=3", "--sample", "--json"
        record = json.loads(actserve("eval", *options).stdout)
    local = evaluate(policy, EnvMaker.from_spec(policy.info.env, env), range(3), sample=True, concurrency=1)
    assert record["seeded"]
    assert record["returns"] == pytest.approx(local.returns.tolist())
