"""Signs of trouble that need no labels. They can show a collapse, and never prove a gain."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from sfda.engine.guards import finite_rows
from sfda.reporting.collapse import compare
from sfda.types import Prediction, Step

if TYPE_CHECKING:
    from sfda.adapter import Adapter

log = logging.getLogger(__name__)

WINDOW = 256  # The latest images that the signals describe.
ENOUGH_IMAGES, FEWEST_IMAGES = 128, 32  # To judge by: during a run, and at its end.
ADVICE = (
    "Check the predictions before you use them. Try a lower --model.lr, or --model.norm frozen."
)


class Health:
    """Follows the latest predictions and the weights. The first alarm stands for the whole run.

    Args:
        adapter: What to watch, before its first update.
        trains_source: Whether it trains a source model. Its predictions are then compared with the
            labels that it trains on, once it has had time to learn.
    """

    def __init__(self, adapter: Adapter, trains_source: bool = False) -> None:
        self.num_classes, self.device = adapter.model.num_classes, adapter.model.device
        self.trains_source = trains_source
        trained = (weight for weight in adapter.model.parameters() if weight.requires_grad)
        self._weights = [weight.detach() for weight in trained] if adapter.plan.trains else []
        self._origin = [weight.clone() for weight in self._weights]
        self._window: list[Tensor] = []  # Per batch: labels, finite or not, the source's labels.
        self._compared: list[Tensor] = []  # The arguments of `compare` for the latest images.
        self._progress = 0.0
        self._step_scale: Tensor | None = None
        self.signals: dict[str, float] = {}
        self.alarm: str | None = None
        self.alarm_at: int | None = None

    def watch(self, step: Step) -> None:
        """Keep a batch's predictions, without waiting for the device."""
        rows = [step.prediction.labels, finite_rows(step.outputs).long()]
        if step.source_prediction is not None:
            rows.append(step.source_prediction.labels)
        self._window.append(torch.stack(rows))
        while sum(batch.shape[1] for batch in self._window[1:]) >= WINDOW:
            del self._window[0]
        if new := self._to_compare(step):
            same_witness = self._compared and self._compared[-1].shape[1] == new[-1].shape[1]
            earlier = self._compared if same_witness else [rows[:0] for rows in new]
            self._compared = [torch.cat(both)[-WINDOW:] for both in zip(earlier, new, strict=True)]
        self._progress, self._step_scale = step.outputs.progress, step.logged.get("step_scale")

    def check(self, samples: int, updates: Counter[str] | None) -> dict[str, float]:
        """Measure the signals and judge them. A frozen run has no ``updates``."""
        labels, finite, *source = torch.cat(self._window, dim=1).cpu()
        signals = {"class_spread": self._spread(labels)}
        if source:
            signals["source_class_spread"] = self._spread(source[0])
            signals["source_agreement"] = (labels == source[0]).float().mean().item()
        if updates is not None and self._weights:
            signals["weight_drift"] = self._drift()
            signals["skipped_steps"] = updates.total() - updates["made"]
        if self._step_scale is not None:
            signals["step_scale"] = float(self._step_scale)

        reason, count = None, len(self._compared[0]) if self._compared else 0
        if finite.float().mean() <= 0.5:
            reason = "the model's outputs are not finite"
        elif count >= (FEWEST_IMAGES if self._progress == 1 else ENOUGH_IMAGES):
            comparison = compare(*self._compared)
            signals |= comparison._asdict()
            if comparison.collapsed and (self._progress > 0.5 or not self.trains_source):
                reference = "the labels" if self.trains_source else "the source model's"
                reason = f"the predictions have left {reference}, and no longer follow the images"
        if reason and self.alarm is None:
            self.alarm, self.alarm_at = reason, samples
            rank_zero_only(log.warning)("%s", alarm_line(self.summary()))
        self.signals = {name: value for name, value in signals.items() if math.isfinite(value)}
        return self.signals | {"alarm": int(self.alarm is not None)}

    def summary(self) -> dict[str, Any]:
        """The alarm's reason or None, the images seen when it was raised, and the last signals."""
        return {"alarm": self.alarm, "alarm_at": self.alarm_at, **self.signals}

    def _to_compare(self, step: Step) -> list[Tensor]:
        if (source := step.source_prediction) is not None:
            reference, confidence = _likeliest(source), source.confidence
        elif self.trains_source and step.labels is not None:
            reference, confidence = step.labels.clamp(min=0), (step.labels >= 0).float()
        else:
            return []
        # The less a network shares with the student, the better it tells which images are alike.
        views = step.outputs.views
        witness = views.get("guide") or views.get("source") or step.outputs
        embeddings = witness.embeddings.nan_to_num(0, 0, 0)
        return [_likeliest(step.prediction), reference, confidence, embeddings]

    def _spread(self, labels: Tensor) -> float:
        return class_spread(labels[labels < self.num_classes].bincount().tolist())

    def _drift(self) -> float:
        moved = torch.stack(list(map(torch.dist, self._weights, self._origin, strict=True))).norm()
        return (moved / torch.nn.utils.get_total_norm(self._origin)).item()

    def state_dict(self) -> dict[str, Any]:
        tensors = {"origin": self._origin, "window": self._window, "compared": self._compared}
        return tensors | {"verdict": [self.signals, self.alarm, self.alarm_at]}

    def restore(self, state: dict[str, Any]) -> None:
        """A checkpoint of format 1 has no embeddings, so the comparison then starts afresh."""
        self._origin, self._window, self._compared = (
            [tensor.to(self.device) for tensor in state.get(name, [])]
            for name in ("origin", "window", "compared")
        )
        if self.trains_source:  # Format 1 kept the labels here too.
            self._window = [batch[:2] for batch in self._window]
        self.signals, self.alarm, self.alarm_at = state["verdict"]


def _likeliest(prediction: Prediction) -> Tensor:
    return prediction.labels if prediction.argmax is None else prediction.argmax


def class_spread(counts: Sequence[int]) -> float:
    """How many classes are in use: the exponential of the entropy of their counts.

    >>> class_spread([5, 5, 0]), class_spread([9, 0, 0]), class_spread([0, 0, 0])
    (2.0, 1.0, 0.0)
    """
    total = sum(counts)
    return 2 ** sum(n / total * math.log2(total / n) for n in counts if n) if total else 0.0


def alarm_line(health: dict[str, Any]) -> str:
    """The alarm in a run's ``health``, for people."""
    return f"Collapse alarm after {health['alarm_at']} images: {health['alarm']}."
