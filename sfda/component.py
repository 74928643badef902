"""What every labeler, loss, predictor and memory has in common."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError, check_choice
from sfda.data.augmentation import Augmentation
from sfda.models import SourceModel
from sfda.models.norm import Normalization, NormMode
from sfda.types import Batch, Outputs, PseudoLabels

DEFAULT_GUIDE = "vit_small_patch14_dinov2.lvd142m"

FEWEST_MEMBERS = 5
"""A mean over fewer images is too near one of them to go into a model folder."""


class MemoryLookup(Protocol):
    def __call__[M: Memory](
        self, name: str, kind: type[M], default: Callable[[], M] | None = None
    ) -> M:
        """Give the memory called ``name``: the configured one, else ``default()`` or ``kind()``."""


@dataclass(frozen=True)
class Task:
    """What a component is told before the first batch."""

    model: SourceModel  # The student, still with its source weights.
    memory: MemoryLookup
    num_samples: int | None  # None unless the same images can be read again.
    offline: bool  # Whether the method may look at all images before it answers.
    source_prototypes: Tensor | None  # (K, feature_dim), only if the component `uses_source`.
    guide: str | None = None  # The network that the "guide" memory loads.

    @property
    def num_classes(self) -> int:
        return self.model.num_classes

    @property
    def feature_dim(self) -> int:
        return self.model.feature_dim


@dataclass(frozen=True)
class View:
    """A further pass that a component asks for by name, and reads from ``outputs.views``.

    Views with gradient, replays and those that only losses declare are made once the batch is
    labelled and an update is due, so only losses can read them.

    Args:
        memory: The memory whose ``network`` runs; by default the student does. Any module will do
            that maps images, uint8 or in [0, 1], to ``Activations``, whose logits may have width 0.
        transform: Augments the images first.
        norm: The norm mode. By default it is the method's for the student and the teacher, and
            "frozen" for other networks. On those, another mode moves the stored statistics. A
            ``Normalization`` that the component holds moves those of any network.
        grad: Whether losses can train through it.
        draw: Views that differ only in this number get independent random transforms.
        selected_only: Leave the samples that are not selected out of a loss's view, even where
            that changes its batch statistics. Their outputs are zeros.
        replay: A memory whose ``replay()`` gives the images, in place of the batch's.
        survey_only: Make it in the full-dataset pass alone. This also holds for a view of the same
            name that a memory brings, if every component that asks for the memory says so.

    Example:
        >>> from sfda.data import RandAugment
        >>> class TwoViews(Component):
        ...     views = {name: View(transform=RandAugment(), draw=n) for n, name in enumerate("ab")}
    """

    memory: Memory | None = None
    transform: Augmentation | None = None
    norm: NormMode | Normalization | None = None
    grad: bool = False
    draw: int = 0
    selected_only: bool = False
    replay: Memory | None = None
    survey_only: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.norm, str):
            check_choice("A view's norm", self.norm, NormMode)
        if self.survey_only and (self.grad or self.replay):
            raise InputError("The full-dataset pass has no gradient or replay: drop survey_only.")


class Component(nn.Module):
    """One idea of a method. Every hook is optional; they are listed in the order of a step.

    Whatever a component remembers lives in a buffer that gets its final shape in ``setup``, so it
    moves to a GPU, saves and resumes with no further code. Hooks run without gradient.
    """

    oracle: bool = False
    """Whether it is given true target labels. Results then say so."""

    uses_source: bool = False
    """Whether it is given the source prototypes. Results then say so."""

    learns_from_labels: bool = False
    """Whether its ``learn`` hook uses the images that a user has labelled."""

    surveys: Literal["never", "once", "every_epoch"] = "never"
    """When it wants the full-dataset pass: a frozen pass over all images, ahead of an epoch."""

    views: Mapping[str, View] = {}
    """The views that it reads, by name. ``setup`` may assign them."""

    reads_images: bool = False
    """Whether it reads ``outputs.images`` while adapting."""

    is_set_up: bool = False

    shortcuts: ClassVar[tuple[str, ...]] = ()
    """The attributes that promise something about ``forward``, so that the step can save work.
    A subclass that overrides ``forward`` does not inherit them."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        component = super().__new__(cls)
        vars(component)["_call"] = args, kwargs  # For a checkpoint's hyperparameters.
        return component

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in cls.shortcuts:
            stated = [vars(kind) for kind in cls.__mro__ if {name, "forward"} & vars(kind).keys()]
            if name not in stated[0]:
                setattr(cls, name, next(own[name] for own in reversed(stated) if name in own))

    def setup(self, task: Task) -> None:
        """Make buffers and layers, and ask for memories."""

    def learn(self, outputs: Outputs, labels: Tensor) -> None:
        """Read images that the user labelled and handed in. The stream's labels never come here."""

    def survey(self, outputs: Outputs) -> None:
        """Read the full-dataset pass: one row per sample id, without embeddings."""

    def reveal(self, labels: Tensor) -> None:
        """Read the batch's true labels. Only oracles are called."""

    def observe(self, outputs: Outputs) -> None:
        """Read the batch's outputs, before it is predicted and labelled."""

    def observe_labels(self, outputs: Outputs, pseudo: PseudoLabels) -> None:
        """Read the batch's pseudo-labels, before the loss."""

    def after_step(self, student: SourceModel) -> None:
        """Follow the student, whether or not this batch moved it."""

    def forget_images(self) -> str | None:
        """Drop all state that tells of single images. A copy is called, for a model folder.

        Returns:
            What was dropped, if anything, for a warning.
        """
        return None

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a scalar for this batch. It appears in ``Step.logged`` and a Trainer's loggers."""
        vars(self).setdefault("_logged", {})[name] = torch.as_tensor(value).detach().float().clone()

    def take_logged(self) -> dict[str, Tensor]:
        return vars(self).pop("_logged", {})

    def memories(self) -> list[Memory]:
        """The memories that this component reads, directly or through another."""
        held = [value for part in self.modules() for value in vars(part).values()]
        held += [view.memory for part in components_in(self) for view in part.views.values()]
        direct = [value for value in held if isinstance(value, Memory) and value is not self]
        return list(dict.fromkeys(m for first in direct for m in (*first.memories(), first)))

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if self.is_set_up or type(self).setup is Component.setup:
                raise
            remedy = "It was not set up: an Adapter does that, or `sfda.set_up(component, model)`."
            raise AttributeError(f"{error}. {remedy}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        # The Adapter owns each memory. As a child here too, it would be saved and moved twice.
        if isinstance(value, Memory):
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)


class Memory(Component):
    """State that components share. The Adapter holds it and calls each of its hooks once."""

    acts_alone: bool = False
    """Build this memory even if no component requests it."""

    follows_student: bool = False
    """Whether its ``network`` shares the student's norm mode and statistics, as a teacher does."""

    def replay(self) -> Batch:
        """Give stored images and their ids, whole on every rank, for a view that replays them."""
        raise NotImplementedError(f"{type(self).__name__} stores no images to replay.")


def components_in(module: nn.Module) -> list[Component]:
    return [part for part in module.modules() if isinstance(part, Component)]
