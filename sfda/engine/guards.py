"""Checks that keep one bad value from spreading through a method's state."""

import torch
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.types import Outputs, Prediction, PseudoLabels


def finite_rows(outputs: Outputs) -> Tensor:
    """Mask the samples for which the student, and every view, gave finite numbers."""
    # A NaN or an infinity among the features reaches the logits, if there are any.
    views = outputs, *outputs.views.values()
    values = [view.logits if view.num_classes else view.features for view in views]
    return torch.cat(values, dim=1).isfinite().all(dim=1)


def tidy_prediction(
    prediction: object, outputs: Outputs, finite: Tensor, class_names: list[str], predictor: object
) -> Prediction:
    """Check a predictor's result, name its classes, and say unknown outside the mask ``finite``."""
    name, (size, num_classes) = type(predictor).__name__, outputs.logits.shape
    if not isinstance(prediction, Prediction):
        raise InputError(f"{name} must return a Prediction, got {type(prediction).__name__}.")
    if any(values.shape != (size,) for values in prediction):
        raise InputError(f"{name} must give one label and two scores for each of {size} samples.")
    labels, confidence, unknown_score = prediction
    probs = outputs.probs if prediction.probs is None else prediction.probs
    argmax = probs.argmax(dim=1) if prediction.argmax is None else prediction.argmax
    return Prediction(
        labels.long().where(finite, num_classes),
        confidence.where(finite, 0.0),
        unknown_score.where(finite, 1.0),
        probs=probs,
        argmax=labels.long().where(labels < num_classes, argmax),
        class_names=class_names,
    )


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
    if not ((weights == 0) | ((weights > 0) & (labels == tidy))).all():
        raise InputError(f"{name} must give labels in 0..{num_classes} and weights of at least 0.")
    return PseudoLabels(tidy, weights, pseudo.targets)
