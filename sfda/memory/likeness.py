"""Cosine similarities among embeddings, of which a few at a time are replaced."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A row this close to the mean has no direction but that of its rounding errors.
SHORTEST = 1e-3


class Likeness(nn.Module):
    """Compares embeddings about their mean, and pays only for the rows that have changed.

    An embedding counts by its signed square root at unit length, so that no few channels decide.

    Example:
        >>> likeness = Likeness(capacity=4, width=2)
        >>> likeness.renew(torch.arange(2), torch.eye(2), size=2).round().tolist()
        [[1.0, -1.0], [-1.0, 1.0]]
        >>> likeness(torch.tensor([[9.0, 0.0]]), size=2).round().tolist()
        [[1.0, -1.0]]
    """

    centre: Tensor  # (width,)
    rows: Tensor  # (capacity, width), less the centre
    products: Tensor  # (capacity, capacity): rows·rowsᵀ

    def __init__(self, capacity: int, width: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("rows", torch.zeros(capacity, width))
        self.register_buffer("products", torch.zeros(capacity, capacity))

    def renew(self, places: Tensor, embeddings: Tensor, size: int) -> Tensor:
        """Put ``embeddings`` at ``places``, and give the cosines among the first ``size`` rows."""
        rows, products = self.rows[:size], self.products[:size, :size]
        rows[places] = self._about_centre(embeddings)
        shift = rows.mean(dim=0)
        self.centre += shift
        rows -= shift
        # For the shifted rows, a·b = (a + s)·(b + s) − a·s − b·s − s·s.
        along = rows @ shift + shift @ shift / 2
        products.sub_(along).sub_(along[:, None])
        fresh = rows[places] @ rows.T
        products[places], products[:, places] = fresh, fresh.T
        scales = self._scales(size)
        return (products * scales).mul_(scales[:, None])

    def forward(self, embeddings: Tensor, size: int) -> Tensor:
        """The cosines (batch, size) between other embeddings and the rows."""
        unit = F.normalize(self._about_centre(embeddings), eps=SHORTEST)
        return unit @ self.rows[:size].T * self._scales(size)

    def _about_centre(self, embeddings: Tensor) -> Tensor:
        return F.normalize(embeddings.sign() * embeddings.abs().sqrt()) - self.centre

    def _scales(self, size: int) -> Tensor:
        return self.products.diagonal()[:size].clamp(min=SHORTEST**2).rsqrt()
