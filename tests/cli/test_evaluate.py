import base64
import csv
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from actserve_client import Client
from actserve_policy import Store
from actserve_policy.bundle import TABLE, Bundle
from actserve_policy.bundle.manifest import Curve, History
from actserve_policy.description import Description, EnvSpec
from tests.bundles import cartpole_bundle, cliff_bundle, table_bundle
from tests.commands import actserve, actserve_process
from tests.evaluation.simulators import FILE
from tests.servers import Server, wait_until

OWN_ENVIRONMENTS = '''
import pathlib, time
import gymnasium

pathlib.Path("imported").touch()

class Lever(gymnasium.Env):
    """One step, which pays the action. Before seed 5 it can wait for the test."""
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, scale=1, pause=False):
        self.scale, self.pause = scale, pause

    def reset(self, *, seed=None, options=None):
        print("chatter")
        if self.pause and seed == 5:
            pathlib.Path("paused").touch()
            while pathlib.Path("paused").exists():
                time.sleep(0.01)
        return 0, {}

    def step(self, action):
        return 0, self.scale * action, True, False, {}
'''
LEVER = "envs.py:Lever"


def lever_bundle(action=1, env=LEVER, **described):
    spec = EnvSpec(id=env, kwargs={"scale": 7}, max_episode_steps=5)
    return table_bundle([[1 - action, action]], env=spec, **described)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "envs.py").write_text(OWN_ENVIRONMENTS)
    store = Store(tmp_path / "models")
    store.publish("cliff", cliff_bundle())
    return store


def run(store, *arguments, status=0, server=None, env=None, command=actserve):
    where = ["--server", server.address] if server else ["--models", store.root]
    return command("eval", *where, *arguments, cwd=store.root.parent, status=status, env=env)


def records(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_the_table_has_returns_steps_and_actions_by_name(store):
    store.publish("cliff", cliff_bundle(row=2))
    text = run(store, "cliff", "cliff@2", "--episodes", 10).stdout
    assert re.search(r"cliff@1 +CliffWalking-v1 +10 +-15 \[-15, -15\] +-15 \[-15, -15\] +-15 \(0\) +15 +0% ", text)
    assert f"seed 9: return -13 in 13 steps: Up {'Right ' * 11}Down\n" in text
    assert text.count("return -15 in 15 steps") == 10


def test_a_server_and_a_store_give_the_same_returns(store):
    store.publish("pole", cartpole_bundle((0, 0, 10, 0)))
    options = "--json", "--sample", "--seed", 3, "--episodes", 20
    with Server(store.root) as server:
        remote = records(actserve("eval", *options, env={"ACTSERVE_SERVER": server.address}))
    # The flag wins over the variable, whose server is gone.
    local = records(run(store, *options, "--concurrency", 3, env={"ACTSERVE_SERVER": server.address}))
    assert [record["policy"] for record in remote] == ["cliff", "pole"]
    for here, there in zip(local, remote, strict=True):
        assert here["returns"] == there["returns"]
        assert here["seeds"] == list(range(3, 23))
        assert here["mean_low"] < here["mean_return"] == pytest.approx(sum(here["returns"]) / 20)
        assert here["worst"][0]["return"] == here["worst_return"] == min(here["returns"])
    done = run(store, server=server, status=1)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)


def while_paused(store, server, act, *arguments, status):
    paused = store.root.parent / "paused"
    kwargs = '{"pause": true, "scale": 7}'
    options = "--env", LEVER, "--env-kwargs", kwargs, "--episodes", 9, "--concurrency", 1, "--json"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            run, store, "lever", *options, *arguments, server=server, status=status, command=actserve_process
        )
        try:
            wait_until(paused.exists)
            act()
        finally:
            paused.unlink()
        return running.result()


