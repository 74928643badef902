"""The later stages: labels spread over the graph, and images are predicted from the result."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda.propagation.centroids import centroid_cosines
from sfda.propagation.graph import link_weights
from sfda.propagation.neighbourhood import Neighbourhood
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings
from sfda.propagation.trust import graph_trust
from sfda.propagation.unknown import name_odds, stream_odds, unknown_scores
from sfda.types import NO_LABEL

TINY = 1e-7
# An image's own soft label cannot make a class less likely than this.
OWN_FLOOR = 0.005


class Evidence(NamedTuple):
    """What the graph says about n images and C classes."""

    probs: Tensor  # (n, C): the propagated soft labels
    affinity: Tensor  # (n, C): what masses, presence and centroids add to their logarithms
    closeness: Tensor  # (n, C): the propagated cosines to the centroids, times the spread
    unknown_odds: Tensor  # (n, 1): the log-odds of "unknown", before the class is looked at
    labelled: Tensor  # (n, 2): the shares of its value from known and from unknown labels


@dataclass(frozen=True)
class Solution:
    """The solved graph, over n nodes and the C classes that they may be of."""

    neighbourhood: Neighbourhood
    num_classes: int
    settings: Settings
    classes: Tensor  # (C,)
    trust: Tensor  # () in [0, 1]: how far the graph counts
    anchor: Tensor  # (): how far an unlabelled image holds to its own soft label
    evidence: Evidence
    of_nodes: tuple[Tensor, Tensor]  # Each node's class and unknown score

    @classmethod
    def of(cls, near: Neighbourhood, num_classes: int, settings: Settings) -> Self:
        nodes, degree = near.nodes, near.graph.mean_degree

        # Soft labels spread along the links. A labelled node holds to its label.
        is_labelled, is_unknown = nodes.labels != NO_LABEL, nodes.labels == num_classes
        is_known = is_labelled & ~is_unknown
        classes = nodes.candidates(near.view_weights, nodes.labels[is_known])
        own = nodes.soft_labels(near.view_weights, classes)
        soft = own.index_put((is_known,), (nodes.labels[is_known, None] == classes).float())
        trust = graph_trust(soft.argmax(dim=1), settings)
        anchor = degree * settings.anchoring / trust**2
        smooth = near.graph.smoother(anchor + is_labelled * degree * settings.label_anchoring)
        probs, labelled = smooth(soft), soft.new_zeros(len(soft), 2)
        if is_labelled.any():
            labelled = smooth(torch.stack([is_known, is_unknown], dim=1).float())
            reach = labelled.sum(dim=1, keepdim=True).clamp(min=_reach(nodes.labels, settings))
            labelled /= reach
            probs = probs * (1 - labelled[:, :1]) + smooth(soft * is_known[:, None]) / reach
        probs = probs.clamp(min=TINY)

        # Class mass normalisation undoes the model's bias, as far as there are signs of one.
        # A model that is sure of its answers is taken to have none: the stream may be of one class.
        signs = settings.balance_by_spread * near.spread + settings.balance_by_agreement * near.bias
        balance = -(trust * near.doubt * signs).clamp(0, 1) * (probs.sum(dim=0) + 1).log()
        balanced = (probs.log() + balance).softmax(dim=1)

        # Centroids draw each cluster to one class, and classes that seem absent give way.
        cosines = centroid_cosines(near.cosines, balanced, settings.sharpness)
        closeness = trust * near.spread * smooth(cosines)
        presence = (balanced.amax(dim=0) * balanced.mean(dim=0).clamp(min=1e-5)).log()
        prior = balance + trust * settings.presence_weight * presence
        affinity = prior + settings.centroid_weight * closeness

        # An image is unknown if it is much further from its centroid than the stream's closest.
        final = _final_probs(probs, affinity, own, labelled, settings)
        winners = final.argmax(dim=1, keepdim=True)
        odds = stream_odds(near, closeness.gather(1, winners), trust, settings)
        odds = odds + name_odds(near, smooth, settings)
        scores = unknown_scores(odds, final, probs, closeness, labelled, settings)
        evidence = Evidence(probs, affinity, closeness, odds, labelled)
        of_nodes = classes[winners[:, 0]], scores
        return cls(near, num_classes, settings, classes, trust, anchor, evidence, of_nodes)

    def predict(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Give the class probabilities (batch, K) and the unknown scores (batch,).

        A node or its duplicate takes that node's values. Any other image takes a weighted mean of
        its nearest nodes' (Delalleau, Bengio and Le Roux, 2005). No image affects another.
        """
        near, settings = self.neighbourhood, self.settings
        cosines, nearest = near.nearest(samples)
        links, is_node = link_weights(cosines, settings), cosines[:, :1] > near.duplicate
        degree = links.sum(dim=1, keepdim=True)
        links = torch.where(is_node, cosines == cosines[:, :1], links)
        links = links / links.sum(dim=1, keepdim=True)
        probs, affinity, closeness, odds, labelled = (
            F.embedding_bag(nearest, values, mode="sum", per_sample_weights=links)
            for values in self.evidence
        )

        # An image that resembles no node may be the first of its class, so it keeps its own label.
        # So may any image, while the graph holds few of each class.
        every = torch.arange(self.num_classes, device=links.device)
        own = samples.soft_labels(near.view_weights, every)
        resembles = torch.where(is_node, 1, (degree / self._low_degree).clamp(max=1) ** 2)
        attached = torch.where(is_node, 1, self.trust * resembles)
        pull = torch.where(is_node, 1, attached * 2 * degree / (2 * degree + self.anchor))
        probs = own.lerp(self._widen(probs), pull).clamp(min=TINY)
        affinity = attached * self._widen(affinity, affinity.amin(dim=1, keepdim=True))
        odds -= settings.known_while_sparse * (1 - resembles)
        final = _final_probs(probs, affinity, own, labelled, settings)
        return final, unknown_scores(odds, final, probs, self._widen(closeness), labelled, settings)

    @cached_property
    def _low_degree(self) -> Tensor:
        """The total weight of the links that nine in ten nodes ask for, at least."""
        return self.neighbourhood.graph.weights.sum(dim=1).quantile(0.1)

    def _widen(self, values: Tensor, others: Tensor | float = 0.0) -> Tensor:
        """From C columns to K."""
        wide = values.new_zeros(len(values), self.num_classes) + others
        return wide.index_copy_(1, self.classes, values)


def _reach(labels: Tensor, settings: Settings) -> Tensor:
    """The share of a node's value from labels at which they alone decide.

    It rises to 1 with the share of the stream whose class has no label yet. That is about the share
    of the labels that are the only one of their class (the Good-Turing estimate).
    """
    counts = labels[labels != NO_LABEL].unique(return_counts=True)[1]
    return settings.label_reach + (1 - settings.label_reach) * (counts == 1).sum() / counts.sum()


def _final_probs(
    probs: Tensor, affinity: Tensor, own: Tensor, labelled: Tensor, settings: Settings
) -> Tensor:
    """An image's own soft label counts less, the more that known labels reach the image."""
    own_weight = settings.own_weight * (1 - labelled[:, :1])
    return (probs.log() + affinity + own_weight * (own + OWN_FLOOR).log()).softmax(dim=1)
