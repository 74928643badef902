"""The later stages: labels spread over the graph, and images are predicted from the result."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from sfda.propagation.centroids import centroid_cosines
from sfda.propagation.graph import link_weight
from sfda.propagation.neighbourhood import Neighbourhood
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings
from sfda.propagation.support import above_chance, seed_support, unknown_score
from sfda.propagation.trust import graph_trust, is_foreign, soft_labels
from sfda.types import NO_LABEL, normalized_entropy

TINY = 1e-7


@dataclass(frozen=True)
class Solution:
    """The solved graph, over n nodes and the C classes that some view ranks first or second."""

    neighbourhood: Neighbourhood
    num_classes: int
    settings: Settings
    classes: Tensor  # (C,)
    anchor: Tensor  # (): how far an unlabelled image holds to its own soft label
    probs: Tensor  # (n, C): the propagated soft labels
    labelled: Tensor  # (n, 2): the shares of a node's value from known and from unknown labels
    balance: Tensor  # (C,): the logarithms of the factors that normalise the class masses
    affinity: Tensor  # (n, C): what centroids and the presence of classes add to log-probabilities
    support: Tensor  # (n, C)
    best: Tensor  # (2,): the 90th percentiles of the nodes' support and margin
    readiness: Tensor  # (): the factor on unknown scores, below 1 while the graph tells little
    is_foreign: Tensor  # ()

    @classmethod
    def of(cls, near: Neighbourhood, num_classes: int, settings: Settings) -> Self:
        nodes, degree, size = near.nodes, near.graph.mean_degree, len(near.points)

        # Soft labels spread along the links. A labelled node holds to its label.
        is_labelled, is_unknown = nodes.labels != NO_LABEL, nodes.labels == num_classes
        is_known = is_labelled & ~is_unknown
        classes = torch.cat([nodes.classes[:, :, :2].flatten(), nodes.labels[is_known]]).unique()
        soft = soft_labels(nodes, near.view_weights, near.temperatures, num_classes)[:, classes]
        soft[is_known] = (nodes.labels[is_known, None] == classes).float()
        trust = graph_trust(nodes, near.graph, settings)
        anchor = degree * settings.anchoring * (trust**-4 + (settings.warm_up / size) ** 2)
        smooth = near.graph.smoother(anchor + is_labelled * degree * settings.label_anchoring)
        probs = smooth(soft).clamp(min=TINY)
        labelled = smooth(torch.stack([is_known, is_unknown], dim=1).float())
        labelled /= labelled.sum(dim=1, keepdim=True).clamp(min=settings.label_reach)

        # Class mass normalisation undoes the model's bias, as far as there are several clusters.
        mass = probs.sum(dim=0) + 1
        balance = (settings.balancing * near.spread).clamp(max=1) * (mass.max() / mass).log()
        balanced = (probs.log() + balance).log_softmax(dim=1)

        # Centroids draw each cluster to one class, and classes that seem absent give way.
        final = balanced.exp()
        for _ in range(2):
            closeness = smooth(centroid_cosines(near.cosines, final, settings.sharpness))
            presence = balanced.amax(dim=0) + final.mean(dim=0).clamp(min=1e-5).log()
            affinity = settings.centroid_weight * near.spread * closeness
            affinity += settings.presence_weight * presence
            final = _posterior(balanced + affinity, soft, labelled[:, :1], settings)

        # A second propagation tells how well the surest members of its class support each node.
        margins, winners = above_chance(balanced.exp(), len(classes)), final.argmax(dim=1)
        support = seed_support(margins, winners, smooth, settings.sharpness)
        own = torch.stack([support, margins])[:, torch.arange(size), winners]
        best = own.quantile(0.9, dim=1).clamp(min=1e-3)
        found = classes, anchor, probs, labelled, balance, affinity, support, best
        caution = trust / (1 + settings.patience / size), is_foreign(nodes, near.graph, settings)
        return cls(near, num_classes, settings, *found, *caution)

    def predict(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Give the class probabilities (batch, K) and the unknown scores (batch,).

        A node or its duplicate takes that node's values. Any other image takes a weighted mean of
        its nearest nodes' (Delalleau, Bengio and Le Roux, 2005). No image affects another.
        """
        near, settings = self.neighbourhood, self.settings
        cosines, nearest = near.nearest(samples)
        links, is_node = link_weight(cosines), cosines[:, :1] > near.duplicate
        degree = links.sum(dim=1, keepdim=True)
        links = torch.where(is_node, cosines == cosines[:, :1], links)
        links = links / links.sum(dim=1, keepdim=True)
        probs, labelled, affinity, support = (
            (links[:, :, None] * values[nearest]).sum(dim=1)
            for values in (self.probs, self.labelled, self.affinity, self.support)
        )

        # An image that resembles no node may be the first of its class, so it keeps its own label.
        own = soft_labels(samples, near.view_weights, near.temperatures, self.num_classes)
        attached = torch.where(is_node, 1, (degree / near.low_degree).clamp(max=1) ** 2)
        pull = torch.where(is_node, 1, attached * degree / (degree + self.anchor))
        balanced = own.lerp(self._widen(probs), pull).clamp(min=TINY).log()
        balanced = (balanced + attached * self._widen(self.balance[None])).log_softmax(dim=1)
        affinity = attached * self._widen(affinity, affinity.amin(dim=1, keepdim=True))
        final = _posterior(balanced + affinity, own, labelled[:, :1], settings)

        confidence, classes = final.max(dim=1, keepdim=True)
        margin = above_chance(balanced.gather(1, classes).exp(), len(self.classes))
        score = unknown_score(
            self._widen(support).gather(1, classes), margin, confidence, self.best
        )
        score = score[:, 0] * self.readiness
        # Scores are relative to the best images, which in a foreign stream are unknown too.
        score += (1 - score) * self.is_foreign * normalized_entropy(samples.logits[:, 0])
        return final, (score * (1 - labelled.sum(dim=1)) + labelled[:, 1]).clamp(0, 1)

    @cached_property
    def of_nodes(self) -> tuple[Tensor, Tensor]:
        """Each node's class and unknown score."""
        parts = map(self.neighbourhood.nodes.take, torch.arange(len(self.probs)).split(256))
        found = ((probs.argmax(dim=1), scores) for probs, scores in map(self.predict, parts))
        classes, scores = map(torch.cat, zip(*found, strict=True))
        return classes, scores

    def _widen(self, values: Tensor, others: Tensor | float = 0.0) -> Tensor:
        """From C columns to K."""
        wide = values.new_zeros(len(values), self.num_classes) + others
        return wide.index_copy_(1, self.classes, values)


def _posterior(log_probs: Tensor, own: Tensor, known: Tensor, settings: Settings) -> Tensor:
    """Add an image's own soft label, which counts less the more that labels reach the image."""
    return (2 * (log_probs + settings.own_weight * (1 - known) * (own + 0.02).log())).softmax(dim=1)
