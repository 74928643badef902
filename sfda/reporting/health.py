"""Signs of trouble that need no labels. They can show a collapse, and never prove a gain."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor

from sfda.engine.guards import finite_rows
from sfda.types import Step

if TYPE_CHECKING:
    from sfda.adapter import Adapter

log = logging.getLogger(__name__)

WINDOW = 256  # The latest images that the signals describe.
OPENING = 64  # The first images, whose answers stand in for the source model's if it is not scored.
FEWEST_ANSWERS, FEWEST_TO_COMPARE = 32, 8
FAR = 0.1  # A drift beyond which less evidence is asked for.
ADVICE = "Check the answers before you use them. If the method trains, try a lower --model.lr."


class Health:
    """Follows the latest answers and the weights. The first alarm stands for the rest of the run.

    Args:
        adapter: What to watch, before its first update.
        trains_source: Whether it trains a source model. Its weights may then move far, and its
            answers are compared with the labels that it trains on, once it has had time to learn.
    """

    def __init__(self, adapter: Adapter, trains_source: bool = False) -> None:
        self.class_names, self.device = adapter.model.class_names, adapter.model.device
        self.trains_source = trains_source
        trained = (weight for weight in adapter.model.parameters() if weight.requires_grad)
        self._weights = [weight.detach() for weight in trained] if adapter.plan.trains else []
        self._origin = [weight.clone() for weight in self._weights]
        self._window: list[Tensor] = []  # Per batch: answers, finite or not, and any reference.
        self._opening = torch.zeros(0, dtype=torch.long, device=self.device)
        self._progress = 0.0
        self.signals: dict[str, float] = {}
        self.alarm: str | None = None
        self.alarm_at: int | None = None

    def watch(self, step: Step) -> None:
        """Keep a batch's answers, without waiting for the device."""
        rows = [step.prediction.labels, finite_rows(step.outputs).long()]
        if step.source_prediction is not None:
            rows.append(step.source_prediction.labels)
        elif self.trains_source and step.labels is not None:
            rows.append(step.labels)
        elif len(self._opening) < OPENING:
            self._opening = torch.cat([self._opening, step.prediction.labels])
        self._window.append(torch.stack(rows))
        while sum(batch.shape[1] for batch in self._window[1:]) >= WINDOW:
            del self._window[0]
        self._progress = step.outputs.progress

    def check(self, samples: int, updates: Counter[str] | None) -> dict[str, float]:
        """Measure the signals and judge them. A frozen run has no ``updates``."""
        answers, finite, *other = torch.cat(self._window, dim=1).cpu()
        counts, reference = map(self._count, (answers, other[0] if other else self._opening.cpu()))
        signals = {"class_spread": class_spread(counts[:-1])}
        if other and not self.trains_source:
            signals["source_class_spread"] = class_spread(reference[:-1])
            signals["source_agreement"] = (answers == other[0]).float().mean().item()
        if updates is not None and self._weights:
            signals["weight_drift"] = self._drift()
            signals["skipped_steps"] = updates.total() - updates["made"]

        drift, reason = signals.get("weight_drift", 0.0), None
        if finite.float().mean() <= 0.5:
            reason = "the model's outputs are not finite"
        elif not self.trains_source and not drift <= 1:
            reason = "the weights have moved by more than their own length"
        elif updates is not None and (self._progress > 0.5 or not self.trains_source):
            reason = collapse(counts, reference, drift, self.class_names)
            # A source model that uses fewer classes has itself failed here, and is no yardstick.
            narrower = signals["class_spread"] < 1.05 * signals.get("source_class_spread", 0)
            suspect = not reason and narrower and drift > FAR
            if suspect and contradicts(answers, other[0], len(self.class_names)):
                reason = "the answers have lost touch with the source model's"
        if reason and self.alarm is None:
            self.alarm, self.alarm_at = reason, samples
            rank_zero_only(log.warning)("%s", alarm_line(self.summary()))
        self.signals = {name: value for name, value in signals.items() if math.isfinite(value)}
        return self.signals | {"alarm": int(self.alarm is not None)}

    def summary(self) -> dict[str, Any]:
        """The alarm's reason or None, the images seen when it was raised, and the last signals."""
        return {"alarm": self.alarm, "alarm_at": self.alarm_at, **self.signals}

    def _count(self, labels: Tensor) -> list[int]:
        return labels[labels >= 0].bincount(minlength=len(self.class_names) + 1).tolist()

    def _drift(self) -> float:
        moved = torch.stack(list(map(torch.dist, self._weights, self._origin))).norm()
        return (moved / torch.nn.utils.get_total_norm(self._origin)).item()

    def state_dict(self) -> dict[str, Any]:
        tensors = {"origin": self._origin, "window": self._window, "opening": self._opening}
        return tensors | {"verdict": [self.signals, self.alarm, self.alarm_at]}

    def restore(self, state: dict[str, Any]) -> None:
        self._origin = [weight.to(self.device) for weight in state["origin"]]
        self._window = [batch.to(self.device) for batch in state["window"]]
        self._opening = state["opening"].to(self.device)
        self.signals, self.alarm, self.alarm_at = state["verdict"]


