import json
import re

from actserve_cli.main import main
from tests.commands import actserve, actserve_process
from tests.evaluation.simulators import FILE


def test_a_well_behaved_environment():
    text = actserve("check", "Taxi-v4").stdout
    assert re.search(r"masks +in every state\nstep limit +200\n", text)
    assert "on a fresh instance: yes; on a used one: yes; beside another: yes" in text
    assert "beside another: not tried" in actserve("check", "Taxi-v4", "--concurrency=1").stdout


def test_what_is_done_about_shared_state():
    record = json.loads(actserve("check", f"{FILE}:SharedWorld", "--json").stdout)
    assert (record["seeded"], record["in_process"]["beside"], record["in_workers"]["beside"]) == (True, False, True)
    assert record["notes"] == ["gets a process for each instance, as its instances share state"]


def test_a_curriculum_is_not_called_fit_to_score_on(capsys):
    assert main(["check", f"{FILE}:Curriculum", "--env-kwargs", '{"by": "steps"}']) == 2
    assert "Curriculum.counts.steps" in capsys.readouterr().err


def test_an_unfit_environment_exits_with_the_flag_that_mends_it():
    env = "minigrid:MiniGrid-Empty-5x5-v0"
    assert "--leave-out mission" in actserve("check", env, status=2).stderr
    assert "Dict of direction" in actserve("check", env, "--leave-out", "mission").stdout


def test_the_objects_of_an_environments_file_are_finalized_at_exit(tmp_path):
    (tmp_path / "pond.py").write_text("""
import gymnasium, os

class Log:
    def __del__(self, make=os.mkdir):
        make("closed")

def make():
    return gymnasium.make("FrozenLake-v1")

Log.shared = Log()
""")
    actserve_process("check", "pond.py:make", cwd=tmp_path)
    assert (tmp_path / "closed").exists()
