"""torch's modules with quicker attributes.

torch finds a layer or a weight only after Python's own search has failed. That takes as long as a small layer's
arithmetic, and one step of a policy does it a dozen times.
"""

from typing import Any

from torch import Tensor, nn
from torch.nn.functional import linear


class Parent(nn.Module):
    """Stores child modules as plain attributes too.

    That is safe, since moving or tracing a module never replaces them.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(name, None)
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            vars(self)[name] = value


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weights: dict[str, Any] = self._parameters
        return linear(x, weights["weight"], weights["bias"])
