"""The spaces and category numbers for a file's columns: inferred, or those that the policy already has."""

import logging
import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actserve_evaluation.history.cells import label, number_in
from actserve_evaluation.history.columns import Columns
from actserve_evaluation.history.survey import MOST_CATEGORIES, Contents, Survey
from actserve_policy.decisions.imports import Layout
from actserve_policy.errors import InvalidInput, brief, listed
from actserve_policy.spaces import Box, Dict, Discrete, Leaf, Space, choices, element_count, leaves

_MOST_PRICES = 50
"""An action with so few values, each seen many times, is a choice among them even if they are not whole."""
_ROWS_PER_PRICE = 20
_LARGEST_CHOICE = 2**31 - 1
_DECIMAL = re.compile(r"[-+]?[0-9]*[.,][0-9]+")

logger = logging.getLogger(__name__)


class _Side(NamedTuple):
    """The observation or the action."""

    space: Space
    columns: tuple[str, ...]
    names: tuple[str, ...]
    categories: dict[str, tuple[str, ...]]

    @classmethod
    def of(cls, role: str, contents: list[Contents], space: Space, categories: dict[str, tuple[str, ...]]) -> "_Side":
        return cls(
            space=space,
            columns=tuple(column.name for column in contents),
            names=_names(role, contents, space, categories),
            categories=categories,
        )


def layout_for(
    survey: Survey, columns: Columns, known: Layout | None, observation_space: Space | None, action_space: Space | None
) -> Layout:
    """`known` is the policy's existing layout, which callers rely on. The two spaces are the user's, if given."""
    planner = _Planner(survey, columns, known)
    observation = planner.side("observation", columns.observation, observation_space)
    action = planner.side("action", columns.action, action_space)
    categories = observation.categories | action.categories
    for column, texts in categories.items():
        _warn_of_lookalikes(column, texts)
    return Layout(
        observation_space=observation.space,
        action_space=action.space,
        observation_columns=observation.columns,
        action_columns=action.columns,
        observation_names=observation.names,
        action_names=action.names,
        categories=categories,
    )


def category_of(text: str, known: dict[str, int], mark: str) -> int:
    """The category's number, or -1. A numeric category matches in any spelling, such as 7 or 7.0."""
    text = label(text)
    if text in known:
        return known[text]
    number = number_in(text, mark)
    return -1 if number is None else known.get(_spelt(number), -1)


