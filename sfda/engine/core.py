"""The one adaptation step."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.randomness import SampleRng, seeded
from sfda._utils.ranks import Ranks
from sfda.component import Component, Memory
from sfda.engine.baseline import baseline_for
from sfda.engine.guards import finite_rows, reject_others, tidy_labels
from sfda.engine.optimization import Optimization
from sfda.engine.passes import Passes, united
from sfda.engine.reserve import keeps_memory
from sfda.engine.wiring import Plan, Wiring, components_in
from sfda.losses import Loss
from sfda.memory.networks import NetworkCopy
from sfda.method import Method
from sfda.models import SourceModel
from sfda.models.norm import Normalization
from sfda.models.tapered import normalization_for
from sfda.predictors import EntropyPredictor
from sfda.pseudo_labelers import ThresholdLabeler
from sfda.types import Batch, Outputs, Prediction, PseudoLabels, Step, Update

Optimize = Callable[[Tensor], bool]
"""Makes an update from a loss, and tells whether it was finite and therefore made."""

Copies = dict[str, Any]
"""The outputs of the teacher and of the frozen source, under their names in ``Outputs``."""


class Stepper(nn.Module):
    """A model and a method, wired together. ``Adapter`` adds what a live stream needs."""

    def __init__(
        self,
        model: SourceModel,
        method: Method,
        seed: int,
        num_samples: int | None,
        score_source: bool,
        ranks: Ranks,
    ) -> None:
        super().__init__()
        self.method, self.seed, self.ranks = method, seed, ranks
        self.model = model
        self.normalization = normalization_for(method.norm, model)
        self.memories = nn.ModuleDict()  # First, so that its hooks run before its readers'.
        self.pseudo_labeler = method.pseudo_labeler or ThresholdLabeler()
        self.weightings = nn.ModuleDict({k: w for k, w in method.weightings.items() if w})
        self.losses = nn.ModuleDict({k: term for k, term in method.loss.items() if term})
        self.predictor = method.predictor or EntropyPredictor()
        if method.threshold is not None:
            self.predictor.threshold = method.threshold

        wiring = Wiring(model, method.memories, num_samples, method.offline and bool(num_samples))
        with seeded(seed):
            wiring.set_up(self)
            wiring.add_unasked()
            self.memories.update(wiring.memories)
            self.plan = Plan.of(cast(Iterable[Loss], self.losses.values()))
            self.baseline = baseline_for(self, wiring) if score_source else None
            self.memories.update(wiring.memories)
        self.to(model.device)
        if method.compile:
            for network in filter(lambda part: isinstance(part, SourceModel), self.modules()):
                network.get_submodule("backbone").compile()
        self.components = components_in(self)
        in_model = set(model.parameters())
        extra = [weight for weight in self.parameters() if weight not in in_model]
        self.optimization = Optimization(model, extra, method, ranks)

    @keeps_memory
    def adapt(self, batch: Batch, optimize: Optimize, epoch: int = 0, progress: float = 0) -> Step:
        """Predict the batch, then learn from it."""
        passes = self._passes(batch, epoch, self.method.crop == "random", progress)
        with torch.autocast(passes.device.type, enabled=False), torch.no_grad():
            self._reveal(batch.labels)
            outputs, candidates = self._forward(passes)
            seen = replace(outputs, augmented=None).map(Tensor.detach)
            if not finite_rows(seen).all():
                answer, source_answer = self._predict(seen), self._source(seen)
                return Step(seen, answer, batch.labels, source_answer, update="non-finite")

            self.normalization.commit(passes.measured, len(batch.ids))
            for component in self.components:
                component.observe(seen)

            answer, source_answer = self.predictor(seen), self._source(seen)
            pseudo = self._label(seen)
            for component in self.components:
                component.observe_labels(seen, pseudo)

            losses, update = self._learn(outputs, pseudo, candidates, passes, optimize)
            for component in self.components:
                component.after_step(self.model)
        return Step(seen, answer, batch.labels, source_answer, pseudo, losses, update)

    @keeps_memory
    @torch.no_grad()
    def infer(self, batch: Batch) -> Step:
        """Predict the batch from the stored statistics, and change nothing."""
        passes = self._passes(batch)
        with torch.autocast(passes.device.type, enabled=False):
            copies = self._run_copies(passes, self.predictor.memories(), None)
            outputs = replace(passes(self.model), **copies)
            return Step(outputs, self._predict(outputs), batch.labels)

    def surveyors(self, epoch: int) -> list[Component]:
        """The components that want a frozen pass ahead of this epoch."""
        due = ("once", "every_epoch") if epoch == 0 else ("every_epoch",)
        return [component for component in self.components if component.surveys in due]

    @torch.no_grad()
    def look_over(self, batches: Iterable[Batch]) -> list[Tensor]:
        """The logits and features of a frozen pass over batches in the order of the ids."""
        found = map(self._frozen, batches)
        rows = [(outputs.logits.clone(), outputs.features.clone()) for outputs in found]
        return [torch.cat(part) for part in zip(*rows, strict=True)]

    @torch.no_grad()
    def survey(self, found: Iterable[Tensor], epoch: int, progress: float) -> None:
        """Hand those components what ``look_over`` found."""
        logits, features = (part.to(self.model.device).nan_to_num(0, 0, 0) for part in found)
        ids = torch.arange(len(logits))
        rng = SampleRng(self.seed, epoch, ids)
        outputs = Outputs(logits, features, features[:, :0], ids.to(logits.device), rng, progress)
        with torch.autocast(logits.device.type, enabled=False):
            for component in self.surveyors(epoch):
                component.survey(outputs)

    def loss_terms(self, outputs: Outputs, pseudo: PseudoLabels) -> dict[str, Tensor]:
        """Each term of the objective, with its weight."""
        terms = {name: term.weight * term(outputs, pseudo) for name, term in self.losses.items()}
        if wrong := [name for name, value in terms.items() if value.ndim]:
            raise InputError(f"The loss term {wrong[0]!r} must return a scalar.")
        if not any(value.requires_grad for value in terms.values()):
            raise InputError(f"No loss term depends on the {self.method.trainable!r} weights.")
        return terms

    def _passes(
        self, batch: Batch, epoch: int = 0, random_crop: bool = False, progress: float = 0
    ) -> Passes:
        rng = SampleRng(self.seed, epoch, batch.ids)
        return Passes(batch, rng, self.ranks, self.model.preprocessing, random_crop, progress)

    @keeps_memory
    def _frozen(self, batch: Batch) -> Outputs:
        return self._passes(batch)(self.model)

    def _forward(self, passes: Passes) -> tuple[Outputs, Tensor]:
        """Run every network on the plain view, with gradient only where a loss can use it.

        Also gives a host mask of the rows that a loss may yet read.
        """
        copies = self._run_copies(passes, self.components, self.normalization)
        chosen = None
        if self.plan.trains_plain_view and self._may_drop_rows:
            chosen = self.pseudo_labeler.preselect(passes.rng.ids, copies.get("teacher"))
        rows = torch.full((len(passes.ids),), self.plan.trains) if chosen is None else chosen.cpu()
        if chosen is not None and rows.any():
            outputs = self._forward_chosen(passes, rows, copies)
        else:
            with torch.set_grad_enabled(self.plan.trains_plain_view and chosen is None):
                outputs = passes(self.model, self.normalization)
        return replace(outputs, **copies), rows

    def _forward_chosen(self, passes: Passes, rows: Tensor, copies: Copies) -> Outputs:
        """Give gradient, and a view, to the rows that the labeler chose ahead of the student."""
        done = [] if rows.all() else [passes(self.model, rows=~rows)]
        if self._row_wise:
            self.optimization.optimizer.zero_grad()  # Those of a batch that made no update.
            rows, *early = passes.parts(rows)
            done += [self._differentiate(passes, part, copies) for part in early]
        with torch.enable_grad():
            if self.plan.view is None:
                outputs = passes(self.model, rows=rows)
            else:
                outputs = passes.with_view(self.model, rows, self.plan.view)
            return reduce(united, done, outputs)

    def _differentiate(self, passes: Passes, part: Tensor, copies: Copies) -> Outputs:
        """Take a part's gradient at once, and free its graph. The other rows stand as zeros."""
        with torch.enable_grad():
            outputs = replace(passes(self.model, rows=part), **copies)
        seen = outputs.map(Tensor.detach)
        pseudo = self._label(seen)
        with torch.enable_grad():
            self.optimization.accumulate(_total(self.loss_terms(outputs, pseudo)))
        return seen

    def _run_copies(
        self, passes: Passes, wanted: Iterable[Component], normalization: Normalization | None
    ) -> Copies:
        modes = {"teacher": normalization, "source": None}
        return {
            name: passes(memory.network, modes[name])
            for name, memory in self.memories.items()
            if name in modes and isinstance(memory, NetworkCopy) and memory in wanted
        }

    @torch.enable_grad()
    def _learn(
        self,
        outputs: Outputs,
        pseudo: PseudoLabels,
        rows: Tensor,
        passes: Passes,
        optimize: Optimize,
    ) -> tuple[dict[str, Tensor], Update]:
        due = self.plan.learns_from(pseudo, outputs.num_classes)
        if not rows.any() or (due.is_cpu and not due):
            return {}, "none"
        if self.plan.view is not None and outputs.augmented is None:
            if self.plan.views_selected_alone or (due.is_cpu and self._may_drop_rows):
                rows = pseudo.selected.cpu()
            augmented = passes(self.model, self.normalization, rows, self.plan.view)
            outputs = replace(outputs, augmented=augmented)
        terms = self.loss_terms(outputs, pseudo)
        self.optimization.schedule(passes.progress)
        # Looking at `due` would make the host wait for a GPU. There, a NaN calls the update off
        # in the check that `optimize` makes anyway.
        made = optimize(_total(terms) + torch.where(due, 0, torch.nan))
        losses = {name: term.detach() for name, term in terms.items()}
        return (losses, "made") if made else ({}, "non-finite" if due else "none")

    @property
    def _may_drop_rows(self) -> bool:
        # With frozen statistics, no sample affects another.
        return self.plan.selected_only and self.normalization.mode == "frozen"

    @cached_property
    def _row_wise(self) -> bool:
        parts = [self.pseudo_labeler, *self.weightings.values(), *self.losses.values()]
        return self.plan.view is None and all(part.row_wise for part in parts)

    def _reveal(self, labels: Tensor | None) -> None:
        for oracle in (component for component in self.components if component.oracle):
            if labels is None:
                raise InputError(f"{type(oracle).__name__} is an oracle: it needs labelled images.")
            oracle.reveal(labels)

    def _label(self, outputs: Outputs) -> PseudoLabels:
        pseudo = tidy_labels(self.pseudo_labeler(outputs), outputs, self.pseudo_labeler)
        for weighting in self.weightings.values():
            pseudo = replace(pseudo, weights=pseudo.weights * weighting(outputs, pseudo))
        return pseudo

    def _predict(self, outputs: Outputs) -> Prediction:
        """Predict outputs that may not be finite."""
        cleaned = outputs.map(lambda values: values.nan_to_num(0, 0, 0))
        return reject_others(self.predictor(cleaned), finite_rows(outputs), outputs.num_classes)

    def _source(self, outputs: Outputs) -> Prediction | None:
        return self.baseline(outputs) if self.baseline else None

    @property
    def named_memories(self) -> dict[str, Memory]:
        return cast(dict[str, Memory], dict(self.memories.items()))


def _total(terms: dict[str, Tensor]) -> Tensor:
    return torch.stack(list(terms.values())).sum()
