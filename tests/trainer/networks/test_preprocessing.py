import pytest
import torch

from actserve_trainer.data.trajectory import Trajectory, restarted
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.settings.networks import PPOSettings
from tests.trainer.networks.test_policy import CAMERA

SLOTS = 6


def observed(*shape):
    return [torch.randint(256, (*shape, 16, 16), dtype=torch.uint8), torch.randn(*shape, 2)]


@pytest.mark.parametrize("frames", [2, 5])
@pytest.mark.parametrize("steps", [1, 3, 20])
def test_a_whole_rollout_gets_the_inputs_that_its_steps_got_in_play(frames, steps):
    torch.manual_seed(0)
    policy = PolicyNetwork(CAMERA, PPOSettings(frames=frames, hidden=(4,)))
    preprocessor = policy.preprocessor
    preprocessor.observe(observed(10))
    state = policy.initial_state(SLOTS)
    for slot in range(SLOTS):  # so that the slots' episodes begin at different times
        _, state = preprocessor(observed(SLOTS), state)
        state = restarted(state, torch.arange(SLOTS) == slot)
    ended = torch.rand(steps, SLOTS) < 0.25
    final_observations = observed(steps * SLOTS)
    data = Trajectory(
        observations=observed(steps, SLOTS),
        masks=None,
        actions=[],
        rewards=torch.zeros(steps, SLOTS),
        terminated=torch.zeros_like(ended),
        truncated=ended,
        final_indices=torch.arange(steps * SLOTS),
        final_observations=final_observations,
        first_state=state,
    )

    played = []
    finals = []
    for step in range(steps):
        inputs, state = preprocessor([leaf[step] for leaf in data.observations], state)
        played.append(inputs)
        finals.append(preprocessor([leaf.split(SLOTS)[step] for leaf in final_observations], state)[0])
        state = restarted(state, ended[step])

    expected = [[torch.cat(parts) for parts in zip(*inputs, strict=True)] for inputs in (played, finals)]
    torch.testing.assert_close(preprocessor.unroll(data), expected, atol=0, rtol=0)
