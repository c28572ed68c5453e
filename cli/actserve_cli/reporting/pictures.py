"""Pictures of what a policy does: the map of a grid world, and an episode as an animation."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator
from PIL import Image

from actserve_cli.plots import ORANGE, chart
from actserve_evaluation.films import Film
from actserve_evaluation.grids import GridMap

_LARGEST_FRAME = 420, 300
_ARROWS: dict[str, Any] = dict.fromkeys(("angles", "scale_units", "units"), "xy")  # in cells
_ARROWS |= {"pivot": "middle", "scale": 1, "width": 0.055, "headwidth": 4.5}
_INK = "#1c2530"
_HOLE = "#3a3f47"
_GOAL = "#bfe6c3"
_UNKNOWN = "#f1f1f1"
_PATH = "#ffc48f"


def save_grid_map(grid: GridMap, title: str, path: Path) -> None:
    """Greedy arrows over the value of each cell, and the path of one episode."""
    rows, columns = grid.layout.shape
    with chart(title, path, (5.2, min(4.2 * rows / columns, 3.0) + 0.55)) as axes:
        kinds = (grid.layout == "H") + 2 * (grid.layout == "G")
        axes.imshow(kinds, cmap=ListedColormap([_UNKNOWN, _HOLE, _GOAL]), vmin=0, vmax=2)
        if not np.isnan(grid.values).all():
            light_blues = ListedColormap(matplotlib.colormaps["Blues"](np.linspace(0.05, 0.7, 256)))
            shading = axes.imshow(grid.values, cmap=light_blues)
            scale = axes.inset_axes((1.03, 0, 0.03, 1))
            axes.figure.colorbar(shading, cax=scale, label="value", ticks=MaxNLocator(4)).outline.set_visible(False)
        axes.hlines(np.arange(rows) + 0.5, -0.5, columns - 0.5, color="white", linewidth=0.8)
        axes.vlines(np.arange(columns) + 0.5, -0.5, rows - 0.5, color="white", linewidth=0.8)
        cell = min(300 / columns, 215 / rows)  # in points
        jumps = np.flatnonzero(np.abs(np.diff(grid.path, axis=0)).max(axis=1) > 1)  # such as back to the start
        walked = np.insert(grid.path.astype(float), jumps + 1, np.nan, axis=0)
        for color, width in (ORANGE, min(cell / 2.4, 14)), (_PATH, min(cell / 3.1, 11)):
            axes.plot(walked[:, 1], walked[:, 0], color=color, linewidth=width, solid_capstyle="round")
        y, x = np.nonzero(grid.moves.any(axis=2))
        down, right = 0.55 * grid.moves[y, x].T
        axes.quiver(x, y, right, down, color=_INK, zorder=3, **_ARROWS)
        for row, column in np.argwhere(np.isin(grid.layout, ("S", "G"))):
            size = min(cell / 3.2, 13)
            axes.text(column - 0.47, row + 0.44, grid.layout[row, column], size=size, weight="bold", color=_INK)
        axes.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
        axes.set_axis_off()


def save_animation(film: Film, path: Path) -> None:
    """A looping GIF at about the environment's own speed, which rests on the last frame."""
    frames = []
    for pixels in film.frames:
        frame = Image.fromarray(pixels).convert("RGB")
        frame.thumbnail(_LARGEST_FRAME, Image.Resampling.BOX)
        frames.append(frame.quantize(128, Image.Quantize.FASTOCTREE))
    milliseconds = int(np.clip(1000 * film.steps_per_frame / film.steps_per_second, 40, 250))
    durations = [milliseconds] * (len(frames) - 1) + [1200]
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0, optimize=False)
