"""`eval --wait-for`. The server has a store of its own here, so it is behind for as long as a test likes."""

import json
import subprocess

import pytest

from actserve_cli.main import main
from actserve_policy import Store
from tests.bundles import cliff_bundle
from tests.commands import ACTSERVE, environment
from tests.servers import Server, running


def publish(store, name, row):
    store.promote(name, store.publish(name, cliff_bundle(row)))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("served"))
    store.publish("walker", cliff_bundle(0))
    with Server(store.root) as server:
        yield store, ["eval", "--server", server.address, "--episodes=1", "--json"]


def test_it_scores_the_new_version_once_the_server_has_it(served, tmp_path):
    behind, command = served
    store = Store(tmp_path)
    for each in store, behind:
        each.publish("late", cliff_bundle(0))
    publish(store, "late", 2)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with running([*ACTSERVE, *command, "late", f"--wait-for={tmp_path}"], env=environment(), **pipes) as process:
        assert process.stderr.readline() == "waiting for the server to serve late@2\n"
        publish(behind, "late", 2)
        score = json.loads(process.communicate()[0])
    assert (score["version"], score["mean_return"]) == (2, -13)


def test_it_gives_up_rather_than_score_another_version(served, tmp_path, capsys):
    store = Store(tmp_path)
    command = [*served[1], "walker", f"--wait-for={tmp_path}", "--max-wait=0"]
    assert main(command) == 2
    assert 'no policy "walker"' in capsys.readouterr().err

    namesake = cliff_bundle(0)
    store.publish("walker", type(namesake)(namesake.manifest.model_copy(update={"epsilon": 0.5}), namesake.files))
    assert main(command) == 1
    assert "another policy of that name" in capsys.readouterr().err

    publish(store, "walker", 2)
    assert main(command) == 1
    printed = capsys.readouterr()
    assert "does not serve walker@2 after 0 s: it still serves version 1" in printed.err
    assert not printed.out
