"""Checks that keep one bad value from spreading through a method's state."""

import torch

from sfda._utils.errors import InputError
from sfda.types import Outputs, Prediction, PseudoLabels


def finite_rows(outputs: Outputs) -> torch.Tensor:
    """Mask the samples for which the student, and every copy of it, gave finite numbers."""
    networks = [part for part in (outputs, outputs.teacher, outputs.source) if part is not None]
    # A NaN or an infinity among the features reaches the logits.
    return torch.cat([network.logits for network in networks], dim=1).isfinite().all(dim=1)


def reject_others(prediction: Prediction, finite: torch.Tensor, num_classes: int) -> Prediction:
    """Say unknown wherever the outputs were not finite."""
    fallback = (num_classes, 0.0, 1.0)
    return Prediction(*(a.where(finite, b) for a, b in zip(prediction, fallback, strict=True)))


def tidy_labels(pseudo: object, outputs: Outputs, labeler: object) -> PseudoLabels:
    """Check the form of a labeler's answer, and give it the types that losses count on."""
    name, (size, num_classes) = type(labeler).__name__, outputs.logits.shape
    if not isinstance(pseudo, PseudoLabels):
        raise InputError(f"{name} must return PseudoLabels, got {type(pseudo).__name__}.")
    if pseudo.labels.shape != (size,) or pseudo.weights.shape != (size,):
        raise InputError(f"{name} must give one label and one weight for each of {size} samples.")
    if pseudo.targets is not None and pseudo.targets.shape != (size, num_classes):
        raise InputError(f"{name} must give soft targets of the shape ({size}, {num_classes}).")
    labels, weights = pseudo.labels.long(), pseudo.weights.float()
    tidy = labels.clamp(0, num_classes)
    valid = ((weights == 0) | ((weights > 0) & (labels == tidy))).all()
    remedy = f"{name} must give labels in 0..{num_classes} and weights of at least 0."
    if valid.is_cpu and not valid:
        raise InputError(remedy)
    torch._assert_async(valid, remedy)  # A GPU checks it without the host waiting.
    return PseudoLabels(tidy, weights, pseudo.targets)
