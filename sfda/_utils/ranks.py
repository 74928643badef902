"""The little that the step needs to know about several processes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Ranks:
    """This process among ``size`` that each run the network on a share of every batch."""

    rank: int = 0
    size: int = 1

    def share(self, batch_size: int) -> slice:
        """This rank's rows of a batch. There may be none.

        >>> [Ranks(rank, 3).share(2) for rank in range(3)]
        [slice(0, 0, None), slice(0, 1, None), slice(1, 2, None)]
        """
        start, stop = (batch_size * rank // self.size for rank in (self.rank, self.rank + 1))
        return slice(start, stop)

    def sum(self, part: Tensor) -> Tensor:
        """Add over ranks, for a total that each rank goes on to use on its own rows."""
        return _Sum.apply(part, None) if self.size > 1 else part

    def gather(self, rows: Tensor) -> Tensor:
        """Join batches that are zero outside each rank's rows, for a loss that all ranks compute.

        The backward pass needs no communication. Its factor undoes the division in ``average``,
        which suits parameters behind the gather: their gradient is already whole on every rank.
        """
        return _Sum.apply(rows, self.size) if self.size > 1 else rows

    def average(self, gradients: list[Tensor]) -> None:
        """Average in place. Every rank runs the same graph, so all hold the same list."""
        if self.size > 1 and gradients:
            flat = torch.cat([gradient.flatten() for gradient in gradients]) / self.size
            dist.all_reduce(flat)
            parts = flat.split([gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))

    @torch.no_grad()
    def copy_first(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            dense = tensor.contiguous()
            dist.broadcast(dense, src=0)
            tensor.copy_(dense)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, factor: int | None) -> Tensor:
        ctx.factor = factor
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        if ctx.factor is None:
            return _Sum.apply(gradient, None), None
        return gradient * ctx.factor, None
