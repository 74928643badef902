"""The unknown score: a logistic function of the graph's evidence."""

from collections.abc import Callable

from torch import Tensor

from sfda.propagation.neighbourhood import Neighbourhood
from sfda.propagation.settings import Settings

# The quantile of the nodes' cosines to their centroids that a known image reaches.
CLOSE = 0.8


def stream_odds(
    near: Neighbourhood, closeness: Tensor, trust: Tensor, settings: Settings
) -> Tensor:
    """The part of the log-odds that all images share, from each node's cosine to its centroid."""
    return (
        settings.unknown_bias
        + settings.known_by_centroid * closeness.quantile(CLOSE)
        - settings.known_by_agreement * near.agreement
        - settings.known_while_short / len(closeness) ** 0.5
        - settings.known_while_sparse * (1 - trust)
    )


def name_odds(
    near: Neighbourhood, smooth: Callable[[Tensor], Tensor], settings: Settings
) -> Tensor:
    """Each node's part from how well the best class name fits it: (n, 1). Without names it is 0."""
    weight = near.view_weights[near.nodes.embeddings.shape[1] :].sum()
    fit = smooth(near.nodes.logits[:, -1, :1]) - settings.name_logit
    return -settings.known_by_names * weight * fit


def unknown_scores(
    odds: Tensor,
    final: Tensor,
    propagated: Tensor,
    closeness: Tensor,
    labelled: Tensor,
    settings: Settings,
) -> Tensor:
    """Lower the (n, 1) log-odds by the (n, C) evidence for each image's class.

    Known and unknown labels count by their (n, 2) shares in ``labelled``.
    """
    confidence, classes = final.max(dim=1, keepdim=True)
    known = (
        settings.known_by_confidence * confidence
        + settings.known_by_neighbours * propagated.gather(1, classes)
        + settings.known_by_centroid * closeness.gather(1, classes)
    )
    scores = (odds - known)[:, 0].sigmoid()
    return (scores * (1 - labelled.sum(dim=1)) + labelled[:, 1]).clamp(0, 1)
