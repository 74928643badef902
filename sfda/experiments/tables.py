"""Scores over seeds: their summary, its layout as a table, and that as CSV and Markdown."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from sfda._utils.files import as_cell
from sfda.experiments.results import ARGMAX, BASELINE, MARKS

SIGNS = {
    "oracle": ("†", "reads true target labels"),
    "uses_source": ("‡", "reads source prototypes"),
    "rejects": ("°", "rejects some images as unknown, which is an error on a known class"),
    "guarded": ("¶", "had its updates shortened by the guard on the step's size"),
}
GUIDE_SIGN = "§"


class Entry(NamedTuple):
    """A method's name, or one of its scores."""

    text: str
    marks: Sequence[str] = ()
    best: bool = False


class Layout(NamedTuple):
    """A table in any format. A row has the method, an entry per column, and the seeds' number."""

    columns: list[str]
    rows: list[list[Entry]]
    notes: list[str]


def summarize(runs: pd.DataFrame, by: str = "task") -> pd.DataFrame:
    """The mean, sample deviation and number of seeds for each method and column, with its marks.

    A column of several tasks averages them within each seed first, and counts only the seeds that
    have them all: a failed run must not make a method look better. The column "Mean" holds all
    tasks, and "Gain" the difference of that mean to the source model's, seed by seed.

    Args:
        runs: From ``read_runs``.
        by: What a column is: task, shift or pair.
    """
    scores = runs.pivot(index=["method", "seed"], columns="task", values="score")
    methods = runs.method.unique()

    def column(name: str, own: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
        spread = values.groupby("method").agg(mean="mean", deviation="std", n="count")
        marks = own.groupby("method")[list(MARKS)].max()
        return spread.join(marks).reindex(methods).query("n > 0").assign(column=name)

    parts = [
        column(str(name), own, scores[own.task.unique()].mean(axis=1, skipna=False))
        for name, own in runs.groupby(by, sort=False)
    ]
    overall = scores.mean(axis=1, skipna=False)
    if len(parts) > 1:
        parts.append(column("Mean", runs, overall))
    if BASELINE in methods:
        gains = overall - overall[BASELINE].reindex(overall.index, level="seed")
        adapted = ~gains.index.isin([BASELINE, ARGMAX], level="method")
        parts.append(column("Gain", runs, gains[adapted]))
    kinds = {"n": int} | {key: type(nothing) for key, nothing in MARKS.items()}
    table = pd.concat(parts).rename_axis("method").reset_index().astype(kinds)
    return table[["method", "column", "mean", "deviation", "n", *MARKS]]


def lay_out(table: pd.DataFrame, notes: Sequence[str] = ()) -> Layout:
    """Arrange a summary. A mark stands at the method's name if it holds in all of its columns."""
    columns = list(table.column.unique())
    guides = [name for name in table.guide.unique() if name]
    signs = {g: GUIDE_SIGN + str(n) * (len(guides) > 1) for n, g in enumerate(guides, start=1)}
    rivals = table[~table.oracle & (table.method != ARGMAX)]
    top = rivals["mean"].round(1).groupby(rivals.column).transform("max")
    best = rivals.index[(rivals["mean"].round(1) == top) & rivals.column.duplicated(keep=False)]
    rows = []
    for method, own in table.groupby("method", sort=False):
        seeds, marks = own.n.max(), [_marks(row, signs) for row in own.itertuples()]
        common = [mark for mark in marks[0] if all(mark in others for others in marks)]
        entries = {
            row.column: Entry(
                _score(row, seeds), [m for m in its if m not in common], row.Index in best
            )
            for row, its in zip(own.itertuples(), marks, strict=True)
        }
        scores = [entries.get(column, Entry("")) for column in columns]
        rows.append([Entry(str(method), common), *scores, Entry(str(seeds))])
    legend = [f"{sign} {meaning}." for key, (sign, meaning) in SIGNS.items() if table[key].any()]
    legend += [f"{sign} is guided by {guide}." for guide, sign in signs.items()]
    if table.labels_used.any():
        legend.append("A method that learnt from labelled images is scored without them.")
    return Layout(columns, rows, [*legend, *_baseline_notes(table), *notes])


def to_csv(table: pd.DataFrame) -> str:
    guarded = {key: table[key].map(as_cell) for key in ("method", "column", "guide")}
    return table.assign(**guarded).to_csv(index=False, float_format="%.4f", lineterminator="\n")


def to_markdown(table: pd.DataFrame, notes: Sequence[str] = ()) -> str:
    columns, rows, notes = lay_out(table, notes)
    texts = [["Method", *columns, "n"]]
    texts += [[" ".join([entry.text, *entry.marks]) for entry in row] for row in rows]
    head, *body = ([_markdown(text) for text in line] for line in texts)
    lines = [f"| {' | '.join(line)} |" for line in [head, ["---", *["--:"] * len(head[1:])], *body]]
    return "\n\n".join(["\n".join(lines), *map(_markdown, notes)]) + "\n"


def _marks(row: Any, guide_signs: dict[str, str]) -> list[str]:
    marks = [sign for key, (sign, _) in SIGNS.items() if getattr(row, key)]
    marks += [guide_signs[row.guide]] if row.guide else []
    return marks + ([f"({row.labels_used} labels)"] if row.labels_used else [])


def _baseline_notes(table: pd.DataFrame) -> list[str]:
    baseline = table[table.method == BASELINE]
    if (table.method == ARGMAX).any():
        return [
            f"{BASELINE} is the unadapted model. Where images are unknown it rejects by entropy, "
            f"and so loses known images too. {ARGMAX} rejects nothing, and is its accuracy on the "
            "known images alone."
        ]
    plain = len(baseline) and not baseline.rejects.any()
    return [f"{BASELINE} is the unadapted model's argmax."] if plain else []


def _score(row: Any, seeds: int) -> str:
    spread = "" if math.isnan(row.deviation) else f" ± {row.deviation:.1f}"
    return f"{row.mean:.1f}{spread}" + ("" if row.n == seeds else f" (n={row.n})")


def _markdown(text: str) -> str:
    """An underscore inside a word is safe as it is.

    >>> print(_markdown("source_only _a_ | <b>"))
    source_only \\_a\\_ \\| \\<b\\>
    """
    special = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))
