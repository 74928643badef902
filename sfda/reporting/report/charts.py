"""Small charts as inline SVG. Their colours and fonts are in page.css."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from markupsafe import Markup, escape

WIDTH = 320
LEFT, RIGHT, TOP, BOTTOM = 40, 14, 8, 22
MOST_POINTS = 400

Points = Sequence[tuple[float, float]]


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. Text among its children and attributes is escaped.

    >>> print(tag("text", "<b>", x=1.234, class_="a"))
    <text x="1.2" class="a">&lt;b&gt;</text>
    """
    values = (f"{v:.1f}" if isinstance(v, float) else escape(v) for v in attributes.values())
    names = (key.rstrip("_").replace("_", "-") for key in attributes)
    listed = "".join(f' {key}="{value}"' for key, value in zip(names, values, strict=True))
    return Markup(f"<{name}{listed}>{''.join(map(escape, children))}</{name}>")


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


def ticks(low: float, high: float) -> list[float]:
    """Round numbers that span [low, high] in five steps or fewer.

    >>> ticks(3, 17)
    [0, 5, 10, 15, 20]
    """
    if high - low <= 1e-6 * max(abs(low), abs(high), 1e-24):
        low, high = (min(low, 0), max(high, 0)) if abs(high) > 1e-24 else (0, 1)
    unit = 10 ** math.floor(math.log10((high - low) / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if (high - low) / 4 <= unit * factor)
    return [step * i for i in range(math.floor(low / step), math.ceil(high / step) + 1)]


@dataclass(frozen=True)
class Frame:
    """Axes: x runs from 0 to ``end``, and y over its ``levels``."""

    end: float
    levels: Sequence[float]
    unit: str = ""
    height: int = 170

    def x(self, value: float) -> float:
        return LEFT + (WIDTH - LEFT - RIGHT) * value / self.end

    def y(self, value: float) -> float:
        low, high = self.levels[0], self.levels[-1]
        return TOP + (self.height - TOP - BOTTOM) * (high - value) / (high - low)

    def draw(self, title: str, marks: Iterable[Markup]) -> Markup:
        axes = []
        for level in self.levels:
            y = self.y(level)
            axes.append(tag("line", x1=LEFT, x2=WIDTH - RIGHT, y1=y, y2=y, class_="grid"))
            axes.append(tag("text", short(level) + self.unit, x=LEFT - 6, y=y + 3, class_="end"))
        places = (x for x in ticks(0, self.end) if x <= self.end)
        below = self.height - 6
        axes += [tag("text", short(x), x=self.x(x), y=below, class_="middle") for x in places]
        return _svg(title, WIDTH, self.height, [*axes, *marks])


def lines(
    title: str, series: Sequence[tuple[str, Points]], end: float, unit: str, alarm: float | None
) -> Markup:
    """Curves, each with its CSS class, and a red line at ``alarm``."""
    values = [y for _, points in series for _, y in points]
    low, high = min(values), max(values)
    frame = Frame(end, ticks(low if unit else min(low, 0), high), unit)
    marks = []
    for style, points in reversed(series):
        stride = math.ceil(len(points) / MOST_POINTS)
        places = [(frame.x(x), frame.y(y)) for x, y in points[::-stride]]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        marks.append(tag("polyline", points=path, class_=style))
        marks.append(tag("circle", cx=places[0][0], cy=places[0][1], r=2.6, class_=style))
    if alarm is not None:
        x = frame.x(alarm)
        marks.append(tag("line", x1=x, x2=x, y1=TOP, y2=frame.height - BOTTOM, class_="alarm"))
    return frame.draw(title, marks)


def histograms(title: str, groups: Sequence[tuple[str, Sequence[int]]]) -> Markup:
    """Counts in equal bins over [0, 1], laid over each other, each with its CSS class."""
    frame = Frame(1, ticks(0, max(4, *(max(counts) for _, counts in groups))), height=WIDTH)
    marks = []
    for style, counts in groups:
        for place, count in enumerate(counts):
            left, right = (frame.x(edge / len(counts)) for edge in (place, place + 1))
            size = {"width": right - left - 1, "height": frame.y(0) - frame.y(count)}
            marks.append(tag("rect", x=left, y=frame.y(count), class_=f"bin {style}", **size))
    return frame.draw(title, marks)


def scatter(title: str, points: Points, styles: Sequence[str], side: int = 320) -> Markup:
    """Dots on equal scales, each with its CSS class."""
    columns = list(zip(*points, strict=True))
    centre_x, centre_y = ((min(values) + max(values)) / 2 for values in columns)
    # The floor keeps features that have collapsed to a point from being blown up to a cloud.
    scale = (side - 16) / max(0.5, *(max(values) - min(values) for values in columns))
    places = (((x - centre_x) * scale, (centre_y - y) * scale) for x, y in points)
    dots = [
        tag("circle", cx=side / 2 + x, cy=side / 2 + y, r=2.8, class_=f"dot {style}")
        for (x, y), style in zip(places, styles, strict=True)
    ]
    return _svg(title, side, side, dots)


def _svg(title: str, width: int, height: int, marks: Iterable[Markup]) -> Markup:
    return tag("svg", *marks, viewBox=f"0 0 {width} {height}", role="img", aria_label=title)
