"""rejax's PPO on CartPole, with a seed and settings in actserve's words as JSON. A2C is one epoch of one minibatch.

It trains twice. The second run, which needs no compiling, gives the rate, and its time is for the caller to subtract.
"""

import json
import math
import sys
import time

import jax
from rejax import PPO

settings = json.loads(sys.argv[2])
rollout = settings["envs"] * settings["rollout_steps"]
steps = math.ceil(settings["steps"] / rollout) * rollout
algorithm = PPO.create(
    env="CartPole-v1",
    total_timesteps=steps,
    eval_freq=steps,
    skip_initial_evaluation=True,
    num_envs=settings["envs"],
    num_steps=settings["rollout_steps"],
    num_epochs=settings.get("epochs", 1),
    num_minibatches=settings.get("minibatches", 1),
    learning_rate=settings["learning_rate"],
    gamma=settings["discount"],
    gae_lambda=settings["gae_lambda"],
    ent_coef=settings["entropy_bonus"],
    max_grad_norm=0.5,
    normalize_observations=True,
    agent_kwargs={"hidden_layer_sizes": tuple(settings["hidden"]), "activation": settings["activation"]},
)
train = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)  # so that only training is timed
key = jax.random.PRNGKey(int(sys.argv[1]))
began = time.perf_counter()
state, _ = jax.block_until_ready(train(key))
first = time.perf_counter() - began
jax.block_until_ready(train(key))
again = time.perf_counter() - began - first
_, returns = algorithm.eval_callback(algorithm, state, key)
print(json.dumps({"score": float(returns.mean()), "again": again, "rate": steps / again, "start": first - again}))
