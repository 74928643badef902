"""The log-odds that a node is of no known class."""

from collections.abc import Callable

from torch import Tensor

from sfda.propagation.neighbourhood import Neighbourhood
from sfda.propagation.settings import Settings


def stream_odds(
    near: Neighbourhood, consensus: Tensor, trust: Tensor, settings: Settings
) -> Tensor:
    """The part that all nodes share.

    ``consensus`` is their classes' mean propagated probability, and ``trust`` that in the graph.
    """
    return (
        settings.unknown_bias
        + settings.unknown_by_class_bias * near.bias
        - settings.known_by_consensus * consensus
        - settings.known_while_short / len(near.points) ** 0.5
        - settings.known_while_sparse * (1 - trust) ** 2
        - settings.known_while_unguided * (1 - near.guide_trust)
    )


def node_odds(
    closeness: Tensor, winners: Tensor, aligned: Tensor, distances: Tensor, settings: Settings
) -> Tensor:
    """Each node's own part, if it is given each class: (n, C).

    Classes differ in how compact they are, so a node is compared with its class's closest member.

    Args:
        closeness: (n, C) cosines to the centroids.
        winners: (n, 1) classes.
        aligned: (n, C), and
        distances: (n,), from ``alignment``.
        settings: The weights.
    """
    closest = closeness.new_zeros(closeness.shape[1]).scatter_reduce(
        0, winners[:, 0], closeness.gather(1, winners)[:, 0], "amax", include_self=False
    )
    of_any_class = settings.unknown_by_distance * (distances - distances.mean())
    of_any_class -= settings.known_by_alignment * aligned.amax(dim=1)
    return settings.known_by_centroid * (closest - closeness).relu() + of_any_class[:, None]


def name_odds(
    near: Neighbourhood, smooth: Callable[[Tensor], Tensor], settings: Settings
) -> Tensor:
    """Each node's part from how well the best class name fits it: (n, 1). Without names it is 0."""
    weight = near.view_weights[near.nodes.embeddings.shape[1] :].sum()
    fit = smooth(near.nodes.logits[:, -1, :1]) - settings.name_logit
    return -settings.known_by_names * weight * fit
