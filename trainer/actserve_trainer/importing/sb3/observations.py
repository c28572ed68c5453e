"""What happens to an observation before a Stable-Baselines3 policy sees it.

Images are transposed. Then VecNormalize scales and VecFrameStack adds earlier frames, in either order.
"""

import logging
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import StackedObservations, VecNormalize, VecTransposeImage, unwrap_vec_wrapper

from actserve_evaluation.environments.spaces import from_gymnasium
from actserve_policy.description import StateTensor
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array, Box, Dict, Leaf, Space, unflatten
from actserve_trainer.importing.given_spaces import mismatch
from actserve_trainer.importing.sb3.frames import Frames

logger = logging.getLogger(__name__)


class Preparation(torch.nn.Module):
    """From the leaves of raw observations, which fit `space`, to the observation that the policy takes.

    Its `state` is the earlier frames of each leaf, oldest first. As in VecFrameStack, zeros fill them at the start.
    """

    def __init__(
        self, model: BaseAlgorithm, own: Space, statistics: VecNormalize | None, frames: Frames, wanted: Space | None
    ) -> None:
        super().__init__()
        self._own = own
        self._count = frames.count
        self._statistics = statistics if statistics is not None and statistics.norm_obs else None
        self._moments = {}
        stacked = by_key(own)
        raw = {key: frames.one_of(key, leaf) for key, leaf in stacked.items()}
        self._axes = {key: frames.axis(key, leaf) for key, leaf in stacked.items() if frames.count > 1}
        self._scales_frames = True
        if (scaling := self._statistics) is not None:
            for key, rms in by_key(scaling.obs_rms).items():
                if None in raw and key is not None:
                    raise InvalidInput(
                        "the statistics are for a Dict, but the model takes one array. If it is a HER agent of"
                        " Stable-Baselines3 1.0, whose ObsDictWrapper joined the entries, export its actor with that"
                        " wrapper and the statistics to ONNX. Otherwise pass the model's own with `vec_normalize=`"
                    )
                if key not in raw or rms.mean.shape not in (raw[key].shape, stacked[key].shape):
                    raise InvalidInput(
                        f"the statistics have shape {list(rms.mean.shape)}, which does not fit the model's observations"
                        f" ({own}). Pass the model's own with `vec_normalize=`, or `frames=` if VecFrameStack followed"
                    )
                self._scales_frames = rms.mean.shape == raw[key].shape
                self._moments[key] = torch.tensor(rms.mean), torch.tensor(np.sqrt(rms.var + scaling.epsilon))
                # VecNormalize replaces the space of an image by that of its scaled values.
                if raw[key] == Box.of(-scaling.clip_obs, scaling.clip_obs, raw[key].shape) and len(rms.mean.shape) == 3:
                    seen = by_key(vars(scaling).get("old_obs")).get(key)
                    if seen is None or seen.dtype == np.uint8:
                        raw[key] = _image(raw[key].shape)
        self.space = _served_space(model, raw, wanted)
        served = by_key(self.space)
        self._transposed = {key for key, leaf in raw.items() if served[key].shape != leaf.shape}
        self.state: tuple[StateTensor, ...] = ()
        for i, (key, axis) in enumerate(self._axes.items()):
            shape = list(raw[key].shape)
            shape[axis] *= frames.count - 1
            dtype = "uint8" if stacked[key].dtype == np.uint8 else "float32"
            self.state += (StateTensor(name=f"frames_{i}", shape=tuple(shape), dtype=dtype),)

    def forward(
        self, observations: Sequence[torch.Tensor], earlier: Sequence[torch.Tensor]
    ) -> tuple[Any, list[torch.Tensor]]:
        parts = by_key(unflatten(self.space, iter(observations)))
        for key in self._transposed:
            parts[key] = parts[key].permute(0, 3, 1, 2)
        if self._scales_frames:
            self._scale(parts)
        kept = []
        for (key, axis), frames in zip(self._axes.items(), earlier, strict=True):
            dim = 1 if axis == 0 else -1
            size = parts[key].shape[dim]
            parts[key] = torch.cat([frames, parts[key].to(frames.dtype)], dim)
            kept.append(parts[key].narrow(dim, size, frames.shape[dim]))
        if not self._scales_frames:
            self._scale(parts)
        return self._whole(parts), kept

    def by_sb3(self, observations: Sequence[Array], earlier: Sequence[Array]) -> tuple[Any, list[Array]]:
        """The same as `forward`, by the library's own code."""
        parts = by_key(unflatten(self.space, iter(observations)))
        for key in self._transposed:
            parts[key] = VecTransposeImage.transpose_image(parts[key])
        if self._statistics is not None and self._scales_frames:
            parts = by_key(self._statistics.normalize_obs(self._whole(parts)))
        kept = []
        for (key, axis), frames in zip(self._axes.items(), earlier, strict=True):
            rows, *shape = parts[key].shape
            space = gymnasium.spaces.Box(0, 1, shape, frames.dtype.type)
            stacker: Any = StackedObservations(rows, self._count, space, "first" if axis == 0 else "last")
            newest = np.s_[:, shape[0] :] if axis == 0 else np.s_[..., shape[-1] :]
            stacker.stacked_obs[newest] = frames
            parts[key] = stacker.update(parts[key], np.zeros(rows, bool), [{}] * rows)[0]
            kept.append(parts[key][newest])
        if self._statistics is not None and not self._scales_frames:
            return self._statistics.normalize_obs(self._whole(parts)), kept
        return self._whole(parts), kept

    def _scale(self, parts: dict[Any, torch.Tensor]) -> None:
        for key, (mean, std) in self._moments.items():
            assert self._statistics is not None
            limit = float(self._statistics.clip_obs)
            parts[key] = ((parts[key].double() - mean) / std).float().clamp(-limit, limit)

    def _whole(self, parts: dict[Any, Any]) -> Any:
        return unflatten(self._own, (parts[key] for key in by_key(self._own)))


