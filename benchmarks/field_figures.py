"""Draw the docs' two figures: `field_figures.py RUN OUT`.

RUN is a run of `auto` on groceries, and OUT the field suite's folder after its study of labels.
"""

import sys
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

IMAGES = Path(__file__).parents[1] / "docs" / "images"


def changed_predictions(run: Path) -> None:
    """The stream's last predictions that differ from the unadapted model's, right or wrong."""
    rows = pd.read_csv(run / "predictions.csv")
    known = set(rows.source_prediction)
    rows = rows[rows.prediction != rows.source_prediction].tail(12)
    figure = Figure(figsize=(12, 5), layout="constrained")
    for axis, row in zip(figure.subplots(2, 6).flat, rows.itertuples(), strict=True):
        truth = name if (name := Path(row.path).parent.name) in known else "unknown"
        axis.imshow(Image.open(row.path).resize((160, 160)))
        axis.axis("off")
        for y, arrow, answer in [(-0.03, "", row.source_prediction), (-0.14, "→ ", row.prediction)]:
            colour = "#1a7f37" if answer == truth else "#cf222e"
            place = {"transform": axis.transAxes, "ha": "center", "va": "top"}
            axis.text(0.5, y, arrow + answer[:22], color=colour, size=10, **place)
    figure.savefig(IMAGES / "grocery.jpg", dpi=80, bbox_inches="tight")


def score_against_labels(out: Path) -> None:
    rows = pd.concat(map(pd.read_csv, (out / "labels").glob("*.csv")))
    rows = rows[rows.variant.str.fullmatch(r"\d+ (chosen|labels)")]
    rows["labels"] = rows.variant.str.split().str[0].astype(int)
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axis = figure.subplots()
    for name, stream in rows.groupby("stream"):
        (line,) = axis.plot(stream.groupby("labels").score.mean(), marker="o", label=name)
        axis.axhline(stream.unadapted.mean(), color=line.get_color(), linestyle=":")
    axis.set(xlabel="Labels", ylabel="Score of the other images, %")
    axis.legend(title="Stream (dotted: unadapted)", loc="lower right")
    figure.savefig(IMAGES / "labels.png", dpi=100)


if __name__ == "__main__":
    changed_predictions(Path(sys.argv[1]))
    score_against_labels(Path(sys.argv[2]))
