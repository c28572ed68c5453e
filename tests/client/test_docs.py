"""The code in the client's and the API's pages does what they say."""

import math
import re

import numpy as np
import pytest

from tests.commands import ROOT


def run_page(name, address="", models=""):
    text = (ROOT / "docs" / name).read_text()
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block.replace("localhost:50051", address).replace('"models/', f'"{models}/'), names)
    return text, names


def test_the_clients_examples(catalogue_server, catalogue_store, capsys):
    run_page("client.md", catalogue_server.address, catalogue_store.root)
    assert capsys.readouterr().out == "500.0\n1\nUp 48\n"


def test_the_documented_noise_gives_the_servers_draws(catalogue_client):
    text, names = run_page("api.md")
    u = names["u"]
    observation = [0.5, -1, 2, 0]
    assert f"u(0) is {u(7, 0, 0)}." in text
    for seed, step in [(7, 0), (0, 1), (2**64 - 1, 2**64 - 1), *((3, step) for step in range(20))]:
        drawn = catalogue_client.policy("deep").sample(observation, seed=seed, step=step, details=True)
        assert drawn.action == -2 + np.argmax(drawn.details.probabilities.cumsum() >= u(seed, step, 0))
        z = [math.sqrt(-2 * math.log(u(seed, step, i))) * math.cos(2 * math.pi * u(seed, step, i + 1)) for i in (0, 2)]
        # At zero, this network's mean and log_std are zero.
        drawn = catalogue_client.policy("clipped").sample(np.zeros((2, 2)), seed=seed, step=step)
        assert drawn.unclipped_action == pytest.approx(z)
