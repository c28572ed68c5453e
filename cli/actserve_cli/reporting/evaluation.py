"""The report on an evaluation: each policy's scores, charts and episodes."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from actserve_cli import plots, scores
from actserve_cli.reporting import overlays, pictures
from actserve_cli.reporting.pages import Picture, write_page
from actserve_cli.tables import number
from actserve_evaluation.episodes import Outcome
from actserve_evaluation.films import film
from actserve_evaluation.grids import grid_map
from actserve_evaluation.scoring import Evaluation
from actserve_evaluation.summary import Summary
from actserve_policy.bundle.manifest import History
from actserve_policy.errors import ActserveError
from actserve_policy.interface import Policy
from actserve_policy.store import check_name

logger = logging.getLogger(__name__)


@dataclass
class _Section:
    label: str
    evaluation: Evaluation
    row: dict[str, str]
    episodes: list[str]
    history: History | None
    charts: list[Picture] = field(default_factory=list)
    animations: list[Picture] = field(default_factory=list)


class HtmlReport:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._sections: list[_Section] = []
        self._maps: dict[str, list[Picture]] = {}

    def add(self, policy: Policy, evaluation: Evaluation, summary: Summary, history: History | None) -> None:
        """Draws one policy's pictures. An evaluation that stopped early gets none, since they would look complete."""
        label = evaluation.label
        lines = list(scores.episode_lines(evaluation))
        check_name(evaluation.info.name)  # it becomes a part of file names
        section = _Section(
            label=label, evaluation=evaluation, row=scores.table_row(summary), episodes=lines, history=history
        )
        self._sections.append(section)
        if evaluation.error or evaluation.baseline:
            return
        if history:
            picture = self._picture(label, "training.png", "Returns while learning, with exploration.")
            plots.save_training_curve(history, f"{label}: training", picture.path)
            section.charts.append(picture)
        for save, kind, caption in (
            (plots.save_test_episodes, "test", "The return of each test episode."),
            (plots.save_distribution, "returns", "How the test episodes' returns are spread."),
        ):
            picture = self._picture(label, f"{kind}.png", caption)
            save(evaluation.returns, f"{label}: {kind}", picture.path)
            section.charts.append(picture)
        if not evaluation.checked.seeded:  # playing a seed again would show another episode
            return
        try:
            self._replay(policy, section)
        except ActserveError as error:
            logger.warning("%s: the report cannot show its episodes: %s", label, error)

    def write(self, failures: Sequence[str]) -> Path:
        parts = {"sections": self._sections, "overlays": self._overlays(), "maps": self._maps, "failures": failures}
        return write_page(self._folder, "evaluation", **parts)

    def _overlays(self) -> dict[str, list[Picture]]:
        """Charts that compare the policies and baselines of each task that more than one has played."""
        groups: dict[str, list[_Section]] = {}
        for section in self._sections:
            if not section.evaluation.error:
                groups.setdefault(section.evaluation.task, []).append(section)
        drawn: dict[str, list[Picture]] = {}
        for place, (task, group) in enumerate((item for item in groups.items() if len(item[1]) > 1), 1):
            sides = [overlays.ScoredPolicy(s.label, s.evaluation, s.history) for s in group]
            drawn[task] = []
            for kind, caption, save in overlays.charts(sides):
                drawn[task].append(self._picture(f"together-{place}", f"{kind}.png", caption))
                save(drawn[task][-1].path)
        return drawn

    def _replay(self, policy: Policy, section: _Section) -> None:
        label = section.label
        evaluation = section.evaluation
        ranked = evaluation.ranked()
        typical = ranked[len(ranked) // 2]
        worst = ranked[0]
        if grid := grid_map(policy, evaluation, typical):
            picture = self._picture(label, "map.png", f"A typical episode of {label}, {_sentence(grid.outcome)}")
            pictures.save_grid_map(grid, f"{label}: return {number(grid.outcome.total)}", picture.path)
            self._maps.setdefault(evaluation.env.id, []).append(picture)
        for kind, title, episode in ("typical", "A typical", typical), ("worst", "The worst", worst):
            if filmed := film(policy, evaluation, episode):
                picture = self._picture(label, f"{kind}.gif", f"{title} episode, {_sentence(filmed.outcome)}")
                pictures.save_animation(filmed, picture.path)
                section.animations.append(picture)

    def _picture(self, label: str, kind: str, caption: str) -> Picture:
        return Picture(self._folder / f"{label}-{kind}", caption)


def _sentence(outcome: Outcome) -> str:
    return scores.episode_sentence(outcome.seed, outcome.total, outcome.length, outcome.truncated) + "."
