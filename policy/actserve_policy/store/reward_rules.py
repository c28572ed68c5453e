"""A policy's reward rules: an append-only log in `NAME/reward-rules/`, of which the last entry is in force."""

from collections.abc import Callable

from actserve_policy.reward_rules import FORMAT, RewardRules
from actserve_policy.store.blobs import Blobs
from actserve_policy.store.numbered_log import Entry, NumberedLog

FOLDER = "reward-rules/"


class RulesEntry(Entry):
    format: int = FORMAT
    rules: RewardRules


class RulesLog(NumberedLog[RulesEntry]):
    def __init__(self, blobs: Blobs, name: str) -> None:
        super().__init__(blobs, f"{name}/{FOLDER}", RulesEntry, FORMAT)

    def rules(self) -> RewardRules:
        _, entry = self.current()
        return entry.rules if entry else RewardRules()

    def change(self, change: Callable[[RewardRules], RewardRules]) -> RewardRules:
        """Records `change(rules)` if it differs, and gives the rules that are then in force."""

        def next_entry(_: int, entry: RulesEntry | None) -> RulesEntry | None:
            before = entry.rules if entry else RewardRules()
            after = change(before)
            return None if after == before else RulesEntry(rules=after)

        added = self.append(next_entry)
        return added.rules if added else self.rules()
