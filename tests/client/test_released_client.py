"""The client of the last release, taken from git, with today's server."""

import os
import subprocess
import sys

from actserve_policy import Store
from tests.commands import ROOT, environment
from tests.server.catalogue import BUNDLES
from tests.servers import Server

RELEASE = "bd315f3"
PACKAGES = "proto", "policy", "client"
PROGRAM = """
import asyncio, inspect, sys
from actserve_client import AsyncClient, Client, InvalidInput
from actserve_policy.spaces import stack

async def twin():
    async with AsyncClient(sys.argv[1]) as client, client.policy("cliffwalking-sarsa").episode() as episode:
        print(await episode.predict(36))

def show(result):
    fields = "action actions version action_name log_prob log_probs unclipped_action unclipped_actions details"
    print([getattr(result, field, None) for field in fields.split()])

print(inspect.getfile(Client))
with Client(sys.argv[1]) as client:
    for info in client.list_policies():
        policy, (observation, mask) = client.policy(info.name), (info.example.observation, info.example.mask)
        print(client.describe(info.name).versions, info.observation_space, info.example)
        show(policy.predict(observation, mask, details=True))
        show(policy.sample(observation, mask, seed=7, step=1))
        batch = stack(info.observation_space, [observation] * 2), mask and [mask] * 2
        show(policy.predict_batch(*batch))
        show(policy.sample_batch(*batch, seeds=[1, 2], details=True))
    policy = client.policy("cliffwalking-sarsa")
    for seed in range(250):
        with policy.episode(seed=seed) as episode:
            show(episode.sample(36, epsilon=1))
    try:
        client.policy("masked").predict(0)
    except InvalidInput as error:
        print(error)
asyncio.run(twin())
"""


def output(address, **variables):
    return subprocess.check_output([sys.executable, "-Pc", PROGRAM, address], env=environment(**variables), text=True)


def test_it_gets_the_same_as_todays_client(tmp_path):
    store = Store(tmp_path / "models")
    for name in BUNDLES.keys() - {"mixed"}:  # the changelog says to upgrade clients before that kind is published
        store.publish(name, BUNDLES[name])
    archive = subprocess.check_output(["git", "archive", RELEASE, *PACKAGES], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    path = os.pathsep.join(str(tmp_path / name) for name in PACKAGES)
    with Server(store.root) as server:
        where, *answers = output(server.address, PYTHONPATH=path).splitlines()
        assert output(server.address).splitlines()[1:] == answers
    assert where.startswith(str(tmp_path))
    assert len(answers) > 300
