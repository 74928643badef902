"""The first stages: from samples to a graph of distinct images."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from sfda.propagation.graph import Graph, link_weight
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings
from sfda.propagation.similarity import directions, distinct, duplicate_threshold, unit_embeddings
from sfda.propagation.trust import guide_trust, view_temperatures, view_weights
from sfda.types import NO_LABEL


@dataclass(frozen=True)
class Neighbourhood:
    """A graph over n images, in a similarity that joins the trusted views and the guide."""

    nodes: Samples
    duplicate: Tensor  # (): the cosine above which two images are one
    view_weights: Tensor  # (V,)
    temperatures: Tensor  # (V,)
    guide_trust: Tensor  # () in [0, 1]
    centres: list[Tensor]  # The mean embedding in each space: the views', then the guide's
    shares: Tensor  # Each space's share in the similarity
    points: Tensor  # (n, all spaces' widths): unit vectors whose products are the similarities
    cosines: Tensor  # (n, n): those products
    graph: Graph
    spread: Tensor  # (): the variance that linked nodes share; 0.2 in one class, 0.6 over many

    @classmethod
    def of(cls, samples: Samples, settings: Settings) -> Self:
        views, is_guided = samples.logits.shape[1], bool(samples.guide_features.shape[1])

        # Duplicates become one node. The witness of similarity is the guide, if there is one.
        spaces = unit_embeddings(samples)
        witnesses = spaces[-1:] if is_guided else spaces
        joined = torch.cat([directions(x, x.mean(dim=0)) for x in witnesses], dim=1)
        witnessed = joined @ joined.T / len(witnesses)
        duplicate = duplicate_threshold(witnessed, settings.duplicate_cosine)
        kept = distinct(witnessed > duplicate, always=samples.labels != NO_LABEL)
        nodes, spaces = samples.take(kept), [space[kept] for space in spaces]
        centres = [space.mean(dim=0) for space in spaces]
        each = torch.stack([x @ x.T for x in map(directions, spaces, centres)])

        # The witness's graph weighs the views, and their agreement along it weighs the guide.
        own = Graph.of(each[:views].mean(dim=0), settings.neighbours)
        witness = Graph.of(each[-1], settings.neighbours) if is_guided else own
        shares = weights = view_weights(nodes, witness, settings)
        trust = guide_trust(nodes, weights, witness, own) * is_guided
        if is_guided:
            guide_share = settings.guide_share * trust
            shares = torch.cat([weights * (1 - guide_share), guide_share[None]])
        cosines = torch.tensordot(shares, each, dims=1)
        graph = Graph.of(cosines, settings.neighbours)

        # Only the guide's embeddings have a known scale. Without it, half the cosine stands in.
        lengths, ends = (spaces[-1] - centres[-1]).norm(dim=1), graph.neighbours
        covariances = each[-1].gather(1, ends) * lengths[:, None] * lengths[ends]
        spread = graph.mean_over_links((cosines.gather(1, ends) / 2).lerp(covariances, trust))
        points = _points(spaces, centres, shares)
        found = trust, centres, shares, points, cosines, graph, spread.relu()
        return cls(nodes, duplicate, weights, view_temperatures(nodes, settings), *found)

    @cached_property
    def low_degree(self) -> Tensor:
        """The total weight of the links that nine in ten nodes ask for, at least."""
        return link_weight(self.cosines.gather(1, self.graph.neighbours)).sum(dim=1).quantile(0.1)

    def nearest(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The cosines and the indices (batch, k) of the nodes nearest to other images."""
        points = _points(unit_embeddings(samples), self.centres, self.shares)
        return (points @ self.points.T).topk(self.graph.neighbours.shape[1])


def _points(spaces: list[Tensor], centres: list[Tensor], shares: Tensor) -> Tensor:
    parts = zip(map(directions, spaces, centres), shares.sqrt(), strict=True)
    return torch.cat([part * scale for part, scale in parts], dim=1)
