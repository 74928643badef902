"""A guard on the size of an update, for networks that a method's learning rate does not suit."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

log = logging.getLogger(__name__)

TRIAL_UPDATES = 10  # A momentum of 0.9 has then built up two thirds of its effect.
HELD_SHARE = 0.05
MOST_TRIES = 8


class StepGuard:
    """Shortens the updates of a network that the first ones throw far.

    An update's size is ‖f′ − f‖ / ‖f‖, over the features of a few of the batch's images before and
    after it. The first ten may each reach ``max_step``, except that the very first, which has no
    momentum yet, may reach half of it. If they keep to that, the guard measures no more. Otherwise
    it scales the update that did not, and all later ones, by a factor that it lowers whenever one
    is larger than a twentieth of ``max_step``.

    Its state lives in the optimiser's first parameter group, and is saved with that.
    """

    def __init__(self, optimizer: Optimizer, max_step: float | None) -> None:
        self.optimizer, self.max_step = optimizer, max_step

    @property
    def scale(self) -> float:
        """The factor on each update: 1 unless the guard has acted."""
        return self.optimizer.param_groups[0].get("step_scale", 1.0)

    @contextmanager
    def watching(self, probe: Callable[[], Tensor]) -> Iterator[None]:
        """Cover one update. ``probe`` gives the same images' features under the current weights."""
        state = self.optimizer.param_groups[0]
        if self.max_step is None or (self.scale == 1 and state.get("trials", 0) >= TRIAL_UPDATES):
            yield
            return
        weights = [w.detach() for group in self.optimizer.param_groups for w in group["params"]]
        start, before = [weight.clone() for weight in weights], probe()
        yield

        def shorten(factor: float) -> float:
            """Scale the update as it stands, and give its size."""
            if factor < 1:
                torch._foreach_lerp_(weights, start, 1 - factor)
            size = (probe() - before).norm() / before.norm().clamp(min=1e-12)
            return size.nan_to_num(torch.inf).item()

        state["trials"], scale = state.get("trials", 0) + 1, self.scale
        size, held = shorten(scale), HELD_SHARE * self.max_step
        if scale == 1:
            if size <= self.max_step * (0.5 if state["trials"] == 1 else 1):
                return
            log.warning(
                "An update changed the network's features by %.0f%%, so the learning rate is too "
                "high for it. Updates are shortened from now on; max_step=null turns that off.",
                100 * min(size, 100),
            )
        for _ in range(MOST_TRIES):
            if size <= held:
                break
            factor = max(0.1, 0.8 * held / size)
            size, scale = shorten(factor), scale * factor
        state["step_scale"] = scale
