"""Which policy a run of self-play keeps."""

from collections.abc import Callable

from actserve_evaluation.comparison import judge
from actserve_evaluation.games.loop import Role
from actserve_evaluation.games.matches import Match
from actserve_evaluation.games.player import GamePlayer
from actserve_trainer.envs.seeds import selection_seeds
from actserve_trainer.run.greedy_play import GreedyPlay
from actserve_trainer.run.learner import Arrays


class SelfPlayJudge(GreedyPlay):
    """Evaluations are against fixed opponents. But what wins most from a weak one is often easy to exploit, as a
    constant bluff is. So the best evaluated policy replaces the last only if it also clearly beats that."""

    def final(self) -> Callable[[Arrays], float]:
        """The first parameters get 0, and others 1 if they beat those."""
        player = self._player
        assert isinstance(player, GamePlayer)
        seeds = selection_seeds(self._settings.eval_episodes + max(2, self._settings.score_episodes))
        roles: list[Role] = []

        def play(parameters: Arrays) -> float:
            roles.append(player.own_role(self._actor(parameters)))
            if len(roles) == 1:
                return 0
            before = player.steps
            returns = Match(player, roles[-1], roles[0]).play(seeds[self._settings.eval_episodes :])
            self.steps += player.steps - before
            return judge(("best", "last"), returns[0], returns[1]).verdict == "better"

        return play
