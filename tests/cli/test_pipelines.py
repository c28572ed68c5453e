"""The commands as a pipeline runs them: again and again, killed halfway, among variables, and for their JSON."""

import importlib.metadata
import json
import shlex
import subprocess

import pytest

from actserve_policy import Store
from actserve_policy.bundle import Bundle
from actserve_trainer import train
from actserve_trainer.training import finished_version
from tests.buckets import Hands
from tests.bundles import cliff_bundle, table_bundle
from tests.commands import actserve
from tests.programs import program
from tests.store.policies import changed, write_as_first_release

LEVER = """
import gymnasium
from prices import BEST

class Lever(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(3)

    def __init__(self, best=BEST):
        self.best = best

    def reset(self, *, seed=None, options=None):
        print("chatter")
        return 0, {}

    def step(self, action):
        return 0, float(action == self.best), True, False, {}

def other():
    return Lever(2)
"""
QUICK = "--name", "lever", "--episodes", 300, "--evaluations", 1, "--score-episodes", 2, "--eval-episodes", 2


@pytest.fixture
def project(tmp_path):
    (tmp_path / "lever.py").write_text(LEVER)
    (tmp_path / "prices.py").write_text("BEST = 0\n")
    return tmp_path


def run(project, *arguments, status=0, **variables):
    env = {"PYTHONDONTWRITEBYTECODE": "1"} | {f"ACTSERVE_{name.upper()}": value for name, value in variables.items()}
    return json.loads(actserve(*arguments, "--json", cwd=project, status=status, env=env).stdout)


def up(project, env="lever.py:Lever", status=0):
    """What `docker compose up` runs."""
    done = run(project, "train", "sarsa", env, *QUICK, "--if-missing", "--resume", "--promote", status=status)
    return done["trained"], done["version"], done["live"]


def test_if_missing_trains_again_when_the_environment_is_another(project):
    store = Store(project / "models")
    assert up(project) == (True, 1, 1)
    (project / "lever.py").write_bytes(LEVER.replace("\n", "\r\n").encode())
    (project / "notes.py").write_text("# The environment does not import this.\n")
    assert up(project) == (False, 1, 1)
    (project / "prices.py").write_text("BEST = 1  # now\n")
    assert up(project) == (True, 2, 2)
    assert store.load("lever").predict(0).action == 1
    assert up(project, "lever.py:other") == (True, 3, 3)
    assert store.current("lever").evidence["comparison"]["verdict"] == "better"


def test_if_missing_does_not_take_a_cpus_work_for_that_of_the_gpu_that_is_asked_for(project, monkeypatch):
    monkeypatch.chdir(project)
    store = Store("models")
    job = ("lever", "sarsa", "lever.py:Lever")
    bundle = train("sarsa", "lever.py:Lever", name="lever", episodes=300).bundle
    assert [finished_version(store, *job, device=device) for device in ("auto", "cpu", "cuda")] == [1, 1, None]
    settings = bundle.manifest.settings | {"device": "cuda"}
    store.publish("lever", Bundle(bundle.manifest.model_copy(update={"settings": settings}), bundle.files))
    assert [finished_version(store, *job, device=device) for device in ("auto", "cuda")] == [2, 2]


def test_a_bundle_with_no_source_hash_is_judged_by_what_it_records(project, monkeypatch):
    monkeypatch.chdir(project)
    bundle = train("sarsa", "lever.py:Lever", models="elsewhere", episodes=300).bundle
    (project / "models").mkdir()
    write_as_first_release(Hands(Store(project / "models")), "lever", 1, bundle)
    (project / "prices.py").write_text("BEST = 1  # now\n")
    assert up(project) == (False, 1, 1)
    assert up(project, "lever.py:other") == (True, 2, 2)


def test_if_missing_releases_what_a_killed_run_only_published(project):
    store = Store(project / "models")
    cliff = ("train", "sarsa", "CliffWalking-v1", "--name", "cliff", "--if-missing")
    again = *cliff, "--promote", "--max-episode-steps", 200
    store.publish("cliff", cliff_bundle(1))
    Hands(store).remove("cliff/releases")
    Hands(store).remove("cliff/.released")
    assert run(project, *again)["live"] == 1
    store.publish("cliff", cliff_bundle(2))
    assert run(project, *again)["live"] == 2
    store.rollback("cliff@2")
    assert run(project, *again)["live"] == 1
    store.publish("cliff", cliff_bundle(0))
    assert run(project, *again, status=3)["comparison"]["verdict"] == "worse"
    assert run(project, *again)["live"] == 1


