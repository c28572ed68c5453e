"""ale-py's own batch of Atari games: `actserve train ppo atari.py:make --env-kwargs '{"game": "breakout"}'`."""

from ale_py.vector_env import AtariVectorEnv


def make(num_envs=16, game="pong"):
    # With rewards as the game gives them, a return is the game's score.
    return AtariVectorEnv(game, num_envs, reward_clipping=False)
