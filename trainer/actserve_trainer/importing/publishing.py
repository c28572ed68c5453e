"""From a source to a published version: convert it, play it, take probes from it, and publish."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np

from actserve_evaluation.environments.making import EnvMaker, EnvSource
from actserve_evaluation.environments.space_spelling import SpaceLike, read_space
from actserve_evaluation.episodes import Batch, Player, row_of
from actserve_policy.bundle import Bundle, probe_model
from actserve_policy.bundle.manifest import Probe
from actserve_policy.bundle.probes import Outputs
from actserve_policy.description import Description, Score, Seating
from actserve_policy.errors import BrokenBundle, InvalidInput, brief
from actserve_policy.spaces import Array, Space, mask_size, unflatten
from actserve_policy.store import Store, check_name
from actserve_trainer.envs.seeds import selection_seeds
from actserve_trainer.envs.task import Task
from actserve_trainer.importing.conversion import Ambiguous, Converted, ImportOptions, OutputKind, Spread
from actserve_trainer.importing.given_spaces import check_same, random_leaves
from actserve_trainer.importing.normalized import convert_for_raw_observations
from actserve_trainer.importing.sequences import check_episodes, served_outputs
from actserve_trainer.run.provenance import provenance_of
from actserve_trainer.run.scoring import greedy_actor, probe_count, score_and_sample

SCORE_EPISODES = 100
_MASK_EPISODES = 50


@dataclass(frozen=True)
class Imported:
    name: str
    version: int
    description: Description


def import_policy(
    source: Any,
    *,
    name: str,
    models: str | os.PathLike[str] = "models",
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    max_episode_steps: int | None = None,
    leave_out: Sequence[str] = (),
    agents: Sequence[str] = (),
    others: Sequence[str] = (),
    concurrency: int | None = None,
    observation_space: SpaceLike | None = None,
    action_space: SpaceLike | None = None,
    output: OutputKind | None = None,
    spread: Spread | None = None,
    graph_inputs: Sequence[str] = (),
    graph_outputs: Sequence[str] = (),
    graph_state: Sequence[str] = (),
    entry_sizes: Sequence[int] = (),
    memory: bool | None = None,
    vec_normalize: Any = None,
    frames: int | None = None,
    masks: bool | None = None,
    epsilon: float | None = None,
    score_episodes: int = SCORE_EPISODES,
    trust_pickle: bool = False,
    on_progress: Callable[[str], None] = lambda stage: None,
) -> Imported:
    """Publishes a file, a Q-table, a torch module or a Stable-Baselines3 model as the next version of `name`.

    Args:
        env: Gives the spaces, names, a score, and real observations for the probes.
        leave_out: Entries of the environment's Dict observation that the policy does not take.
        agents, others: With several agents: those that the policy plays, and who plays the rest.
        concurrency: The most instances of the environment that are open at once.
        observation_space, action_space: For use without `env`: gymnasium spaces, or text such as "Discrete(4)".
        output: What a network's output means, unless that is certain.
        spread: Whether a Gaussian's second output is the standard deviation or its logarithm, unless that is certain.
        graph_inputs: The observation's entries, in the order of an ONNX file's inputs.
        graph_outputs: Which of a network's outputs to use.
        graph_state: An ONNX file's memory as "INPUT=OUTPUT" pairs, unless the names tell.
        entry_sizes: For a Godot policy from RLlib with several continuous entries in its action space: their sizes.
        memory: Whether an ONNX file's recurrent layer keeps its state from step to step, if that state is no input.
        vec_normalize: A VecNormalize or its file, or False if the model's observations were not normalised.
        frames: How many frames VecFrameStack joined, unless that is known. With 1, callers send what the model takes.
        masks: Whether the policy was trained with action masks, and so needs one with every call.
        epsilon: How often `sample` explores, for Q-values. Default: a DQN's last rate, and otherwise 0.
        trust_pickle: Open files that hold pickles, and so can run any code.
        on_progress: Called with a few words on what is being done.
    """
    store = Store(models)
    check_name(name)
    for option, value, fitting in (("output", output, get_args(OutputKind)), ("spread", spread, get_args(Spread))):
        if value not in (None, *fitting):
            raise InvalidInput(f"{option} is {brief(value)}, but one of {', '.join(fitting)} is needed")
    for option, count in (("score_episodes", score_episodes), ("frames", frames)):
        if count is not None and count < 1:
            raise InvalidInput(f"`{option}=` is {count}, but at least 1 is needed")
    if env is None and (env_kwargs or max_episode_steps is not None or leave_out):
        raise InvalidInput("`env_kwargs=`, `max_episode_steps=` and `leave_out=` need `env=`")
    if env is None and (agents or others):
        raise InvalidInput("`agents=` and `others=` need `env=`")
    make_env = None
    if env is not None:
        seating = Seating(agents=tuple(_names(agents)), others=tuple(_names(others)))
        make_env = EnvMaker(
            env, env_kwargs or {}, max_episode_steps, _names(leave_out), seating=seating, find_policy=store.load
        )
    on_progress("checking the environment" if make_env else "starting")
    task = Task.inspect(make_env, masks is not False, concurrency) if make_env else None
    provenance = provenance_of(task.env) if task else None
    observations = _space("observation", observation_space, task.observation_space if task else None)
    actions = _space("action", action_space, task.action_space if task else None)
    given = ImportOptions(
        task=task,
        observation_space=observations,
        action_space=actions,
        output=output,
        spread=spread,
        graph_inputs=_names(graph_inputs),
        graph_outputs=_names(graph_outputs),
        graph_state=_names(graph_state),
        entry_sizes=entry_sizes,
        memory=memory,
        vec_normalize=vec_normalize,
        frames=frames,
        trust_pickle=trust_pickle,
    )
    on_progress("converting the policy")
    converted = convert_for_raw_observations(source, given)
    store.check_publishable(name, converted.observation_space, converted.action_space)

    masked = converted.masked if masks is None else masks
    chosen: dict[str, Any] = {"needs_mask": bool(masked)} | ({} if epsilon is None else {"epsilon": epsilon})
    settings = dict(converted.settings) | ({"file": Path(source).name} if isinstance(source, str | os.PathLike) else {})
    try:
        on_progress("comparing it with its source")
        if converted.state:
            check_episodes(converted, converted.describe())
        if task is None:
            description = converted.describe(**chosen)
            probes = _random_probes(converted, description)
        else:
            facts = task.env.facts
            chosen |= {
                "env": task.spec,
                "sample": task.needs_sampling,
                "action_names": facts.action_names or converted.action_names,
                "observation_names": facts.observation_names or converted.observation_names,
            }
            on_progress(f"scoring it over {score_episodes:,} episodes")
            score, probes = _play(converted, converted.describe(**chosen), task, masked, score_episodes)
            description = converted.describe(**chosen, score=score)
        bundle = Bundle.build(description, converted.model, probes, settings=settings, provenance=provenance)
        return Imported(name, store.publish(name, bundle), description)
    except BrokenBundle as error:
        raise InvalidInput(f"the policy cannot be served as it is: {error}") from None


def _names(names: Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _space(kind: str, direct: SpaceLike | None, of_env: Space | None) -> Space | None:
    space = of_env if direct is None else read_space(direct, sort_keys=kind != "action")
    return space if of_env is None else check_same(kind, of_env, "the environment", space)


def _play(
    converted: Converted, description: Description, task: Task, masked: bool | None, episodes: int
) -> tuple[Score, list[Probe]]:
    if masked and not task.masked:
        raise InvalidInput(
            f"the policy needs action masks, but {task.spec.id} gives none: name an environment that does,"
            " or pass `masks=False` if it was trained without"
        )
    outputs = served_outputs(converted, description)
    with task.player() as player:
        if masked is None and task.masked:
            _check_masks_are_not_missed(player, description, outputs)
        score, seen = score_and_sample(player, description, outputs, episodes)
    masks = [probe.mask for probe in seen] if masked else None
    return score, probe_model(description, converted.forward, [probe.observation for probe in seen], masks)


def _check_masks_are_not_missed(player: Player, description: Description, outputs: Outputs) -> None:
    """A policy that learnt with masks never learnt to avoid what they forbid, and fails without them."""
    free = greedy_actor(description, outputs)
    masked = greedy_actor(description.model_copy(update={"needs_mask": True}), outputs)
    forbidden_in: set[int] = set()  # the seeds of episodes in which the best action was a forbidden one

    def act(batch: Batch) -> Array:
        actions = masked(batch)
        forbidden_in.update(batch.seeds[(free(batch) != actions).reshape(len(actions), -1).any(axis=1)].tolist())
        return actions

    player.returns(act, selection_seeds(_MASK_EPISODES))
    if len(forbidden_in) > _MASK_EPISODES // 10:
        raise Ambiguous(
            f"in {len(forbidden_in)} of {_MASK_EPISODES} episodes the policy's best action was one that the"
            " environment's mask forbids",
            {"it was trained with masks": {"masks": True}, "it is to be served without": {"masks": False}},
        )


def _random_probes(converted: Converted, description: Description) -> list[Probe]:
    space = description.observation_space
    count = probe_count(space)
    batch = unflatten(space, iter(random_leaves(space, count)))
    masks = [np.ones(mask_size(description.action_space))] * count if description.needs_mask else None
    return probe_model(description, converted.forward, [row_of(space, batch, i) for i in range(count)], masks)
