"""What changes in the settings when an environment has several agents."""

from typing import Any

from actserve_evaluation.environments.checking import CheckedEnv
from actserve_policy.actions import boxes
from actserve_policy.errors import InvalidInput
from actserve_trainer.settings.cloning import CloningSettings
from actserve_trainer.settings.networks import A2CSettings, NetworkSettings, PPOSettings
from actserve_trainer.settings.resolving import Settings, validated
from actserve_trainer.settings.run import RunSettings
from actserve_trainer.tables.settings import TableSettings

_PPO = {
    "steps": 3_000_000,
    "envs": 128,
    "rollout_steps": 32,
    "gae_lambda": 0.7,
    "hidden": (128, 128),
    "activation": "relu",
    "optimizer": "muon",
    "learning_rate": 0.002,
    "critic_learning_rate": 0.002,
    "epochs": 4,
    "minibatches": 4,
    "entropy_bonus": 0.01,
    "eval_episodes": 128,
    "score_episodes": 500,
}
_SELF_PLAY = {
    "steps": 6_000_000,
    "hidden": (256, 128),
    "learning_rate": 0.004,
    "critic_learning_rate": 0.004,
    "discount": 1,
    "gae_lambda": 0.5,
    "entropy_bonus": 0.3,  # it spreads play over the positions that other opponents will bring about
    "final_entropy_bonus": 0.03,
    "anchor_weight": 0.2,
    "eval_episodes": 500,
    "score_episodes": 1000,
}
_LONG_SELF_PLAY = 2_000_000
_LARGE_UPDATES = {"rollout_steps": 128, "epochs": 5, "minibatches": 8}


def on_a_game(settings: Settings, env: CheckedEnv) -> Settings:
    """What is set stays, so a resumed run keeps all its settings."""
    _check_fits(settings, env)
    own = settings.model_dump(exclude_unset=True)
    defaults: dict[str, Any] = {}
    if isinstance(settings, PPOSettings):
        defaults = _for_ppo(settings, env, own)
    elif isinstance(settings, TableSettings):
        defaults = {"envs": 16}
    return validated(type(settings), defaults | own)


def _for_ppo(settings: PPOSettings, env: CheckedEnv, own: dict[str, Any]) -> dict[str, Any]:
    assert env.game
    has_counts = any(box.bounds()[1].max(initial=0) > 1 for box in boxes(env.facts.observation_space))
    defaults: dict[str, Any] = _PPO | {"cell_bits": has_counts}
    if settings.self_play:
        defaults |= _SELF_PLAY
        if (defaults | own)["steps"] >= _LONG_SELF_PLAY:
            defaults |= _LARGE_UPDATES
    elif env.game.time_limit:  # looking far past the end of every episode only adds noise
        defaults["discount"] = round(min(0.99, max(0.9, 1 - 2 / env.game.time_limit)), 3)
    return defaults


def _check_fits(settings: RunSettings, env: CheckedEnv) -> None:
    assert env.game
    name = env.maker.id
    if env.game.roster.opposed and not settings.seating.self_play and not isinstance(settings, CloningSettings):
        raise InvalidInput(
            f"what one side wins in {name}, the others lose, so its agents are no team: train ppo with"
            " `self_play=True`, or name an opponent in `others=`"
        )
    if isinstance(settings, TableSettings) and settings.learners > 1:
        raise InvalidInput(f"`learners=` is for one agent, but {name} has several")
    if isinstance(settings, NetworkSettings) and settings.tensor_env not in ("auto", "off"):
        raise InvalidInput(f"{name} has several agents, which `tensor_env=` cannot stand for")
    if isinstance(settings, A2CSettings) and (settings.whole_episodes or settings.noise_steps > 1):
        raise InvalidInput(f"monte-carlo returns and `noise_steps=` are for one agent, but {name} has several")
