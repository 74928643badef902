"""The alarm's rule: predictions that have left the source model's and no longer follow the images.

Leaving the source model's predictions is no sign by itself, since a large gain does that too.
benchmarks/alarm.py measures the rule.
"""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

NEIGHBOURS = 5
MOST_CHANGED = 0.5  # Of the half of the images on which the source model is most confident.
LEAST_KEPT = 0.5  # Of the source model's neighbour agreement.


class Comparison(NamedTuple):
    """Two models' likeliest classes on the same images."""

    neighbour_agreement: float
    source_neighbour_agreement: float
    confident_changed: float

    @property
    def collapsed(self) -> bool:
        incoherent = self.neighbour_agreement <= LEAST_KEPT * max(
            self.source_neighbour_agreement, 0
        )
        return incoherent and self.confident_changed > MOST_CHANGED


def compare(
    classes: Tensor, source_classes: Tensor, source_confidence: Tensor, embeddings: Tensor
) -> Comparison:
    """Measure the rule's signals on (n,) predictions and the images' (n, width) embeddings."""
    directions = F.normalize(embeddings - embeddings.mean(dim=0))
    neighbours = (directions @ directions.T).fill_diagonal_(-2).topk(NEIGHBOURS).indices
    confident = source_confidence >= source_confidence.median()
    return Comparison(
        neighbour_agreement(classes, neighbours),
        neighbour_agreement(source_classes, neighbours),
        (classes != source_classes)[confident].float().mean().item(),
    )


def neighbour_agreement(classes: Tensor, neighbours: Tensor) -> float:
    """How often an image's (n, k) neighbours get its class, beyond chance, as in Cohen's kappa.

    It is 0 both for random classes and for a single one; 1.05 in place of 1 keeps that finite.

    >>> import torch
    >>> pairs = torch.tensor([[1], [0], [3], [2]])
    >>> [round(neighbour_agreement(torch.tensor(c), pairs), 2) for c in ([0, 0, 1, 1], [1] * 4)]
    [0.91, 0.0]
    """
    observed = (classes[neighbours] == classes[:, None]).float().mean()
    chance = (classes.bincount() / len(classes)).square().sum()
    return ((observed - chance) / (1.05 - chance)).item()
