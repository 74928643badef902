"""Filling the run folder."""

from dataclasses import replace
from importlib.metadata import version
from typing import Any

import pandas as pd
from lightning import Trainer

from sfda import __version__
from sfda._utils.files import write_text
from sfda.callbacks.base import StepCallback
from sfda.callbacks.curves import Curves
from sfda.data import ImageLoader
from sfda.reporting.breakdown import Breakdown
from sfda.reporting.domain_scores import domain_scores
from sfda.reporting.label_notes import label_facts
from sfda.reporting.record import Record
from sfda.reporting.report import FeatureSample, write_report
from sfda.reporting.run_folder import RunFolder
from sfda.reporting.watched import WatchedModule
from sfda.types import Step


class RunWriter(StepCallback):
    """Records each image's answer, scores held-out images, and writes the run's files.

    An online run records what it said at the time; an offline run, what its final model says.

    Args:
        folder: Where to write, prepared for this run.
        curves: The run's curves. They must stand ahead of this callback.
        holdout: Images to score after each epoch.
        save_outputs: Also write each image's probabilities and features.
    """

    def __init__(
        self,
        folder: RunFolder,
        curves: Curves,
        holdout: ImageLoader | None = None,
        save_outputs: bool = False,
    ) -> None:
        super().__init__()
        self.folder, self.curves = folder, curves
        self.holdout, self.save_outputs = holdout, save_outputs
        self.save_model = self.report = True
        self.preset: str | None = None

    def start(self, trainer: Trainer, module: WatchedModule) -> None:
        if trainer.is_global_zero:
            self.folder.start()
        loaders: dict[Any, Any] = {
            "fit": trainer.train_dataloader,
            "test": trainer.test_dataloaders,
            "predict": trainer.predict_dataloaders,
        }
        self.loader: ImageLoader = loaders[trainer.state.fn]
        self._device = module.device
        self.fitting = trainer.state.fn == "fit"
        self.offline = self.fitting and module.adapter.method.offline
        images, class_names = self.loader.images, module.model.class_names
        predictor = None if module.trains_source else module.adapter.predictor
        self.record = Record(len(images), class_names, self.save_outputs, predictor)
        self.held: dict[str, dict[str, float]] = {}
        self.features = FeatureSample(module, self.loader, self.fitting and not self.offline)
        # An online run's step has the source's features already, if it scores the source model.
        if self.report and self.offline and not module.trains_source and self._resumed is None:
            self.features.add_unadapted(module, self.loader)
        # Only before the first image of a stream is the model still the unadapted one.
        is_unadapted = self.fitting and self._resumed is None and not module.first_id
        if self.holdout and is_unadapted and (baseline := module.adapter.baseline):
            steps = module.frozen_pass(self.holdout)
            answers = (Step(s.outputs, baseline.predictor(s.outputs), s.labels) for s in steps)
            self.held["source_holdout"] = self._holdout_record(module).fill(answers).metrics()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.loader = trainer.train_dataloader  # type: ignore[assignment]  # It may be reloaded.

    def watch(self, trainer: Trainer, module: WatchedModule, step: Step) -> None:
        if not self.offline:
            self.record.add(step)
            self.features.add(step.outputs)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.offline and (self.holdout or pl_module.run_ends):
            baseline = pl_module.adapter.baseline
            for step in pl_module.frozen_pass(self.loader):
                self.record.add(
                    replace(step, source_prediction=baseline and baseline(step.outputs))
                )
                self.features.add(step.outputs)
            self.curves.add(trainer, _prefixed("target/", self.record.metrics()))
        self._score_holdout(trainer, pl_module)

    def finish(self, trainer: Trainer, module: WatchedModule) -> None:
        if not self.fitting:
            self._score_holdout(trainer, module)
        if not trainer.is_global_zero:
            return
        self.record.set_aside(self.loader.unreadable)
        if self.fitting and self.save_model:
            module.save(self.folder.model)
            if module.is_streaming:
                module.adapter.save_state(self.folder.state)
        images = self.loader.images
        self.record.write_predictions(self.folder.predictions, images.paths, images.given)
        if not module.trains_source:
            self.record.write_embeddings(self.folder.embeddings)
        if self.save_outputs:
            self.record.write_outputs(self.folder.outputs)
        write_text(self.folder.curves, pd.DataFrame(self.curves.rows).to_csv(index=False))
        results = self._results(trainer, module)
        if self.report:
            breakdown, rows = Breakdown(self.record, self.loader.images), self.curves.rows
            write_report(self.folder, results, rows, breakdown, self.features, module.adapter)
        self.folder.finish(results)

    def _score_holdout(self, trainer: Trainer, module: WatchedModule) -> None:
        if self.holdout:
            held = self._holdout_record(module).fill(module.frozen_pass(self.holdout)).metrics()
            target = self.record.metrics()
            drop = {name: target[name] - held[name] for name in held if name in target}
            self.held |= {"holdout": held, "drop": drop}
            self.curves.add(trainer, _prefixed("holdout/", held) | _prefixed("drop/", drop))

    def _holdout_record(self, module: WatchedModule) -> Record:
        assert self.holdout is not None
        return Record(len(self.holdout.images), module.model.class_names)

    def _results(self, trainer: Trainer, module: WatchedModule) -> dict[str, Any]:
        results: dict[str, Any] = {
            "preset": self.preset,
            "protocol": "offline" if self.offline else "online" if self.fitting else "frozen",
            "n_samples": len(self.record),
            "n_unreadable": len(self.record.unreadable),
            "metrics": self.record.metrics(),
            **self.held,
            "per_class": self.record.per_class(),
            **label_facts(self.record, self.loader.images),
            **domain_scores(self.record, self.loader.images),
            "share_unknown": (self.record["labels"] == module.model.num_classes)
            .float()
            .mean()
            .item(),
            "health": self.curves.health.summary(),
        }
        if self.fitting and module.adapter.baseline:
            results["source_metrics"] = self.record.metrics("source_")
        if zero_shot := self.record.metrics("zero_shot_"):
            results["zero_shot_metrics"] = zero_shot
        if self.fitting:
            results["pseudo_labels"] = self.curves.scores("pseudo")
            results["updates"] = dict(self.curves.updates)
        packages = ("torch", "lightning", "timm")
        return results | {
            "guide": module.adapter.guide,
            "oracle": any(part.oracle for part in module.adapter.components),
            "uses_source": any(part.uses_source for part in module.adapter.components),
            "speed": {
                "images_per_second": self.curves.images_per_second,
                "seconds": self.curves.seconds,
                "device": module.device.type,
                "ranks": trainer.world_size,
            },
            "versions": {"sfda": __version__} | {name: version(name) for name in packages},
        }

    def state_dict(self) -> dict[str, Any]:
        return {"record": self.record.columns, "held": self.held, "features": self.features.tables}

    def restore(self, state: dict[str, Any]) -> None:
        device = self._device
        self.record.columns = {name: rows.to(device) for name, rows in state["record"].items()}
        self.features.tables = {name: rows.to(device) for name, rows in state["features"].items()}
        self.held = state["held"]


def _prefixed(prefix: str, scores: dict[str, float]) -> dict[str, float]:
    return {prefix + name: score for name, score in scores.items()}
