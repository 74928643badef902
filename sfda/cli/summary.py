"""The table that closes a run."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from sfda.reporting.health import ADVICE, alarm_line
from sfda.reporting.label_notes import label_notes
from sfda.reporting.panels import PROTOCOLS, SCORES, baseline_notes, caveats, shown_scores
from sfda.reporting.run_folder import headline


def print_summary(results: dict[str, Any], folder: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    own, source = shown_scores(results, "metrics")
    held, source_held = shown_scores(results, "holdout")
    zero_shot = shown_scores(results, "metrics", "zero_shot")[1]
    columns = {"Source": source, "Zero-shot": zero_shot, PROTOCOLS[results["protocol"]]: own}
    columns |= {"Source, held out": source_held, "Held out": held}
    if columns := {name: scores for name, scores in columns.items() if scores}:
        table = Table("%", box=box.SIMPLE_HEAD)
        for name in columns:
            table.add_column(name, justify="right")
        for key, label in SCORES.items():
            cells = [f"{100 * s[key]:.1f}" if key in s else "" for s in columns.values()]
            if any(cells):
                table.add_row(label, *cells)
        console.print(table)
    for name, scores in results.get("per_domain", {}).items():
        _print_domain(console, name, *shown_scores(scores, "metrics"))
    speed, unknown = results["speed"]["images_per_second"], results["share_unknown"]
    console.print(f"{results['n_samples']} images, {unknown:.0%} unknown, {speed:.0f} per second.")
    for note in [*baseline_notes(results), *label_notes(results)]:
        console.print(note)
    for note in caveats(results):
        console.print(note, style="yellow")
    if results.get("preset") == "auto" and results["protocol"] != "frozen":
        console.print(
            "model/ is a plain network with a part of this gain. Predict with the run folder for "
            "all of it. To hand on a better one, --config distil trains the whole network."
        )
    if results["health"]["alarm"]:
        console.print(alarm_line(results["health"]), ADVICE, style="bold red")
    console.print(f"Results are in {folder}")


def _print_domain(console: Console, name: str, own: dict, source: dict) -> None:
    if (key := headline(own)) in own:
        before = f" (source {100 * source[key]:.1f})" if source else ""
        if key == "h_score" and "argmax_accuracy" in source:
            before = f"{before[:-1]}, its argmax on known {100 * source['argmax_accuracy']:.1f})"
        console.print(f"{name}: {SCORES[key]} {100 * own[key]:.1f}{before}")
