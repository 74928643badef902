"""A view of the run in Weights & Biases. The wandb package is imported only once it is used."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import yaml
from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger

from sfda.callbacks.base import StepCallback
from sfda.callbacks.run_writer import RunWriter
from sfda.models.folder import CONFIG, WEIGHTS
from sfda.reporting.breakdown import BINS, Breakdown, ClassRow
from sfda.reporting.loggers import guard
from sfda.reporting.run_folder import flatten
from sfda.reporting.wandb_runs import WandbOptions, finish_run, start_run, table
from sfda.reporting.watched import WatchedModule

PER_CLASS = "final/per_class"
SWEEP_TABLE, SWEEP_HEAT_MAPS = "sweep/table", "sweep/heat_maps"
# W&B's name for each chart, its title, and the column behind each of its fields.
CHARTS = {
    "final/confusion": (
        "wandb/confusion_matrix/v1",
        "Confusion matrix",
        {"Actual": "truth", "Predicted": "prediction", "nPredictions": "images"},
    ),
    "final/unknown_scores": (
        "wandb/line/v0",
        "Histogram of unknown scores",
        {"stroke": "group", "x": "unknown_score", "y": "images"},
    ),
}


class WandbDashboard(StepCallback):
    """Gives the Trainer a WandbLogger for one run, and adds what the finished run says.

    The logger is made only when the run starts, on rank 0. By then its set-up has passed, and a
    checkpoint has told which W&B run to continue.

    Args:
        options: Where to log, and what may leave this machine.
        writer: The run's writer. It must stand ahead of this callback.
    """

    def __init__(self, options: WandbOptions, writer: RunWriter) -> None:
        super().__init__()
        self.options, self.writer = options, writer
        self.run: Any = None

    def start(self, trainer: Trainer, module: WatchedModule) -> None:
        if not trainer.is_global_zero:
            return
        folder = self.writer.folder
        self.run = start_run(
            self.options,
            folder.path,
            id=(self._resumed or {}).get("id"),
            job_type="source"
            if module.trains_source
            else "fit"
            if self.writer.fitting
            else "frozen",
        )
        if self.run is None:
            return
        self.logger = WandbLogger(experiment=self.run)
        guard(self.logger)
        self.logger.log_hyperparams(yaml.safe_load(folder.config.read_bytes()))
        if not self.run.resumed:  # Offline, a continued run starts a new file: make that whole.
            for row in self.writer.curves.rows:
                self.logger.log_metrics(row, step=int(row["samples"]))
        trainer.loggers = [*trainer.loggers, self.logger]

    def finish(self, trainer: Trainer, module: WatchedModule) -> None:
        if self.run is not None:
            self._close(trainer, 0, partial(self._upload_results, self.run))

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        if self.run is not None:
            self._close(trainer, 1)

    def state_dict(self) -> dict[str, Any]:
        return {"id": self.run.id if self.run else None}

    def _upload_results(self, run: Any) -> None:
        import wandb

        folder = self.writer.folder
        results = folder.read_results() or {}
        del results["per_class"]
        found = ((name, value) for name, value in flatten(results) if value != {})
        run.summary.update({f"results/{name.replace('.', '/')}": value for name, value in found})
        run.log(dict(self._media(Breakdown(self.writer.record, self.writer.loader.images))))
        if self.options.model and (folder.model / WEIGHTS).exists():
            artifact = wandb.Artifact(f"model-{run.id}", type="model")
            for name in (CONFIG, WEIGHTS):  # Whatever else lies in that folder is the user's.
                artifact.add_file(str(folder.model / name))
            run.log_artifact(artifact)

    def _media(self, breakdown: Breakdown) -> Iterator[tuple[str, Any]]:
        import wandb

        yield PER_CLASS, table(ClassRow._fields, breakdown.classes())
        bins = [
            (group, (place + 0.5) / BINS, count)
            for group, counts in breakdown.histograms().items()
            for place, count in enumerate(counts)
        ]
        contents: list[list[Any]] = [breakdown.confusions(), bins]
        for (key, (chart, title, fields)), rows in zip(CHARTS.items(), contents, strict=True):
            if rows:
                content = table(list(fields.values()), rows)
                yield key, wandb.plot_table(chart, content, fields, {"title": title})
        if self.options.images:
            for title, examples in breakdown.gallery().items():
                pictures = [wandb.Image(e.thumbnail, caption=e.prediction) for e in examples]
                yield f"examples/{title.lower().replace(' ', '_')}", pictures
            if (report := self.writer.folder.report).exists():
                yield "examples/report", wandb.Html(report.read_text("utf-8"), inject=False)

    def _close(
        self, trainer: Trainer, exit_code: int, upload: Callable[[], None] | None = None
    ) -> None:
        """Lightning would leave the run open, and the next one of this process would join it."""
        trainer.loggers = [logger for logger in trainer.loggers if logger is not self.logger]
        run, self.run = self.run, None
        finish_run(run, exit_code, upload)
