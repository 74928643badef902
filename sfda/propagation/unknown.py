"""The unknown score: a logistic function of the graph's evidence."""

from collections.abc import Callable

from torch import Tensor

from sfda.propagation.neighbourhood import Neighbourhood
from sfda.propagation.settings import Settings
from sfda.propagation.similarity import hashed

Smoother = Callable[[Tensor], Tensor]


def residuals(points: Tensor, closeness: Tensor, smooth: Smoother, width: int) -> Tensor:
    """How much of each node's surroundings no class's centroid explains: (n, 1).

    That is the length of their mean, less its projection on the nearest centroid. It is high in a
    cluster of its own. It is low in a loose class, whose images differ in ways that cancel.

    Args:
        points: (n, D) unit vectors.
        closeness: (n, C), the smoothed cosines to the centroids.
        smooth: Takes means over the surroundings.
        width: The channels in which lengths are measured.

    >>> import torch
    >>> points = torch.tensor([[0.6, 0.8], [0.6, -0.8], [0.0, 1.0], [0.0, 1.0]])
    >>> pairs = torch.block_diag(*torch.full((2, 2, 2), 0.5))
    >>> residuals(points, pairs @ points[:, :1], pairs.mm, width=2)[:, 0].tolist()
    [0.0, 0.0, 1.0, 1.0]
    """
    lengths = smooth(hashed(points, width)).norm(dim=1, keepdim=True)
    return lengths - closeness.amax(dim=1, keepdim=True).relu()


def stream_odds(near: Neighbourhood, support: Tensor, trust: Tensor, settings: Settings) -> Tensor:
    """The part of the log-odds that all images share, from each node's support."""
    return (
        settings.unknown_bias
        - settings.known_by_mean_support * support.mean()
        - settings.known_by_agreement * near.agreement
        - settings.known_while_short / len(support) ** 0.5
        - settings.known_while_sparse * (1 - trust)
    )


def name_odds(near: Neighbourhood, smooth: Smoother, settings: Settings) -> Tensor:
    """Each node's part from how well the best class name fits it: (n, 1). Without names it is 0."""
    weight = near.view_weights[near.nodes.embeddings.shape[1] :].sum()
    fit = smooth(near.nodes.logits[:, -1, :1]) - settings.name_logit
    return -settings.known_by_names * weight * fit


def support_of(final: Tensor, propagated: Tensor) -> Tensor:
    """The propagated probability of each image's final class: (n,)."""
    return propagated.gather(1, final.argmax(dim=1, keepdim=True))[:, 0]


def unknown_scores(
    odds: Tensor, final: Tensor, propagated: Tensor, labelled: Tensor, settings: Settings
) -> Tensor:
    """Lower the (n, 1) log-odds by the (n, C) evidence for each image's class.

    Known and unknown labels count by their (n, 2) shares in ``labelled``.
    """
    known = settings.known_by_confidence * final.amax(dim=1)
    known += settings.known_by_support * support_of(final, propagated)
    scores = (odds[:, 0] - known).sigmoid()
    return (scores * (1 - labelled.sum(dim=1)) + labelled[:, 1]).clamp(0, 1)
