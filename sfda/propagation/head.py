"""Refitting a linear head to propagated labels."""

import torch
import torch.nn.functional as F
from torch import Tensor


def refit(
    head: tuple[Tensor, Tensor | None], features: Tensor, labels: Tensor, penalty: float
) -> tuple[Tensor, Tensor | None]:
    """Logistic regression that starts at ``head``, a weight and a bias, and is drawn back to it.

    Only the classes among ``labels`` change, and the others are rehearsed. The target of label K,
    unknown, is uniform.

    Args:
        head: The weight (K, D) and the bias (K,), if there is one.
        features: (n, D).
        labels: (n,) in 0..K.
        penalty: On the squared change of the weight, for features of unit length about their mean.
    """
    weight, bias = (None if part is None else part.detach().clone() for part in head)
    assert weight is not None
    classes = labels[labels < len(weight)].unique()
    centre = features.mean(dim=0) * (bias is not None)
    length = (features - centre).norm(dim=1).median().clamp(min=1e-6)
    features, labels = _with_absent_classes(weight, bias, features, labels)
    inputs, logits = (features - centre) / length, F.linear(features, weight, bias)
    # Under a large shift a few images overflow, and must not decide the fit.
    usable = inputs.norm(dim=1) < 10
    inputs, logits, labels = inputs[usable], logits[usable], labels[usable]
    inputs = F.pad(inputs, (0, 1), value=float(bias is not None))
    is_known = labels < len(weight)
    change = inputs.new_zeros(len(classes), inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        log_probs = logits.index_add(1, classes, inputs @ change.T).log_softmax(dim=1)
        fit = F.nll_loss(log_probs[is_known], labels[is_known], reduction="sum")
        loss = fit - log_probs[~is_known].mean(dim=1).sum() + penalty * change.square().sum()
        (loss := loss / len(labels)).backward()
        return loss

    optimizer.step(objective)
    slopes, offsets = change.detach()[:, :-1] / length, change.detach()[:, -1]
    weight[classes] += slopes
    if bias is not None:
        bias[classes] += offsets - slopes @ centre
    return weight, bias


def _with_absent_classes(
    weight: Tensor, bias: Tensor | None, features: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Add stand-ins for the classes without a label, so that the others do not take their place.

    Every fourth image is moved to the nearest point at which the head ties it with such a class.
    """
    every = torch.arange(len(weight), device=labels.device)
    if not len(absent := every[~torch.isin(every, labels)]):
        return features, labels
    starts = features[::4]
    targets = absent[torch.arange(len(starts)) % len(absent)]
    logits = F.linear(starts, weight, bias)
    top, winners = logits.max(dim=1, keepdim=True)
    ways = weight[targets] - weight[winners[:, 0]]
    steps = (top - logits.gather(1, targets[:, None])) / ways.square().sum(dim=1, keepdim=True)
    moved = starts + steps.nan_to_num(0, 0, 0) * ways
    return torch.cat([features, moved]), torch.cat([labels, targets])
