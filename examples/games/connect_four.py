"""Play Connect Four in the terminal against a served policy. docs/games.md trains and serves one.

python connect_four.py [--server HOST:PORT] [--policy NAME] [--second]
"""

import argparse
import random

import pettingzoo

from actserve_client import Client

ROWS = 6
COLUMNS = 7


class TwoMovesAhead:
    """A rule to measure a policy by. It wins if it can, avoids a move that lets the other win, and else plays any."""

    def __init__(self):
        self.rng = random.Random()

    def __call__(self, observation):
        own, other = (_stones(observation["observation"][:, :, plane]) for plane in (0, 1))
        moves = _moves(own | other)
        winning = [move for move in moves if _connects(own, move)]
        safe = [move for move in moves if not any(_connects(other, reply) for reply in _moves(own | other | {move}))]
        _, column = self.rng.choice(winning or safe or moves)
        return column


def _stones(plane):
    return set(zip(*(axis.tolist() for axis in plane.nonzero()), strict=True))


def _moves(taken):
    """The lowest free cell of each column. Row 0 is the top."""
    open_columns = [column for column in range(COLUMNS) if (0, column) not in taken]
    return [(max(row for row in range(ROWS) if (row, column) not in taken), column) for column in open_columns]


def _connects(stones, cell):
    row, column = cell
    for down, right in (0, 1), (1, 0), (1, 1), (1, -1):
        line = [step == 0 or (row + step * down, column + step * right) in stones for step in range(-3, 4)]
        if any(all(line[start : start + 4]) for start in range(4)):
            return True
    return False


def draw(observation):
    """From the person's side, whose stones are X."""
    for row in observation["observation"]:
        print(" ".join("X" if own else "O" if other else "." for own, other in row))
    print(" ".join(map(str, range(1, COLUMNS + 1))))


def ask(observation):
    draw(observation)
    allowed = [str(column + 1) for column in observation["action_mask"].nonzero()[0]]
    while (answer := input("your column: ").strip()) not in allowed:
        print(f"choose from {' '.join(allowed)}")
    return int(answer) - 1


def play(policy, seat):
    env = pettingzoo.make("aec", "classic/connect_four-v3")
    env.reset()
    person = env.possible_agents[seat]
    with policy.episode() as episode:
        decide = episode.sample if policy.info.sample else episode.predict
        while not any(env.terminations.values()):
            observation = env.observe(env.agent_selection)
            env.step(ask(observation) if env.agent_selection == person else decide(observation).action)
    draw(env.observe(person))
    print({1: "You win.", 0: "A draw.", -1: "You lose."}[env.rewards[person]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--policy", default="connect-four")
    parser.add_argument("--second", action="store_true", help="let the policy begin")
    options = parser.parse_args()
    with Client(options.server) as client:
        try:
            play(client.policy(options.policy), seat=int(options.second))
        except (EOFError, KeyboardInterrupt):
            print("\nYou gave up.")


if __name__ == "__main__":
    main()
