"""The numbers that environments give in `info` as their episodes end, such as whether one was a success."""

import statistics
from collections import defaultdict


class InfoMeans:
    def __init__(self) -> None:
        self._numbers: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, numbers: dict[str, float] | None) -> None:
        for name, number in (numbers or {}).items():
            self._numbers[name].append(number)

    def take(self) -> dict[str, float]:
        """The means since the last call, by their TensorBoard tags."""
        means = {f"info/{name}": statistics.fmean(numbers) for name, numbers in self._numbers.items()}
        self._numbers.clear()
        return means
