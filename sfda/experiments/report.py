"""Summarise the runs below some folders over their seeds: tables, and heat maps where they fit."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pandas as pd

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import atomic_write, write_text
from sfda.experiments import latex, tables
from sfda.experiments.epoch_curves import epoch_curves
from sfda.experiments.heat_maps import heat_maps
from sfda.experiments.results import BASELINE, SOURCE_GROUPS, read_runs, with_baseline
from sfda.experiments.selection import select
from sfda.experiments.sweep_file import ERROR_FILE, found_in
from sfda.reporting.panels import SCORES


def main(command: str, args: list[str]) -> None:
    options = _parse(args)
    runs = read_runs(*options.folders, metric=options.metric)
    # Settings are chosen by the headline score, whichever metric and runs the table shows.
    headlines = runs
    if options.metric != "metrics" and (options.choose_on or runs.choose_on.any()):
        headlines = read_runs(*options.folders)
    runs, rules = select(runs, headlines, options.choose_on)
    runs = runs.loc[[found_in(folder, options.only) for folder in runs.folder]]
    if runs.empty:
        raise InputError("No finished run is left to report. See --only and --choose_on.")
    out = options.out or options.folders[0] / "report"
    if options.together:
        notes = [f"{name}: {rule}" for name, rule in rules.items()]
        _report("together", _as_one_sweep(runs), notes, options, out)
    else:
        for name, own in runs.groupby("sweep", sort=False):
            _report(str(name), own, [rules[name]] if name in rules else [], options, out)
    errors = [file.parent for folder in options.folders for file in folder.rglob(ERROR_FILE)]
    if errors:
        _warn(f"{len(errors)} runs failed: {abbreviate(sorted(errors), 3)}.")
    print(f"The files are in {out}", file=sys.stderr)


def _report(name: str, runs: pd.DataFrame, notes: list[str], options: Namespace, out: Path) -> None:
    runs = _each_seed_once(runs)
    table = tables.summarize(with_baseline(runs), options.by)
    group, _, score = options.metric.partition(".")
    title = _describe(options.metric, runs.closed)
    headers = latex.headers_for(runs, options.by)
    texts = {
        "md": tables.to_markdown(table, notes),
        "csv": tables.to_csv(table),
        "tex": latex.to_latex(table, name, title, headers, notes, bold=group in SOURCE_GROUPS),
    }
    print(f"## {name}: {title}\n\n{texts['md']}")
    for suffix, text in texts.items():
        write_text(out / f"{name}.{suffix}", text)
    curves = epoch_curves(runs, score) if options.epochs else None
    for stem, figure in {name: heat_maps(runs), f"{name}-epochs": curves}.items():
        if figure:
            with atomic_write(out / f"{stem}.png") as file:
                figure.savefig(file, dpi=100)


def _describe(metric: str, closed: pd.Series) -> str:
    group, _, score = metric.partition(".")
    if group not in SOURCE_GROUPS:
        return metric
    headline = "H-score, or accuracy without unknown classes," if closed.any() else "H-score"
    title = SCORES.get(score, score) or ("Accuracy" if closed.all() else headline)
    return f"{title} in %" + (", on held-out images" if group == "holdout" else "")


def _as_one_sweep(runs: pd.DataFrame) -> pd.DataFrame:
    """Where two sweeps use a name, keep both rows. The source model needs only one."""
    shared = (runs.groupby("method").sweep.transform("nunique") > 1) & (runs.method != BASELINE)
    prefix = (runs.sweep + ": ").where(shared, "")
    runs = runs.assign(sweep="together", method=prefix + runs.method, variant=prefix + runs.variant)
    return runs[(runs.method != BASELINE) | ~runs.duplicated(["method", "task", "seed"])]


def _each_seed_once(runs: pd.DataFrame) -> pd.DataFrame:
    if (repeated := runs.duplicated(["method", "task", "seed"])).any():
        _warn(
            f"Left out as repeats of a method, task and seed: {abbreviate(runs.folder[repeated])}."
        )
    runs = runs[~repeated]
    mixed = {run.variant for run in runs.itertuples() if {"code", "settings"} & set(run.grid)}
    if mixed:
        _warn(
            f"The code or the settings differ among the runs of {abbreviate(sorted(mixed))}, so "
            "each version has its own row. --overwrite runs them again."
        )
    return runs


def _warn(message: str) -> None:
    print("sfda: warning:", message, file=sys.stderr)


def _parse(args: list[str]) -> Namespace:
    parser = ArgumentParser(prog="sfda report", description=__doc__)
    add = parser.add_argument
    add("folders", type=Path, nargs="+", help="Folders of runs, at any depth.")
    add("--metric", default="metrics", help="A key of results.json, such as holdout.accuracy.")
    add("--by", choices=("task", "shift", "pair"), default="task", help="What a column is.")
    add("--only", action="append", default=[], metavar="REGEX", help="Keep the folders that match.")
    add("--choose_on", metavar="REGEX", help="Choose settings on these tasks; report the others.")
    add("--together", action="store_true", help="Make one table, instead of one per sweep.")
    add("--epochs", action="store_true", help="Also draw scores and labels per epoch.")
    add("--out", type=Path, help="Where to write; by default report/ in the first folder.")
    return parser.parse_args(args)