class _Planner:
    def __init__(self, survey: Survey, columns: Columns, known: Layout | None) -> None:
        self._survey = survey
        self._mark = survey.decimal_mark
        self._declared = columns.category
        self._known = known

    def side(self, role: str, columns: Sequence[str], given: Space | None) -> _Side:
        contents = [self._survey.contents[name] for name in columns]
        if self._known:
            return self._fitted(role, contents, self._known)
        if given:
            contents = _in_order(contents, given, ())
            return self._numbered(role, contents, given, {}, may_add=True)
        return self._inferred(role, contents)

    def _inferred(self, role: str, contents: list[Contents]) -> _Side:
        parts: dict[str, Leaf] = {}
        categories = {}
        for column in contents:
            if self._is_category(column) or (role == "action" and self._are_labels(column)):
                categories[column.name] = self._categories(column, ())
                parts[column.name] = Discrete(len(categories[column.name]))
            else:
                parts[column.name] = self._action_leaf(column) if role == "action" else _box(column)
        boxes = [part for part in parts.values() if isinstance(part, Box)]
        if len(boxes) == len(parts):
            bounds = [np.concatenate([box.bounds()[side].ravel() for box in boxes]) for side in (0, 1)]
            space: Space = Box.of(bounds[0], bounds[1], bounds[0].shape)
        else:
            space = Dict(dict(parts)) if len(parts) > 1 else parts[contents[0].name]
        return _Side.of(role, contents, space, categories)

    def _fitted(self, role: str, contents: list[Contents], known: Layout) -> _Side:
        space = getattr(known, f"{role}_space")
        earlier = getattr(known, f"{role}_columns")
        names = getattr(known, f"{role}_names")
        if earlier and set(earlier) != {column.name for column in contents}:
            raise InvalidInput(f"the policy's earlier imports have the {role} {listed(earlier)}: give the same columns")
        contents = _in_order(contents, space, earlier or names)
        categories = {
            column.name: known.categories[column.name] for column in contents if column.name in known.categories
        }
        if (
            role == "action"
            and isinstance(space, Discrete)
            and not space.start
            and names
            and self._is_category(contents[0])
        ):
            categories.setdefault(contents[0].name, names)
        side = self._numbered(role, contents, space, categories, may_add=False)
        return side if earlier else side._replace(names=names or side.names)

    def _numbered(
        self, role: str, contents: list[Contents], space: Space, earlier: dict[str, tuple[str, ...]], may_add: bool
    ) -> _Side:
        """Fits columns to a given space. With `may_add` the space is new, so any text column may become categories."""
        width = sum(column.width for column in contents)
        if width != element_count(space):
            raise InvalidInput(
                f"the {role}'s columns hold {width} values, but its space ({space}) has {element_count(space)}"
            )
        capacities = [capacity for _, leaf in leaves(space) for capacity in _capacities(leaf)]
        categories = {}
        first = 0
        for column in contents:
            capacity = capacities[first]
            first += column.width
            if column.name in earlier or (may_add and capacity and self._is_category(column)):
                # Categories beyond the space's size are cut here, and reported with their lines as the rows are read.
                categories[column.name] = self._categories(column, earlier.get(column.name, ()))[:capacity]
        return _Side.of(role, contents, space, categories)

    def _is_category(self, column: Contents) -> bool:
        return column.is_text or column.name in self._declared

    def _categories(self, column: Contents, earlier: tuple[str, ...]) -> tuple[str, ...]:
        """Earlier categories keep their numbers, and new ones follow in sorted order."""
        if column.texts is None or column.is_list:
            raise InvalidInput(
                f"the column {column.name} has lists or over {MOST_CATEGORIES:,} different texts, so it holds no"
                " categories. Leave it out, or give it as `key=` if it says who the user was"
            )
        known = {text: number for number, text in enumerate(earlier)}
        new = {label(text) for text in column.texts if category_of(text, known, self._mark) < 0}
        numbers = {text: number_in(text, self._mark) for text in new}
        if not self._is_category(column):  # a stray word among numbers is a bad row
            numbers = {text: number for text, number in numbers.items() if number is not None}
        # 007 and 10% keep their spelling, but 7.0 is 7.
        spelt = {
            _spelt(number) if number is not None and _DECIMAL.fullmatch(text) and not column.is_text else text: number
            for text, number in numbers.items()
        }
        return *earlier, *sorted(spelt, key=lambda text: (spelt[text] is None, spelt[text] or 0, text))

    def _are_labels(self, column: Contents) -> bool:
        """Whether an action's numbers, such as prices or article numbers, are a few choices with wide gaps between."""
        values = np.array(column.distinct_numbers(self._mark))
        if not len(values):
            return False
        if (values % 1 == 0).all():
            return bool(values[-1] - values[0] >= 2 * len(values) or np.abs(values).max() > _LARGEST_CHOICE)
        return len(values) <= min(_MOST_PRICES, column.rows // _ROWS_PER_PRICE)

    def _action_leaf(self, column: Contents) -> Leaf:
        values = np.array(column.distinct_numbers(self._mark))
        if len(values) and (values % 1 == 0).all():
            return Discrete(int(values[-1] - values[0]) + 1, int(values[0]))
        low, high = column.range(self._survey.mark_of(column.name))
        if not 0 <= high - low < 1e30:  # the bad rows are reported as they are read
            return _box(column)
        # Rounded outwards, as the true bounds were seldom quite reached.
        unit = 10.0 ** (math.floor(math.log10(high - low or abs(high) or 1)) - 1)
        return _box(column, math.floor(low / unit + 1e-9) * unit, math.ceil(high / unit - 1e-9) * unit)


def _box(column: Contents, low: float = -math.inf, high: float = math.inf) -> Box:
    return Box.of(low, high, (column.width,) if column.is_list else ())


def _capacities(leaf: Leaf) -> list[int]:
    """How many categories each element can hold. They count from 0."""
    if isinstance(leaf, Box):
        return [0] * math.prod(leaf.shape)
    return [0 if start else count for count, start in zip(*choices(leaf), strict=True)]


def _in_order(contents: list[Contents], space: Space, names: Sequence[str]) -> list[Contents]:
    """Orders the columns by name if the space has their names, and otherwise leaves them as given."""
    by_name = {column.name: column for column in contents}
    for order in (list(space.entries) if isinstance(space, Dict) else []), names:
        if sorted(order) == sorted(by_name):
            return [by_name[name] for name in order]
    if isinstance(space, Dict) and len(space.entries) == len(contents):
        unknown = next(name for name in by_name if name not in space.entries)
        raise InvalidInput(f"the space has no entry {brief(unknown)}; its entries are {listed(list(space.entries))}")
    return contents


def _names(
    role: str, contents: list[Contents], space: Space, categories: dict[str, tuple[str, ...]]
) -> tuple[str, ...]:
    """What a `Description` has as `observation_names` or `action_names`."""
    if role == "action" and isinstance(space, Discrete):
        texts = categories.get(contents[0].name, ())
        return (*texts, *map(str, range(len(texts), space.n))) if texts else ()
    if isinstance(space, Dict) or (role == "action" and not isinstance(space, Box)):
        return ()
    return tuple(
        f"{column.name}[{index}]" if column.is_list else column.name
        for column in contents
        for index in range(column.width)
    )


def _warn_of_lookalikes(column: str, texts: Sequence[str]) -> None:
    """Only a warning: "Web" and "web" may be a typing error, or codes in which case matters."""
    first: dict[str, str] = {}
    for text in texts:
        if (other := first.setdefault(unicodedata.normalize("NFKC", text).casefold().rstrip("."), text)) != text:
            logger.warning("%s and %s in %s count as different categories", brief(other), brief(text), column)
            return


def _spelt(number: float) -> str:
    return f"{number:.15g}"
