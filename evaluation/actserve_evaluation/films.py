"""An episode played again, as the frames that its environment draws."""

import math
from typing import NamedTuple

from actserve_evaluation.environments.instance import Instance
from actserve_evaluation.episodes import Batch, Outcome, actor_of
from actserve_evaluation.games.player import player_for
from actserve_evaluation.scoring import Evaluation
from actserve_policy.interface import Policy
from actserve_policy.spaces import Array

MOST_FRAMES = 50


class Film(NamedTuple):
    outcome: Outcome
    frames: list[Array]
    """[height, width, 3] bytes, from the first observation to the last."""
    steps_per_frame: int
    steps_per_second: float


def film(policy: Policy, evaluation: Evaluation, episode: Array) -> Film | None:
    """One of the evaluation's episodes as its environment draws it, if it can."""
    env = evaluation.checked
    if env.facts.frames_per_second is None:
        return None
    decide = actor_of(policy, sample=evaluation.sample)
    stride = math.ceil(episode["length"] / MOST_FRAMES)
    frames: list[Array] = []
    with player_for(env, env.pool(render_mode="rgb_array"), 1) as player:

        def draw() -> None:
            frames.append(player.pool.call(0, Instance.render))

        def act(batch: Batch) -> Array:
            if batch.steps[0] % stride == 0 and len(frames) < MOST_FRAMES:
                draw()
            return decide(batch)

        (outcome,) = player.play(act, [int(episode["seed"])])
        draw()
        return Film(outcome, frames, stride, env.facts.frames_per_second)
