"""A follower in this process, whose log a test writes between its polls."""

import signal
import time

import pytest

from actserve_policy.spaces import Discrete
from actserve_policy.store import Store
from actserve_trainer import train_on_traffic
from tests.logs import START, LogWriter

SPACES = {"observation_space": "Discrete(48)", "action_space": "Discrete(4)"}


class Killed(BaseException):
    pass


class Traffic(LogWriter):
    def __init__(self, folder):
        super().__init__(folder / "log", "shop", (Discrete(48), Discrete(4)))
        self.folder = folder
        self.store = Store(folder / "models")
        self.clock_error = 0
        self.status = None
        self._episodes = 0

    @property
    def now(self):
        return time.time() + self.clock_error - START.timestamp()

    @now.setter
    def now(self, _):
        pass

    @property
    def live(self):
        return self.store.current("shop").live

    def play(self, count, reward=1.0, version=None, **columns):
        """Episodes of one step, by the live version."""
        version = version or self.live
        for _ in range(count):
            self._episodes += 1
            self.episode(f"e{self._episodes}", [reward], version, **{"log_prob": -1.0} | columns)
        self.flush()

    def earn(self, count, reward=1.0):
        """For a script to `yield from`: plays, and waits for the next version."""
        live = self.live
        self.play(count, reward)
        yield from self.until(lambda: self.live != live)

    def show(self, count, clicks):
        """Decisions at one moment. Of each action's, exactly its share in `clicks` get a reward."""
        clicked = []
        version = self.live
        for action, rate in clicks.items():
            for number in range(count // len(clicks)):
                self._episodes += 1
                self.decide(f"e{self._episodes}", 0, version, action=action, log_prob=-1.0)
                clicked += [f"e{self._episodes}"] * (number % round(1 / rate) == 0)
        for row in self._rows["decisions"]:
            row["time"] = self._rows["decisions"][0]["time"]
        for episode in clicked:
            self.reward(episode, 0, 1, terminated=True)
        self.flush()

    def close_windows(self, seconds):
        time.sleep(seconds)
        self.reward("nobody", 0, 0)
        self.flush()

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            yield

    def follow(self, script=(), algorithm="q-learning", **options):
        """Takes one step of the script after each poll, and sends SIGTERM a poll after its end."""
        steps = iter(script)
        ending = iter([lambda: None, lambda: signal.raise_signal(signal.SIGTERM)])

        def drive(_):
            if next(steps, StopIteration) is StopIteration:
                next(ending)()

        where = {"name": "shop", "models": self.store.root, "follow": True, "on_progress": drive}
        where["on_status"] = lambda status: setattr(self, "status", status)
        return train_on_traffic(algorithm, self.folder / "log", **where | SPACES | options)

    def follow_until_killed(self, script, *arguments, **options):
        def then_die():
            yield from script
            raise Killed

        with pytest.raises(Killed):
            self.follow(then_die(), *arguments, **options)
