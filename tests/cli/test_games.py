"""The commands in environments with several agents."""

import json
import subprocess
import sys

import numpy as np
import pytest

from actserve_policy.description import EnvSpec, Seating
from actserve_policy.spaces import Box, Dict, Discrete
from actserve_policy.store import Store
from tests import games
from tests.bundles import network_bundle
from tests.commands import ROOT, actserve, environment
from tests.games import signs
from tests.servers import Server

FILE = games.__file__
SIGNS = "--env", f"{FILE}:RockPaperScissors"
SPEAKER = f"{FILE}:say_the_door_backwards"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("models"))
    store.publish("signs", signs(2, 1, 1))
    store.publish("paper", signs(0, 1, 0))
    board = Dict({"action_mask": Box.of(0, 1, [7], np.int8), "observation": Box.of(0, 1, [6, 7, 2], np.int8)})
    leftmost = np.ones((91, 1)) * np.arange(7, 0, -1)
    store.publish("connect-four", network_bundle(board, Discrete(7), hidden=(), weights=[leftmost], needs_mask=True))
    seating = Seating(agents=("listener",), others=("speaker=secret/rules.py:speak",))
    env = EnvSpec(id="doors.py:make", max_episode_steps=10, seating=seating)
    store.publish("listener", network_bundle(env=env))
    with Server(store.root) as server:
        yield server


def test_check_names_the_agents_and_who_plays_them():
    printed = actserve("check", "pettingzoo:classic/tictactoe-v3").stdout
    assert "player_1, player_2, zero-sum" in printed
    record = json.loads(actserve("check", f"{FILE}:Messenger", "--agents", "listener", "--json").stdout)
    assert (record["game"]["sides"], record["action_space"]["discrete"]["n"]) == ([["listener"]], 2)
    assert "--agents" in actserve("check", f"{FILE}:Messenger", status=2).stderr


def test_a_server_tells_callers_to_sample_and_keeps_a_rules_file_to_itself(server):
    assert "sample, since" in actserve("show", "signs", "--server", server.address).stdout
    shown = json.loads(actserve("show", "listener", "--server", server.address, "--json").stdout)
    assert shown["env"]["seating"] == {"agents": ["listener"], "others": ["speaker=<withheld>"], "self_play": False}
    assert "sample" not in shown


def test_eval_draws_as_the_policy_asks_against_a_served_opponent(server, tmp_path):
    def returns(*options):
        command = "eval", "signs", *SIGNS, "--server", server.address, "--json", *options, "--others", "paper"
        return set(json.loads(actserve(*command).stdout)["returns"])

    assert returns() == {-1, 0, 1}
    assert returns("--no-sample", "--trace", tmp_path / "trace") == {-1}
    lines = list(map(json.loads, (tmp_path / "trace").read_text().splitlines()))
    assert [(line["seed"], line["agent"], line["reward"]) for line in lines[:2]] == [
        (0, "player_0", -1),
        (1, "player_1", -1),
    ]


def test_promote_gives_wins_and_names_the_predecessor_that_a_candidate_loses_to(tmp_path):
    for shares in (1, 0, 0), (0, 1, 0), (0, 0, 1):
        Store(tmp_path).publish("signs", signs(*shares))
    terms = *SIGNS, "--models", tmp_path, "--episodes", 10
    assert "signs@2 won 20, drew 0 and lost 0" in actserve("promote", "signs@2", *terms).stdout
    for command in ["promote", "signs@3"], ["compare", "signs@3", "signs"]:
        assert "signs@3 does worse than signs@2 against signs@1" in actserve(*command, *terms, status=3).stdout
    assert Store(tmp_path).current("signs").evidence["comparison"]["games"] == {"wins": 20, "draws": 0, "losses": 0}


def test_a_group_is_imported_trained_and_promoted_among_the_same_others(tmp_path):
    np.save(tmp_path / "deaf.npy", np.eye(2)[[0, 0, 0]])
    seats = "--name", "listener", "--agents", "listener", "--others", SPEAKER, "--models", tmp_path, "--json"
    imported = json.loads(actserve("import", tmp_path / "deaf.npy", "--env", f"{FILE}:Messenger", *seats).stdout)
    assert 0.3 < imported["score"]["mean_return"] < 0.7
    trained = actserve("train", "sarsa", f"{FILE}:Messenger", "--episodes", 200, "--promote", *seats)
    comparison = json.loads(trained.stdout)["comparison"]
    assert (comparison["verdict"], comparison["candidate_mean"], comparison["games"]) == ("better", 1, None)


@pytest.mark.parametrize(("typed", "ending"), [("9\n7\n7\n7\n7\n", "You win."), ("2\n3\n7\n7\n", "You lose.")])
def test_a_person_plays_connect_four_against_the_served_policy(server, typed, ending):
    command = [sys.executable, ROOT / "examples/games/connect_four.py", "--server", server.address]
    done = subprocess.run(command, input=typed, env=environment(), capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == ending
    assert ("choose from 1 2 3 4 5 6 7" in done.stdout) == ("9" in typed)