def test_a_manifest_records_the_code_that_made_it(project):
    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        return subprocess.check_output([program("git"), *identity, *arguments], cwd=project, text=True).strip()

    def provenance(env="lever.py:Lever"):
        done = run(project, "train", "sarsa", env, *QUICK)
        return Store(project / "models").manifest("lever", done["version"]).provenance

    git("init", "--quiet")
    untracked = provenance()
    assert (untracked.actserve, untracked.git_commit) == (importlib.metadata.version("actserve"), None)
    git("add", "lever.py", "prices.py")
    git("commit", "--quiet", "--message", "first")
    assert provenance() == untracked.model_copy(update={"git_commit": git("rev-parse", "HEAD"), "git_dirty": False})
    (project / "prices.py").write_text("BEST = 1  # now\n")
    edited = provenance()
    assert (edited.git_dirty, edited.source_sha256 == untracked.source_sha256) == (True, False)


def test_no_variable_sets_the_terms_of_a_gate_or_of_a_prune(project):
    store = Store(project / "models")
    for row in 1, 0, 0:
        store.publish("cliff", cliff_bundle(row))
    (project / "returns.csv").write_text("version,seed,return\n1,0,5\n1,1,9\n2,0,6\n2,1,10\n")
    variables = {"margin": "1e9", "episodes": "2", "seed": "7", "sample": "true", "returns": "returns.csv"}
    variables |= {"env": "CliffWalkingSlippery-v1", "env_kwargs": '{"max_episode_steps": 3}', "force": "true"}
    comparison = run(project, "promote", "cliff@2", status=3)["comparison"]
    assert run(project, "promote", "cliff@2", status=3, **variables)["comparison"] == comparison
    assert run(project, "compare", "cliff@2", "cliff", status=3, **variables) == comparison
    assert "--keep" in actserve("prune", "cliff", cwd=project, env={"ACTSERVE_KEEP": "1"}, status=2).stderr
    assert run(project, "prune", "cliff", "--keep", 1, "--dry-run")["deleted"] == [2]
    assert actserve("prune", "cliff", "--keep", 1, cwd=project).stdout.splitlines() == [
        "keeping cliff@3: among the newest",
        "keeping cliff@1: live",
        "deleted 1 version: 2",
    ]


def test_releases_report_what_they_did(project):
    store = Store(project / "models")
    about = {"policy": "cliff", "version": 2}
    for row in 1, 2:
        store.publish("cliff", cliff_bundle(row))
    trial = {"live": 1, "canary": {"version": 2, "percent": 5}, "changed": True}
    assert run(project, "canary", "cliff@2", "--percent", 5) == about | trial
    for is_first in True, False:
        assert (about | {"live": 2, "changed": is_first}).items() <= run(project, "promote", "cliff@2").items()
    for is_first in True, False:
        assert run(project, "rollback", "cliff@2") == about | {"live": 1, "canary": None, "changed": is_first}


def test_a_version_that_would_break_callers_exits_as_the_gate_does(project):
    store = Store(project / "models")
    for masked in False, True:
        store.publish("p", table_bundle([[0, 1]], needs_mask=masked))
    assert "needs a mask with every call" in run(project, "promote", "p@2", status=3)["refusal"]
    assert "pass --force" in actserve("canary", "p@2", "--percent", 5, cwd=project, status=3).stderr
    assert "episode key" in actserve("canary", "p@2", "--percent", 5, "--force", cwd=project).stderr


def test_the_command_that_an_import_prints_works_with_no_environment(project):
    (project / "table.json").write_text("[[0, 1]]")
    first = run(project, "import", "table.json", "--name", "p")
    assert (first["live"], first["digest"]) == (1, Store(project / "models").current("p").live_digest)
    printed = actserve("import", "table.json", "--name", "p", cwd=project).stdout.partition("live: actserve ")[2]
    assert run(project, *shlex.split(printed))["live"] == 2


def test_a_name_with_nothing_live_is_listed_but_not_evaluated(project):
    store = Store(project / "models")
    store.publish("cliff", cliff_bundle())
    store.publish("unfinished", changed(cliff_bundle(), ending="interrupted"))
    assert run(project, "show", "unfinished")["live"] is None
    assert run(project, "eval", "--models", "models", "--episodes", 2)["policy"] == "cliff"
    assert run(project, "promote", "unfinished@1")["live"] == 1
