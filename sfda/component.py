"""What every labeler, loss, predictor and memory has in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

from torch import Tensor, nn

from sfda.models import SourceModel
from sfda.types import Outputs, PseudoLabels

M = TypeVar("M", bound="Memory")


class MemoryLookup(Protocol):
    def __call__(self, name: str, kind: type[M], default: Callable[[], M] | None = None) -> M:
        """Give the memory called ``name``: the configured one, else ``default()`` or ``kind()``."""


@dataclass(frozen=True)
class Task:
    """What a component is told before the first batch."""

    model: SourceModel  # The student, still with its source weights.
    memory: MemoryLookup
    num_samples: int | None  # None unless the same images can be read again.
    offline: bool  # Whether the method may look at all images before it answers.
    source_prototypes: Tensor | None  # (K, feature_dim), only if the component `uses_source`.

    @property
    def num_classes(self) -> int:
        return self.model.num_classes

    @property
    def feature_dim(self) -> int:
        return self.model.feature_dim


class Component(nn.Module):
    """One idea of a method. Every hook is optional; they are listed in the order of a step.

    Whatever a component remembers lives in a buffer that gets its final shape in ``setup``, so it
    moves to a GPU, saves and resumes with no further code. Hooks run without gradient.
    """

    oracle: bool = False
    """Whether it is given true target labels. Results then say so."""

    uses_source: bool = False
    """Whether it is given the source prototypes. Results then say so."""

    surveys: Literal["never", "once", "every_epoch"] = "never"
    """When it wants a frozen pass over all images, ahead of an epoch."""

    row_wise: bool = False
    """Whether a row's label, weight and gradient ignore the student's outputs for other rows,
    and ``forward`` gives the same however often and early in a step it is called.
    A subclass must say so again."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.row_wise = vars(cls).get("row_wise", False)

    def setup(self, task: Task) -> None:
        """Make buffers and layers, and ask for memories."""

    def survey(self, outputs: Outputs) -> None:
        """Read the frozen pass: one row per sample id, without embeddings."""

    def reveal(self, labels: Tensor) -> None:
        """Read the batch's true labels. Only oracles are called."""

    def observe(self, outputs: Outputs) -> None:
        """Read the batch's outputs, before it is predicted and labelled."""

    def observe_labels(self, outputs: Outputs, pseudo: PseudoLabels) -> None:
        """Read the batch's pseudo-labels, before the loss."""

    def after_step(self, student: SourceModel) -> None:
        """Follow the student, whether or not this batch moved it."""

    def memories(self) -> list["Memory"]:
        """The memories that this component reads, directly or through another."""
        parts = (vars(part).values() for part in self.modules())
        direct = [value for values in parts for value in values if isinstance(value, Memory)]
        return [memory for first in direct for memory in (*first.memories(), first)]

    def __setattr__(self, name: str, value: Any) -> None:
        # The Adapter owns each memory. As a child here too, it would be saved and moved twice.
        if isinstance(value, Memory):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


class Memory(Component):
    """State that components share. The Adapter holds it and calls each of its hooks once."""

    acts_alone: bool = False
    """Whether its hooks are its purpose, so that a method which names it has it unasked."""
