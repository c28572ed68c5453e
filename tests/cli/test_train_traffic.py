"""`actserve train --decisions`, through a real server."""

import contextlib
import itertools
import json
import signal
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from actserve_cli.main import main
from actserve_client import Client
from actserve_policy.store import Store
from actserve_trainer import train
from actserve_trainer.following.state import FollowerState
from tests.commands import ACTSERVE, ROOT, environment
from tests.programs import program
from tests.servers import Server, free_address, running, wait_until
from tests.trainer.deep.tasks import Cue, Tolls
from tests.trainer.traffic.callers import play_episode
from tests.trainer.traffic.played import greedy_return

SIMULATOR = ROOT / "examples" / "simulator" / "greenhouse.mjs"
SPACES = "--observation-space", "MultiDiscrete([12, 2])", "--action-space", "Discrete(3)"


@pytest.mark.slow
def test_the_node_simulator_trains_a_policy_through_crashes_and_then_runs_on_it(tmp_path):
    assert len(SIMULATOR.read_text().splitlines()) < 60
    store = Store(tmp_path)
    log = tmp_path / ".log"
    address = free_address()
    follow = ["train", "sarsa", "--decisions", log, "--models", tmp_path, "--name", "greenhouse", "--follow", *SPACES]
    follow = [*ACTSERVE, *map(str, follow), "--epsilon-decay-steps", "1000", "--json"]
    metrics_address = free_address()
    follow += ["--metrics-address", metrics_address]
    simulate = [program("node"), SIMULATOR, address]

    def follower_state():
        current = store.current("greenhouse")
        fields = store.manifest("greenhouse", current.live).settings["follower"] if current else {"cursor": {}}
        return FollowerState.model_validate(fields)

    def metrics():
        with urllib.request.urlopen(f"http://{metrics_address}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        return {
            (s.name.removeprefix("actserve_follower_"), *s.labels.values()): s.value
            for f in families
            for s in f.samples
        }

    def releases_more():
        before = follower_state().steps
        wait_until(lambda: follower_state().steps > before, 120)

    def learns_more():
        """A crash pauses its releases, until enough whole episodes have followed."""
        before = metrics()["steps_total", "greenhouse"]
        wait_until(lambda: metrics()["steps_total", "greenhouse"] > before, 120)

    def has_learnt():
        return metrics()["mean_return", "greenhouse"] > -35

    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            Server(tmp_path, "--decisions", log, "--decisions-flush", 0.2, "--http-address", address)
        )

        def start(command):
            return stack.enter_context(running(command, env=environment(), stdout=subprocess.PIPE, text=True))

        trainer = start(follow)
        simulator = start([*simulate, "100000"])
        releases_more()
        trainer.kill()
        trainer.wait()
        published = store.versions("greenhouse")
        trainer = start(follow)
        releases_more()
        wait_until(has_learnt, 120)
        assert all(store.load("greenhouse", version) for version in published[-5:])
        server.kill()
        server.start()
        learns_more()
        simulator.kill()
        simulator = start([*simulate, "100000"])
        learns_more()
        figures = metrics()
        assert figures["steps_total", "greenhouse"] > figures["episodes_total", "greenhouse"] > 0
        assert figures["versions_total", "greenhouse"] > 0
        assert (figures["left_out_total", "greenhouse", "wild"], figures["failing", "greenhouse"]) == (0, 0)
        simulator.kill()
        trainer.send_signal(signal.SIGTERM)
        result = json.loads(trainer.communicate(timeout=120)[0])
        assert (trainer.returncode, result["ending"], result["live"]) == (0, "interrupted", result["version"])
        wait_until(lambda: server.events("serving a policy")[-1]["live"] == result["version"])
        printed = subprocess.run([*simulate, "50"], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("days 1 to 50: mean return ")
    assert float(printed.split()[-1]) > -45, "random play gets about -90"


def test_a_mediocre_policys_log_teaches_a_better_one_and_a_greedy_log_is_refused(tmp_path, capsys):
    env = f"{ROOT}/tests/trainer/deep/tasks.py:Tolls"
    where = ["--models", str(tmp_path)]
    quick = {"envs": 4, "rollout_steps": 32, "epochs": 4, "minibatches": 2}
    train("ppo", env, name="tolls", models=tmp_path, steps=128, evaluations=1, score_episodes=1, **quick)

    def logged(episodes, greedy):
        with Server(tmp_path, "--decisions", tmp_path / ".log") as server, Client(server.address) as client:
            for seed in range(episodes):
                play_episode(client.policy("tolls"), Tolls(), seed, greedy)
        return ["train", "ppo", "--decisions", str(tmp_path / ".log"), "--from", "tolls", *where]

    assert main(logged(30, greedy=True)) == 2
    assert "explores too little" in capsys.readouterr().err
    assert main(logged(300, greedy=False)) == 0
    printed = capsys.readouterr().out
    assert "1,500 steps in 300 episodes" in printed
    assert "30 with an action that was not drawn" in printed
    assert "it has no score, and may be worse than the logged policy: the log has under 500 episodes" in printed
    assert "canary" not in printed
    assert main(["compare", "tolls@2", "tolls@1", "--env", env, "--json", *where]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "better"


@pytest.mark.slow
def test_a_memory_is_learnt_through_a_server_and_an_open_episode_keeps_its_version(tmp_path):
    store = Store(tmp_path)
    log = tmp_path / ".log"
    follow = ["train", "ppo", "--decisions", log, "--models", tmp_path, "--name", "cue", "--follow", "--steps", 8000]
    follow += ["--observation-space", "Discrete(3)", "--action-space", "Discrete(2)", "--memory", "gru"]
    follow += ["--envs", 8, "--rollout-steps", 32, "--minibatches", 2, "--learning-rate", 0.005]
    with (
        Server(tmp_path, "--decisions", log, "--decisions-flush", 0.1) as server,
        running([*ACTSERVE, *map(str, follow)], env=environment()) as trainer,
        Client(server.address, timeout=120) as client,
    ):
        wait_until(lambda: store.current("cue"), 120)
        policy = client.policy("cue")
        first = policy.sample(1, state=b"", episode_id="slow", step=0)
        for seed in itertools.takewhile(lambda _: trainer.poll() is None, itertools.count()):
            play_episode(policy, Cue(), seed)
        assert policy.sample(0, state=first.state, episode_id="slow", step=1).version == 1
    assert trainer.returncode == 0
    assert greedy_return(store.load("cue"), Cue()) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either an environment"),
        (["CliffWalking-v1", "--decisions", "log"], "give either an environment"),
        (["CliffWalking-v1", "--follow"], "--follow has no use with an environment"),
        (["CliffWalking-v1", "--max-lag", "0"], "--max-lag has no use with an environment"),
        (["--decisions", "log", "--promote"], "--promote has no use with --decisions"),
        (["--decisions", "log", "--metrics-address", "127.0.0.1:0"], "has no use without --follow"),
        (["--decisions", "log", "--follow"], "--name or --from is needed"),
    ],
)
def test_a_wrong_call_says_why(arguments, message, capsys):
    assert main(["train", "sarsa", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_no_variable_makes_train_read_a_log_or_follow(tmp_path, monkeypatch, capsys):
    for name, value in {"DECISIONS": "log", "FOLLOW": "true", "STEPS": "5", "ACTION_SPACE": "Discrete(2)"}.items():
        monkeypatch.setenv(f"ACTSERVE_{name}", value)
    assert main(["train", "sarsa", "--name", "shop"]) == 2
    assert "give either an environment" in capsys.readouterr().err
    assert main(["train", "sarsa", "Nowhere-v0", "--models", str(tmp_path)]) == 2
    assert "Nowhere" in capsys.readouterr().err
