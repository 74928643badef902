"""The scores that a LightningModule keeps while it runs."""

from typing import Any

from torch import nn

from sfda.metrics.pseudo_labels import PseudoLabelScores
from sfda.metrics.scores import Scores, defined
from sfda.types import NO_LABEL, Step

FIT_GROUPS = ("online", "source", "pseudo")


class RunningScores(nn.ModuleDict):
    """Scores by group: "online", "source" and "pseudo" while fitting, and "test" when frozen.

    Every rank sees whole batches, so there is nothing to synchronise.
    """

    def __init__(self, num_classes: int) -> None:
        kinds: dict[str, Any] = dict.fromkeys(("online", "source", "argmax", "test"), Scores)
        kinds["pseudo"] = PseudoLabelScores
        super().__init__({n: kind(num_classes, sync_on_compute=False) for n, kind in kinds.items()})

    def add(self, step: Step, fitting: bool) -> None:
        metrics: Any = self
        if step.pseudo is not None:
            metrics.pseudo.update(step.pseudo, step.labels)
        if step.labels is None:
            return
        metrics["online" if fitting else "test"].update(step.prediction.labels, step.labels)
        if (source := step.source_prediction) is not None:
            metrics.source.update(source.labels, step.labels)
            known = step.labels.masked_fill(step.labels >= step.outputs.num_classes, NO_LABEL)
            metrics.argmax.update(source.argmax, known)

    def reset(self, fitting: bool) -> None:
        metrics: Any = self
        for name in (*FIT_GROUPS, "argmax") if fitting else ("test",):
            metrics[name].reset()

    def of(self, group: str, prefix: str = "") -> dict[str, float]:
        """The defined scores of one group."""
        scores = self._compute(group)
        if group == "source":
            scores["argmax_accuracy"] = self._compute("argmax")["accuracy"]
        return defined(scores, prefix)

    def named(self, fitting: bool) -> dict[str, float]:
        """All defined scores, as "GROUP/NAME"."""
        groups = FIT_GROUPS if fitting else ("test",)
        return {key: value for name in groups for key, value in self.of(name, f"{name}/").items()}

    def _compute(self, group: str) -> dict[str, Any]:
        metric: Any = self[group]
        # A resumed metric has counts although it has had no update; `metric.compute()` would warn.
        return type(metric).compute(metric)
