"""LEAD's split of the feature space."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sfda._utils.errors import InputError
from sfda.component import Memory, Task


class Subspaces(Memory):
    """The known subspace, which the source classifier's weights span, and the unknown rest.

    Paper: [LEAD](https://arxiv.org/abs/2403.03421).

    Example:
        >>> from sfda.testing import prepared
        >>> prepared(Subspaces(), feature_dim=3).lengths(torch.tensor([[3.0, 0.0, 4.0]]))
        tensor([[0.6000, 0.8000]])
    """

    directions: Tensor  # (K, feature_dim): each class's weights, at unit length
    basis: Tensor  # (K, feature_dim), orthonormal

    def setup(self, task: Task) -> None:
        if task.feature_dim <= task.num_classes:
            raise InputError(
                f"{task.num_classes} classes leave no unknown subspace in {task.feature_dim} "
                "features. Train the source model with a wider --model.bottleneck."
            )
        weights = task.model.head.weight.detach().cpu()
        self.register_buffer("directions", F.normalize(weights, dim=1))
        self.register_buffer(
            "basis", torch.linalg.svd(weights, full_matrices=False).Vh.contiguous()
        )

    def lengths(self, features: Tensor) -> Tensor:
        """The lengths of each unit feature's known and unknown part, shape (rows, 2)."""
        unit = F.normalize(features, dim=1)
        known = unit @ self.basis.T @ self.basis
        return torch.stack([known, unit - known], dim=1).norm(dim=2)
