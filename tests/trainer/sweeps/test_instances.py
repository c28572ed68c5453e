import pytest

from actserve_trainer.sweeps import sweep
from tests.evaluation.simulators import FILE
from tests.marks import slow


@pytest.mark.parametrize("name", ["Licensed", slow("SharedWorld")])
def test_trials_take_turns_with_one_licence_and_can_start_workers_of_their_own(tmp_path, name):
    kwargs = f"{{folder = '{tmp_path}'}}" if name == "Licensed" else "{}"
    (tmp_path / "sweep.toml").write_text(
        f"algorithm = 'sarsa'\nenv = '{FILE}:{name}'\nseeds = 2\n[search]\ndiscount = [0.99]\n"
        f"[settings]\nepisodes = 200\nevaluations = 1\neval_episodes = 2\nenv_kwargs = {kwargs}"
    )
    swept = sweep(tmp_path / "sweep.toml", models=tmp_path / "models", workers=2)
    assert swept.ranking[0].failures == {}
    assert swept.score.mean_return == pytest.approx(-6.25, abs=0.4)
