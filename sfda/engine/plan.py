"""Which views a method needs, and when. This is decided once, ahead of the first batch."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

from torch import nn

from sfda._utils.errors import InputError
from sfda.component import Component, View, components_in
from sfda.engine.graphs import Graphs
from sfda.engine.objective import Objective
from sfda.losses import Loss
from sfda.memory import FrozenSource
from sfda.models import SourceModel
from sfda.models.norm import Normalization, needs_batch, replace_batch_norms
from sfda.models.tapered import normalization_for
from sfda.predictors import Predictor
from sfda.pseudo_labelers import PseudoLabeler

Views = dict[str, View]


class Plan:
    """The views that the components declare, each with a ``Normalization`` or "frozen" as its norm.

    Attributes:
        clean_view: The student's own pass over the batch.
        preselects: Whether samples that the labeler rules out can go without gradient in it.
        views: Those made with the student's pass, which every component can read.
        labeler_views: The names of those among them that only the labeler and its memories read.
        loss_views: Those made for an update alone, once the batch is labelled.
        predictor_views: Those of a frozen prediction.
        survey_views: Those of the full-dataset pass.
        tracking: The normalisations whose views move their network's stored statistics.
        graphs: The recorded passes, if a GPU may replay them.
    """

    def __init__(
        self,
        model: SourceModel,
        normalization: Normalization,
        components: list[Component],
        labeler: PseudoLabeler,
        objective: Objective,
        predictor: Predictor,
        cuda_graphs: bool,
    ) -> None:
        self.graphs = Graphs() if cuda_graphs and not needs_batch(model) else None
        self.model, self.normalization, self.labeler = model, normalization, labeler
        self.trains = bool(objective.loss_terms)
        self.selected_only = objective.selected_only and not needs_batch(model)
        self.trains_clean_view = any(term.trains_plain_view for term in objective.loss_terms)
        self.reads_images = any(component.reads_images for component in components)
        self.tracking: list[Normalization] = []
        self._untracked_batch = Normalization("batch")
        frozen = normalization.mode == "frozen"
        self.clean_view = View(norm="frozen" if frozen else normalization)
        self.preselects = frozen and self.trains_clean_view and self.selected_only

        self._declared(components, survey=True)  # Refuses two different views under one name.
        declared = self._declared(components)
        self.views = self._shared(components)
        labelling = _with_memories(components_in(labeler))
        others = _with_memories(part for part in components if part not in labelling)
        self.labeler_views = self.views.keys() - self._declared(others).keys()
        self.loss_views = {name: view for name, view in declared.items() if name not in self.views}
        self.predictor_views = self._shared(_with_memories(components_in(predictor)))
        readers = [component for component in components if component.surveys != "never"]
        self.survey_views = self._shared(_with_memories(readers), survey=True)

    def network(self, view: View) -> nn.Module:
        return self.model if view.memory is None else view.memory.get_submodule("network")

    def _shared(self, components: list[Component], survey: bool = False) -> Views:
        """The views without gradient that these components declare, of a batch or of all images."""
        readers = [part for part in components if survey or not isinstance(part, Loss)]
        views = self._declared(readers, survey)
        return {name: view for name, view in views.items() if not (view.grad or view.replay)}

    def _declared(self, components: list[Component], survey: bool = False) -> Views:
        augmenting = [part for part in components if isinstance(part, Loss) and part.view]
        alone = all(term.views_selected_alone for term in augmenting)
        named = [item for component in components for item in component.views.items()]
        named += [
            ("augmented", View(transform=term.view, grad=True, selected_only=alone))
            for term in augmenting
        ]
        views: Views = {}
        for name, view in named:
            if view.survey_only and not survey:
                continue
            view = replace(view, norm=self._normalization(name, view), survey_only=False)
            if views.setdefault(name, view) != view:
                raise InputError(f"Components declare different views called {name!r}: rename one.")
        return views

    def _normalization(self, name: str, view: View) -> Normalization | Literal["frozen"]:
        memory, norm = view.memory, view.norm
        if memory is not None and not isinstance(getattr(memory, "network", None), nn.Module):
            raise InputError(f"The view {name!r} needs a memory that holds a `network`.")
        if isinstance(norm, Normalization):
            return self._tracked(norm)
        if memory is None or memory.follows_student:
            if norm in (None, self.normalization.mode):
                return "frozen" if self.normalization.mode == "frozen" else self.normalization
            if norm in ("frozen", "batch"):
                return self._untracked_batch if norm == "batch" else "frozen"
        elif norm in (None, "frozen"):
            return "frozen"
        elif not isinstance(memory, FrozenSource):
            if not hasattr(memory, "normalization"):
                replace_batch_norms(network := self.network(view))
                memory.normalization = normalization_for(norm, network)
            # A network without batch norm is frozen in every mode.
            if (own := memory.get_submodule("normalization")).mode in (norm, "frozen"):
                return self._tracked(own)  # type: ignore[arg-type]
        raise InputError(
            f"The view {name!r} cannot move its network's statistics in the mode {norm!r}. "
            "Give it a NetworkCopy of its own."
        )

    def _tracked(self, normalization: Normalization) -> Normalization:
        if normalization not in self.tracking:
            self.tracking.append(normalization)
        return normalization


def _with_memories(components: Iterable[Component]) -> list[Component]:
    return [part for component in components for part in (*component.memories(), component)]
