"""Inputs of any size, made in the working folder. The policy is always called "p"."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from actserve_policy import Store
from actserve_policy.bundle import NETWORK
from actserve_policy.spaces import Box, Dict, Discrete
from tests.bundles import cartpole_bundle, network_bundle, table_bundle

ENVIRONMENTS = """
import math
import gymnasium
import numpy as np

class Sensors(gymnasium.Env):
    def __init__(self):
        self.observation_space = gymnasium.spaces.Box(-1, 1, (SIZE,))
        self.action_space = gymnasium.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.read(), {}

    def read(self):
        return self.np_random.uniform(-1, 1, SIZE).astype(np.float32)

    def step(self, action):
        self.steps += 1
        return self.read(), float(action == 2), False, self.steps == 30, {}

def lake():
    cells = "S" + "".join("H" if i % 17 == 0 else "F" for i in range(1, math.isqrt(SIZE) ** 2 - 1)) + "G"
    side = math.isqrt(SIZE)
    return gymnasium.make("FrozenLake-v1", desc=[cells[i : i + side] for i in range(0, len(cells), side)])
"""


def environments(size):
    """envs.py, whose `Sensors` has this many numbers in an observation, and whose `lake` about this many states."""
    Path("envs.py").write_text(f"SIZE = {size}\n{ENVIRONMENTS}")


def store(*, policies=1, versions=1, bundle=None, released=True):
    """With `released`, each version has been live in its turn. Otherwise only the first has."""
    if bundle:
        Store("models").publish("p", bundle)
    else:
        shutil.copytree(_cartpoles(policies, versions, released).name, "models")
    return Store("models")


@functools.cache
def _cartpoles(policies, versions, released):
    folder = tempfile.TemporaryDirectory()
    made = Store(folder.name)
    bundle = cartpole_bundle()
    for name in ["p", *(f"p{number}" for number in range(1, policies))]:
        made.publish(name, bundle)
    for _ in range(1, versions):
        version = made.publish("p", bundle)
        if released:
            made.promote("p", version)
    return folder


def candidate(versions=1):
    """A store with a version after those, which is not released."""
    made = store(versions=versions)
    made.publish("p", cartpole_bundle((0.4, 1.0, 9.0, 2.0)))
    return made


def network(width):
    return network_bundle(Box.of(-9, 9, [width]), Discrete(7), hidden=(96, 96))


def mixed_network(width):
    actions = Dict({"gear": Discrete(5), "pedals": Box.of(0, 1, [2])})
    return network_bundle(Box.of(-9, 9, [width]), actions, "logits+gaussian", hidden=(96, 96))


def q_values(states):
    return np.random.default_rng(0).normal(size=(states, 5))


def table(states):
    return table_bundle(q_values(states))


def model_files(size):
    """Q-tables of this many states in each format."""
    values = q_values(size)
    np.save("q.npy", values)
    np.savetxt("q.csv", values, delimiter=",")
    Path("q.json").write_text(json.dumps(dict(enumerate(values.tolist()))))


def onnx_file(units):
    Path("p.onnx").write_bytes(network_bundle(hidden=(units, 96)).files[NETWORK])


def stored_network(units):
    store(bundle=network_bundle(hidden=(units, 96)))


def stored_table(states):
    store(bundle=table_bundle(q_values(states)))


def sb3_file(units):
    from stable_baselines3 import PPO

    PPO("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": [units, 96]}).save("p.zip")


def returns_file(rows):
    candidate()
    returns = np.random.default_rng(0).normal(300, 40, rows)
    lines = (f"{1 + row % 2},{row // 2},{value:.3f}\n" for row, value in enumerate(returns))
    Path("returns.csv").write_text("version,seed,return\n" + "".join(lines))


def sweep_file(trials):
    text = f'algorithm = "q-learning"\nenv = "FrozenLake-v1"\nseeds = {trials}\n'
    Path("sweep.toml").write_text(text + "[settings]\nepisodes = 3000\n[search]\ndiscount = [0.97]\n")
