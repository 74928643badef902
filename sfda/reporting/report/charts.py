"""The page's charts, as inline SVG whose colours suit a light and a dark background."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import numpy as np
from markupsafe import Markup
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

COLOURS = ["#2f74e0", "#ee8420", "#17a578", "#d8425a", "#8f62d6",
           "#97643c", "#e883c4", "#b5b523", "#35bfe0", "#4c6b1f"]  # fmt: skip
GREY, FAINT, RED = "#8892a2", "#8892a266", "#e0404f"
STYLE = {
    "svg.fonttype": "none",
    "font.size": 8,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.linewidth": 0,
    "grid.color": GREY,
    "grid.alpha": 0.25,
    **{f"{axis}tick.color": GREY for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}
MOST_POINTS = 400

Points = Sequence[tuple[float, float]]


def short(value: float) -> str:
    """A number in three digits.

    >>> [short(value) for value in (0.012345, 999.9, 12_000, 2.5e6, -3e20)]
    ['0.0123', '1k', '12k', '2.5M', '-3e+20']
    """
    value = float(f"{value:.3g}")
    for size, suffix in [(1e3, "k"), (1e6, "M")]:
        if size <= abs(value) < 1000 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def lines(series: Sequence[tuple[str, Points]], end: float, unit: str, alarm: float | None) -> Axes:
    """Curves, each with its colour, and a red line at ``alarm``. A grey curve is dashed."""
    with _chart(1.7, unit) as axes:
        for colour, points in reversed(series):
            x, y = np.array(points[:: -(len(points) // MOST_POINTS + 1)]).T
            axes.plot(x, y, "o--" if colour == GREY else "o-", color=colour, markevery=[0], ms=3)
        if alarm is not None:
            axes.axvline(alarm, color=RED)
        if not unit:
            axes.update_datalim([(0, 0)])
        axes.set_xlim(0, 1.02 * end)
    return axes


def histograms(groups: Sequence[tuple[str, Sequence[int]]]) -> Axes:
    """Counts in equal bins over [0, 1], laid over each other, each with its colour."""
    with _chart(3.2) as axes:
        for colour, counts in groups:
            edges = np.linspace(0, 1, len(counts) + 1)
            axes.stairs(counts, edges, fill=True, color=colour, alpha=0.62)
    return axes


def scatter(points: np.ndarray, colours: Sequence[str]) -> Axes:
    """Dots on equal scales, each with its colour. Grey ones are hollow, and lie below the rest."""
    with _chart(3.2) as axes:
        for colour in sorted(set(colours), key=lambda colour: (colour in COLOURS, colour)):
            x, y = points[np.array(colours) == colour].T
            axes.plot(x, y, "o", color=colour, ms=3.5, mfc="none" if colour == GREY else colour)
        # The floor keeps features that have collapsed to a point from being blown up to a cloud.
        reach = 0.53 * max(0.5, np.ptp(points, axis=0).max())
        x, y = (points.min(axis=0) + points.max(axis=0)) / 2
        axes.set(position=(0, 0, 1, 1), xlim=(x - reach, x + reach), ylim=(y - reach, y + reach))
        axes.set_axis_off()
    return axes


def as_svg(axes: Axes) -> Markup:
    """The chart as an element. It holds numbers only, never a user's text."""
    text = io.StringIO()
    with _our_style():
        axes.figure.savefig(text, format="svg", transparent=True)  # type: ignore[union-attr]
    svg = text.getvalue()
    return Markup(re.sub(r"(?s)<metadata>.*?</metadata>", "", svg[svg.index("<svg") :]))


@contextmanager
def _chart(height: float, unit: str = "") -> Iterator[Axes]:
    with _our_style():
        margin = 0.22 / height
        axes = Figure((3.2, height)).add_axes((0.14, margin, 0.82, 0.96 - margin))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda value, _: short(value))
        axes.yaxis.set_major_formatter(lambda value, _: short(value) + unit)
        yield axes


def _our_style() -> AbstractContextManager[None]:
    return style.context(STYLE, after_reset=True)  # Whatever the user's matplotlibrc says.
