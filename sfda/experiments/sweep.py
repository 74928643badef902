"""Run a grid of methods, tasks and seeds. Other flags go to every run, as to `sfda fit`."""

import re
import sys
import time
from argparse import ArgumentParser, Namespace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sfda import presets
from sfda._utils.errors import InputError, abbreviate
from sfda._utils.process import lasting_imports
from sfda.experiments.sweep_file import (
    ERROR_FILE,
    SweepRun,
    check_not_reserved,
    found_in,
    read_sweep,
    shard,
)
from sfda.reporting.run_folder import RunFolder, binding_settings, headline

if TYPE_CHECKING:
    from sfda.experiments.sweep_runner import Runner


def main(command: str, args: list[str]) -> None:
    options, flags = _parse(args)
    path = find_sweep(options.sweep)
    everything = read_sweep(path, options.data_root.resolve())
    if not (chosen := [run for run in everything if found_in(run.name, options.only)]):
        raise InputError(f"No run matches --only. The names look like {everything[0].name}.")
    runs = shard(chosen, *_read_shard(options.shard))
    if options.list:
        for run in runs:
            print(_status(run, RunFolder(options.out / path.stem / run.name)), run.name)
        print(f"{len(runs)} of the sweep's {len(everything)} runs.", file=sys.stderr)
        return
    if failed := _run(path.stem, runs, everything, options, flags):
        sys.exit("\n".join([f"Failed, with the cause in each folder's {ERROR_FILE}:", *failed]))


def find_sweep(name: str) -> Path:
    shipped = {path.stem: path for path in sorted((presets.CONFIGS / "sweeps").glob("*.yaml"))}
    for path in (shipped.get(name), Path(name), presets.CONFIGS.parent / name):
        if path and path.is_file():
            return path
    raise InputError(f"No sweep {name!r}: give a YAML file or one of {', '.join(shipped)}.")


def _run(
    name: str,
    runs: list[SweepRun],
    everything: list[SweepRun],
    options: Namespace,
    flags: list[str],
) -> list[str]:
    """Show a line for each run, and give the folders of those that failed."""
    with lasting_imports():  # Listing does without torch.
        from sfda.experiments.sweep_runner import Runner
        from sfda.experiments.sweep_wandb import log_summary

    source_flags = [*filter(_changes_no_result, flags), *(f"--{s}" for s in options.source)]
    runner = Runner(name, options.out.resolve(), flags, source_flags, options.cache_mb)
    places = {run.name: place for place, run in enumerate(everything)}
    failed: list[str] = []
    finished: list[str] = []

    def execute(runs: list[SweepRun]) -> None:
        todo = [run for run in runs if "--overwrite" in flags or not runner.is_finished(run)]
        print(f"{len(runs)} runs, {len(runs) - len(todo)} of them finished.", flush=True)
        start = time.monotonic()
        for count, (run, outcome) in enumerate(runner.run(todo, places), start=1):
            (failed if isinstance(outcome, Exception) else finished).append(run.name)
            left = timedelta(seconds=round((time.monotonic() - start) * (len(todo) / count - 1)))
            print(
                f"[{count}/{len(todo)}, {left} left] {run.name}: {_describe(outcome)}", flush=True
            )

    execute([run for run in runs if not run.awaits_choice])
    if later := [run for run in runs if run.awaits_choice]:
        execute(_chosen(later, everything, runner))
    if finished:
        log_summary(runner.folder, RunFolder(runner.folder / finished[-1]))
    print(f"For the tables: sfda report {options.out / name}")
    return [str(options.out / name / run) for run in failed]


def _chosen(runs: list[SweepRun], everything: list[SweepRun], runner: Runner) -> list[SweepRun]:
    """Keep each variant's best grid point, once its runs on the tuning tasks are finished."""
    from sfda.experiments.results import read_runs
    from sfda.experiments.selection import best_settings, is_tuning

    tuning = (run for run in everything if run.point and not run.awaits_choice)
    if waiting := sorted({run.variant for run in tuning if not runner.is_finished(run)}):
        print(
            f"No settings are chosen yet for {abbreviate(waiting)}. Run the sweep again once "
            "their runs on the tuning tasks are finished."
        )
    if not (ready := [run for run in runs if run.variant not in waiting]):
        return []
    finished = read_runs(runner.folder)
    best = best_settings(finished[is_tuning(finished, ready[0].choose_on)])
    for row in best.drop(waiting, errors="ignore").itertuples():
        print(f"Chosen on the tuning tasks: {row.method}, the best of {row.tried}.")
    return [run for run in ready if best.grid.get(run.variant, run.point) == run.point]


def _status(run: SweepRun, folder: RunFolder) -> str:
    if folder.results.exists() and not (folder.path / ERROR_FILE).exists():
        return "done"
    return "if-chosen" if run.awaits_choice else "todo"


def _describe(outcome: dict[str, Any] | Exception) -> str:
    if isinstance(outcome, Exception):
        kind = "" if isinstance(outcome, InputError) else f"{type(outcome).__name__}:"
        return " ".join(["FAILED.", *f"{kind} {outcome}".split()])
    name = headline(scores := outcome["metrics"])
    shown = [key for key in (name, "argmax_accuracy") if key in scores]
    return ", ".join(f"{key} {100 * scores[key]:.1f}" for key in shown) or "no labels to score"


def _parse(args: list[str]) -> tuple[Namespace, list[str]]:
    parser = ArgumentParser(prog="sfda sweep", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("sweep", help="A YAML file, or the name of a shipped one. It comes first.")
    add("--data_root", type=Path, default=Path("data"), help="Where the tasks' paths start.")
    add("--out", type=Path, default=Path("runs"), help="Gets a folder for the sweep, and sources/.")
    add("--shard", default="0/1", metavar="I/N", help="Run part I of N, counted from 0.")
    add("--only", action="append", default=[], metavar="REGEX", help="Keep the runs that match.")
    add("--list", action="store_true", help="Show the runs, and run nothing.")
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
