"""1,000 observations for a policy, in each way of calling it, and the actions that it gives for them."""

import json
import math
from dataclasses import dataclass

import numpy as np

from actserve_policy import noise, spaces
from actserve_policy.inputs import is_mask_path
from actserve_trainer.importing.given_spaces import random_leaves
from tests.trainer.exporting.play import decoded, encoded

OBSERVATIONS = 1000
STEPS_WITH_MEMORY = 20


@dataclass
class Way:
    mask: bool
    draw: bool = False
    epsilon: float | None = None


class Episodes:
    def __init__(self, info):
        self.info = info
        self.steps = STEPS_WITH_MEMORY if info.state else 1
        self.rows = OBSERVATIONS // self.steps
        self.seeds = np.arange(self.rows, dtype=np.uint64)
        self.rng = np.random.default_rng(1)
        paths = [path for path, _ in spaces.leaves(info.observation_space)]
        self.leaves = dict(zip(paths, random_leaves(info.observation_space, OBSERVATIONS), strict=True))
        self.holds_mask = info.needs_mask and any(map(is_mask_path, paths))
        self.masks = self._masks()
        held = self._masks()
        for path in filter(is_mask_path, paths if self.holds_mask else ()):
            leaf = self.leaves[path]
            columns, held = np.hsplit(held, [math.prod(leaf.shape[1:])])
            self.leaves[path] = columns.reshape(leaf.shape).astype(leaf.dtype)

    def _masks(self):
        counts = spaces.choices(self.info.action_space)[0]
        parts = [self.rng.random((OBSERVATIONS, count)) for count in counts]
        return np.hstack([(part > 0.6) | (part == part.max(1, keepdims=True)) for part in parts]) if parts else None

    def ways(self, minimal=False):
        needed = self.info.needs_mask and not self.holds_mask
        if minimal:
            return [Way(needed)]
        ways = [Way(needed), Way(needed, draw=True)]
        if self.masks is not None and not needed:
            ways += [Way(True), Way(True, draw=True)]
        return ways + ([] if self.info.epsilon is None else [Way(True, draw=True, epsilon=0.6)])

    def _rows(self, step):
        return slice(step * self.rows, (step + 1) * self.rows)

    def served(self, policy, way):
        """For each step, the leaves of the actions by their paths."""
        info = self.info
        states = [b""] * self.rows
        paths = [path for path, _ in spaces.leaves(info.action_space, "action")]
        for step in range(self.steps):
            rows = self._rows(step)
            observations = spaces.unflatten(info.observation_space, (leaf[rows] for leaf in self.leaves.values()))
            masks = self.masks[rows] if way.mask else None
            if way.draw:
                draw = {"seeds": self.seeds, "steps": [step] * self.rows, "epsilon": way.epsilon}
                decisions = policy.sample_batch(observations, masks, states=states, **draw)
            else:
                decisions = policy.predict_batch(observations, masks, states=states)
            states = decisions.states
            yield dict(zip(paths, spaces.flatten(info.action_space, decisions.actions), strict=True))

    def write_plan(self, plan, file, exported, minimal=False):
        ports = {port.name: port for port in exported.inputs}

        def feeds(way, step):
            rows = self._rows(step)
            arrays = {path: leaf[rows] for path, leaf in self.leaves.items()}
            if way.mask:
                arrays["mask"] = self.masks[rows]
            if way.draw and "random" in ports:
                arrays["random"] = noise.uniform(self.seeds, np.full_like(self.seeds, step), *ports["random"].shape)
            if way.epsilon is not None:
                arrays["epsilon"] = np.full(self.rows, way.epsilon)
            return encoded(arrays)

        zeros = {tensor.input_name: np.zeros((self.rows, *tensor.shape), tensor.dtype) for tensor in self.info.state}
        empty = {name: np.zeros((0, *port.shape), port.dtype) for name, port in ports.items() if port.optional}
        runs = [[feeds(way, step) for step in range(self.steps)] for way in self.ways(minimal)]
        plan.write_text(json.dumps({"file": str(file), "zeros": encoded(zeros), "empty": encoded(empty), "runs": runs}))

    def played(self, plan):
        return [list(map(decoded, run)) for run in json.loads(plan.with_name(f"{plan.name}.out").read_text())]


def assert_same(runs, served):
    """Discrete actions are equal. A network's float32 sums may differ in their last bits from runtime to runtime."""
    for run, served_run in zip(runs, served, strict=True):
        for actions, served_actions in zip(run, served_run, strict=True):
            assert actions.keys() == served_actions.keys()
            for path, expected in served_actions.items():
                if expected.dtype.kind == "f":
                    tolerance = max(1e-5, np.finfo(expected.dtype).eps)
                    np.testing.assert_allclose(actions[path], expected, rtol=tolerance, atol=tolerance, strict=True)
                else:
                    np.testing.assert_array_equal(actions[path], expected, strict=True)
