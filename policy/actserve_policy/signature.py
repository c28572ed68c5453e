"""What a policy's callers rely on, and so what a new version must keep."""

from dataclasses import dataclass

from actserve_policy.actions import tightest
from actserve_policy.description import Description
from actserve_policy.inputs import mask_leaves
from actserve_policy.spaces import Space
from actserve_policy.wire_spaces import told_apart


def same_spaces(first: tuple[Space, Space], second: tuple[Space, Space]) -> bool:
    """Whether two versions of a name may have these observations and actions. One may add bounds to its actions."""
    return first[0] == second[0] and tightest(first[1], second[1]) is not None


@dataclass(frozen=True)
class Signature:
    observation_space: Space
    action_space: Space
    needs_mask: bool
    """False if the observation holds the mask."""
    takes_epsilon: bool
    needs_state: bool

    @classmethod
    def of(cls, policy: Description) -> "Signature":
        holds_mask = bool(mask_leaves(policy.observation_space, policy.action_space))
        return cls(
            observation_space=policy.observation_space,
            action_space=policy.action_space,
            needs_mask=policy.needs_mask and not holds_mask,
            takes_epsilon=policy.output == "q_values",
            needs_state=bool(policy.state),
        )

    def other_spaces(self, observation_space: Space, action_space: Space) -> list[str]:
        differing = {}
        if self.observation_space != observation_space:
            differing["observation"] = told_apart(self.observation_space, observation_space)
        if not tightest(self.action_space, action_space):
            differing["action"] = told_apart(self.action_space, action_space)
        return [f"the {kind} space ({own}), but this policy has ({other})" for kind, (own, other) in differing.items()]

    def broken_by(self, new: "Signature") -> list[str]:
        """Why calls that fit this signature would fail on the new one."""
        reasons = [f"they use {spaces}" for spaces in self.other_spaces(new.observation_space, new.action_space)]
        if not reasons and tightest(new.action_space, self.action_space) != new.action_space:
            reasons.append("its actions lack bounds that theirs have")
        if new.needs_mask and not self.needs_mask:
            reasons.append("it needs a mask with every call")
        if self.takes_epsilon and not new.takes_epsilon:
            reasons.append("it refuses calls with an epsilon")
        if new.needs_state and not self.needs_state:
            reasons.append("it has memory, and needs a state with every call")
        return reasons
