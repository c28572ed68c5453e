"""Writing the decision log through a server, and each command that reads it."""

import contextlib
import json
import subprocess
from datetime import UTC, datetime, timedelta
from functools import partial
from http.client import HTTPConnection

import numpy as np

from actserve_policy import Store
from actserve_policy.spaces import Discrete
from benchmarks.commands import inputs
from benchmarks.commands.calls import WIDTH, connected, http_call, observations, open_episode, serving
from benchmarks.commands.cases import Cases
from benchmarks.traffic_learning import CASES as LEARNING
from benchmarks.traffic_learning import follow, write_episodes
from tests.bundles import table_bundle
from tests.commands import ACTSERVE, environment
from tests.logs import START, LogWriter
from tests.servers import running, wait_until

CASES = Cases()
STATES = 60
ACTIONS = 5
LENGTH = 25
FILE_ROWS = 700


def canary_traffic(decisions, start=START):
    """Two tables of which the second is the canary, and a log of episodes in which they act at random."""
    store = Store("models")
    rng = np.random.default_rng(0)
    for sign in (1, -1):
        store.publish("p", table_bundle(sign * inputs.q_values(STATES)))
    store.canary("p", 2, percent=30)
    digests = np.array([store.bundles("p").digest(version) for version in (1, 2)])
    writer = LogWriter("log", "p", (Discrete(STATES), Discrete(ACTIONS)))
    for second, first in enumerate(range(0, decisions, FILE_ROWS), 1):
        writer.now = (start - START).total_seconds() + second
        row = np.arange(first, min(first + FILE_ROWS, decisions))
        episode, step = np.divmod(row, LENGTH)
        canary = (episode % 10 < 3).astype(int)
        action = rng.integers(ACTIONS, size=len(row))
        time = int(start.timestamp() * 1e6) + row * 10**6 // FILE_ROWS
        both = {"time": time, "episode_id": [f"episode-{number}" for number in episode], "step": step}
        chosen = {"version": 1 + canary, "digest": digests[canary].tolist(), "chosen_by": "draw"}
        chosen |= {"release": 2, "live_version": 1, "canary_version": 2, "canary_percent": 30.0}
        drawn = {"sampled": True, "epsilon": 1.0, "seed": row, "action": action, "log_prob": -np.log(ACTIONS)}
        writer.write("decisions", len(row), **both, **chosen, **drawn, observation=rng.integers(STATES, size=len(row)))
        writer.write("rewards", len(row), **both, reward=rng.normal(action == 2), terminated=step == LENGTH - 1)


for line in [
    "decisions p",
    "decisions p --csv",
    "decisions p --json",
    "decisions p --episode episode-7",
    "decisions p --replay 2",
    "log merge p",
    "log erase p --episode episode-7",
    "train q-learning --from p",
    "train ppo --name p",
]:
    CASES.command(f"{line} --decisions log", 70_000, "decisions", canary_traffic)

for line in "compare p@2 p@1", "compare p@2 p@1 --report out", "promote p@2":
    whole_log = f"--decisions log --since {START.date()}"  # it is dated before the canary's release
    CASES.command(f"{line} {whole_log}", 70_000, "decisions", canary_traffic, lambda n: f" {n // LENGTH:,} scored")


@CASES.add("actserve watch p --decisions log, until its first verdict", 70_000, "decisions")
def first_look(decisions):
    def look():
        command = [*ACTSERVE, "watch", "p", "--decisions", "log", "--json"]
        with running(command, env=environment(), stdout=subprocess.PIPE) as watch:
            assert json.loads(watch.stdout.readline())["comparison"]["episodes"] == decisions // LENGTH

    canary_traffic(decisions, datetime.now(UTC) - timedelta(hours=1))
    yield look


@CASES.add("actserve train sarsa --follow --steps N", 70_000, "steps")
def follow_a_log(steps):
    def feed():
        store = Store("models")
        spaces = (Discrete(48), Discrete(4))
        log = LogWriter("models/.log", "learnt", spaces)
        episodes = 0
        with follow(LEARNING["cliff"], "models", "--steps", steps) as trainer:
            live = wait_until(lambda: store.current("learnt"), 60).live
            while episodes * LENGTH < steps:
                episodes += write_episodes(log, spaces, live, episodes, FILE_ROWS // LENGTH, LENGTH)
                live = store.current("learnt").live
            assert trainer.wait(600) == 0

    yield feed


async def reward(episode, last):
    """An asynchronous episode takes its rewards on the event loop."""
    episode.reward(1.0, terminated=last)


def logged_episode(interface, steps):
    inputs.store(bundle=inputs.network(WIDTH))
    with connected(interface, "--decisions", "log") as (client, policy, wait):

        def play():
            with open_episode(policy, wait) as episode:
                for step, observation in enumerate(observations(steps, WIDTH), 1):
                    wait(episode.sample(observation))
                    wait(reward(episode, step == steps))
            wait(client.flush())

        yield play


def late_rewards(interface, rewards):
    inputs.store(bundle=inputs.network(WIDTH))
    with connected(interface, "--decisions", "log") as (client, policy, wait):
        yield lambda: (
            [wait(policy.reward(f"episode-{n}", 0, 1.0, True)) for n in range(rewards)],
            wait(client.flush()),
        )


for interface in "Client", "AsyncClient":
    CASES.add(f"call episode.sample and reward, {interface}", 300, "steps")(partial(logged_episode, interface))
    CASES.add(f"call policy.reward, {interface}", 300, "rewards")(partial(late_rewards, interface))


@CASES.add("call /v1/policies/p/reward, HTTP", 700, "numbers in the last observation", repeat=True)
def reward_over_http(size):
    inputs.store(bundle=inputs.network(size))
    body = {"episode_id": "e", "step": 0, "reward": 1, "truncated": True, "observation": observations(size).tolist()}
    with serving("--decisions", "log") as server, contextlib.closing(HTTPConnection(server.http_address)) as connection:
        yield partial(http_call, connection, "/v1/policies/p/reward", json.dumps(body))
