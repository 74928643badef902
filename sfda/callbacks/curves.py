"""Running scores against the number of samples seen."""

from __future__ import annotations

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from lightning import Trainer
from torch import Tensor, nn

from sfda.callbacks.base import StepCallback
from sfda.metrics import PseudoLabelScores, Scores, defined
from sfda.reporting.health import Health
from sfda.reporting.loggers import guard
from sfda.types import Step

if TYPE_CHECKING:
    from sfda.modules import StepModule

FEWEST_POINTS = 25


class Curves(StepCallback):
    """Keeps the run's curves in ``rows``, and sends each point to the Trainer's loggers.

    Scores (``online/``, or ``test/`` when frozen; ``source/``; ``pseudo/``) run from the start of
    the epoch. Losses and ``share_unknown`` are means since the previous point. The signals
    under ``health/`` describe the latest images; ``health.alarm`` tells of a collapse.
    A logger that fails is dropped with a warning, and the run goes on.
    """

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        for logger in trainer.loggers:
            guard(logger)

    def start(self, trainer: Trainer, module: StepModule) -> None:
        num_classes, fitting = module.model.num_classes, trainer.state.fn == "fit"
        self.own = "online" if fitting else "test"
        # Every rank sees whole batches, so there is nothing to synchronise.
        metrics = {self.own: Scores, "source": Scores, "pseudo": PseudoLabelScores}
        self.metrics: Any = nn.ModuleDict(
            {name: kind(num_classes, sync_on_compute=False) for name, kind in metrics.items()}
        ).to(module.device)
        self.health = Health(module.adapter, module.trains_source)
        self.rows: list[dict[str, float]] = []
        self.samples, self.seconds = 0, 0.0
        self.updates: Counter[str] = Counter()
        self._recent: dict[str, list[Tensor]] = {}
        self._clock = time.perf_counter()
        self._epoch = 0
        self._interval = trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        if fitting:
            most = max(1, min(module.total_batches, 1e9) // FEWEST_POINTS)
            self._interval = min(self._interval, most)

    def watch(self, trainer: Trainer, module: StepModule, step: Step) -> None:
        if self.own == "online" and trainer.current_epoch != self._epoch:
            self._epoch = trainer.current_epoch
            for metric in self.metrics.values():
                metric.reset()
        for name, prediction in [(self.own, step.prediction), ("source", step.source_prediction)]:
            if prediction is not None and step.labels is not None:
                self.metrics[name].update(prediction.labels, step.labels)
        if step.pseudo is not None:
            self.metrics["pseudo"].update(step.pseudo, step.labels)
        self.health.watch(step)
        unknown = (step.prediction.labels == step.outputs.num_classes).float().mean()
        recent = {
            f"loss/{name}": loss for name, loss in step.losses.items() if step.update == "made"
        }
        for name, value in (recent | {"share_unknown": unknown}).items():
            self._recent.setdefault(name, []).append(value)
        self.samples += len(step.outputs.ids)
        self.updates[step.update] += 1
        if self.updates.total() % self._interval == 0 or module.epoch_ends:
            self._add_point(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._add_point(trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._add_point(trainer)
        pl_module.log_dict(self.scores("test", "test/"), logger=False, rank_zero_only=True)

    def finish(self, trainer: Trainer, module: StepModule) -> None:
        self._add_point(trainer)

    def scores(self, name: str, prefix: str = "") -> dict[str, float]:
        """The defined scores of one group, so far in this epoch."""
        metric = self.metrics[name]
        # A resumed metric has counts although it has had no update; `compute` would warn.
        return defined(type(metric).compute(metric), prefix)

    def add(self, trainer: Trainer, values: dict[str, float]) -> None:
        """Record values at the current number of samples."""
        if not self.rows or self.rows[-1]["samples"] != self.samples:
            self.rows.append({"samples": self.samples, "epoch": self._epoch})
        self.rows[-1].update(values)
        if trainer.state.fn == "fit":
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in values.items()})
        for logger in trainer.loggers:
            logger.log_metrics({"samples": self.samples, **values}, step=self.samples)

    @property
    def images_per_second(self) -> float:
        return self.samples / self.seconds if self.seconds else 0.0

    def _add_point(self, trainer: Trainer) -> None:
        if not self._recent:
            return
        values = defined({name: torch.stack(seen).mean() for name, seen in self._recent.items()})
        self._recent = {}
        for name in self.metrics:
            values |= self.scores(name, f"{name}/")
        signals = self.health.check(self.samples, self.updates if self.own == "online" else None)
        values |= {f"health/{name}": signal for name, signal in signals.items()}
        self._tick()
        self.add(trainer, values | {"images_per_second": self.images_per_second})

    def _tick(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - before

    def state_dict(self) -> dict[str, Any]:
        self._tick()
        return {
            "metrics": self.metrics.state_dict(),
            "health": self.health.state_dict(),
            "rows": self.rows,
            "recent": self._recent,
            "updates": dict(self.updates),
            "counters": [self.samples, self.seconds, self._epoch],
        }

    def restore(self, state: dict[str, Any]) -> None:
        device = self.metrics[self.own].device
        self.metrics.load_state_dict(state["metrics"])
        self.metrics.to(device)
        self.health.restore(state["health"])
        self.rows, self.updates = state["rows"], Counter(state["updates"])
        self._recent = {k: [v.to(device) for v in seen] for k, seen in state["recent"].items()}
        self.samples, self.seconds, self._epoch = state["counters"]
