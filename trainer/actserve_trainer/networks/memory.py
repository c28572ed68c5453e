"""A recurrent layer. A state of all zeros begins an episode."""

import torch
from torch import Tensor, nn

from actserve_trainer.networks.cells import GRU, LSTM
from actserve_trainer.networks.layers import orthogonal


class Recurrent(nn.Module):
    """A layer with ReLU, and then a GRU or an LSTM cell."""

    def __init__(self, kind: str, inputs: int, size: int) -> None:
        super().__init__()
        self.cell: type[GRU | LSTM] = LSTM if kind == "lstm" else GRU
        self.size = size
        self.state_size = size * self.cell.states
        self.embedding = orthogonal(nn.Linear(inputs, size))
        self.from_input = self._gates()
        self.from_state = self._gates()
        # The second gate of either kind keeps the old state. Units start out keeping it for 2 to 100 steps
        # (Tallec and Ollivier, 2018).
        keeping = torch.linspace(0, 4.6, size)
        bias = self.from_state.bias.detach()
        bias[size : 2 * size] = keeping
        if self.cell is LSTM:
            bias[:size] = -keeping  # and take in as much as they forget, as a GRU's do

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step: from [N, inputs] to [N, size], and the next state."""
        step = self.cell.step(self._input_share(x), state, self.from_state.weight, self.from_state.bias)
        return step.h, step.state

    def unroll(self, x: Tensor, state: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """From [T, N, inputs] to [T, N, size], and the state after each step. `keep` is 0 where an episode begins."""
        recurrent = self.from_state
        return self.cell.apply(self._input_share(x), state, recurrent.weight, recurrent.bias, keep)  # type: ignore[no-any-return, no-untyped-call]

    def _input_share(self, x: Tensor) -> Tensor:
        share: Tensor = self.from_input(self.embedding(x).relu())
        return share

    def _gates(self) -> nn.Linear:
        layer = nn.Linear(self.size, self.size * self.cell.gates)
        for gate in layer.weight.detach().chunk(self.cell.gates):
            nn.init.orthogonal_(gate)
        nn.init.zeros_(layer.bias)
        return layer
