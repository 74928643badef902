"""A sweep's table and heat maps in W&B, as one more run in the group of its runs."""

from pathlib import Path

from sfda import presets
from sfda._utils.errors import InputError
from sfda.callbacks import WandbOptions
from sfda.callbacks.wandb_dashboard import SWEEP_HEAT_MAPS, SWEEP_TABLE
from sfda.experiments.heat_maps import heat_maps
from sfda.experiments.results import read_runs, with_baseline
from sfda.experiments.selection import select
from sfda.experiments.tables import summarize
from sfda.reporting.run_folder import RunFolder
from sfda.reporting.wandb_runs import finish_run, start_run, table


def log_summary(sweep: Path, last: RunFolder) -> None:
    """Log the scores of the runs that are finished by now, to wherever ``last`` has logged."""
    settings = presets.read_config(last.config).get("wandb")
    if settings is None or not (last.path / "wandb").exists():
        return
    import wandb

    try:
        runs, _ = select(read_runs(sweep))
    except InputError:
        return  # The images have no labels.
    if runs.empty:
        return  # Only the tuning tasks are finished.
    scores = summarize(with_baseline(runs))
    rows = scores.astype(object).where(scores.notna(), None).to_numpy().tolist()
    media = {SWEEP_TABLE: table(list(scores.columns), rows)}
    if figure := heat_maps(runs):
        media[SWEEP_HEAT_MAPS] = wandb.Image(figure)
    names = {"group": settings["group"] or sweep.name, "name": "summary"}
    if run := start_run(WandbOptions(**settings | names), sweep, job_type="summary"):
        finish_run(run, upload=lambda: run.log(media))
