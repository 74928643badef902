"""Setting components up, and the registry of the memories that they share."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from functools import partial

from torch import nn

from sfda._utils.errors import InputError
from sfda.component import Component, Memory, Task, View, components_in
from sfda.memory.networks import NetworkCopy
from sfda.method import check_part_name
from sfda.models import SourceModel

log = logging.getLogger(__name__)

# Presets configure these, and they stay behind when a user swaps out the component that read them.
BUILT_IN_NAMES = {"teacher", "source", "guide", "prototypes", "mixture", "bank", "class_bank"}
BUILT_IN_NAMES |= {"class_count", "subspaces", "reservoir", "evidence"}
BUILT_IN_NAMES |= {"images", "key_queue", "teacher_bank", "prototype_split", "unknown_prototypes"}


class MemoryRegistry:
    """Sets components up. A memory is built only if a component asks for it, or it acts alone."""

    def __init__(
        self,
        model: SourceModel,
        configured: Mapping[str, Memory | None] | None = None,
        num_samples: int | None = None,
        offline: bool = False,
        guide: str | None = None,
    ) -> None:
        self.guide = guide
        self.model, self.num_samples, self.offline = model, num_samples, offline
        self.configured = {name: memory for name, memory in (configured or {}).items() if memory}
        self.memories: dict[str, Memory] = {}
        self._readers: dict[str, list[Component]] = {}

    def set_up(self, module: nn.Module) -> dict[str, Memory]:
        """Set up every component in ``module``, and give all the memories built so far."""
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
            facts = self.num_samples, self.offline, prototypes, self.guide
            task = Task(self.model, partial(self._memory_for, component), *facts)
            component.is_set_up = True
            component.setup(task)
        return self.memories

    def add_unasked(self) -> None:
        """Build the configured memories that act alone, and refuse one under a mistaken name."""
        for name, memory in self.configured.items():
            if memory.acts_alone:
                self._memory(name, Memory)
        for name in sorted(self.configured.keys() - self.memories.keys() - BUILT_IN_NAMES):
            kind = type(self.configured[name])
            meant = get_close_matches(name, [*self.memories, *BUILT_IN_NAMES], cutoff=0.8)
            meant += [other for other, built in self.memories.items() if type(built) is kind]
            if meant:
                raise InputError(f"No component reads a memory {name!r}. Is it {meant[0]!r}?")
            log.warning("No component reads the memory %r, so it is left out.", name)

    def narrow_views(self) -> None:
        """Make a memory's view survey-only where all who asked for the memory declare it so."""
        for name, readers in self._readers.items():
            memory = self.memories[name]
            for key, view in memory.views.items():
                if all(key in part.views and part.views[key].survey_only for part in readers):
                    memory.views = {**memory.views, key: replace(view, survey_only=True)}

    def _memory_for[M: Memory](
        self, reader: Component, name: str, kind: type[M], default: Callable[[], M] | None = None
    ) -> M:
        memory = self._memory(name, kind, default)
        self._readers.setdefault(name, []).append(reader)
        return memory

    def _memory[M: Memory](
        self, name: str, kind: type[M], default: Callable[[], M] | None = None
    ) -> M:
        if name not in self.memories:
            check_part_name(name)
            new = self.configured[name] if name in self.configured else (default or kind)()
            self.set_up(new)
            if name in ("teacher", "source") and isinstance(new, NetworkCopy):
                new.views = {name: View(new), **new.views}
            self.memories[name] = new  # After its own set-up, so it follows those that it reads.
        memory = self.memories[name]
        if not isinstance(memory, kind):
            found = type(memory).__name__
            raise InputError(f"The memory {name!r} must be a {kind.__name__}, but is a {found}.")
        return memory


def set_up(components: nn.Module, model: SourceModel, **memories: Memory) -> nn.ModuleDict:
    """Set components up for use without an Adapter, such as in your own LightningModule.

    Args:
        components: One component, or a module that holds several.
        model: The model whose outputs they will read.
        **memories: Memories by name, in place of the components' defaults.

    Returns:
        The memories that they share. It is yours to hold them, and to call their hooks.
    """
    registry = MemoryRegistry(model, memories)
    registry.set_up(components)
    registry.add_unasked()
    return nn.ModuleDict(registry.memories)
