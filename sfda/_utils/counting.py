"""Counts that a step can read without waiting for a GPU."""

import torch
from torch import Tensor, nn


class Counting(nn.Module):
    """Keeps the integer attributes named in ``counters`` in its ``state_dict``.

    >>> class Tally(Counting):
    ...     counters = ("seen",)
    ...     seen = 0
    >>> first, second = Tally(), Tally()
    >>> first.seen += 3
    >>> _ = second.load_state_dict(first.state_dict())
    >>> second.seen
    3
    """

    counters: tuple[str, ...]

    def get_extra_state(self) -> Tensor:
        return torch.tensor([getattr(self, name) for name in self.counters])

    def set_extra_state(self, state: Tensor) -> None:
        vars(self).update(zip(self.counters, state.tolist(), strict=True))
