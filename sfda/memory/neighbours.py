"""Nearest-neighbour search in bounded memory."""

import torch
from torch import Tensor

# The most similarities that exist at once: 64 MB of float32.
CHUNK_ELEMENTS = 2**24


@torch.no_grad()
def nearest_others(
    queries: Tensor, rows: Tensor, count: int, usable: Tensor | None = None
) -> Tensor:
    """Index the ``rows`` of ranks 2 to ``count`` + 1 by dot product with each query.

    The first rank is passed over, as the query's own entry. Queries (..., width) give indices
    (..., count), or fewer where there are too few rows. Rows outside the mask ``usable`` rank last.

    >>> rows = torch.tensor([[1.0, 0.0], [0.0, 1.0], [0.8, 0.6]])
    >>> nearest_others(rows, rows, 1).tolist()
    [[2], [2], [0]]
    """
    ranks = min(count + 1, len(rows))
    chunks = queries.flatten(end_dim=-2).split(max(1, CHUNK_ELEMENTS // len(rows)))
    handicap = rows.new_zeros(len(rows)) if usable is None else usable.to(rows).log()
    found = torch.cat([handicap.addmm(chunk, rows.T).topk(ranks).indices for chunk in chunks])
    return found[:, 1:].reshape(*queries.shape[:-1], ranks - 1)