def test_a_release_midway_does_not_change_the_version(store):
    store.publish("lever", lever_bundle())
    with Server(store.root) as server, Client(server.address) as client:

        def release():
            store.promote("lever", store.publish("lever", lever_bundle(action=0)))
            wait_until(lambda: client.describe("lever").info.version == 2)

        (record,) = records(while_paused(store, server, release, status=0))
    assert (record["version"], record["returns"]) == (1, [7] * 9)


def test_a_server_lost_midway_gives_the_finished_episodes_and_no_score(store, tmp_path):
    store.publish("lever", lever_bundle())
    with Server(store.root) as server:
        done = while_paused(store, server, server.kill, "--timeout", 3, "--report", "out", "--trace", "trace", status=1)
    (record,) = records(done)
    assert (record["partial"], record["mean_return"], record["returns"]) == (True, None, [7] * 5)
    assert "error: lever@1: stopped after 5 of 9 episodes" in done.stderr
    assert "partial: no score" in (tmp_path / "out/report.html").read_text()
    assert len((tmp_path / "trace").read_text().splitlines()) == 5


def test_one_failing_policy_does_not_cost_the_others(store):
    store.publish("broken", cliff_bundle())
    (store.folder("broken", 1) / TABLE).write_text("{}")
    done = run(store, "broken", "absent", "cliff", "--json", status=1)
    assert [record["mean_return"] for record in records(done)] == [-15]
    assert "checksum" in done.stderr
    assert 'no policy "absent"' in done.stderr


def test_code_runs_only_when_named_and_only_for_its_own_policies(store, tmp_path):
    store.publish("lever", lever_bundle(env="/elsewhere/envs.py:Lever"))
    store.publish("imported", table_bundle([[0, 1]]))
    assert "--env" in run(store, status=2).stderr
    assert not (tmp_path / "imported").exists()
    done = run(store, "--env", LEVER, "--json")
    assert [(record["env"], record["mean_return"]) for record in records(done)] == [
        ("CliffWalking-v1", -15),
        (LEVER, 7),
    ]
    assert "imported@1 is left out" in done.stderr
    run(store, "--env", LEVER, "--min-return", -20, status=2)  # a threshold leaves none out
    assert records(run(store, "imported", "--env", LEVER, "--json"))[0]["mean_return"] == 1


def test_a_variant_of_the_task(store):
    (record,) = records(run(store, "--env-kwargs", '{"max_episode_steps": 4}', "--json"))
    assert (record["mean_return"], record["truncated_share"]) == (-4, 1)


def test_min_return_fails_a_pipeline(store):
    run(store, "--min-return", -15)
    assert "cliff@1 has a mean return of -15, below -14.5" in run(store, "--min-return", -14.5, status=3).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--episodes", 0], "episodes is 0"),
        (["--server", "127.0.0.1:1"], "not both"),
        (["--env", "CartPole-v1"], "the policy has the observation space"),
        (["--baseline", "cliff@2"], "is no baseline"),
        (["--report", "envs.py"], "is a file"),
    ],
)
def test_a_wrong_call_names_its_cause_and_keeps_an_earlier_trace(store, tmp_path, arguments, cause):
    (tmp_path / "trace").write_text("earlier")
    assert cause in run(store, *arguments, "--trace", "trace", status=2).stderr
    assert (tmp_path / "trace").read_text() == "earlier"


def test_render_opens_the_environment_for_a_person(store, tmp_path):
    (tmp_path / "shown.py").write_text(
        "import gymnasium\ndef make(**kwargs):\n    print(kwargs)\n"
        "    return gymnasium.make('CliffWalking-v1', **kwargs)"
    )
    options = "--render", "--env", "shown.py:make", "--env-kwargs", '{"max_episode_steps": 1}'
    done = run(store, *options, env={"SDL_VIDEODRIVER": "dummy"}, command=actserve_process)
    assert done.stderr.count("{'render_mode': 'human'}") == 1
    assert done.stdout.count("return -1 in 1 step") == 3


