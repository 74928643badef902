"""Run a grid of methods, tasks and seeds. Other flags go to every cell, as to `sfda fit`."""

import re
import sys
import time
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from pathlib import Path
from typing import Any

from sfda import presets
from sfda._utils.errors import InputError
from sfda._utils.process import lasting_imports
from sfda.experiments.sweep_file import (
    ERROR_FILE,
    Cell,
    check_not_reserved,
    found_in,
    read_cells,
    shard,
)
from sfda.reporting.run_folder import RunFolder, binding_settings, headline


def main(command: str, args: list[str]) -> None:
    options, flags = _parse(args)
    path = find_sweep(options.sweep)
    everything = read_cells(path, options.data_root.resolve())
    if not (chosen := [cell for cell in everything if found_in(cell.name, options.only)]):
        raise InputError(f"No cell matches --only. The names look like {everything[0].name}.")
    cells = shard(chosen, *_read_shard(options.shard))
    if options.list:
        for cell in cells:
            done = (options.out / path.stem / cell.name / "results.json").exists()
            print("done" if done else "todo", cell.name)
        print(f"{len(cells)} of the sweep's {len(everything)} cells.", file=sys.stderr)
        return
    places = {cell.name: place for place, cell in enumerate(everything)}
    if failed := _run(path.stem, cells, places, options, flags):
        sys.exit("\n".join([f"Failed, with the cause in each folder's {ERROR_FILE}:", *failed]))


def find_sweep(name: str) -> Path:
    shipped = {path.stem: path for path in sorted((presets.CONFIGS / "sweeps").glob("*.yaml"))}
    for path in (shipped.get(name), Path(name), presets.CONFIGS.parent / name):
        if path and path.is_file():
            return path
    raise InputError(f"No sweep {name!r}: give a YAML file or one of {', '.join(shipped)}.")


def _run(
    name: str, cells: list[Cell], places: dict[str, int], options: Namespace, flags: list[str]
) -> list[str]:
    """Show a line for each cell, and give the folders of those that failed."""
    with lasting_imports():  # Listing does without torch.
        from sfda.experiments.sweep_runner import Runner
        from sfda.experiments.sweep_wandb import log_summary

    source_flags = [*filter(_changes_no_result, flags), *(f"--{s}" for s in options.source)]
    runner = Runner(name, options.out.resolve(), flags, source_flags, options.cache_mb)
    todo = [cell for cell in cells if "--overwrite" in flags or not runner.is_finished(cell)]
    print(f"{len(cells)} cells, {len(cells) - len(todo)} of them finished.", flush=True)
    failed, finished, start = [], None, time.monotonic()
    for count, (cell, outcome) in enumerate(runner.run(todo, places), start=1):
        if isinstance(outcome, Exception):
            failed.append(str(options.out / name / cell.name))
        else:
            finished = RunFolder(runner.folder / cell.name)
        left = timedelta(seconds=round((time.monotonic() - start) * (len(todo) / count - 1)))
        print(f"[{count}/{len(todo)}, {left} left] {cell.name}: {_describe(outcome)}", flush=True)
    if finished:
        log_summary(runner.folder, finished)
    print(f"For the tables: sfda report {options.out / name}")
    return failed


def _describe(outcome: dict[str, Any] | Exception) -> str:
    if isinstance(outcome, Exception):
        kind = "" if isinstance(outcome, InputError) else f"{type(outcome).__name__}:"
        return " ".join(["FAILED.", *f"{kind} {outcome}".split()])
    name = headline(scores := outcome["metrics"])
    return f"{name} {100 * scores[name]:.1f}" if scores else "no labels to score"


def _parse(args: list[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(prog="sfda sweep", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("sweep", help="A YAML file, or the name of a shipped one. It comes first.")
    add("--data_root", type=Path, default=Path("data"), help="Where the tasks' paths start.")
    add("--out", type=Path, default=Path("runs"), help="Gets a folder for the sweep, and sources/.")
    add("--shard", default="0/1", metavar="I/N", help="Run part I of N, counted from 0.")
    add("--only", action="append", default=[], metavar="REGEX", help="Keep the cells that match.")
    add("--list", action="store_true", help="Show the cells, and run nothing.")
    add("--source", action="append", default=[], metavar="KEY=VALUE", help="For source training.")
    add("--cache_mb", type=int, default=2048, help="Memory for decoded images.")
    options, words = parser.parse_known_args(args)
    flags: list[str] = []
    for word in words:
        if word.startswith("--"):
            flags.append(word)
        elif flags and "=" not in flags[-1]:
            flags[-1] += f"={word}"
        else:
            raise InputError(f"Unexpected {word!r}. The form is: sfda sweep FILE [--flag value].")
    check_not_reserved(flag.partition("=")[0].removeprefix("--") for flag in flags)
    return options, flags


def _changes_no_result(flag: str) -> bool:
    return not binding_settings(f"{flag.partition('=')[0].removeprefix('--')}: 0")


def _read_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch("([0-9]{1,5})/([0-9]{1,5})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard takes I/N with I from 0 to N-1, such as 0/4; got {text!r}.")
    return int(match[1]), int(match[2])
