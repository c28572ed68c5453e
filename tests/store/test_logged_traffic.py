"""A decision log is read in the same way from a folder and from a bucket."""

from actserve_evaluation.traffic import Selection, compare_traffic, list_decisions
from actserve_policy.decisions.following import EpisodeFollower
from tests.logs import LogWriter


def test_a_log_is_compared_listed_and_followed(new_store):
    writer = LogWriter(new_store().blobs.location)
    drawn = {"chosen_by": "draw", "release": 2, "live_version": 1, "canary_version": 2, "canary_percent": 50.0}
    for episode in range(200):
        writer.now = episode
        version = 1 + episode % 2
        writer.episode(str(episode), [version, episode % 3 / 10], version, **drawn)
        if episode % 20 == 19:
            writer.flush()
    comparison = compare_traffic("shop@2", "shop", writer.log.blobs.location)
    assert (comparison.verdict, comparison.episodes) == ("better", 200)
    (table,) = list_decisions(writer.log, new_store(), Selection(episode="151"))
    assert table["reward"].to_pylist() == [2, 0.1]
    assert len(EpisodeFollower(writer.log, []).poll()) == 400
