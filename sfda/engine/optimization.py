"""The optimiser, its schedule, and what happens to gradients before it steps."""

import inspect
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.ranks import Ranks
from sfda.method import Method
from sfda.models import SourceModel


class Optimization:
    """Trains a part of the model, and the components' own parameters.

    Making one freezes the rest of the model.
    """

    def __init__(
        self, model: SourceModel, extra: Iterable[nn.Parameter], method: Method, ranks: Ranks
    ) -> None:
        self.method, self.ranks = method, ranks
        trained = model.part(method.trainable)
        if not trained:
            raise InputError(f"The model has no parameters in its {method.trainable!r} part.")
        model.requires_grad_(False).zero_grad()  # Earlier gradients would join the first update.
        for weight in trained:
            weight.requires_grad_(True)
        self._trained = trained
        self.weights = [*trained, *(weight for weight in extra if weight.requires_grad)]
        backbone = set(model.backbone.parameters())
        groups = [
            {"params": [w for w in self.weights if (w in backbone) == is_backbone], "scale": scale}
            for is_backbone, scale in [(True, method.backbone_lr_scale), (False, 1.0)]
        ]
        self.optimizer = method.optimizer([group for group in groups if group["params"]])
        own_rate = inspect.signature(type(self.optimizer)).parameters.get("lr")
        if own_rate and own_rate.default not in (self.optimizer.defaults["lr"], own_rate.empty):
            raise InputError("Set the rate with the model's `lr` option, not the optimiser's.")
        self._may_fuse = type(self.optimizer) is torch.optim.SGD and all(
            self.optimizer.defaults[kernel] is None for kernel in ("foreach", "fused")
        )
        self.schedule(0.0)

    def schedule(self, progress: float) -> None:
        decay = (1 + 10 * progress) ** -0.75 if self.method.lr_decay else 1.0
        for group in self.optimizer.param_groups:
            group["lr"] = self.method.lr * group["scale"] * decay

    def accumulate(self, loss: Tensor) -> None:
        """Add to the model's gradients, for the update that follows."""
        loss.backward(inputs=self._trained)

    def finish_gradients(self, loss: Tensor, loss_scale: float = 1.0) -> bool:
        """Average the gradients over ranks and clip them. Tell whether all is finite."""
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        self.ranks.average(gradients)
        norm = nn.utils.get_total_norm(gradients)
        if self.method.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.weights, self.method.clip_norm * loss_scale, norm)
        self._choose_kernel()
        return bool(torch.isfinite(norm + loss.detach()))

    def optimize(self, loss: Tensor) -> bool:
        """Make one update without a Trainer, unless it is not finite."""
        loss.backward()
        if finite := self.finish_gradients(loss):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return finite

    def _choose_kernel(self) -> None:
        """Fuse SGD on a CPU, where torch's default passes over each weight four times."""
        if self._may_fuse:
            # The fused kernel cannot start one weight's momentum while others have theirs.
            ready = self.weights[0].is_cpu and len(self.optimizer.state) == len(self.weights)
            for group in self.optimizer.param_groups:
                group["fused"] = ready or None
