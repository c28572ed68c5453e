"""The losses on numbers that can be checked by hand, and the gradients and the optimiser against torch's."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from actserve_trainer.algorithms import losses
from actserve_trainer.algorithms.adam import Adam
from actserve_trainer.algorithms.muon import Muon
from tests.trainer.deep.tasks import Lock, Tank, Tolls, collected, learning


def test_the_clipped_loss_stops_rewarding_a_change_but_never_stops_punishing_one():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss = -losses.clipped_objective(log_probs, torch.zeros(5), torch.tensor([1.0, -1, 1, -1, 2]), clip=0.2).mean()
    assert loss.item() == pytest.approx(-(1.2 - 1.5 + 0.5 - 0.8 + 2.2) / 5)
    assert torch.autograd.grad(loss * 5, log_probs)[0].tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])


def test_the_diagnostics():
    returns = torch.tensor([0.0, 2, 4])
    assert [losses.explained_variance(values, returns) for values in (returns + 7, returns / 2, returns * 0)] == [
        1,
        0.75,
        0,
    ]
    old = torch.tensor([0.5, 0.5]).log()
    new = torch.tensor([0.25, 0.75]).log()
    assert losses.approximate_kl(new, old).item() == pytest.approx(math.log(2) / 2 + math.log(2 / 3) / 2)


@pytest.mark.parametrize(
    ("env", "counts", "network"), [(Tolls, [4], "shared"), (Lock, [2, 3], "separate"), (Tank, None, "separate")]
)
def test_a2c_descends_the_stated_loss(env, counts, network):
    settings = {"entropy_bonus": 0.3, "value_weight": 0.7, "center_values": network == "separate", "discount": 0}
    settings |= {"network": network, "normalize_advantages": False, "normalize_rewards": False, "max_gradient_norm": 0}
    with learning(env, envs=4, rollout_steps=3, hidden=(16, 8), activation="tanh", **settings) as learner:
        policy = learner.policy
        generator = torch.Generator().manual_seed(0)
        for weights in policy.parameters():
            weights.detach().normal_(0, 0.7, generator=generator)
        data, batch = collected(learner)
    outputs = policy(*(leaf.flatten(0, 1) for leaf in data.observations))
    actions = batch.actions[0].reshape(12, -1)
    overshoot = 0
    if counts:
        logits = outputs["logits"] if batch.masks is None else outputs["logits"].masked_fill(~batch.masks, -torch.inf)
        distributions = [Categorical(logits=part) for part in logits.split(counts, 1)]
        actions = actions - torch.tensor(env.action_space.start)
    else:
        distributions = [Normal(outputs["mean"][:, 0], outputs["log_std"][:, 0].exp())]
        overshoot = (((outputs["mean"][:, 0] - 6) / 4).abs() - 1).relu() ** 2  # the bounds are 6 ± 4
    log_probs = sum(distribution.log_prob(actions[:, i]) for i, distribution in enumerate(distributions))
    entropies = sum(distribution.entropy() for distribution in distributions)
    advantages = data.rewards.flatten() - outputs["value"]
    errors = advantages - advantages.mean() if settings["center_values"] else advantages
    loss = -advantages.detach() * log_probs - 0.3 * entropies + 0.7 * errors**2 + 0.1 * overshoot
    optimizer = learner.algorithm.optimizer
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss.mean(), optimizer.trained)])

    learner.algorithm.update(data, torch.zeros(()))
    gradient = optimizer.mean / 0.1  # after one step, Adam's running mean is a tenth of it
    torch.testing.assert_close(gradient, expected, atol=1e-5 * expected.abs().max(), rtol=1e-4)


@pytest.mark.parametrize("algorithm", ["a2c", "ppo"])
def test_a_step_that_is_not_valid_teaches_nothing(algorithm):
    def weights_after(padding_reward, padding_is_valid):
        with learning(Tank, algorithm, envs=2, rollout_steps=8, normalize_rewards=False) as learner:
            data, _ = collected(learner)
        data.rewards[:, 1] = padding_reward
        valid = torch.tensor([True, padding_is_valid]).expand(8, 2)
        learner.algorithm.update(data._replace(valid=valid), torch.zeros(()))
        return nn.utils.parameters_to_vector(learner.policy.parameters())

    assert torch.equal(weights_after(0, False), weights_after(100, False))
    assert not torch.equal(weights_after(0, True), weights_after(100, True))


@pytest.mark.parametrize("max_norm", [0, 1])
def test_adam_steps_as_torchs_does(max_norm):
    ours = [nn.Parameter(torch.ones(shape)) for shape in [(2,), (3, 2)]]
    theirs = [nn.Parameter(weights.detach().clone()) for weights in ours]
    adam = Adam([{weights: 0.1} for weights in ours], max_norm)
    reference = torch.optim.Adam(theirs, 0.05)
    generator = torch.Generator().manual_seed(0)
    for _ in range(21):
        for weights in theirs:
            weights.grad = torch.randn(weights.shape, generator=generator)
        loss = sum((own * other.grad).sum() for own, other in zip(ours, theirs, strict=True))
        norm = adam.step(loss, rate_share=0.5)
        torch.testing.assert_close(norm, sum(nn.utils.clip_grad_norm_(part, max_norm or torch.inf) for part in theirs))
        reference.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
def test_muon_moves_a_matrix_about_equally_far_in_each_direction_and_all_else_as_adam_does(shape):
    matrix = nn.Parameter(torch.zeros(shape))
    bias = nn.Parameter(torch.zeros(2))
    muon = Muon([{matrix: 0.1}, {bias: 0.4}], max_norm=0, matrices=[matrix])
    muon.step(10 * matrix[0, 0] - matrix[1, 1] + 3 * bias[0] - bias[1], rate_share=0.5)
    assert bias.tolist() == pytest.approx([-0.2, 0.2], rel=1e-4)
    directions = matrix.detach() / (0.5 * 0.1 * 0.2 * math.sqrt(3))
    assert directions.diagonal().tolist() == pytest.approx([-1, 1], abs=0.35)
    assert directions.count_nonzero() == 2


def test_a_kl_target_slows_the_actor_alone_and_never_speeds_it_beyond_its_rate():
    with learning(Tank, "ppo", envs=2, rollout_steps=8, epochs=1, minibatches=2, target_kl=1e-10) as learner:
        data, _ = collected(learner)
    ppo = learner.algorithm
    ppo.update(data, torch.zeros(()))
    actor_shares, critic_shares = ppo.rate_share(torch.tensor(0.5)).split(ppo.optimizer.group_sizes)
    assert actor_shares.unique().tolist() == pytest.approx([0.5 / 1.5])
    assert critic_shares.unique().tolist() == [0.5]
    for _ in range(3):
        ppo.brake.adapt(torch.tensor(0.0), annealed=1)
    assert ppo.brake.share == 1
