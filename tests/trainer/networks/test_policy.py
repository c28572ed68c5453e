"""A policy network is an ordinary module, with a head for each leaf of its actions."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal

from actserve_policy.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from actserve_trainer.networks import cells
from actserve_trainer.networks.heads import ActionHeads
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.networks import PPOSettings
from tests.trainer.deep.tasks import Tank, collected, learning

CAMERA = SimpleNamespace(
    observation_space=Tuple((Box.of(0, 255, (16, 16), np.uint8), Box.of(-1, 1, (2,)))),
    action_space=Box.of(2, 10, (1,)),
    needs_normalizing=False,
)


def camera_policy():
    return PolicyNetwork(CAMERA, PPOSettings(memory="gru", frames=2, hidden=(4,)))


def arguments_for(policy):
    return torch.randint(256, (3, 16, 16), dtype=torch.uint8), torch.randn(3, 2), *policy.initial_state(3).values()


def test_the_state_dict_holds_all_that_decides_the_outputs():
    first = camera_policy()
    second = camera_policy()
    arguments = arguments_for(first)
    first.preprocessor.observe(list(arguments[:2]))
    assert not torch.equal(second(*arguments)["value"], first(*arguments)["value"])
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second(*arguments), first(*arguments), atol=0, rtol=0)


def test_it_compiles_as_one_graph():
    policy = camera_policy()
    arguments = arguments_for(policy)
    compiled = torch.compile(policy, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), policy(*arguments))


def test_a_copy_of_an_algorithm_learns_as_the_original_would_and_leaves_it_alone():
    with learning(Tank, memory="lstm", envs=2) as learner:
        data, _ = collected(learner)
    original = learner.algorithm
    before = copy.deepcopy(original.state_dict())
    duplicate = copy.deepcopy(original)
    duplicate.update(data, torch.zeros(()))
    torch.testing.assert_close(original.state_dict(), before, atol=0, rtol=0)
    original.update(data, torch.zeros(()))
    torch.testing.assert_close(duplicate.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert not torch.equal(original.policy.actor[0].weight, before["policy.actor.0.weight"])


def test_the_leaves_of_an_action_are_drawn_and_judged_together():
    space = Dict({"gear": Discrete(3, start=1), "pedal": Box.of(2, 10, (1,)), "lamps": MultiDiscrete.of([2, 2])})
    heads = ActionHeads(space, initial_std=0.5)
    count = 40_000
    outputs = torch.tensor([0.5, -0.5, 2, 0.25, 0, 1, -1, 0]).expand(count, -1)
    masks = torch.tensor([True, True, False, True, True, True, True]).expand(count, -1)
    with torch.no_grad():
        noise = heads.noise(outputs, 1, count, torch.Generator().manual_seed(0))[0]
    gears, pedals, lamps = heads.choose(outputs + noise, masks)

    gear = Categorical(logits=torch.tensor([0.5, -0.5, -torch.inf]))
    pedal = Normal(6 + 0.25 * 4, 0.5 * 4)
    lamp = Categorical(logits=torch.tensor([[0.0, 1], [-1, 0]]))
    assert gears.unique().tolist() == [1, 2]
    assert (gears == 1).float().mean().item() == pytest.approx(gear.probs[0].item(), abs=0.01)
    assert (pedals.mean().item(), pedals.std().item()) == pytest.approx((7, 2), abs=0.03)
    assert lamps.float().mean(0).tolist() == pytest.approx(lamp.probs[:, 1].tolist(), abs=0.01)
    expected = gear.log_prob(gears - 1) + pedal.log_prob(pedals[:, 0]) + lamp.log_prob(lamps).sum(1)
    torch.testing.assert_close(heads.likelihood(outputs, masks, [gears, pedals, lamps]).log_probs, expected)


def test_noise_is_held_for_noise_steps():
    with learning(Tank, noise_steps=3, envs=1, rollout_steps=7) as learner:
        learner.policy.actor_output.weight.detach().zero_()
        data, _ = collected(learner)
    assert (data.actions[0].flatten().diff() != 0).tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize(("ours", "theirs"), [(cells.GRU, torch.nn.GRUCell), (cells.LSTM, torch.nn.LSTMCell)])
def test_a_recurrent_layer_is_torchs_cell_with_its_state_cleared_between_episodes(ours, theirs):
    cell = theirs(4, 4).double()
    x = torch.randn(6, 3, 4, dtype=torch.float64, requires_grad=True)
    keep = (torch.arange(18).view(6, 3, 1) % 7 != 5).double()
    states = [torch.randn(3, 4 * ours.states).double()]
    for own, kept in zip(x, keep, strict=True):
        before = states[-1] * kept
        states.append(cell(own, before) if ours is cells.GRU else torch.cat(cell(own, before.chunk(2, 1)), 1))
    expected = torch.stack(states[1:])
    found = ours.apply(x @ cell.weight_ih.T + cell.bias_ih, states[0], cell.weight_hh, cell.bias_hh, keep)
    torch.testing.assert_close(found, (expected[..., :4], expected))
    gradients = (torch.autograd.grad(h.sin().sum(), [x, *cell.parameters()]) for h in (found[0], expected[..., :4]))
    torch.testing.assert_close(*gradients)
