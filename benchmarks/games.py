"""Games with default settings. Each policy is trained on one core, and then judged through a real server.

python -m benchmarks.games [NAME...] [SETTING=VALUE...]

The names are tictactoe, kuhn, leduc, spread, connect-four, gate and drawn-gate.
"""

import json
import sys
import tempfile
import time
from collections import Counter

import numpy as np

import actserve_trainer
from actserve_client import Client
from actserve_evaluation.comparison import MOST_EPISODES, Terms, compare, play_rounds
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.scoring import evaluate
from actserve_evaluation.tasks import Variant
from benchmarks.figures import report
from tests.commands import ROOT
from tests.games import RockPaperScissors, lost_games_of_tic_tac_toe, signs
from tests.servers import Server

TIC_TAC_TOE = "pettingzoo:classic/tictactoe-v3"
CONNECT_FOUR = "pettingzoo:classic/connect_four-v3"
SPREAD = "mpe2:mpe/simple_spread-v4"
EXAMPLES = ROOT / "examples/games"
GAMES = 1000
GATE_TRIALS = 400
DRAWN_TRIALS = 10_000


def unbeaten(policy):
    lost = [lost_games_of_tic_tac_toe(policy, seat) for seat in (0, 1)]
    return f"an exact search beats greedy play in {lost[0]} ways as the first player, and in {lost[1]} as the second"


def exploitability(policy, name):
    import pyspiel
    from open_spiel.python.policy import TabularPolicy

    table = TabularPolicy(game := pyspiel.load_game(name))
    observations = np.array([state.information_state_tensor() for state in table.states], np.float32)
    details = policy.predict_batch(observations, table.legal_actions_mask, details=True).details
    table.action_probability_array[:] = details.probabilities
    return f"exact exploitability {pyspiel.exploitability(game, table.to_dict()):.4f}"


def team_return(policy):
    return f"{evaluate(policy, EnvMaker(SPREAD), range(GAMES)).returns.mean():.1f} over {GAMES:,} games"


def against_lookahead(policy):
    figures = []
    for sample in True, False:
        terms = Terms(Variant(CONNECT_FOUR), episodes=GAMES // 2, sample=sample)
        games = compare(policy, f"{EXAMPLES}/connect_four.py:TwoMovesAhead", terms).games
        figures.append(
            f"{games.wins} wins, {games.draws} draws, {games.losses} losses {'drawn' if sample else 'greedy'}"
        )
    return "; ".join(figures)


TASKS = {  # the environment, the settings that are given, and what judges the policy
    "tictactoe": (TIC_TAC_TOE, {"self_play": True}, unbeaten),
    "kuhn": (f"{EXAMPLES}/spiel.py:kuhn", {"self_play": True}, lambda policy: exploitability(policy, "kuhn_poker")),
    "leduc": (f"{EXAMPLES}/spiel.py:leduc", {"self_play": True}, lambda policy: exploitability(policy, "leduc_poker")),
    "spread": (SPREAD, {}, team_return),
    "connect-four": (CONNECT_FOUR, {"self_play": True}, against_lookahead),
}


def train_and_judge(name, settings):
    env, given, judge = TASKS[name]
    with tempfile.TemporaryDirectory() as models:
        began = time.process_time()
        run = actserve_trainer.train("ppo", env, name=name, models=models, device="cpu", **given | settings)
        seconds = time.process_time() - began
        with Server(models) as server, Client(server.address) as client:
            figure = judge(client.policy(name))
    report(f"{name} {settings or ''}".strip(), f"{figure}; {run.steps:,} steps in {seconds:.0f} s of CPU")


def gate():
    """A player who never shows scissors, against one who shows each sign as often. Neither has an edge."""
    env = Variant(RockPaperScissors)
    candidate = signs(1, 1, 0).open("signs", 2)
    live = signs(1, 1, 1).open("signs", 1)
    _verdicts("played", GATE_TRIALS, lambda trial: compare(candidate, live, Terms(env, seed=trial * MOST_EPISODES)))


def drawn_gate():
    """The same rule on drawn results of that game, which allows far more trials."""
    rng = np.random.default_rng(0)

    def play(seeds):
        results = rng.integers(-1, 2, (len(seeds), 2)).astype(float)
        return np.stack([results, -results])

    _verdicts("drawn", DRAWN_TRIALS, lambda _: play_rounds(("candidate", "live"), play, Terms()))


def _verdicts(how, trials, comparison_of):
    verdicts = Counter(comparison_of(trial).verdict for trial in range(trials))
    figure = ", ".join(f"{verdict} {count / trials:.1%}" for verdict, count in verdicts.most_common())
    report(f"the gate on equal policies, {trials:,} trials with {how} games", figure)


GATES = {"gate": gate, "drawn-gate": drawn_gate}


def main(arguments):
    pairs = [argument.split("=") for argument in arguments if "=" in argument]
    settings = {key: json.loads(value) for key, value in pairs}
    for name in [argument for argument in arguments if "=" not in argument] or [*TASKS, *GATES]:
        GATES[name]() if name in GATES else train_and_judge(name, settings)


if __name__ == "__main__":
    main(sys.argv[1:])
