"""A policy's reward rules: an append-only log in `NAME/reward-rules/`, of which the last entry alone counts."""

from collections.abc import Callable
from datetime import UTC, datetime

from pydantic import AwareDatetime

from actserve_policy.description import Record
from actserve_policy.errors import BrokenBundle
from actserve_policy.records import MAX_RECORD_BYTES, parse_record
from actserve_policy.reward_rules import FORMAT, RewardRules
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.names import numbers_among

FOLDER = "reward-rules/"


class RulesEntry(Record):
    format: int = FORMAT
    created: AwareDatetime
    rules: RewardRules


class RulesLog:
    def __init__(self, blobs: Blobs, name: str) -> None:
        self._blobs = blobs
        self._name = name

    def current(self) -> tuple[int, RulesEntry | None]:
        """The last entry with its number, or None if no rule was ever set."""
        numbers = numbers_among(self._blobs.list(f"{self._name}/{FOLDER}"), after=".json")
        if not numbers:
            return 0, None
        return numbers[-1], self.read(numbers[-1])

    def read(self, number: int) -> RulesEntry:
        return parse_record(self._key(number), self._blobs.get(self._key(number), MAX_RECORD_BYTES), RulesEntry, FORMAT)

    def rules(self) -> RewardRules:
        _, entry = self.current()
        return entry.rules if entry else RewardRules()

    def change(self, change: Callable[[RewardRules], RewardRules]) -> RewardRules:
        """Records `change(rules)` if it differs. If another writer is first, it is asked again."""
        while True:
            number, entry = self.current()
            before = entry.rules if entry else RewardRules()
            after = change(before)
            if after == before or self.put(number + 1, RulesEntry(created=datetime.now(UTC), rules=after)):
                return after
            if self.current()[0] == number:
                raise BrokenBundle(f"{self._key(number + 1)} is taken by something that holds no rules")

    def put(self, number: int, entry: RulesEntry) -> bool:
        return self._blobs.create(self._key(number), entry.model_dump_json(indent=2).encode() + b"\n")

    def _key(self, number: int) -> str:
        return f"{self._name}/{FOLDER}{number}.json"
