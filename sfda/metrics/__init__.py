"""torchmetrics for open-set classification. Label K is unknown; a target of -1 is left out."""

from sfda.metrics.auroc import UnknownAUROC
from sfda.metrics.pseudo_labels import PseudoLabelQuality, PseudoLabelQuantity, PseudoLabelScores
from sfda.metrics.scores import (
    HScore,
    KnownAccuracy,
    PerClassAccuracy,
    Scores,
    UnknownAccuracy,
    argmax_scores,
    defined,
)

__all__ = [
    "HScore",
    "KnownAccuracy",
    "PerClassAccuracy",
    "PseudoLabelQuality",
    "PseudoLabelQuantity",
    "PseudoLabelScores",
    "Scores",
    "UnknownAUROC",
    "UnknownAccuracy",
    "argmax_scores",
    "defined",
]
