"""Models of Stable-Baselines3, with all that `predict` and VecNormalize do around the network."""

from dataclasses import replace

import numpy as np
from sb3_contrib import TRPO, MaskablePPO
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.base_class import BaseAlgorithm

from actserve_evaluation.environments.spaces import action_space_from_gymnasium, from_gymnasium
from actserve_policy.bundle import NETWORK
from actserve_policy.errors import InvalidInput, listed
from actserve_policy.heads import head_for
from actserve_policy.spaces import Array, Box, Space, choices, element_count, leaves
from actserve_trainer.importing.conversion import Ambiguous, Converted, ImportOptions, explaining
from actserve_trainer.importing.given_spaces import mismatch, spelling
from actserve_trainer.importing.networks.torch_export import export, frozen_copy
from actserve_trainer.importing.sb3.actor import ExportedActor
from actserve_trainer.importing.sb3.algorithms import name_of
from actserve_trainer.importing.sb3.files import load_model
from actserve_trainer.importing.sb3.folders import SavedAgent
from actserve_trainer.importing.sb3.frames import find_frames
from actserve_trainer.importing.sb3.observations import Preparation
from actserve_trainer.importing.sb3.vec_normalize import find_statistics
from actserve_trainer.importing.sequences import sample_steps
from actserve_trainer.onnx.graphs import serialised


def convert_agent(agent: SavedAgent, given: ImportOptions) -> Converted:
    model = load_model(agent.file)
    if agent.config and agent.config.wrappers:
        _check_wrappers_are_known(model, agent, given)
    return convert_sb3(model, given, agent)


def convert_sb3(model: BaseAlgorithm, given: ImportOptions, agent: SavedAgent | None = None) -> Converted:
    algorithm = name_of(model)
    own_space = from_gymnasium(model.observation_space)
    action_space = action_space_from_gymnasium(model.action_space)
    _check_starts(own_space, action_space)
    if isinstance(action_space, Box) and action_space.dtype.kind != "f":
        raise InvalidInput(
            f"the model's action space ({action_space}) holds integers, but Stable-Baselines3 does not round its"
            " actions: train and import it behind a wrapper that takes floats"
        )
    if given.action_space is not None and given.action_space != action_space:
        raise mismatch("action", action_space, "the model", given.action_space)
    statistics = find_statistics(model, own_space, given, agent)
    frames = find_frames(model, own_space, given, agent)
    preparation = Preparation(model, own_space, statistics, frames, given.observation_space)
    space = preparation.space
    # Rewards that VecNormalize scaled leave the critic's values in other units.
    raw_rewards = not statistics.norm_reward if statistics else model._last_original_obs is None
    has_value = raw_rewards and isinstance(model, A2C | PPO | TRPO | MaskablePPO)
    actor = ExportedActor(frozen_copy(model.policy), action_space, preparation, has_value)

    def forward(inputs: list[Array]) -> dict[str, Array]:
        with explaining("the model fails on an observation"):
            return actor.by_sb3(inputs)

    samples = sample_steps(space, actor.state, forward)
    names = [path for path, _ in leaves(space)] + [tensor.input_name for tensor in actor.state]
    traced = {name: values[:3] for name, values in zip(names, samples, strict=True)}
    converted = Converted(
        algorithm=algorithm,
        observation_space=space,
        action_space=action_space,
        output=actor.output,
        model=(NETWORK, serialised(export(actor, traced, actor.names, any_batch=True))),
        forward=forward,
        epsilon=getattr(model, "exploration_rate", 0.0),
        masked=isinstance(model, MaskablePPO),
        settings={"timesteps": int(model.num_timesteps), "vec_normalize": statistics is not None}
        | ({"frames": frames.count} if frames.count > 1 else {}),
        state=actor.state,
    )
    greedy = head_for(converted.describe()).greedy(list(forward(samples).values()), None)
    if np.isclose(greedy, actor.predict(samples), rtol=1e-4, atol=1e-4).mean() < 0.9:  # near ties may fall either way
        raise InvalidInput(
            "the model's policy chooses actions in a way of its own, which the export would not follow:"
            " import a torch module that gives its action instead"
        )
    return converted


def _check_wrappers_are_known(model: BaseAlgorithm, agent: SavedAgent, given: ImportOptions) -> None:
    """Callers must apply the training wrappers. Naming a factory, or the wrapped observation's space, confirms that."""
    assert agent.config is not None
    space = from_gymnasium(model.observation_space)
    frames = find_frames(model, space, replace(given, observation_space=None), agent)
    sent = frames.one_of(None, space) if isinstance(space, Box) else space
    source = given.task.make_env.source if given.task else None
    named = given.observation_space is not None and (not isinstance(source, str) or ".py:" in source)
    if not named or element_count(given.observation_space or sent) not in (element_count(sent), element_count(space)):
        raise Ambiguous(
            f"the model was trained behind {listed(agent.config.wrappers)}, which a bundle cannot reproduce, so every"
            " caller must apply the same to its environment",
            {
                "they will, and so does make() in file.py": {"env": "file.py:make"},
                "they will, and you need no score": {"observation_space": spelling(sent)}
                | ({"env": None} if given.task else {}),
            },
        )


def _check_starts(observation_space: Space, action_space: Space) -> None:
    for path, leaf in [*leaves(observation_space), *leaves(action_space, "action")]:
        if any(choices(leaf)[1]):
            raise InvalidInput(
                f"the model's {path} space ({leaf}) does not start at 0. Stable-Baselines3 ignores the start, so the"
                " model has not learnt that space: train and import it behind a wrapper that counts from 0"
            )