def by_key(value: Any) -> dict[Any, Any]:
    """Stable-Baselines3 takes one leaf, here keyed None, or a flat dict of them."""
    parts = value.entries if isinstance(value, Dict) else value
    return dict(parts) if isinstance(parts, dict) else {None: parts}


def _image(shape: Sequence[int]) -> Box:
    return Box.of(0, 255, shape, np.uint8)


def _served_space(model: BaseAlgorithm, raw: dict[Any, Leaf], wanted: Space | None) -> Space:
    """A model only knows its images with the channels first, though most environments put them last."""
    native = raw[None] if None in raw else Dict(dict(raw))
    transposed = {
        key: _image((*leaf.shape[1:], leaf.shape[0]))
        for key, leaf in raw.items()
        if len(leaf.shape) == 3 and leaf == _image(leaf.shape)
    }
    transposer = None if model.env is None else unwrap_vec_wrapper(model.env, VecTransposeImage)
    if wanted is None:
        if transposed and model.env is None:
            logger.info("images are taken as in the model (%s); pass `env=` if yours have channels last", native)
        outer = by_key(from_gymnasium(transposer.venv.observation_space)) if transposer else {}
        last = {key for key in transposed if key in outer and outer[key].shape[:2] == transposed[key].shape[:2]}
        parts = (transposed[key] if key in last else leaf for key, leaf in raw.items())
        return Dict(dict(zip(raw, parts, strict=True))) if isinstance(native, Dict) else next(parts)
    offered = by_key(wanted)
    if offered.keys() != raw.keys() or not all(
        offered[key] == transposed.get(key) or _same_values(leaf, offered[key]) for key, leaf in raw.items()
    ):
        raise mismatch("observation", native, "the model", wanted)
    return wanted


def _same_values(own: Leaf, offered: Space) -> bool:
    """Other bounds are accepted, as environments revise theirs. But [-1, 1] or [0, 1] throughout implies rescaling."""
    if not (isinstance(own, Box) and isinstance(offered, Box) and own.dtype.kind == offered.dtype.kind == "f"):
        return own == offered
    bounds = (own.low, own.high)
    others = (offered.low, offered.high)
    rescaled = bounds in (((-1,), (1,)), ((0,), (1,))) and others not in (bounds, ((-np.inf,), (np.inf,)))
    return own.shape == offered.shape and not rescaled
