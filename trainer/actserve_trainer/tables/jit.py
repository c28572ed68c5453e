"""How the table code is compiled.

Nothing is cached on disk: numba's cache would run stale code after a function in another file changed.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from numba.extending import register_jitable

F = TypeVar("F", bound=Callable[..., Any])


def jitable(function: F) -> F:
    """Leaves a function plain Python, and lets compiled CPU and CUDA code call it."""
    # These functions allocate nothing, and counting references to their arrays would take most of the time.
    register_jitable(forceinline=True, _nrt=False)(function)
    return function
