"""Scores and pseudo-labels at the end of each epoch, as means over the seeds."""

from pathlib import Path

import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from sfda._utils.errors import InputError
from sfda.reporting.run_folder import RunFolder

COLOURS = colormaps["tab10"]
MOST_TASKS = 30


def epoch_curves(runs: pd.DataFrame, score: str = "") -> Figure:
    """A row of panels for each task, and a colour for each method.

    Args:
        runs: From ``read_runs``.
        score: What to draw for the target and the held-out images, if not their accuracy.
    """
    methods, tasks = list(runs.method.unique()), list(runs.task.unique())
    if len(methods) > COLOURS.N or len(tasks) > MOST_TASKS:
        raise InputError(
            f"--epochs draws up to {COLOURS.N} methods on {MOST_TASKS} tasks. Choose with --only."
        )
    score = score or "accuracy"
    panels = {
        "Target (solid) and held-out (dashed)": {f"target/{score}": "-", f"holdout/{score}": "--"},
        "Accuracy of the selected labels": {"pseudo/quality": "-"},
        "Share selected": {"pseudo/quantity": "-"},
    }
    figure = Figure((10, 0.6 + 2.6 * len(tasks)), layout="constrained")
    axes = figure.subplots(len(tasks), len(panels), squeeze=False)
    for (task, method), own in runs.groupby(["task", "method"], sort=False):
        means = 100 * pd.concat(map(_epoch_ends, own.folder)).groupby("epoch").mean()
        colour, row = COLOURS(methods.index(method)), axes[tasks.index(task)]
        row[0].set_ylabel(f"{task}, %", parse_math=False)
        for axis, (title, styles) in zip(row, panels.items(), strict=True):
            for key in styles.keys() & set(means):
                axis.plot(means.index + 1, means[key], styles[key], color=colour, marker=".")
            axis.set_title(title, size=10)
            axis.set_xlabel("Epoch")
            axis.xaxis.set_major_locator(MaxNLocator(integer=True))
    lines = [Line2D([], [], color=COLOURS(index)) for index in range(len(methods))]
    legend = figure.legend(lines, methods, loc="outside lower center", ncols=4, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _epoch_ends(folder: str) -> pd.DataFrame:
    curves = pd.read_csv(RunFolder(Path(folder)).curves)
    return curves.drop_duplicates("epoch", keep="last").select_dtypes("number")
