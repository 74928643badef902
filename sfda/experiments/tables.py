"""Scores over seeds, as Markdown, CSV and LaTeX."""

import math
import re
from collections.abc import Callable
from typing import Any

import pandas as pd

from sfda._utils.files import as_cell
from sfda.experiments.results import BASELINE

MARKS = {
    "oracle": ("†", "reads true target labels"),
    "uses_source": ("‡", "reads source prototypes"),
}
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
         "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}",
         "±": r"$\pm$", "†": r"$\dagger$", "‡": r"$\ddagger$"}  # fmt: skip


def summarize(runs: pd.DataFrame, by: str = "task") -> pd.DataFrame:
    """The mean, sample deviation and number of seeds for each method and column.

    A column of several tasks averages them within each seed first, and counts only the seeds that
    have them all: a failed run must not make a method look better. The column "Mean" holds all
    tasks, and "Gain" the difference of that mean to the source model's, seed by seed.

    Args:
        runs: From ``read_runs``.
        by: What a column is: task, shift or pair.
    """
    scores = runs.pivot(index=["method", "seed"], columns="task", values="score")
    groups = runs.groupby(by, sort=False).task.unique()
    columns = [(name, scores[tasks].mean(axis=1, skipna=False)) for name, tasks in groups.items()]
    overall = scores.mean(axis=1, skipna=False)
    if len(columns) > 1:
        columns.append(("Mean", overall))
    if BASELINE in scores.index:
        gains = overall - overall[BASELINE].reindex(overall.index, level="seed")
        columns.append(("Gain", gains.drop(BASELINE)))
    marks = runs.groupby("method", sort=False)[list(MARKS)].any()
    parts = [
        marks.join(values.groupby("method").agg(mean="mean", deviation="std", n="count"))
        .assign(column=name)
        .query("n > 0")
        for name, values in columns
    ]
    table = pd.concat(parts).reset_index().astype({"n": int})
    return table[["method", "column", "mean", "deviation", "n", *MARKS]]


def to_csv(table: pd.DataFrame) -> str:
    guarded = table.assign(method=table.method.map(as_cell), column=table.column.map(as_cell))
    return guarded.to_csv(index=False, float_format="%.4f", lineterminator="\n")


def to_markdown(table: pd.DataFrame) -> str:
    (head, *rows), notes = _layout(table, _markdown)
    lines = [head, ["---", *["--:"] * (len(head) - 1)], *rows]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *notes]).strip() + "\n"


def to_latex(table: pd.DataFrame) -> str:
    """A ``tabular`` for the booktabs package."""
    lines, notes = _layout(table, _latex)
    head, *rows = (" & ".join(line) + r" \\" for line in lines)
    width = len(lines[0])
    feet = [rf"\multicolumn{{{width}}}{{l}}{{{note}}} \\" for note in notes]
    start = rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}"
    body = [r"\toprule", head, r"\midrule", *rows, r"\bottomrule", *feet]
    return "\n".join([start, *body, r"\end{tabular}", ""])


def _layout(table: pd.DataFrame, escape: Callable[[str], str]) -> tuple[list[list[str]], list[str]]:
    columns = list(table.column.unique())
    lines = [["Method", *columns, "n"]]
    for method, own in table.groupby("method", sort=False):
        seeds = own.n.max()
        cells = {row.column: _cell(row, seeds) for row in own.itertuples()}
        marks = [mark for key, (mark, _) in MARKS.items() if own[key].any()]
        name = " ".join([str(method), *marks])
        lines.append([name, *(cells.get(column, "") for column in columns), str(seeds)])
    notes = [f"{mark} {meaning}." for key, (mark, meaning) in MARKS.items() if table[key].any()]
    escaped = [[escape(" ".join(text.split())) for text in line] for line in lines]
    return escaped, list(map(escape, notes))


def _cell(row: Any, seeds: int) -> str:
    spread = "" if math.isnan(row.deviation) else f" ± {row.deviation:.1f}"
    return f"{row.mean:.1f}{spread}" + ("" if row.n == seeds else f" (n={row.n})")


def _markdown(text: str) -> str:
    """An underscore inside a word is safe as it is.

    >>> print(_markdown("source_only _a_ | <b>"))
    source_only \\_a\\_ \\| \\<b\\>
    """
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _latex(text: str) -> str:
    return "".join(f"\\{sign}" if sign in "&%$#_{}" else LATEX.get(sign, sign) for sign in text)
