"""Setting components up, and planning the passes that they need."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.component import Component, M, Memory, Task
from sfda.data.augmentation import Augmentation
from sfda.losses import Loss
from sfda.models import SourceModel
from sfda.types import PseudoLabels


def components_in(module: nn.Module) -> list[Component]:
    return [part for part in module.modules() if isinstance(part, Component)]


class Wiring:
    """Sets components up. A memory exists only if a component asks for it, or it acts alone."""

    def __init__(
        self,
        model: SourceModel,
        configured: Mapping[str, Memory],
        num_samples: int | None,
        offline: bool,
    ) -> None:
        self.model, self.configured = model, configured
        self.num_samples, self.offline = num_samples, offline
        self.memories: dict[str, Memory] = {}

    def set_up(self, module: nn.Module) -> None:
        for component in components_in(module):
            name = type(component).__name__
            if component.uses_source and self.model.prototypes is None:
                raise InputError(
                    f"{name} needs source prototypes, and this model has none. "
                    "Train it with --model.save_prototypes true."
                )
            prototypes = self.model.prototypes if component.uses_source else None
            if self.num_samples is None and component.surveys != "never":
                raise InputError(
                    f"{name} reads all images before it adapts, which a live stream or a plain "
                    "DataLoader cannot give. Fit an AdaptationModule on a sfda.data.ImageLoader."
                )
            task = Task(self.model, self._memory, self.num_samples, self.offline, prototypes)
            component.setup(task)

    def add_unasked(self) -> None:
        for name, memory in self.configured.items():
            if memory.acts_alone:
                self._memory(name, Memory)

    def _memory(self, name: str, kind: type[M], default: Callable[[], M] | None = None) -> M:
        if name not in self.memories:
            new = self.configured[name] if name in self.configured else (default or kind)()
            self.set_up(new)
            self.memories[name] = new  # After its own set-up, so it follows those that it reads.
        memory = self.memories[name]
        if not isinstance(memory, kind):
            found = type(memory).__name__
            raise InputError(f"The memory {name!r} must be a {kind.__name__}, but is a {found}.")
        return memory


@dataclass(frozen=True)
class Plan:
    """What the losses read, decided once, so that a step pays for nothing else."""

    trains: bool
    trains_plain_view: bool
    selected_only: bool
    needs_known: bool
    view: Augmentation | None
    views_selected_alone: bool

    @classmethod
    def of(cls, terms: Iterable[Loss]) -> Self:
        terms = list(terms)
        views = [term.view for term in terms if term.view is not None]
        if any(view != views[0] for view in views):
            raise InputError("The loss terms name different views, and a step makes only one.")
        return cls(
            trains=bool(terms),
            trains_plain_view=any(term.trains_plain_view for term in terms),
            selected_only=all(term.rows == "selected" for term in terms),
            needs_known=any(term.needs_known for term in terms),
            view=views[0] if views else None,
            views_selected_alone=all(term.views_selected_alone for term in terms if term.view),
        )

    def learns_from(self, pseudo: PseudoLabels, num_classes: int) -> Tensor:
        """If not, the update is skipped: even a zero loss would move weights, through momentum."""
        if self.needs_known:
            return pseudo.known(num_classes).any()
        return pseudo.selected.any() | (not self.selected_only)
