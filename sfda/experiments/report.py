"""Summarise the runs below some folders over their seeds: tables, and heat maps where they fit."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pandas as pd

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.files import atomic_write, write_text
from sfda.experiments import tables
from sfda.experiments.epoch_curves import epoch_curves
from sfda.experiments.heat_maps import heat_maps
from sfda.experiments.results import BASELINE, read_runs, with_baseline
from sfda.experiments.sweep_file import ERROR_FILE, found_in

FORMATS = {"md": tables.to_markdown, "csv": tables.to_csv, "tex": tables.to_latex}


def main(command: str, args: list[str]) -> None:
    options = _parse(args)
    runs = read_runs(*options.folders, metric=options.metric)
    runs = runs[[found_in(folder, options.only) for folder in runs.folder]]
    if runs.empty:
        raise InputError("No run's folder matches --only.")
    if options.together:
        runs = _as_one_sweep(runs)
    out = options.out or options.folders[0] / "report"
    for name, own in runs.groupby("sweep", sort=False):
        _report(str(name), _each_seed_once(own), options, out)
    errors = [file.parent for folder in options.folders for file in folder.rglob(ERROR_FILE)]
    if errors:
        _warn(f"{len(errors)} cells failed: {abbreviate(sorted(errors), 3)}.")
    print(f"The files are in {out}", file=sys.stderr)


def _report(name: str, runs: pd.DataFrame, options: Namespace, out: Path) -> None:
    table = tables.summarize(with_baseline(runs), options.by)
    what = {"metrics": "H-score, or accuracy without unknown classes, in %"}
    print(f"## {name}: {what.get(options.metric, options.metric)}\n\n{tables.to_markdown(table)}")
    for suffix, write in FORMATS.items():
        write_text(out / f"{name}.{suffix}", write(table))
    curves = epoch_curves(runs, options.metric.partition(".")[2]) if options.epochs else None
    for stem, figure in {name: heat_maps(runs), f"{name}-epochs": curves}.items():
        if figure:
            with atomic_write(out / f"{stem}.png") as file:
                figure.savefig(file, dpi=100)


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
    if (mixed := runs.groupby(["method", "task"]).settings.transform("nunique") > 1).any():
        _warn(f"These are averaged, but their settings differ: {abbreviate(runs.folder[mixed])}.")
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
    add("--together", action="store_true", help="Make one table, instead of one per sweep.")
    add("--epochs", action="store_true", help="Also draw scores and labels per epoch.")
    add("--out", type=Path, help="Where to write; by default report/ in the first folder.")
    return parser.parse_args(args)
