"""How many frames VecFrameStack put side by side, and on which axis."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Box, Leaf, Space, element_count
from actserve_trainer.importing.conversion import Ambiguous, ImportOptions
from actserve_trainer.importing.sb3.folders import SavedAgent


@dataclass(frozen=True)
class Frames:
    count: int
    wrapper: VecFrameStack | None = None
    """Set if the model was passed with its environment."""

    def axis(self, key: str | None, stacked: Leaf) -> int:
        """0 or -1, in the model's layout. Images are stacked by channel, which the library then puts first."""
        if self.wrapper is None:
            return 0 if len(stacked.shape) == 3 and stacked.dtype == np.uint8 and np.argmin(stacked.shape) == 0 else -1
        stacker: Any = self.wrapper.stacked_obs
        stacker = stacker if key is None else stacker.sub_stacked_observations[key]
        return 0 if stacker.channels_first or stacker.stacked_shape != stacked.shape else -1

    def one_of(self, key: str | None, stacked: Leaf) -> Leaf:
        """The space of one frame."""
        if self.count == 1:
            return stacked
        axis = self.axis(key, stacked)
        if not isinstance(stacked, Box) or not stacked.shape or stacked.shape[axis] % self.count:
            raise InvalidInput(f"the model's observation ({stacked}) is no stack of {self.count}: correct `frames=`")
        low, high = (bound.take(range(0, stacked.shape[axis], self.count), axis) for bound in stacked.bounds())
        return Box.of(low, high, low.shape, stacked.dtype)


def find_frames(model: BaseAlgorithm, own: Space, given: ImportOptions, agent: SavedAgent | None) -> Frames:
    """One frame means that callers send what the model takes, even if that is a stack."""
    wrapper = None if model.env is None else unwrap_vec_wrapper(model.env, VecFrameStack)
    assert isinstance(wrapper, VecFrameStack | None)
    known = wrapper.stacked_obs.n_stack if wrapper else agent.config.frames if agent and agent.config else None
    if given.frames is not None:
        if known is not None and given.frames not in (1, known):
            raise InvalidInput(f"the model was trained on {known} frames, not {given.frames}: leave out `frames=`")
        return Frames(given.frames, wrapper)
    if given.observation_space is None:
        return Frames(known or 1, wrapper)
    times, rest = divmod(element_count(own), element_count(given.observation_space))
    if known is None and times > 1 and not rest:
        raise Ambiguous(
            f"the model takes {times} times the values of an observation ({given.observation_space}), and its file"
            " does not say why",
            {
                "it was trained under VecFrameStack": {"frames": times},
                "it had other wrappers, which make() in file.py applies": {"env": "file.py:make"},
            },
        )
    return Frames(known if known and times > 1 else 1, wrapper)
