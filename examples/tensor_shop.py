"""The shop of own_environment/shop.py as a tensor environment: a whole batch of shops steps in a few torch calls.

    actserve train a2c examples/own_environment/shop.py:Shop --tensor-env examples/tensor_shop.py:TensorShop --envs 128

The gymnasium version still gives the spaces and the step limit, and every evaluation and score.
"""

import torch

SHELF = 30


class TensorShop:
    """A state is two integers: the stock, and the day."""

    def __init__(self, device, price=3.0):  # the arguments after `device` are those of --env-kwargs
        self.price = price
        self.orders = torch.tensor([0, 10, 20], device=device)
        self.mean_demand = torch.tensor([4.0, 4, 4, 6, 12, 18, 2], device=device)

    def reset(self, count, generator):
        stock = torch.randint(10, (count,), generator=generator, device=self.orders.device)
        return torch.stack([stock, torch.zeros_like(stock)], 1)

    def observe(self, state):
        return {"stock": state[:, :1].float(), "day": state[:, 1]}

    def mask(self, state):
        return state[:, :1] + self.orders <= SHELF

    def step(self, state, action, generator):
        stock, day = state.unbind(1)
        order = self.orders[action]
        sold = torch.minimum(stock + order, torch.poisson(self.mean_demand[day], generator).long())
        stock = stock + order - sold
        day = (day + 1) % 7
        return torch.stack([stock, day], 1), self.price * sold - order - 0.2 * stock, day == 0
