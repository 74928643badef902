"""The first stages: from samples to a graph of distinct images."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sfda.propagation.graph import Graph
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings
from sfda.propagation.similarity import directions, distinct, duplicate_threshold, unit_embeddings
from sfda.propagation.trust import debiased_classes, guide_trust, merits, names_trust
from sfda.types import NO_LABEL

# A vision-language model's embeddings vary about this many times less than DINOv2's.
NARROWER = 2


@dataclass(frozen=True)
class Neighbourhood:
    """A graph over n images, in a similarity that joins the trusted views and the guide."""

    nodes: Samples
    width: int  # The most channels that a view's embedding is hashed to
    duplicate: Tensor  # (): the cosine above which two images are one
    view_weights: Tensor  # One for each set of logits
    guide_trust: Tensor  # () in [0, 1]
    agreement: Tensor  # (): the best view's, along the witness's links
    doubt: Tensor  # (): 1 less the views' mean top probability
    bias: Tensor  # (): what the views' agreement gains if their mean logits are removed
    centres: list[Tensor]  # The mean embedding in each space: the views', then the guide's
    shares: Tensor  # Each space's share in the similarity
    points: Tensor  # (n, all spaces' widths): unit vectors whose products are the similarities
    cosines: Tensor  # (n, n): those products
    graph: Graph
    spread: Tensor  # (): the variance that linked nodes share; 0.2 in one class, 0.6 over many

    @classmethod
    def of(cls, samples: Samples, settings: Settings) -> Self:
        views, is_guided = samples.embeddings.shape[1], bool(samples.guide_features.shape[1])

        # Duplicates become one node. The witness of similarity is the guide, if there is one.
        spaces = unit_embeddings(samples, settings.width)
        witnesses = spaces[-1:] if is_guided else spaces
        joined = torch.cat([directions(x, x.mean(dim=0)) for x in witnesses], dim=1)
        witnessed = joined @ joined.T / len(witnesses)
        duplicate = duplicate_threshold(witnessed, settings.duplicate_cosine)
        kept = distinct(witnessed > duplicate, always=samples.labels != NO_LABEL)
        nodes, spaces = samples.take(kept), [space[kept] for space in spaces]
        centres = [space.mean(dim=0) for space in spaces]
        each = torch.stack([x @ x.T for x in map(directions, spaces, centres, strict=True)])

        # The witness's graph weighs the views, and their agreement along it weighs the guide.
        own, likeliest = Graph.of(each[:views].mean(dim=0), settings), nodes.classes[:, :, 0]
        witness = Graph.of(each[-1], settings) if is_guided else own
        agreements = witness.agreements(likeliest)
        confidences = nodes.logits.softmax(dim=2)[:, :, 0].mean(dim=0)
        shares = weights = merits(agreements, confidences, settings)[:views].softmax(dim=0)
        trust, reads_names = weights.new_zeros(()), len(agreements) > views
        if is_guided:
            along_own = own.agreements(likeliest)
            trust = guide_trust(weights @ agreements[:views], weights @ along_own[:views])
            guide_share = settings.guide_share * trust
            shares = torch.cat([weights * (1 - guide_share), guide_share[None]])
            if reads_names:  # Their witness is the model's graph, since they come from the guide.
                merit = merits(along_own, confidences, settings)
                names = (merit[-1] - merit[:-1].max()).sigmoid() * names_trust(likeliest, weights)
                weights = torch.cat([weights * (1 - names), names[None]])
        cosines = torch.tensordot(shares, each, dims=1)
        graph = Graph.of(cosines, settings) if len(each) > 1 else own

        # Only the guide's embeddings have a known scale. Without it, half the cosine stands in.
        ends = graph.neighbours
        shared = cosines.gather(1, ends) / 2
        if is_guided:
            lengths = (spaces[-1] - centres[-1]).norm(dim=1)
            covariances = each[-1].gather(1, ends) * lengths[:, None] * lengths[ends]
            shared = shared.lerp(covariances * (NARROWER if reads_names else 1), trust)
        return cls(
            nodes=nodes,
            width=settings.width,
            duplicate=duplicate,
            view_weights=weights,
            guide_trust=trust,
            agreement=agreements[:views].max(),
            doubt=1 - weights @ confidences,
            bias=weights @ (witness.agreements(debiased_classes(nodes)) - agreements),
            centres=centres,
            shares=shares,
            points=_points(spaces, centres, shares),
            cosines=cosines,
            graph=graph,
            spread=graph.mean_over_links(shared).relu(),
        )

    def nearest(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """The cosines and the indices (batch, k) of the nodes nearest to other images."""
        points = _points(unit_embeddings(samples, self.width), self.centres, self.shares)
        return (points @ self.points.T).topk(self.graph.neighbours.shape[1])


def _points(spaces: list[Tensor], centres: list[Tensor], shares: Tensor) -> Tensor:
    parts = zip(map(directions, spaces, centres, strict=True), shares.sqrt(), strict=True)
    return torch.cat([part * scale for part, scale in parts], dim=1)
