"""A bounded cache of the latest keys. Its methods take many keys at once, which is quicker than a call for each."""

from collections.abc import Hashable, Iterable


class Recent:
    """Holds at least the last `size` keys that were set, and about twice as many at most. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._newer: dict[Hashable, int] = {}
        self._older: dict[Hashable, int] = {}

    def get(self, keys: Iterable[Hashable]) -> list[int]:
        """0 for a key that is not remembered."""
        newer = self._newer.get
        older = self._older.get
        return [newer(key) or older(key, 0) for key in keys]

    def set(self, keys: Iterable[Hashable], value: int) -> None:
        self._make_room()
        self._newer.update(dict.fromkeys(keys, value))

    def note(self, keys: Iterable[Hashable]) -> list[bool]:
        """Remembers the keys, and says of each whether it is new."""
        self._make_room()
        newer = self._newer
        older = self._older
        new = []
        for key in keys:
            new.append(key not in newer and key not in older)
            newer[key] = 1
        return new

    def _make_room(self) -> None:
        if len(self._newer) >= self._size:
            self._older = self._newer
            self._newer = {}
