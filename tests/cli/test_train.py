import json
import shlex

import pytest
from PIL import Image

from actserve_cli.main import main
from actserve_policy import Store
from tests.commands import actserve, actserve_process
from tests.marks import slow

LAKE = "train", "sarsa", "FrozenLake-v1", "--engine=gymnasium", "--evaluations=2"


def test_flags_variables_and_a_file_all_reach_the_run(tmp_path):
    (tmp_path / "lake.toml").write_text("episodes = 300\ndiscount = 0.5\nseed = 1\nlearners = 3")
    options = "--config=lake.toml", "--seed=0", "--no-masks", "--env-kwargs", '{"is_slippery": false}'
    done = actserve(*LAKE, *options, cwd=tmp_path, env={"ACTSERVE_DISCOUNT": "0.75", "ACTSERVE_MODELS": "store"})
    manifest = Store(tmp_path / "store").manifest("frozenlake-sarsa", 1)
    assert {"episodes": 300, "discount": 0.75, "seed": 0, "masks": False}.items() <= manifest.settings.items()
    assert (manifest.env.kwargs, manifest.score.mean_return) == ({"is_slippery": False}, 1)
    assert "3 learners: worst" in done.stdout
    assert "100%" in done.stderr
    (curve,) = (line.split()[-1] for line in done.stdout.splitlines() if "reward curve" in line)
    assert Image.open(tmp_path / curve).format == "PNG"


def test_a_later_version_goes_live_by_the_printed_command_or_by_the_flag(tmp_path):
    train = *LAKE, "--models=my models", "--env-kwargs", json.dumps({"is_slippery": False})
    store = Store(tmp_path / "my models")
    actserve(*train, "--episodes=1", cwd=tmp_path)
    printed = actserve(*train, "--episodes=1000", cwd=tmp_path).stdout.partition("to make it live: actserve ")[2]
    assert store.load("frozenlake-sarsa").info.version == 1
    actserve(*shlex.split(printed), cwd=tmp_path)
    assert store.load("frozenlake-sarsa").info.version == 2
    actserve(*train, "--episodes=1", "--promote", cwd=tmp_path, status=3)
    actserve(*train, "--episodes=1000", "--promote", cwd=tmp_path)
    assert [release.live for _, release in store.releases("frozenlake-sarsa").lineage()] == [4, 2, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sarsa CliffWalking-v0", "use CliffWalking-v1"),
        ("sarsa CartPole-v1", "Use a2c"),
        ("sarsa Taxi-v4 --learning-rat 0.1", "--learning-rate"),
        ("sarsa Taxi-v4 --discount 2", "discount"),
        ("sarsa Taxi-v4 --env-kwargs [1]", "a JSON object is needed"),
        ("sarsa Taxi-v4 --config nowhere.toml", "cannot read nowhere.toml"),
        ("sarsa Taxi-v4 --name ../taxi", "is not a policy name"),
        ("dqn CartPole-v1", "dqn"),
    ],
)
def test_a_wrong_call_gets_one_line_and_writes_nothing(tmp_path, arguments, message, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("job", [("sarsa", "Taxi-v4"), slow(("a2c", "CartPole-v1"))])
def test_a_gpu_that_the_process_cannot_see_is_refused(tmp_path, job):
    done = actserve_process("train", *job, "--device=cuda", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, status=2)
    (line,) = done.stderr.splitlines()
    assert "--device cuda cannot be used" in line
    assert not list(tmp_path.iterdir())
