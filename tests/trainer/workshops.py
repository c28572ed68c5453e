"""The task of examples/workshop.py, whose actions are a Dict, and its tensor version."""

import torch

from tests.commands import ROOT

FILE = ROOT / "examples" / "workshop.py"
WORKSHOP = f"{FILE}:Workshop"
TENSOR_WORKSHOP = f"{__file__}:TensorWorkshop"


class TensorWorkshop:
    """A state is the hardness, the thickness, the tool that is away, and the pieces done."""

    def __init__(self, device):
        self.device = device

    def reset(self, count, generator):
        drawn = torch.rand(count, 3, generator=generator, device=self.device)
        return torch.cat([drawn[:, :2], (3 * drawn[:, 2:]).floor(), torch.zeros_like(drawn[:, :1])], 1)

    def step(self, state, action, generator):
        hardness, thickness, away, done = state.unbind(1)
        feed, coolant = action["cut"]
        rewards = 1 - (feed[:, 0] - 1.5 + thickness).abs() + (coolant == (hardness > 0.5))
        rewards = rewards + (action["tool"] == 2 - (away == 2).long()) - 9 * (action["tool"] == away)
        return torch.cat([self.reset(len(state), generator)[:, :3], done[:, None] + 1], 1), rewards, done == 4

    def observe(self, state):
        return state[:, :2]

    def mask(self, state):
        return {"tool": torch.arange(3, device=self.device) != state[:, 2:3]}