def test_the_report_holds_its_own_pictures(store, tmp_path):
    edge = cliff_bundle(row=2)
    curve = Curve(steps=[10, 20], returns=[-99, -13])
    description = Description(**dict(edge.manifest))
    model = (TABLE, edge.files[TABLE])
    store.publish("edge", Bundle.build(description, model, edge.manifest.probes, history=History(training=curve)))
    with Server(store.root) as server:
        run(store, "--report", "out", "--episodes", 10, server=server)
    page = (tmp_path / "out/report.html").read_text()
    pictures = sorted((tmp_path / "out").glob("*-*"))
    kinds = "map.png", "returns.png", "test.png", "typical.gif", "worst.gif"
    expected = [f"{name}@1-{kind}" for name in ("cliff", "edge") for kind in kinds]
    assert [path.name for path in pictures] == sorted(
        [*expected, "edge@1-training.png", "together-1-means.png", "together-1-returns.png"]
    )
    held = [base64.b64decode(source.partition(",")[2]) for source in re.findall(r'src="([^"]*)"', page)]
    assert sorted(held) == sorted(path.read_bytes() for path in pictures)
    assert page.count("Paths on CliffWalking-v1") == 1
    with Image.open(tmp_path / "out/edge@1-typical.gif") as animation:
        assert animation.n_frames == 14


def test_versions_and_baselines_are_scored_together_with_numbers_from_info(store, tmp_path):
    (tmp_path / "rules.py").write_text("def wait(cell):\n    return int(cell < 2)")
    for first in [0, 1], [1, 0]:
        store.publish("walk", table_bundle([first, *[[0, 1]] * 5]))
    options = ["walk@1", "walk@2", "--env", f"{FILE}:Walk", "--baseline", "rules.py:wait", "--baseline", "random"]
    options += ["--info", "cell:last", "--info", "stock.moved", "--info", "stock.moved:sum", "--episodes", 20]
    quick, idle, rule, chance = records(run(store, *options, "--json", "--report", "out", "--min-return", -12))
    assert [(record["policy"], record["version"]) for record in (idle, rule, chance)] == [
        ("walk", 2),
        ("rules.py:wait", None),
        ("random", None),
    ]
    assert [record["info"]["cell:last"]["mean"] for record in (quick, idle, rule)] == [5, 0, 2]
    assert quick["info"]["stock.moved"] == {"mean": 1, "low": 1, "high": 1, "episodes": 20, "values": [1] * 20}
    assert quick["info"]["stock.moved:sum"]["values"] == quick["lengths"]
    together = sorted(path.name.removeprefix("together-1-") for path in (tmp_path / "out").glob("together-*"))
    assert together == ["info-1.png", "info-2.png", "info-3.png", "means.png", "returns.png"]

    done = run(store, *options[:4], "--info", "cell:last", "--info", "fill_rate", "--csv", status=2)
    assert "no step gave a number for fill_rate" in done.stderr
    row = next(csv.DictReader(io.StringIO(done.stdout)))
    assert (row["info_cell:last_episodes"], row["info_fill_rate_mean"]) == ("100", "")


def test_names_and_labels_stay_text(store, tmp_path):
    label = "<script>[red]\x1b[2J\n$\\x$"
    file = "=<b>;+1.py"
    (tmp_path / file).write_text(OWN_ENVIRONMENTS)
    store.publish("lever", lever_bundle(env=f"{file}:Lever", action_names=("rest", label)))
    options = "lever", "--env", f"{file}:Lever", "--episodes", 2
    assert "<script>[red]\\x1b[2J\\n$\\x$" in run(store, *options, "--report", "out").stdout
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert not re.search("<script|<b>", page)
    (row,) = csv.DictReader(io.StringIO(run(store, *options, "--env-kwargs", '{"scale": -2}', "--csv").stdout))
    assert (row["env"], row["mean_return"]) == ("'=<b>;'+1.py:Lever", "-2.0")
