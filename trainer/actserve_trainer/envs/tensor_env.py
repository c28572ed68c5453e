"""What a tensor environment is: a task as pure functions of a batch of states."""

from typing import Any, Protocol

import torch
from torch import Tensor


class TensorEnv(Protocol):
    """Made as `NAME(device, **env_kwargs)`. Time limits and resets are the trainer's job.

    A CUDA graph replays these methods without running their Python. So they must not change their arguments or `self`,
    read a tensor's value (`if`, `.item()`, indexing by a mask), or make a tensor from a list: do that in `__init__`.

    A task with masks adds `mask(state)`, giving [N, actions] booleans, unless its observation has an `action_mask`.
    """

    def reset(self, count: int, generator: torch.Generator) -> Tensor:
        """[count, ...] starting states, of any one dtype."""

    def step(self, state: Tensor, action: Any, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The next states, [N] rewards, and [N] booleans for termination.

        Actions are int64 or, for a Box, float32. Dict and Tuple actions have such a tensor at each leaf.
        """

    def observe(self, state: Tensor) -> Any:
        """The observations in gymnasium's vector layout: [N, ...], or tuples and dicts of such tensors."""
