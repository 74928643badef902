"""How far to trust each view of the source model, and the guide, without labels."""

import torch
from torch import Tensor

from sfda.propagation.graph import Graph
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings
from sfda.types import normalized_entropy

# A model always agrees best with its own neighbours. A guide that gets this far is fully trusted.
ENOUGH_AGREEMENT = 0.7


def view_weights(samples: Samples, witness: Graph, settings: Settings) -> Tensor:
    """Favour a view that is confident, and gives the witness's neighbours the same class: (V,)."""
    confidence = samples.logits.softmax(dim=2)[:, :, 0].mean(dim=0)
    merit = settings.agreement_weight * _agreements(samples, witness)
    return (merit + settings.confidence_weight * confidence).softmax(dim=0)


def guide_trust(samples: Samples, weights: Tensor, guide: Graph, own: Graph) -> Tensor:
    """From 0 to 1: the views' agreement along the guide's links, beside that along their own."""
    along_guide, along_own = (weights @ _agreements(samples, graph) for graph in (guide, own))
    ratio = (along_guide + 0.05) / (along_own.clamp(min=0) + 0.05)
    return (ratio / ENOUGH_AGREEMENT).clamp(0, 1) ** 2


def is_foreign(samples: Samples, graph: Graph, settings: Settings) -> Tensor:
    """Whether nothing seems known: the source model is unsure, and no view agrees with the graph.

    A shift alone also makes it unsure, but then some view still gives neighbours the same class.
    """
    is_unsure = normalized_entropy(samples.logits[:, 0]).mean() > settings.foreign_entropy
    disagree = _agreements(samples, graph).max() < settings.foreign_agreement
    present = len(samples.classes[:, :, 0].unique())  # With few images of each, nothing can agree.
    return is_unsure & disagree & (len(samples.logits) > settings.neighbours * present)


def graph_trust(samples: Samples, graph: Graph, settings: Settings) -> Tensor:
    """From 0 to 1. It is low if neighbours seldom share a class, as with few images of each."""
    homophily = torch.stack([graph.homophily(labels) for labels in samples.classes[:, :, 0].T])
    return ((homophily.max() + 0.01) / (settings.least_homophily + 0.01)).clamp(max=1)


def view_temperatures(samples: Samples, settings: Settings) -> Tensor:
    """Grows with the root of a view's median lead, so that soft and sharp models compare: (V,)."""
    leads = samples.logits[:, :, 0] - samples.logits.mean(dim=2)
    return settings.temperature * leads.quantile(0.5, dim=0).clamp(min=1e-2).sqrt()


def soft_labels(
    samples: Samples, weights: Tensor, temperatures: Tensor, num_classes: int
) -> Tensor:
    """The weighted mean of the views' probabilities: (n, K)."""
    probs = (samples.logits / temperatures[:, None]).softmax(dim=2) * weights[:, None]
    total = probs.new_zeros(len(probs), num_classes)
    for view in range(len(weights)):  # At once, a GPU would add in no fixed order.
        total.scatter_add_(1, samples.classes[:, view], probs[:, view])
    return total


def _agreements(samples: Samples, graph: Graph) -> Tensor:
    return torch.stack([graph.agreement(labels) for labels in samples.classes[:, :, 0].T])
