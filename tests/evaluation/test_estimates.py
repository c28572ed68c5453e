"""`actserve estimate`, on logs whose true values are known."""

import dataclasses
import json

import numpy as np
import pandas
import pytest
from scipy.stats import binomtest, norm

from actserve_cli.main import main
from actserve_evaluation.estimates import CannotTell, estimate
from actserve_evaluation.estimates.value_model import Predictions
from actserve_evaluation.estimates.weighting import Weighted
from actserve_evaluation.history.columns import Columns
from actserve_evaluation.history.importing import import_history
from actserve_evaluation.segments import Field
from actserve_policy.bundle.manifest import TrainedRows
from actserve_policy.decisions import held_back
from actserve_policy.decisions.reading import DecisionLog
from actserve_policy.decisions.steps import newest_episodes
from actserve_policy.errors import InvalidInput
from actserve_policy.reward_rules import RewardRules
from actserve_policy.spaces import Box, Dict, Discrete, Tuple
from actserve_policy.store import Store
from tests.bundles import network_bundle, table_bundle
from tests.known_values import drawn, judged, study
from tests.logs import START, LogWriter, at
from tests.recurrent import balancer

RULES = RewardRules()
CLICKS = np.array([[0.1, 0.5, 0.2], [0.4, 0.1, 0.2]])
"""By country and offer. The best policy earns 0.45, and an even one 0.25."""
EVEN = np.full((2, 3), 1 / 3)
COLUMNS = Columns(observation=("country",), action=("offer",), reward="click", probability="p")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def history(rows=6000, logged=EVEN, seed=0, columns=COLUMNS, **changes):
    rng = np.random.default_rng(seed)
    country = rng.integers(2, size=rows)
    offer = drawn(rng, logged[country])
    frame = {
        "country": np.array(["de", "fr"])[country],
        "offer": offer,
        "p": logged[country, offer],
        "click": rng.random(rows) < CLICKS[country, offer],
    }
    pandas.DataFrame(frame).assign(**changes).to_parquet("history.parquet")
    import_history("history.parquet", "log", "shop", columns, action_space="Discrete(3)")
    return DecisionLog("log", "shop")


def table(q_values=CLICKS, **manifest):
    bundle = table_bundle(q_values, epsilon=0.5)
    return dataclasses.replace(bundle, manifest=bundle.manifest.model_copy(update=manifest)).open("shop", 1)


def test_a_worked_example():
    """Two steps with ratios 2 and 2, one step with ratio 2, and one that the target never takes."""
    logged = np.full((4, 2), 0.5)
    target = np.tile([1.0, 0.0], (4, 1))
    steps = judged(np.array([0, 1, 0, 0]), np.array([0, 0, 1, 2]), np.ones(4), np.array([0, 0, 0, 1]), logged, target)
    weighted = Weighted(steps)
    assert weighted.weights == pytest.approx([4, 2, 0])
    assert weighted.effective_samples == pytest.approx(36 / 20)
    # The weights have a mean of 4/3 after step 0, and of 2 after step 1.
    values = weighted.doubly_robust(Predictions(values=np.full(4, 10.0), errors=np.array([1.0, 2, 3, 4])))
    assert values == pytest.approx([10 + 1.5 * 1 + 2 * 2, 10 + 1.5 * 3, 10])


