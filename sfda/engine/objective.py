"""The loss terms of a method, as one objective."""

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.losses import Loss
from sfda.types import Activations, Outputs, PseudoLabels


class Objective(nn.ModuleDict):
    """Named loss terms."""

    @property
    def loss_terms(self) -> list[Loss]:
        return [term for term in self.values() if isinstance(term, Loss)]

    @property
    def selected_only(self) -> bool:
        """Whether every term learns from the selected samples alone."""
        return all(term.rows == "selected" for term in self.loss_terms)

    def has_signal(self, pseudo: PseudoLabels, num_classes: int) -> bool:
        """If not, the update is skipped: even a zero loss would move weights, through momentum."""
        if not (self.loss_terms and all(term.is_due() for term in self.loss_terms)):
            return False
        if any(term.needs_known for term in self.loss_terms):
            return bool(pseudo.known(num_classes).any())
        return not self.selected_only or bool(pseudo.selected.any())

    def forward(self, outputs: Outputs, pseudo: PseudoLabels) -> dict[str, Tensor]:
        """Each term's value, with its weight."""
        outputs = outputs.map(torch.clone)  # Apart from each other, so each has its own gradient.
        values = {name: term.weight * term(outputs, pseudo) for name, term in self.items()}
        if wrong := [name for name, value in values.items() if value.ndim]:
            raise InputError(f"The loss term {wrong[0]!r} must return a scalar.")
        if not any(value.requires_grad for value in values.values()):
            raise InputError("No loss term depends on the weights that `trainable` names.")
        if self.selected_only and not pseudo.selected.all():
            for name, value in values.items():
                if _has_gradient(value, outputs, ~pseudo.selected):
                    raise InputError(
                        f'{type(self[name]).__name__} declares rows = "selected", but learns '
                        'from other samples too. Declare rows = "all".'
                    )
        return values


def _has_gradient(loss: Tensor, outputs: Outputs, rows: Tensor) -> bool:
    """Whether a loss has a gradient for any of these rows of the batch, in any view of it."""
    views = [view for view in (outputs, *outputs.views.values()) if view.ids is outputs.ids]
    inputs = [getattr(view, name) for view in views for name in Activations._fields]
    inputs = [values for values in inputs if values.requires_grad]
    if not (loss.requires_grad and inputs):
        return False
    gradients = torch.autograd.grad(loss, inputs, retain_graph=True, materialize_grads=True)
    return bool((torch.cat(gradients, dim=1)[rows].abs() > 0).any())
