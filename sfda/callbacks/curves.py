"""Running scores against the number of samples seen."""

import time
from collections import Counter
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor

from sfda.callbacks.base import StepCallback
from sfda.metrics import defined
from sfda.reporting.health import Health
from sfda.reporting.loggers import guard
from sfda.reporting.watched import WatchedModule
from sfda.types import Step

FEWEST_POINTS = 25


class Curves(StepCallback):
    """Keeps the run's curves in ``rows``, and sends each point to the Trainer's loggers.

    Scores (``online/``, or ``test/`` when frozen; ``source/``; ``pseudo/``) run from the start of
    the epoch. Losses, what components log and ``share_unknown`` are means since the previous
    point. The signals under ``health/`` describe the latest images; ``health.alarm`` tells of a
    collapse. A logger that fails is dropped with a warning, and the run goes on.
    """

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        for logger in trainer.loggers:
            guard(logger)

    def start(self, trainer: Trainer, module: WatchedModule) -> None:
        self.metrics, self.fitting = module.metrics, trainer.state.fn == "fit"
        self.health = Health(module.adapter, module.trains_source)
        self.rows: list[dict[str, float]] = []
        self.samples, self.seconds = 0, 0.0
        self.updates: Counter[str] = Counter()
        self._recent: dict[str, list[Tensor]] = {}
        self._clock = time.perf_counter()
        self._epoch, self._device = 0, module.device
        self._interval = trainer.log_every_n_steps or 50  # type: ignore[attr-defined]
        if self.fitting:
            most = max(1, min(module.total_batches, 1e9) // FEWEST_POINTS)
            self._interval = min(self._interval, most)

    def watch(self, trainer: Trainer, module: WatchedModule, step: Step) -> None:
        if self.fitting:
            self._epoch = trainer.current_epoch
        self.health.watch(step)
        unknown = (step.prediction.labels == step.outputs.num_classes).float().mean()
        recent = {
            f"loss/{name}": loss for name, loss in step.losses.items() if step.update == "made"
        }
        for name, value in (recent | step.logged | {"share_unknown": unknown}).items():
            self._recent.setdefault(name, []).append(value)
        self.samples += len(step.outputs.ids)
        self.updates[step.update] += 1
        if self.updates.total() % self._interval == 0 or module.epoch_ends:
            self._add_point(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._add_point(trainer)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._add_point(trainer)

    def finish(self, trainer: Trainer, module: WatchedModule) -> None:
        self._add_point(trainer)

    def scores(self, name: str, prefix: str = "") -> dict[str, float]:
        """The defined scores of one group, so far in this epoch."""
        return self.metrics.of(name, prefix)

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
        values |= self.metrics.named(self.fitting)
        signals = self.health.check(self.samples, self.updates if self.fitting else None)
        values |= {f"health/{name}": signal for name, signal in signals.items()}
        self._tick()
        self.add(trainer, values | {"images_per_second": self.images_per_second})

    def _tick(self) -> None:
        before, self._clock = self._clock, time.perf_counter()
        self.seconds += self._clock - before

    def state_dict(self) -> dict[str, Any]:
        self._tick()
        return {
            "health": self.health.state_dict(),
            "rows": self.rows,
            "recent": self._recent,
            "updates": dict(self.updates),
            "counters": [self.samples, self.seconds, self._epoch],
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.health.restore(state["health"])
        self.rows, self.updates = state["rows"], Counter(state["updates"])
        self._recent = {
            k: [v.to(self._device) for v in seen] for k, seen in state["recent"].items()
        }
        self.samples, self.seconds, self._epoch = state["counters"]
