"""`--compile`: torch's compiler fuses the many small kernels of a method into a few."""

from typing import Any

import torch

from actserve_evaluation.environments.user_code import cause_of
from actserve_policy.errors import InvalidInput


def compile_method(owner: object, name: str) -> None:
    """For this object alone. It is compiled at its first call, and again for each new shape."""
    compiled = torch.compile(getattr(owner, name), dynamic=False)

    def call(*arguments: Any) -> Any:
        try:
            return compiled(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise InvalidInput(
                f"`compile=True` failed with {cause_of(error).splitlines()[0]}. It needs a C++ compiler, Python's"
                " headers, and a folder that libraries can be loaded from, which TORCHINDUCTOR_CACHE_DIR names"
            ) from error

    setattr(owner, name, call)
