"""Rules that remember, in each place where Python lets them."""

import numpy as np
import pytest

from actserve_evaluation.baselines import baseline_actor
from actserve_evaluation.comparison import Terms, compare
from actserve_evaluation.environments.making import EnvMaker
from actserve_evaluation.episodes import Batch, OneAtATime
from actserve_evaluation.scoring import evaluate
from actserve_evaluation.tasks import Variant
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Discrete
from tests.bundles import table_bundle
from tests.evaluation.simulators import FILE

ENV = f"{FILE}:Recall"

# Recall shows 0 or 1 and then only 2, so that a rule earns 1 in every episode only if it keeps the first.
CLEARED_BY_THE_RULE = {
    "global": "cue = 0\ndef rule(seen):\n    global cue\n    cue = cue if seen == 2 else seen\n    return cue",
    "closure": "def make(cue=0):\n    def rule(seen):\n        nonlocal cue\n        cue = cue if seen == 2 else seen\n"
    "        return cue\n    return rule\nrule = make()",
    "attribute": "def rule(seen):\n    rule.cue = rule.cue if seen == 2 else seen\n    return rule.cue",
    "default": "def rule(seen, cue=[0]):\n    cue[0] = cue[0] if seen == 2 else seen\n    return cue[0]",
    "array": "import numpy as np\nCUE = np.zeros(1)\ndef rule(seen):\n"
    "    return np.add(CUE * (seen == 2), seen % 2, out=CUE)",
    "method": "CUES = []\nkeep = CUES.append\ndef rule(seen):\n    seen == 2 or keep(seen)\n    return CUES[-1]",
    "object": "class Rule:\n    def __call__(self, seen):\n        self.cue = self.cue if seen == 2 else seen\n"
    "        return self.cue\nrule = Rule()",
    "library": "import collections\nCUES = collections.deque(maxlen=1)\ndef rule(seen):\n"
    "    seen == 2 or CUES.appendleft(seen)\n    return CUES[0]",
    "class attribute": "class rule:\n    cue = 0\n    def __call__(self, seen):\n"
    "        rule.cue = rule.cue if seen == 2 else seen\n        return rule.cue",
}
NEVER_CLEARED = {
    "class": "class rule:\n    def __init__(self):\n        self.seen = []\n    def __call__(self, seen):\n"
    "        self.seen.append(seen)\n        return self.seen[0]",
    "list": "def rule(seen, past=[]):\n    past.append(seen)\n    return past[0]",
    "another module": "import notebook_of_rule as book\ndef rule(seen):\n    return book.first(seen)",
}
REMEMBERING = CLEARED_BY_THE_RULE | NEVER_CLEARED


@pytest.fixture
def saved(tmp_path):
    def save(source):
        (tmp_path / "rule.py").write_text(source)
        return f"{tmp_path}/rule.py:rule"

    return save


def returns(rule, episodes=60, **options):
    policy = table_bundle([[1, 0]] * 3).open("recall", 1)
    evaluation = evaluate(policy, EnvMaker(ENV), range(episodes), baseline=rule, **options)
    assert evaluation.error is None
    return evaluation.returns


@pytest.mark.parametrize("place", REMEMBERING)
def test_each_episode_has_a_rules_memory_to_itself(place, saved, tmp_path):
    if place == "another module":
        notebook = "PAST = []\ndef first(seen):\n    PAST.append(seen)\n    return PAST[0]"
        (tmp_path / "notebook_of_rule.py").write_text(notebook)
    rule = saved(REMEMBERING[place])
    assert returns(rule).tolist() == [1] * 60
    comparison = compare(rule, rule, Terms(Variant(ENV), episodes=40))
    assert (comparison.candidate_mean, comparison.baseline_mean) == (1, 1)


@pytest.mark.parametrize(("place", "for_each"), [("global", False), ("list", True)])
def test_a_slow_file_is_run_for_each_episode_only_if_its_rule_needs_that(place, for_each, saved, tmp_path):
    runs = tmp_path / "runs"
    loading = f"import time\ntime.sleep(0.021)\nwith open({str(runs)!r}, 'a') as file:\n    file.write('.')\n"
    assert returns(saved(loading + REMEMBERING[place]), 30).tolist() == [1] * 30
    assert (len(runs.read_text()) >= 30) == for_each


@pytest.mark.parametrize(
    "source",
    [
        "import random\nrng = random.Random(0)\ndef rule(seen):\n    return rng.randrange(2)",
        "import random\nrandom.seed(0)\ndef rule(seen, past=[]):\n    past.append(random.randrange(2))\n"
        "    return past[0] if len(past) < 9 else 0",
        "import numpy as np\nclass rule:\n    def __init__(self):\n        self.rng = np.random.default_rng(0)\n"
        "    def __call__(self, seen):\n        return self.rng.integers(2)",
    ],
)
def test_a_fresh_start_does_not_give_every_episode_the_same_draws(source, saved):
    act = baseline_actor(saved(source), Discrete(3), Discrete(2))
    actions = [act(first_step(seed))[0] for seed in range(200)]
    assert np.mean(actions) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize(
    "source",
    [
        "def rule(seen):\n    total = 0\n    total += seen\n    return total % 2",
        "import numpy as np\nGAIN = np.ones(3)\nNAMES = {0: 1}\ndef half(x):\n    return x // 2\n"
        "def rule(seen, top=1):\n    return min(top, half(GAIN[seen]) + NAMES.get(seen, 0))",
        NEVER_CLEARED["class"],
    ],
)
def test_a_rule_that_shares_nothing_plays_episodes_side_by_side(source, saved):
    assert not isinstance(baseline_actor(saved(source), Discrete(3), Discrete(2)), OneAtATime)


def first_step(seed=0, mask=None):
    masks = None if mask is None else np.array([mask], bool)
    return Batch(np.zeros(1, int), masks, np.uint64([seed]), np.uint64([0]), np.arange(1))


@pytest.mark.parametrize(
    "source",
    [
        "def rule(seen, mask):\n    return mask.argmax()",
        "class rule:\n    def __call__(self, seen, mask):\n        return mask.argmax()",
    ],
)
def test_a_rule_gets_the_mask_if_it_asks(source, saved):
    act = baseline_actor(saved(source), Discrete(1), Discrete(3))
    assert act(first_step(mask=[0, 0, 1])).tolist() == [2]


@pytest.mark.parametrize("answer", ["None", "-1", "3", "0.5", "'Up'", "[0, 1]", "float('nan')"])
def test_a_rules_answer_must_be_an_action(answer, saved):
    with pytest.raises(InvalidInput, match="outside the action space"):
        baseline_actor(saved(f"rule = lambda seen: {answer}"), Discrete(1), Discrete(3))(first_step())


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class rule:\n    def act(self, seen): ...", r"needs a method __call__\(self, observation\)"),
        ("class rule:\n    def __init__(self, gain): ...", "with no arguments.*'gain'"),
    ],
)
def test_a_class_that_is_no_rule_is_told_what_it_needs(source, message, saved):
    with pytest.raises(InvalidInput, match=message):
        returns(saved(source))
