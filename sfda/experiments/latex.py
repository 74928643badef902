"""A summary as a table for a paper. It needs the packages booktabs and graphicx."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

import pandas as pd

from sfda.experiments.tables import Entry, lay_out

SYMBOLS = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
           "<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "*": "{*}", "±": r"$\pm$",
           "†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "°": r"$\circ$",
           "¶": r"\P{}", "→": r"$\rightarrow$"}  # fmt: skip
SHIFTS = {"pda": "PDA", "oda": "ODA", "opda": "OPDA", "closed": "Closed"}

Headers = Mapping[str, tuple[str, str]]


def headers_for(runs: pd.DataFrame, by: str) -> Headers:
    """Each column's header, and that of its group: a task is a shift under its pair.

    A sweep's pair ``a-b`` is written a → b.
    """
    headers = {}
    for name, pair, shift in zip(runs[by], runs["pair"], runs["shift"], strict=True):
        if shift and pair.count("-") == 1:
            pair = pair.replace("-", " → ")
        shift = SHIFTS.get(shift, shift)
        several = by == "task" and runs["shift"].nunique() > 1 and shift
        headers[name] = (pair, shift) if several else ("", shift if by == "shift" else pair)
    return headers


def to_latex(
    table: pd.DataFrame,
    name: str,
    metric: str,
    headers: Headers,
    notes: Sequence[str] = (),
    bold: bool = True,
) -> str:
    """A ``table`` that shrinks to the line's width if it must.

    Args:
        table: From ``summarize``.
        name: For the label, ``tab:NAME``.
        metric: What the numbers are, for the caption.
        headers: From ``headers_for``.
        notes: Sentences to go under the table.
        bold: Whether higher is better, so that the best of each column can be set in bold.
    """
    columns, rows, notes = lay_out(table, notes)
    groups, titles = zip(*(headers.get(column, ("", column)) for column in columns), strict=True)
    caption = f"{metric}. Mean ± standard deviation over n seeds."
    if bold:
        oracles = ", oracles aside" if table.oracle.any() else ""
        caption += f" The best of each column is in bold{oracles}."
    body = [_row([_entry(entry, bold) for entry in row]) for row in rows]
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape(caption)}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', name)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(columns) + 1)}}}",
        r"\toprule",
        *_group_rows(groups),
        _row(["Method", *map(_escape, titles), "n"]),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\par\smallskip\parbox{\linewidth}{\footnotesize",
        *map(_escape, notes),
        "}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _group_rows(groups: Sequence[str]) -> Iterator[str]:
    spans, rules, start = [], [], 2
    for title, members in groupby(groups):
        width = len(list(members))
        spans.append(rf"\multicolumn{{{width}}}{{c}}{{{_escape(title)}}}")
        rules += [rf"\cmidrule(lr){{{start}-{start + width - 1}}}"] if title else []
        start += width
    if rules:
        yield _row(["", *spans, ""])
        yield "".join(rules)


def _row(entries: Sequence[str]) -> str:
    return " & ".join(entries) + r" \\"


def _entry(entry: Entry, bold: bool) -> str:
    text = _escape(entry.text)
    text = rf"\textbf{{{text}}}" if bold and entry.best else text
    return text + (rf"\textsuperscript{{{_escape(' '.join(entry.marks))}}}" if entry.marks else "")


def _escape(text: str) -> str:
    r"""Keep text as text. An underscore within a name reads as a space.

    >>> print(_escape("source_only 50% _x"))
    source only 50\% \_x
    """
    words = " ".join(re.sub(r"(?<=[^\W_])_(?=[^\W_])", " ", text).split())
    return "".join(f"\\{sign}" if sign in "&%$#_{}" else SYMBOLS.get(sign, sign) for sign in words)
