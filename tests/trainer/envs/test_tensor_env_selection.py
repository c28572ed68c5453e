"""A user's own tensor environment."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp

from actserve_evaluation.environments.user_code import find_function
from actserve_policy import InvalidInput
from actserve_trainer import train
from tests.commands import ROOT
from tests.trainer.deep.tasks import SHOP, TENSOR_SHOP, Wages, learning


def test_the_example_is_the_same_shop():
    """Both order as much as fits, every day."""
    shop = find_function(SHOP)(price=2)
    theirs = np.zeros(2000)
    for seed in range(len(theirs)):
        shop.reset(seed=seed)
        theirs[seed] = sum(shop.step(shop.action_masks().sum() - 1)[1] for _ in range(7))
    shops = find_function(TENSOR_SHOP)(torch.device("cpu"), price=2)
    generator = torch.Generator().manual_seed(0)
    state = shops.reset(2000, generator)
    ours = 0
    for day in range(7):
        state, rewards, terminated = shops.step(state, shops.mask(state).sum(1) - 1, generator)
        ours += rewards
        assert terminated.unique().tolist() == [day == 6]
    assert ks_2samp(ours, theirs).pvalue > 0.001


@pytest.mark.slow
def test_the_example_trains_without_a_warning(tmp_path, caplog):
    assert train("a2c", SHOP, tensor_env=TENSOR_SHOP, envs=128, models=tmp_path).score.mean_return > 85
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_one_that_differs_from_its_twin_is_warned_of(caplog):
    with learning(Wages, max_episode_steps=3, tensor_env=f"{ROOT}/tests/trainer/deep/tasks.py:TensorWages") as learner:
        learner.evaluate(lambda _: 7.0)
        assert not caplog.text
        learner.evaluate(lambda _: 9.0)
    assert "scores 7 in the tensor environment, but 9 in" in caplog.text


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("self.price * sold - order - 0.2 * stock", "sold[:, None]", r"reward has shape \[7, 1\], but \[7\] is needed"),
        ("day == 0", "(day == 0).float()", "terminated has dtype torch.float32"),
        ("[stock, day], 1)", "[stock, day], 1).float()", "state from step has dtype"),
        ("state[:, :1].float()", "state[:, 0].float()", r"observations.stock has shape \[7\]"),
        ("def mask(", "def other(", r"needs a method mask\(state\)"),
        ("<= SHELF", "< 0", "allows no action"),
        ("order = self.orders[action]", "order = self.orders[action]; stock += 1", "changed the state"),
        ("order = self.orders[action]", "order = self.orders[action]; self.price += 1", "step changed self.price"),
        ("self.price = price", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_mistake_is_named_before_training(right, wrong, message, tmp_path):
    (tmp_path / "wrong.py").write_text((ROOT / "examples/tensor_shop.py").read_text().replace(right, wrong))
    with pytest.raises(InvalidInput, match=message), learning(SHOP, tensor_env=f"{tmp_path}/wrong.py:TensorShop"):
        pass
