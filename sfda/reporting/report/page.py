"""What goes into page.html. The template escapes all text, class names and paths included."""

import base64
import io
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from matplotlib.axes import Axes
from PIL import Image

from sfda._utils.files import atomic_write
from sfda.adapter import Adapter
from sfda.reporting.breakdown import Breakdown
from sfda.reporting.health import ADVICE, alarm_line
from sfda.reporting.label_notes import label_notes
from sfda.reporting.panels import (
    PROTOCOLS,
    SCORES,
    SECTIONS,
    SOURCE,
    Panel,
    baseline_notes,
    caveats,
    shown_scores,
)
from sfda.reporting.report import charts
from sfda.reporting.report.charts import COLOURS, FAINT, GREY
from sfda.reporting.report.features import FeatureSample
from sfda.reporting.run_folder import RunFolder
from sfda.types import NO_LABEL, UNKNOWN

LARGEST_MATRIX = 16  # Beyond it, the page lists the worst classes and the commonest mistakes.


class Key(NamedTuple):
    """An entry of a legend."""

    colour: str
    label: str
    value: str = ""
    hollow: bool = False


class Figure(NamedTuple):
    title: str
    chart: Axes
    legend: list[Key]
    note: str = ""


def write_report(
    folder: RunFolder,
    results: dict[str, Any],
    curves: Sequence[dict[str, float]],
    breakdown: Breakdown,
    features: FeatureSample,
    adapter: Adapter,
) -> None:
    """Write the page of a run whose config is in ``folder``."""
    alarm_at = results["health"]["alarm_at"]
    if "unknown_accuracy" not in results["metrics"]:  # The source model counts by its argmax.
        rejecting = ("source/accuracy", "source/known_accuracy")
        curves = [{k: v for k, v in row.items() if k not in rejecting} for row in curves]
    sections = {
        name: [figure for panel in panels if (figure := _curves(panel, curves, alarm_at))]
        for name, panels in SECTIONS.items()
    }
    classes, confusions = breakdown.classes(), breakdown.confusions()
    page = _template().render(
        name=folder.path.resolve().name,
        facts=_facts(adapter),
        notes=caveats(results),
        score_notes=[*baseline_notes(results), *label_notes(results)],
        shown_scores=shown_scores,
        results=results,
        protocol=PROTOCOLS[results["protocol"]],
        alarm=f"{alarm_line(results['health'])} {ADVICE}" if alarm_at else None,
        score_names=SCORES,
        sections=sections,
        maps=list(_feature_maps(features, breakdown, results["protocol"])),
        histogram=_histogram(breakdown),
        classes=classes,
        largest=LARGEST_MATRIX,
        matrix={(truth, predicted): count for truth, predicted, count in confusions},
        mistakes=[row for row in confusions if row[0] != row[1]],
        gallery=breakdown.gallery(),
        clusters=breakdown.clusters(),
        config=folder.config.read_text("utf-8") if folder.config.exists() else "",
    )
    with atomic_write(folder.report) as file:
        file.write(page.encode(errors="replace"))  # File names need not be valid Unicode.


def _facts(adapter: Adapter) -> dict[str, str]:
    model, method = adapter.model, adapter.method
    facts = {"Model": f"{model.architecture.backbone}, {model.num_classes} classes"}
    if adapter.plan.trains:
        facts["Pseudo-labels"] = type(adapter.pseudo_labeler).__name__
        facts["Loss"] = " + ".join(adapter.losses)
        facts["Trains"] = f"{method.trainable}, at a learning rate of {method.lr:g}"
    return facts | {"Predictor": type(adapter.predictor).__name__, "Norm statistics": method.norm}


def _curves(panel: Panel, rows: Sequence[dict[str, float]], alarm_at: int | None) -> Figure | None:
    logged = dict.fromkeys(key for row in rows for key in row)
    factor, unit = (100, "%") if panel.shares else (1, "")
    series, legend, colours = [], [], cycle(COLOURS)
    for wanted, label in panel.lines.items():
        for key in logged:
            if key == wanted or (wanted.endswith("/") and key.startswith(wanted)):
                points = [(row["samples"], factor * row[key]) for row in rows if key in row]
                colour, last = GREY if label == SOURCE else next(colours), points[-1][1]
                series.append((colour, points))
                value = f"{last:.1f}%" if panel.shares else charts.short(last)
                legend.append(Key(colour, label or key.removeprefix(wanted), value))
    if not series:
        return None
    chart = charts.lines(series, rows[-1]["samples"], unit, alarm_at)
    return Figure(panel.title, chart, legend, panel.note)


def _histogram(breakdown: Breakdown) -> Figure:
    groups = breakdown.histograms()
    colours = {"new classes": COLOURS[1], "rejected": COLOURS[1], "unlabelled": GREY}
    legend = [Key(colours.get(name, COLOURS[0]), name, f"{sum(n):,}") for name, n in groups.items()]
    chart = charts.histograms([(key.colour, groups[key.label]) for key in legend])
    return Figure(
        "Unknown scores", chart, legend, "Images by score. Higher is more likely unknown."
    )


def _feature_maps(features: FeatureSample, breakdown: Breakdown, protocol: str) -> Iterator[Figure]:
    ids, maps = features.maps(breakdown.record.columns["seen"].cpu())
    column = "truth" if breakdown.labelled else "labels"
    labels = breakdown.record.columns[column].cpu()[ids].clamp(max=breakdown.unknown).tolist()
    counts = Counter(label for label in labels if NO_LABEL < label < breakdown.unknown)
    coloured = sorted(label for label, _ in counts.most_common(len(COLOURS)))
    keys = {
        c: Key(colour, breakdown.names[c]) for c, colour in zip(coloured, COLOURS, strict=False)
    }
    keys[breakdown.unknown] = Key(GREY, UNKNOWN, hollow=True)
    other = Key(FAINT, "others")
    shown = [keys.get(label, other) for label in labels]
    legend = [key for key in (*keys.values(), other) if key in shown]
    titles = {"before": "Features of the source model", "after": "Features after adaptation"}
    for name, points in maps.items():
        title = titles[name] if len(maps) == 2 or name == "before" else "Features"
        note = f"The first two principal components for {len(ids)} images, coloured by their "
        note += "true class." if breakdown.labelled else "prediction."
        if name == "after" and len(maps) == 2:
            moment = "when they were predicted" if protocol == "online" else "in the final model"
            note = f"The same images, {moment}."
        chart = charts.scatter(points.numpy(), [key.colour for key in shown])
        yield Figure(title, chart, legend, note)


def _data_address(image: Image.Image) -> str:
    content = io.BytesIO()
    image.save(content, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "svg": charts.as_svg,
        "data_address": _data_address,
        "percent": lambda share: f"{100 * share:.1f}",
        "whole": "{:,.0f}".format,
    }
    return environment.get_template("page.html")
