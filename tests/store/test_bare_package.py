"""A store that holds a network, from an install that has no onnxruntime."""

import json
import shutil
import sys

import pytest

from actserve_cli.main import main
from actserve_policy import Store
from tests.store.policies import FIRST_RELEASE


@pytest.fixture
def models(tmp_path, monkeypatch):
    store = Store(shutil.copytree(FIRST_RELEASE / "cartpole-a2c", tmp_path / "models" / "cartpole-a2c").parent)
    store.promote("cartpole-a2c", store.publish("cartpole-a2c", store.bundle("cartpole-a2c", 1)))
    monkeypatch.delitem(sys.modules, "actserve_policy.models.network")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    return str(store.root)


@pytest.mark.parametrize("command", ["list", "show cartpole-a2c"])
def test_it_is_listed_and_shown(models, capsys, command):
    assert main([*command.split(), "--models", models, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["live"] == 2


@pytest.mark.parametrize("command", ["rollback cartpole-a2c --models {}", "copy {0} {0}-copy"])
def test_what_must_run_the_network_names_the_extra(models, capsys, command):
    assert main(command.format(models).split()) == 1
    assert 'pip install ".[client]"' in capsys.readouterr().err
