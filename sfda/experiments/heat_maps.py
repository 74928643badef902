"""Scores over the quality and the quantity of pseudo-labels, coloured against the source model."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import from_levels_and_colors
from matplotlib.figure import Figure

from sfda.experiments.naming import method_name
from sfda.experiments.results import ARGMAX, BASELINE, with_baseline
from sfda.experiments.sweep_file import short_keys

AXES = ("quantity", "quality")
# As in the paper: red below the source model, and then a new shade every ten points.
COLOURS, LEVELS = from_levels_and_colors(
    [0, 10, 20, 30, 40],
    ["#f4a09a", "#f7fcc9", "#d3edaa", "#9fd68f", "#5fb872", "#27864c"],
    extend="both",
)


def heat_maps(runs: pd.DataFrame) -> Figure | None:
    """One map for each task, and each method whose grid spans quality and quantity, if any does.

    Args:
        runs: From ``read_runs``.
    """
    runs = with_baseline(runs)
    baselines = runs[runs.method == BASELINE].groupby("task").score.mean()
    argmax = runs[(runs.method == ARGMAX) & ~runs.closed].groupby("task").score.mean()
    points = []
    for run in runs.itertuples():
        grid = short_keys(run.grid)
        if set(AXES) <= set(grid):
            place = [100 * float(grid.pop(axis)) for axis in AXES]
            points.append([method_name(run.variant, grid), run.task, *place, run.score])
    frame = pd.DataFrame(points, columns=["method", "task", *AXES, "score"])
    frame = frame.groupby("method").filter(lambda own: own[list(AXES)].nunique().min() > 1)
    if frame.empty:
        return None
    methods, tasks = list(frame.method.unique()), list(frame.task.unique())
    width, height = 0.9 + 0.42 * frame.quality.nunique(), 1.1 + 0.27 * frame.quantity.nunique()
    figure = Figure((width * len(tasks) + 1, height * len(methods)), layout="constrained")
    axes = figure.subplots(len(methods), len(tasks), squeeze=False)
    for axis in axes.flat:
        axis.set_axis_off()
    for (method, task), own in frame.groupby(["method", "task"]):
        axis = axes[methods.index(method), tasks.index(task)]
        baseline = baselines.get(task, np.nan)
        draw_heat_map(axis, own.pivot_table("score", *AXES), baseline)
        against = "no source score" if np.isnan(baseline) else f"source {baseline:.1f}"
        against += f" (argmax {argmax[task]:.1f})" if task in argmax else ""
        axis.set_title(f"{method}\n{task}, {against}", size=9, parse_math=False)
    scale = ScalarMappable(LEVELS, COLOURS)
    figure.colorbar(scale, ax=axes, shrink=0.7, label="Points above the source model")
    return figure


def draw_heat_map(axis: Axes, scores: pd.DataFrame, baseline: float) -> None:
    """Draw scores with a row per quantity and a column per quality, all in percent."""
    axis.set_axis_on()
    gains = scores.to_numpy() - baseline
    axis.imshow(gains, cmap=COLOURS, norm=LEVELS, aspect="auto", interpolation="nearest")
    for (row, column), score in np.ndenumerate(scores.to_numpy()):
        colour = "white" if gains[row, column] >= LEVELS.boundaries[-1] else "black"
        text = "" if np.isnan(score) else f"{score:.1f}"
        axis.text(column, row, text, ha="center", va="center", size=8, color=colour)
    for side, values in [(axis.xaxis, scores.columns), (axis.yaxis, scores.index)]:
        side.set_ticks(range(len(values)), [f"{value:g}" for value in values], size=8)
        side.set_label_text(f"{values.name}, %", size=8)