def class_spread(counts: Sequence[int]) -> float:
    """How many classes are in use: the exponential of the entropy of their counts.

    >>> class_spread([5, 5, 0]), class_spread([9, 0, 0]), class_spread([0, 0, 0])
    (2.0, 1.0, 0.0)
    """
    total = sum(counts)
    return 2 ** sum(n / total * math.log2(total / n) for n in counts if n) if total else 0.0


def collapse(
    counts: Sequence[int], reference: Sequence[int], drift: float, class_names: Sequence[str]
) -> str | None:
    """Name the answer that has taken over, unless the stream explains it.

    A stream of one class rightly gets one answer, but then the reference leans to it too. The
    further the weights have moved, the more clearly it must do so.

    Args:
        counts: How often each class, and last of all unknown, was answered.
        reference: The same for the model before adaptation.
        drift: The weights' distance from their start, over their length.
        class_names: The K names.

    Example:
        >>> collapse([90, 0, 0, 0, 10], [20, 20, 20, 20, 20], 0.01, "abcd")
        "the class 'a' has taken over the answers"
        >>> collapse([90, 0, 0, 0, 10], [40, 5, 5, 0, 50], 0.01, "abcd")
    """

    def took_over(index: int, now: Sequence[int], before: Sequence[int], most: float) -> bool:
        if sum(now) < FEWEST_ANSWERS or sum(before) < FEWEST_TO_COMPARE:
            return False
        share, earlier = now[index] / sum(now), before[index] / sum(before)
        return (share >= most and earlier < 1 / 3) or (
            share >= 0.98 and earlier < 2 / 3 and drift > FAR
        )

    top = max(range(len(class_names)), key=counts.__getitem__)
    # A new class may leak into one known class while most of it is rightly rejected.
    if 3 * counts[top] >= sum(counts) and took_over(top, counts[:-1], reference[:-1], most=0.75):
        return f"the class {class_names[top]!r} has taken over the answers"
    if took_over(-1, counts, reference, most=0.98):
        return "nearly every image is rejected as unknown"
    return None


def contradicts(answers: Tensor, source_answers: Tensor, num_classes: int) -> bool:
    """Whether, where both give a class, they give the same one less than a quarter of the time."""
    both = (answers < num_classes) & (source_answers < num_classes)
    same = (answers == source_answers)[both]
    return len(same) >= 2 * FEWEST_TO_COMPARE and bool(same.float().mean() < 0.25)


def alarm_line(health: dict[str, Any]) -> str:
    """The alarm in a run's ``health``, for people."""
    return f"Collapse alarm after {health['alarm_at']} images: {health['alarm']}."
