import signal
import subprocess
from pathlib import Path

import pytest

from actserve_policy import InvalidInput, load
from actserve_trainer.sweeps.dependencies import needed_files
from actserve_trainer.sweeps.plan import SweepPlan
from tests.commands import ACTSERVE, actserve, environment
from tests.marks import slow
from tests.servers import wait_until
from tests.trainer.sweeps.projects import ENVIRONMENT, outcome, write_project

HEAD = 'algorithm = "sarsa"\nenv = "FrozenLake-v1"\n'


def plan(tmp_path, text):
    (tmp_path / "sweep.toml").write_text(HEAD + text)
    return SweepPlan.read(tmp_path / "sweep.toml")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("whole"))
    return folder, actserve("sweep", "sweep.toml", "--workers=2", cwd=folder)


def test_a_sweep_ranks_plots_and_publishes_the_winner_with_a_fresh_score(whole):
    folder, done = whole
    results, _ = outcome(folder)
    ranking = results["ranking"]
    assert [row["settings"]["episodes"] for row in ranking] == [400, 400, 1, 1]
    assert ranking[0]["interquartile_mean"] == pytest.approx(sum(ranking[0]["scores"].values()) / 3)
    manifest = load(folder / "models" / "lake-q-learning").manifest
    assert ranking[0]["settings"].items() <= manifest.settings.items()
    assert ranking[0]["scores"][str(manifest.seed)] == max(ranking[0]["scores"].values())
    replayed = actserve(
        "eval", "--models=models", "--env=lake.py:Lake", "--seed=1050000000", "--episodes=50", "--json", cwd=folder
    )
    assert f'"mean_return": {manifest.score.mean_return}' in replayed.stdout
    assert "interquartile mean" in done.stdout
    assert [path.name for path in sorted(folder.glob("models/*/sweeps/*/*"))] == ["ranking.png", "results.json"]


@pytest.mark.parametrize("fatal", [signal.SIGINT, slow(signal.SIGKILL)])
def test_an_interrupted_sweep_goes_on_to_the_same_end(whole, tmp_path, fatal):
    (gate := write_project(tmp_path) / "gate").touch()
    command = [*ACTSERVE, "sweep", "sweep.toml", "--workers=1"]
    env = environment(LAKE_GATE=str(gate))
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        assert "1 of 12 trials\n" in process.stderr  # reads up to that line, which comes once the trial is stored
        wait_until(gate.with_suffix(".reached").exists, 120)
        process.send_signal(fatal)
        assert "Traceback" not in process.stderr.read()  # which ends only when the workers have gone too
    assert "1 of 12 trials are done already" in actserve("sweep", "sweep.toml", "--workers=1", cwd=tmp_path).stderr
    assert outcome(tmp_path) == outcome(whole[0])


def test_trials_that_raise_or_crash_do_not_end_the_sweep(tmp_path):
    failing = ENVIRONMENT.replace(
        "        return super()",
        "        if seed == 2**30 + 300: os._exit(7)\n"
        "        if seed == 2**30 + 663_608_943 + 100: raise KeyError('ice')\n"
        "        return super()",
    )
    sweep = 'algorithm = "sarsa"\nenv = "lake.py:Lake"\nseeds = 3\n[search]\nepisodes = [400, 20]'
    done = actserve("sweep", "sweep.toml", "--workers=1", cwd=write_project(tmp_path, sweep, failing))
    sound, flawed = outcome(tmp_path)[0]["ranking"]
    assert (sound["settings"], sound["failures"]) == ({"episodes": 20}, {})
    assert flawed["failures"] == {
        "0": "its process died with status 7",
        "1": "the reset of lake.py:Lake failed with KeyError: 'ice' (lake.py, line 17)",
    }
    assert f"trial 1, with seed 1, failed: {flawed['failures']['1']}" in done.stderr


def test_a_sweep_depends_on_the_code_that_it_names_and_on_no_other(tmp_path, monkeypatch):
    monkeypatch.chdir(write_project(tmp_path, environment="import helper"))
    for name in "helper.py", "expert.py", "notes.py":
        Path(name).touch()
    Path("sweep.toml").write_text(
        'algorithm = "bc"\nenv = "lake.py:Lake"\nfiles = ["maps/*"]\n[search]\nteacher = ["expert.py:act"]'
    )
    cloning = SweepPlan.read(Path("sweep.toml"))
    found = needed_files(cloning, cloning.trials())
    assert list(map(str, found)) == ["expert.py", "helper.py", "lake.py", "maps/lake.txt"]


def test_a_random_search_is_seeded_and_follows_each_setting_s_type(tmp_path):
    text = """samples = 200
    [search]
    learning-rate = {low = 0.001, high = 1, log = true}
    episodes = {low = 10, high = 1e3}
    discount = {low = 0, high = 1}
    keep = ["best", "last"]"""
    drawn = plan(tmp_path, text).combinations()
    assert drawn == plan(tmp_path, text).combinations() != plan(tmp_path, "search_seed = 1\n" + text).combinations()
    assert 50 < sum(row["learning_rate"] < 0.01 for row in drawn) < 85
    assert all(type(row["episodes"]) is int for row in drawn)
    assert len({row["discount"] for row in drawn}) > 150


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "search: Field required"),
        ("seed = 3\n[search]\ndiscount = [1]", "seed: Extra inputs"),
        ("[search]\ndiscont = [1]", "did you mean discount"),
        ("[search]\ndiscount = 0.9", "search.discount"),
        ("[search]\ndiscount = [0.9, 2]", "discount.*but it is 2"),
        ("[search]\nseed = [1, 2]", "sets the seed itself"),
        ("[search]\nmax_episode_steps = [1, 2]", "changes the task"),
        ("[search]\ndiscount = {low = 0, high = 1}", "needs `samples`"),
        ("samples = 1e9\n[search]\ndiscount = [1]", "limit is 10,000"),
        ("[settings]\ndiscount = 1\n[search]\ndiscount = [1]", "under both"),
    ],
)
def test_a_wrong_file_is_explained_before_any_trial(tmp_path, text, message):
    with pytest.raises(InvalidInput, match=message):
        plan(tmp_path, text).trials()
