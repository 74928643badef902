"""The labels of a plain DataLoader, which count classes in its own order."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from sfda.data.image_set import ImageSet
from sfda.data.names import match_classes


def label_map(loader: Any, source_classes: Sequence[str]) -> Tensor | None:
    """The model's index for each of the data set's, if that names its classes as ImageFolder does.

    Otherwise, or if it transforms its targets, labels are taken to be the model's indices.
    """
    dataset = getattr(loader, "dataset", None)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list) or getattr(dataset, "target_transform", None):
        return None
    names = [str(name) for name in names]
    # Names that mean nothing to the model, as MNIST's "0 - zero", are no ground to overrule.
    if not match_classes(names, source_classes):
        return None
    classes = ImageSet(names, names)
    classes.warn_of_mismatches(source_classes)
    return classes.labels(source_classes)
