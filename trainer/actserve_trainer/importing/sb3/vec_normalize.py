"""Finds the VecNormalize statistics of a model, and asks about one that may have been trained with some."""

import logging
import os
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.spaces import Box, Space, leaves
from actserve_trainer.importing.conversion import Ambiguous, ImportOptions
from actserve_trainer.importing.pickles import allow_code
from actserve_trainer.importing.sb3.files import load_statistics
from actserve_trainer.importing.sb3.folders import SavedAgent
from actserve_trainer.importing.sb3.observations import by_key

logger = logging.getLogger(__name__)


def find_statistics(
    model: BaseAlgorithm, space: Space, given: ImportOptions, agent: SavedAgent | None
) -> VecNormalize | None:
    """`space` is the model's own observation space."""
    statistics = given.vec_normalize
    attached = model.get_vec_normalize_env()
    if statistics is False:
        if attached is not None and attached.norm_obs:
            raise InvalidInput("the model's own environment normalises observations: leave out `vec_normalize=False`")
        return None
    wrapped = _was_wrapped(model)
    if statistics is None:
        statistics = attached
    if statistics is None:
        if wrapped is False or not any(isinstance(leaf, Box) for _, leaf in leaves(space)):
            return None
        if agent and agent.config and not agent.config.normalized:
            return None
        if not (agent and agent.statistics):
            raise _question(certain=bool(wrapped or (agent and agent.config)))
        statistics = agent.statistics
        logger.info("observations are normalised by %s", statistics)
    if isinstance(statistics, str | os.PathLike):
        allow_code(statistics, given)
        statistics = load_statistics(Path(statistics))
    if not isinstance(statistics, VecNormalize):
        raise InvalidInput(f"the statistics are {brief(statistics)}, but a VecNormalize is needed")
    if model.num_timesteps and wrapped is False:
        raise InvalidInput(
            "the model was not trained under VecNormalize, so these statistics would change its answers:"
            " leave out `vec_normalize=`"
        )
    moments = by_key(statistics.obs_rms).values() if statistics.norm_obs else ()
    if model.num_timesteps and any(np.all(moment.count < 1) for moment in moments):
        raise InvalidInput(
            "this VecNormalize has seen no observation, so the model was not trained under it:"
            " pass the file that VecNormalize.save wrote with `vec_normalize=`"
        )
    return statistics


def _was_wrapped(model: BaseAlgorithm) -> bool | None:
    """Whether it was trained under VecNormalize, or None if the model does not tell.

    On-policy algorithms keep `_last_original_obs` only under it. Off-policy ones always do.
    """
    if not isinstance(model, OffPolicyAlgorithm):
        return model._last_original_obs is not None
    if not model.num_timesteps:
        return False
    if model.env is not None and model._last_obs is not None:  # loading with an environment clears `_last_obs`
        return model.get_vec_normalize_env() is not None
    return None


def _question(certain: bool) -> Ambiguous:
    doubt = (
        "the model was trained under VecNormalize, and would answer wrongly without its statistics"
        if certain
        else "the model does not say whether it was trained under VecNormalize, and no statistics lie beside it"
    )
    return Ambiguous(
        doubt,
        {
            "observations were normalised, and VecNormalize.save wrote FILE": {"vec_normalize": "FILE"},
            "only rewards were" if certain else "they were not": {"vec_normalize": False},
        },
    )
