"""The real packages' batches: each is trained briefly, served, and scored through the server."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from actserve_evaluation.environments import EnvMaker
from actserve_evaluation.environments.checking import check
from actserve_policy import InvalidInput, Store
from actserve_trainer import train
from tests.commands import ACTSERVE, ROOT, actserve, environment
from tests.servers import Server

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples" / "batched"
OWN_PYTHON = ROOT / ".tools" / "mjlab" / "bin" / "python"
PACKAGES = "proto", "policy", "evaluation", "trainer", "server", "client", "cli"


def in_own_environment(*arguments, cwd):
    """mjlab holds MuJoCo at an older version. JAX is installed beside it."""
    if not OWN_PYTHON.exists():
        pytest.skip("make test-slow installs mjlab")
    sources = os.pathsep.join(str(ROOT / package) for package in PACKAGES)
    command = [OWN_PYTHON, "-m", "actserve_cli", *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=environment(PYTHONPATH=sources), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def trained_served_and_scored(folder, env, *options, slots, run=actserve):
    """The summaries of the served policy and of random play, each of an episode in every slot."""
    trained = run("train", "ppo", env, "--name", "it", "--envs", slots, "--json", *options, cwd=folder)
    assert json.loads(trained.stdout)["live"] == 1
    with Server(folder / "models") as server:
        scoring = "eval", "it", "--server", server.address, "--env", env, "--baseline", "random", "--json"
        scoring += "--episodes", slots, "--env-kwargs", json.dumps({"num_envs": slots})
        served, random = map(json.loads, run(*scoring, cwd=folder).stdout.splitlines())
    assert (served["version"], served["episodes"], random["policy"]) == (1, slots, "random")
    return served, random


def test_envpools_hopper(tmp_path):
    pytest.importorskip("envpool")
    served, random = trained_served_and_scored(tmp_path, "envpool:Hopper-v5", "--steps", 40_000, slots=20)
    assert served["mean_low"] > 3 * random["mean_high"]


def test_envpools_go1(tmp_path):
    pytest.importorskip("envpool")
    options = "--steps", 4000, "--max-episode-steps", 50, "--critic-only", "privileged_state"
    served, random = trained_served_and_scored(tmp_path, "envpool:Go1JoystickFlatTerrain-v1", *options, slots=4)
    assert list(Store(tmp_path / "models").manifest("it", 1).observation_space.entries) == ["state"]
    assert served["mean_return"] > random["mean_return"]


def test_envpool_repeats_a_run_from_its_seed_and_holds_a_table(tmp_path):
    pytest.importorskip("envpool")
    runs = [
        train("q-learning", "envpool:FrozenLake-v1", models=tmp_path, episodes=6000, seed=seed) for seed in (0, 0, 1)
    ]
    assert runs[0].bundle.files == runs[1].bundle.files != runs[2].bundle.files
    assert runs[0].score.mean_return > 0.4  # random play has 0.014, and the best policy 0.74


@pytest.mark.parametrize(
    ("task", "kwargs", "cause"),
    [("TicTacToe-v1", {}, "has 2 players"), ("CartPole-v1", {"batch_size": 2}, "batch_size")],
)
def test_envpools_other_forms_are_refused(task, kwargs, cause):
    pytest.importorskip("envpool")
    with pytest.raises(InvalidInput, match=cause):
        check(EnvMaker(f"envpool:{task}", kwargs))


def test_ale_pys_pong(tmp_path):
    pytest.importorskip("ale_py")
    shutil.copy(EXAMPLES / "atari.py", tmp_path)
    options = "--steps", 512, "--rollout-steps", 32, "--epochs", 1
    served, _ = trained_served_and_scored(tmp_path, "atari.py:make", *options, slots=2)
    assert -21 <= served["mean_return"] <= -15  # whole games, lost
    assert served["truncated_share"] == 0


def test_mjlabs_cartpole(tmp_path):
    shutil.copy(EXAMPLES / "robot.py", tmp_path)
    options = "--steps", 20_000, "--max-episode-steps", 40, "--critic-only", "critic", "--device", "cpu"
    served, random = trained_served_and_scored(tmp_path, "robot.py:make", *options, slots=64, run=in_own_environment)
    assert served["mean_low"] > random["mean_high"]


IN_JAX = """
import gymnasium, jax, jax.numpy as jnp

class Reach(gymnasium.vector.VectorEnv):
    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
    single_observation_space = single_action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs=64):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.key = jax.random.key(seed)
        return self.draw(), {}

    def step(self, actions):
        assert isinstance(actions, jax.Array)
        rewards = -jnp.square(actions - self.goal).sum(1)
        ended = jnp.ones(self.num_envs, bool)
        return self.draw(), rewards, ended, ~ended, {}

    def draw(self):
        self.key, key = jax.random.split(self.key)
        self.goal = jax.random.uniform(key, (self.num_envs, 1), minval=-1)
        return self.goal
"""


def test_a_batch_in_jax(tmp_path):
    (tmp_path / "reach.py").write_text(IN_JAX)
    options = "--steps", 60_000
    served, _ = trained_served_and_scored(tmp_path, "reach.py:Reach", *options, slots=64, run=in_own_environment)
    assert served["mean_return"] > -0.03  # doing nothing earns -1/3


IN_WORKERS = """
import gymnasium

def vector(num_envs=2):
    return gymnasium.make_vec("CartPole-v1", num_envs, vectorization_mode="async")

def sb3(num_envs=2):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import SubprocVecEnv
    return make_vec_env("CartPole-v1", num_envs, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"})
"""


@pytest.mark.parametrize("factory", ["vector", "sb3"])
def test_ctrl_c_which_ends_a_batchs_workers_too_keeps_the_run(factory, tmp_path):
    (tmp_path / "poles.py").write_text(IN_WORKERS)
    command = [*ACTSERVE, "train", "a2c", f"poles.py:{factory}", "--name", "poles"]
    pipes = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), **pipes) as process:
        next(line for line in process.stderr if "steps, training" in line)
        os.killpg(process.pid, signal.SIGINT)
        rest = process.stderr.read()
    assert "run the same command with --resume" in rest
    assert Store(tmp_path / "models").manifest("poles", 1).env.max_episode_steps == 500
