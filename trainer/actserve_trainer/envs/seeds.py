"""Keeps apart the seeds that environments are reset with, so that no score comes from an episode seen before.

Users' evaluations count up from 0. Everything here fits 31 bits, which some simulators need.
"""

_SCORING = 1_000_000_000
_SELECTION = 1_020_000_000
_RESCORING = 1_050_000_000
_TRAINING = 2**30
_STRIDE = 663_608_943  # odd, so its multiples visit all 2^30 training seeds; 2^30 / φ, so runs start far apart


def scoring_seeds(episodes: int) -> range:
    return range(_SCORING, _SCORING + episodes)


def selection_seeds(episodes: int) -> range:
    return range(_SELECTION, _SELECTION + episodes)


def rescoring_seeds(episodes: int) -> range:
    """For a policy that was chosen by its score."""
    return range(_RESCORING, _RESCORING + episodes)


def training_seed(run_seed: int, episode: int) -> int:
    """The seed for a run's episode-th reset. Seeding every reset lets a resumed run play the same episodes."""
    return _TRAINING + (run_seed * _STRIDE + episode) % 2**30