def test_the_command_finds_the_true_values_and_splits_them(capsys):
    history()
    Store("models").publish("shop", table_bundle([[0, 1, 0], [0, 1, 0]], epsilon=0.5), release=False)
    assert main(["estimate", "shop", "--decisions", "log", "--by", "country", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mean_low"] < 0.3 < found["mean_high"] < found["mean_low"] + 0.05
    clicks = pandas.read_parquet("history.parquet")["click"]
    wilson = binomtest(clicks.sum(), len(clicks)).proportion_ci(method="wilson")
    assert found["logged_return"] == pytest.approx(clicks.mean())
    assert found["logged_low"] < wilson.low < wilson.high < found["logged_high"]
    assert found["logged_high"] - found["logged_low"] < 1.05 * (wilson.high - wilson.low)
    assert found["effective_episodes"] == pytest.approx(2000, rel=0.05)
    assert [(group["value"], group["verdict"]) for group in found["groups"]] == [("de", "better"), ("fr", "worse")]
    assert [group["mean_return"] for group in found["groups"]] == pytest.approx([0.5, 0.1], abs=0.04)

    assert main(["estimate", "shop@1", "--decisions", "log", "--sample", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["mean_low"] < 0.275 < found["mean_high"] < 0.3
    assert main(["estimate", "shop", "--decisions", "log", "--by", "country"]) == 0
    assert "better: shop@1 is better than the logged policy" in capsys.readouterr().out
    assert main(["estimate", "shop", "--decisions", "log", "--by", "age"]) == 2
    assert "--by names 'age', but the observation has country" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": dataclasses.replace(COLUMNS, probability=None)}, "the log has no probabilities"),
        ({"columns": dataclasses.replace(COLUMNS, reward=None)}, "the log has no rewards"),
        ({"logged": np.array([[0.5, 0, 0.5]] * 2)}, r"in (49|5\d)% of the episodes .* never tried: action 1"),
        ({"logged": np.array([[1, 0, 0], EVEN[1]])}, "never tried there: the logged policy took another"),
        ({"logged": np.array([[0.5, 0, 0.5], EVEN[1]])}, r"a mean of 0\.[45].* never or hardly ever tried"),
        ({"p": 0.2}, r"a mean of 1\.[67].* probabilities are too small"),
        ({"logged": np.array([[0.5, 0.002, 0.498], [0.002, 0.5, 0.498]])}, "effective samples, as the logged policy"),
        ({"columns": dataclasses.replace(COLUMNS, key="user"), "user": np.arange(6000) % 20}, "only 20 keys"),
        ({"click": 0}, "every episode has the return 0"),
    ],
)
def test_it_refuses_where_the_log_cannot_tell(options, message):
    with pytest.raises(CannotTell, match=message):
        estimate(table(), history(**options), RULES)


def test_no_click_on_its_actions_is_no_proof_that_they_earn_nothing():
    log = history(600, click=lambda frame: (frame["offer"] == 2) & (frame.index % 50 == 0))
    found = estimate(table(), log, RULES)
    assert found.mean_high > 3 / found.effective_episodes
    assert found.verdict == "unclear"


def test_the_rows_that_it_was_trained_on_are_not_used():
    log = history()
    steps = newest_episodes(log, held_back.COLUMNS, rules=RULES).steps
    everything = held_back.trained_rows("shop", steps, 0)
    with pytest.raises(CannotTell, match="it was trained on these 6,000 decisions"):
        estimate(table(trained_on=(everything,)), log, RULES)

    held = int(held_back.is_held_back(steps, 0.2).sum())
    assert held == pytest.approx(1200, abs=100)
    most = (held_back.trained_rows("shop", steps, 0.2),)
    found = estimate(table(trained_on=most), log, RULES)
    assert (found.episodes, found.unused.trained_on) == (held, 6000 - held)

    history(1000, seed=1, columns=dataclasses.replace(COLUMNS, time="time"), time="2020-01-01")
    assert estimate(table(trained_on=most), log, RULES).episodes == held + 1000
    assert estimate(table(trained_on=held_back.joined(most, everything)), log, RULES).episodes == 1000


def served(rows=3000, spaces=(Discrete(2), Discrete(3)), **columns):  # noqa: B008
    """A decision a second, each an episode."""
    writer = LogWriter("log", spaces=spaces)
    writer.now = rows
    shared = {"time": [at(row) for row in range(rows)], "episode_id": [f"e{row}" for row in range(rows)]}
    writer.write("rewards", rows, **shared, reward=columns.pop("reward"), terminated=True)
    writer.write("decisions", rows, **shared, version=1, sampled=True, **columns)
    return writer.log


def test_served_rows_count_from_after_training_and_under_their_masks():
    rng = np.random.default_rng(0)
    actions = rng.choice([0, 2], 3000)
    log = served(
        observation=np.zeros(3000, int),
        action=actions,
        mask=[[True, False, True]] * 3000,
        log_prob=np.log(0.5),
        reward=actions + rng.normal(size=3000),
    )
    followed = TrainedRows(log="shop", since=at(100), until=at(1099))
    found = estimate(table(trained_on=(followed,)), log, RULES)
    assert (found.episodes, found.unused.trained_on) == (2000, 1000)
    assert found.mean_low < 2 < found.mean_high < 2.2
    assert estimate(table(settings={"follow": False}, created=at(999)), log, RULES).episodes == 2000


def test_continuous_actions_have_an_estimate_only_if_they_are_drawn():
    spaces = Box.of(-1, 1, (1,)), Box.of(-1, 1, (1,))
    rng = np.random.default_rng(0)
    draws = rng.normal(0, 1.2, 4000)
    log = served(
        4000,
        spaces,
        observation=np.ones((4000, 1)),
        action=draws.clip(-1, 1)[:, None],
        unclipped_action=draws[:, None].tolist(),
        log_prob=norm.logpdf(draws, 0, 1.2),
        reward=draws.clip(-1, 1),
    )
    policy = network_bundle(*spaces, "gaussian", hidden=(), weights=[[[0.5]], [[-0.5]]]).open("shop", 1)
    truth = norm.expect(lambda x: np.clip(x, -1, 1), loc=0.5, scale=np.exp(-0.5))
    found = estimate(policy, log, RULES, sample=True)
    assert truth - 0.1 < found.mean_low < truth < found.mean_high < truth + 0.1
    with pytest.raises(CannotTell, match="one exact continuous value"):
        estimate(policy, log, RULES)


def test_a_policy_with_memory_is_judged_with_the_states_that_it_would_have_had():
    """The log is its own, so each weight is 1 only if every state is right."""
    policy = balancer().bundle().open("shop", 1)
    writer = LogWriter("log", spaces=(policy.info.observation_space, policy.info.action_space))
    rng = np.random.default_rng(0)
    for number in range(60):
        episode = policy.episode(seed=number)
        length = 2 + number % 3
        for step in range(length):
            observation = np.float32(0.02 * rng.normal(size=policy.info.observation_space.shape))
            decision = episode.sample(observation)
            drew = {"action": decision.action, "log_prob": decision.log_prob, "sampled": True}
            writer.decide(f"e{number}", step, observation=observation.tolist(), **drew)
            writer.reward(f"e{number}", step, 1, step == length - 1)
    writer.flush()
    found = estimate(policy, writer.log, RULES, sample=True)
    assert found.effective_episodes == pytest.approx(60)
    assert found.mean_low < 3 < found.mean_high


def test_fields_go_by_name_or_place_and_numbers_by_quartile():
    space = Dict({"user": Dict({"age": Box.of(0, 99, ())}), "stock": Box.of(0, 9, (2,)), "shop": Discrete(40)})
    observations = [np.arange(100.0), np.arange(200).reshape(100, 2) % 4, np.arange(100) % 40]

    def split(name):
        field = Field(name, space, (), {})
        return [(segment.name, segment.episodes.sum()) for segment in field.segments(field.values(observations))]

    assert split("user.age") == [("up to 24", 25), ("24 to 49", 25), ("49 to 74", 25), ("over 74", 25)]
    assert split("stock[1]") == split("observation.stock[1]") == [("1", 50), ("3", 50)]
    assert split("shop")[-2:] == [("18", 3), ("(21 others)", 43)]
    assert Field("1", Tuple((Discrete(2), Discrete(3))), (), {}).values([np.zeros(1), np.ones(1)]) == 1
    with pytest.raises(InvalidInput, match=r"has user.age, stock\[0\], stock\[1\], shop"):
        split("stock")


def test_a_canary_is_split_by_the_first_observation(capsys):
    """The canary gains 1 in de, and loses as much in fr."""
    store = Store("models")
    for _ in range(2):
        store.publish(
            "shop", table_bundle(CLICKS, observation_names=("country",), categories={"country": ("de", "fr")})
        )
    writer = LogWriter("log", spaces=(Discrete(2), Discrete(3)))
    for number in range(400):
        version = 1 + number % 2
        country = number // 2 % 2
        trial = {"chosen_by": "draw", "live_version": 1, "canary_version": 2, "canary_percent": 50.0}
        trial["digest"] = store.bundles("shop").digest(version)
        for step, observation in enumerate((country, 1 - country)):
            writer.decide(f"e{number}", step, version, observation=observation, **trial)
            writer.reward(f"e{number}", step, step * ((version - 1) * (1 - 2 * country) + number // 4 % 2), step == 1)
    writer.flush()
    command = f"compare shop@2 shop@1 --decisions log --since {START.date()} --by country".split()
    main([*command, "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["difference"] == pytest.approx(0)
    assert [(group["value"], group["verdict"]) for group in found["groups"]] == [("de", "better"), ("fr", "worse")]
    assert [group["difference"] for group in found["groups"]] == pytest.approx([1, -1])
    main(command)
    assert "country fr  -0.5 over 100" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["even", "very skewed softmax", "ten steps, even, a target that draws"])
def test_intervals_hold_the_truth_and_the_model_helps(kind):
    """A few logs of the study in benchmarks/estimates.py."""
    found = study(kind, 25)
    assert found.refused < 0.6
    assert found.covered >= 0.88
    assert found.errors["estimate"] < min(found.errors["plain"], found.errors["self-normalised"])
