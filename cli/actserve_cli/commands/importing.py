"""`actserve import FILE --name NAME`."""

import json as jsonlib
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from cyclopts import Parameter

from actserve_cli.extras import needs
from actserve_cli.gate_terms import GateTerms
from actserve_cli.options import DEFAULT_MODELS, Agents, Concurrency, EnvKwargs, Json, LeaveOut, Models, Others
from actserve_cli.publishing import announce
from actserve_cli.results import result
from actserve_cli.stages import stages
from actserve_cli.terminal import out, printable, show_logs
from actserve_policy.errors import InvalidInput
from actserve_policy.store import Store

with needs("trainer"):
    from actserve_trainer import importing
    from actserve_trainer.importing.conversion import Ambiguous, OutputKind, Spread
    from actserve_trainer.importing.publishing import SCORE_EPISODES
    from actserve_trainer.importing.sources import is_sb3_path

Names: TypeAlias = Annotated[list[str] | None, Parameter(consume_multiple=True)]


def import_policy(
    file: Path,
    /,
    *,
    name: str,
    env: str | None = None,
    env_kwargs: EnvKwargs = None,
    max_episode_steps: int | None = None,
    leave_out: LeaveOut = None,
    agents: Agents = None,
    others: Others = None,
    concurrency: Concurrency = None,
    models: Models = DEFAULT_MODELS,
    promote: bool = False,
    observation_space: str | None = None,
    action_space: str | None = None,
    masks: Annotated[bool | None, Parameter(negative="--no-masks")] = None,
    epsilon: float | None = None,
    score_episodes: int = SCORE_EPISODES,
    trust_pickle: Annotated[bool, Parameter(allow_config=False)] = False,
    vec_normalize: Path | None = None,
    no_vec_normalize: bool = False,
    frames: int | None = None,
    output: OutputKind | None = None,
    spread: Spread | None = None,
    graph_inputs: Names = None,
    graph_outputs: Names = None,
    graph_state: Names = None,
    entry_sizes: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    memory: Annotated[bool | None, Parameter(negative="--no-memory")] = None,
    json: Json = False,
) -> int:
    """Publish a policy that was trained elsewhere.

    Parameters
    ----------
    file
        An .onnx network, a TorchScript .pt, a Stable-Baselines3 .zip or its folder, or a Q-table as .npy, .json, .csv
        or .pkl.
    name
        The policy's name.
    env
        A gymnasium id, module:Id-v0, or file.py:factory. It gives the spaces, and the policy is scored in it.
    max_episode_steps
        Cut episodes off after this many steps. Default: the environment's own limit, or 10,000 if it has none.
    promote
        Make the new version live if it is no worse than the live one. With nothing live, it goes live anyway.
    observation_space
        For use without --env, in gymnasium's spelling: "Box(-1, 1, (3,))", "Dict(day=Discrete(7))".
    action_space
        For use without --env, in gymnasium's spelling: "Discrete(4)".
    masks
        Whether the policy was trained with action masks, and so needs one with every call.
    epsilon
        How often sampling from Q-values explores. Default: a DQN's last rate, and otherwise 0.
    score_episodes
        Episodes for the published score.
    trust_pickle
        Open files that hold pickles, as .zip, .pt and .pkl files do. A pickle can run any code.
    vec_normalize
        The file that VecNormalize.save wrote, if the model was trained under it. Default: the one beside it.
    no_vec_normalize
        Declare that the model's observations were not normalised.
    frames
        How many frames VecFrameStack joined, if the import asks. With 1, callers send what the model takes.
    output
        What a network's output means. Needed only if the import asks.
    spread
        Whether a Gaussian's second output is the standard deviation or its logarithm, if the import asks.
    graph_inputs
        The observation's entries, in the order of the network's inputs.
    graph_outputs
        Which of the network's outputs to use.
    graph_state
        An ONNX file's memory as INPUT=OUTPUT pairs. Needed only if the import asks.
    entry_sizes
        For a Godot policy from RLlib with several continuous entries in its action space: their sizes.
    memory
        Whether an ONNX file's recurrent layer keeps its state between steps, if the file has no input for it.
    """
    show_logs()
    if vec_normalize and no_vec_normalize:
        raise InvalidInput("--vec-normalize and --no-vec-normalize contradict each other")
    store = Store(models)
    options: dict[str, Any] = {
        "name": name,
        "env": env,
        "env_kwargs": env_kwargs,
        "max_episode_steps": max_episode_steps,
        "leave_out": leave_out,
        "agents": agents,
        "others": others,
        "concurrency": concurrency,
        "observation_space": observation_space,
        "action_space": action_space,
        "output": output,
        "spread": spread,
        "graph_inputs": graph_inputs,
        "graph_outputs": graph_outputs,
        "graph_state": graph_state,
        "entry_sizes": entry_sizes,
        "memory": memory,
        "vec_normalize": False if no_vec_normalize else vec_normalize,
        "frames": frames,
        "masks": masks,
        "epsilon": epsilon,
        "score_episodes": None if score_episodes == SCORE_EPISODES else score_episodes,
        "trust_pickle": trust_pickle or None,
    }
    options = {option: value for option, value in options.items() if value is not None}
    with result(json) as fields:
        try:
            with needs("sb3" if is_sb3_path(file) else "trainer"), stages(f"importing {name}") as enter:
                imported = importing.import_policy(file, models=store.blobs.location, on_progress=enter, **options)
        except Ambiguous as question:
            options |= {"models": None if str(models) == DEFAULT_MODELS else models}
            options |= {"promote": promote or None, "json": json or None}
            ways = (f"\nIf {case}:\n  {_command(file, {**options, **more})}" for case, more in question.answers.items())
            raise InvalidInput(f"{question.doubt}.{''.join(ways)}") from None
        described = imported.description
        out.print(printable(f"{name} imported from {file} ({described.algorithm})"))
        out.print(printable(f"  observations: {described.observation_space}"))
        out.print(
            f"  actions: {described.action_space}" + ("; every call needs a mask" if described.needs_mask else "")
        )
        if described.state:
            out.print("  memory: play it in episodes, or pass each answer's state to the next call")
        if score := described.score:
            out.print(f"  mean return {score.mean_return:.5g} over {score.episodes:,} episodes")
        return announce(
            store,
            name,
            imported.version,
            fields,
            promote=promote,
            terms=GateTerms(env=env, others=others, concurrency=concurrency),
        )


def _command(file: Path, options: Mapping[str, Any]) -> str:
    words = ["actserve", "import", str(file)]
    for option, value in options.items():
        flag = option.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [word for item in value for word in (f"--{flag}", str(item))]
        elif value is not None:
            words += [f"--{flag}", jsonlib.dumps(value) if isinstance(value, dict) else str(value)]
    return shlex.join(words)
