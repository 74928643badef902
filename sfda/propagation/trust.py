"""How far to trust the views, the guide, the class names and the graph, without labels."""

import torch
from torch import Tensor

from sfda.propagation.graph import chance_agreement
from sfda.propagation.samples import Samples
from sfda.propagation.settings import Settings

# A model always agrees best with its own neighbours. A guide that gets this far is fully trusted.
ENOUGH_AGREEMENT = 0.7
# Likewise for Cohen's κ between the model's classes and those that the guide reads off their names.
ENOUGH_KAPPA = 0.3


def merits(agreements: Tensor, confidences: Tensor, settings: Settings) -> Tensor:
    """The logarithms of the views' weights, up to a constant."""
    return settings.agreement_weight * agreements + settings.confidence_weight * confidences


def guide_trust(along_guide: Tensor, along_own: Tensor) -> Tensor:
    """From 0 to 1: the model's agreement along the guide's links, beside that along its own."""
    ratio = (along_guide + 0.05) / (along_own.clamp(min=0) + 0.05)
    return (ratio / ENOUGH_AGREEMENT).clamp(0, 1) ** 2


def names_trust(likeliest: Tensor, view_weights: Tensor) -> Tensor:
    """From 0 to 1: how far the views' classes bear out the last column of ``likeliest`` (n, V + 1).

    Names that mean nothing still give neighbours the same class, but not the model's class.

    >>> views = torch.tensor([0, 0, 1, 1, 2, 2])
    >>> [names_trust(torch.stack([views, x], 1), torch.ones(1)).item() for x in (views, 0 * views)]
    [1.0, 0.0]
    """
    views, named = likeliest[:, :-1], likeliest[:, -1]
    observed = (views == named[:, None]).float().mean(dim=0)
    chance = torch.stack([chance_agreement(view, named) for view in views.T])
    kappa = view_weights @ ((observed - chance) / (1 - chance).clamp(min=0.05))
    return (kappa / ENOUGH_KAPPA).clamp(0, 1) ** 2


def graph_trust(labels: Tensor, settings: Settings) -> Tensor:
    """From 0 to 1. It is low if each class has so few images that most links must leave it.

    >>> settings = Settings(few_classmates=1)
    >>> [round(graph_trust(torch.tensor(x), settings).item(), 1) for x in ([1, 2], [1, 1, 2, 2])]
    [0.0, 0.5]
    """
    classmates = (len(labels) * chance_agreement(labels, labels) - 1).clamp(min=0.01)
    return classmates / (classmates + settings.few_classmates)


def debiased_classes(samples: Samples) -> Tensor:
    """Each view's likeliest class once the stream's mean logit of each class is removed: (n, V).

    A class that is not among an image's likeliest counts as the last of these.
    """
    leads, found = samples.logits - samples.logits[:, :, -1:], []
    for lead, listed in zip(leads.unbind(1), samples.classes.unbind(1), strict=True):
        sums = lead.new_zeros(int(listed.max()) + 1).index_add(0, listed.flatten(), lead.flatten())
        found.append(listed.gather(1, (lead - sums[listed] / len(lead)).argmax(1, keepdim=True)))
    return torch.cat(found, dim=1)
