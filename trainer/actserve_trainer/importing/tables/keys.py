"""States and actions as people print them: `36`, `(14, 10, False)`, `(np.int64(3), np.int64(1))`, `Up`."""

import ast
import re
from typing import Any

from actserve_policy.errors import InvalidInput, brief
from actserve_policy.models.table import StateIndex
from actserve_policy.spaces import MASK_ENTRY, Dict, Discrete, Space
from actserve_trainer.importing.conversion import ImportOptions

_NUMPY_WORDS = re.compile(r"\b(?:(?:np|numpy)\.)?(?:u?int\d+|float\d+|str_|array|tensor)(?=\()|,\s*dtype=[\w.]+")
_NUMPY_BOOLEANS = re.compile(r"\bnp\.(True|False)_")
_PUNCTUATION = str.maketrans("()[],", "     ")
_BOOLEANS = {"true": 1, "false": 0}
_LAST_PART = re.compile(r"(.*[,\s|:_])[\s('\"\[]*([-\w.]+)[\s)'\"\]]*", re.DOTALL)


def action_number(text: str, given: ImportOptions) -> int | None:
    """An action by its number, or by one of the environment's names for it."""
    names = [name.casefold() for name in given.task.env.facts.action_names] if given.task else []
    if text.casefold() in names and isinstance(given.action_space, Discrete):
        return given.action_space.start + names.index(text.casefold())
    return int(text) if re.fullmatch(r"-?[0-9]{1,10}", text) else None


def state_and_action(key: str, given: ImportOptions) -> tuple[str, int]:
    """The printed state and the action of a key such as `((3, 1), 0)`."""
    parts = _LAST_PART.fullmatch(_plain(key))
    action = action_number(parts[2], given) if parts else None
    if parts is None or action is None:
        raise InvalidInput(
            f"the key {brief(key)} has one value, so it must be a state followed by an action's number."
            " A key that is a state alone needs a Q-value for each action"
        )
    state = parts[1].rstrip(", |:_")
    return state[state.find("{") :] if "{" in state else state, action


def _plain(key: str) -> str:
    return _NUMPY_BOOLEANS.sub(r"\1", _NUMPY_WORDS.sub("", key))


def state_row(key: str, space: Space, index: StateIndex) -> int:
    """The row of a printed state."""
    try:
        text = _plain(key)
        if text.lstrip().startswith("{"):
            text = str(_in_order(space, ast.literal_eval(text.strip())))
        numbers = [float(_BOOLEANS.get(word, word)) for word in text.lower().translate(_PUNCTUATION).split()]
        row = 0.0
        for number, start, count in zip(numbers, index.starts, index.counts, strict=True):
            if number % 1 or not start <= number < start + count:
                raise ValueError
            row = row * count + number - start
    except (ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        raise InvalidInput(f"the key {brief(key)} is not a state of the observation space ({space})") from None
    return int(row)


def _in_order(space: Space, state: Any) -> Any:
    """A printed dict goes by name, whatever the order of its keys."""
    if not isinstance(space, Dict):
        return state
    return [_in_order(entry, state[name]) for name, entry in space.entries.items() if name != MASK_ENTRY]
