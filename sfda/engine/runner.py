"""Running the student and the declared views on one batch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.randomness import SampleRng
from sfda._utils.ranks import Ranks
from sfda.component import View
from sfda.engine.forward import BatchForward
from sfda.engine.plan import Plan, Views
from sfda.models.norm import Measured, Normalization
from sfda.types import Activations, Batch, Outputs, PseudoLabels

PROBE_IMAGES = 8
STUDENT = ""  # The name of the clean view among the declared ones.


class Runner:
    """Decides how the networks run on a batch: which samples, and whether with gradient.

    On stored statistics no sample affects another. So if the losses learn from selected samples
    alone, the others get no gradient and none of the losses' views.
    """

    def __init__(
        self,
        plan: Plan,
        batch: Batch,
        rng: SampleRng,
        ranks: Ranks,
        random_crop: bool,
        progress: float,
    ) -> None:
        preprocessing = plan.model.preprocessing
        own_rng = rng[ranks.share(len(batch.ids))]
        images = preprocessing.crop(batch.images, own_rng if random_crop else None)
        self.plan = plan
        self.batch = BatchForward(images, rng, ranks, preprocessing.flips, progress, plan.graphs)
        self._preselected: Tensor | None = None
        self._measured: dict[tuple[Normalization, nn.Module], tuple[Measured, int]] = {}

    def forward(self) -> Outputs:
        """The student's outputs, with the views that every component can read."""
        plan = self.plan
        spared = plan.labeler_views if plan.labeler.remembers(self.batch.rng) else ()
        wanted = {name: view for name, view in plan.views.items() if name not in spared}
        others = {name: view for name, view in wanted.items() if view != plan.clean_view}
        views = self._run_each(others)  # First, since the teacher's may preselect samples.
        outputs = self._run_student(views.get("teacher"))
        views |= {name: outputs.detach() for name in wanted if name not in others}
        images = self.batch.whole_images() if plan.reads_images else None
        return replace(outputs, views=views, images=images)

    def complete(self, outputs: Outputs, pseudo: PseudoLabels) -> Outputs:
        """Add the views that only the losses read."""
        selected = pseudo.selected.cpu()
        if self._preselected is not None and (selected & ~self._preselected).any():
            name = type(self.plan.labeler).__name__
            raise InputError(f"{name} selected a sample that its `preselect` had left out.")
        return outputs.with_views(**self._run_each(self.plan.loss_views, selected))

    def frozen(self, views: Views) -> Outputs:
        """The student's outputs and ``views``, all on stored statistics."""
        stored = {name: replace(view, norm="frozen") for name, view in views.items()}
        found = self._run_each({**stored, STUDENT: View(norm="frozen")})
        return replace(found.pop(STUDENT), views=found)

    @torch.no_grad()
    def probe(self) -> Tensor:
        """The student's features for a few of the images, in float32 and in the method's mode."""
        rows = torch.arange(len(self.batch.ids)) < PROBE_IMAGES
        outputs = self.batch.in_float32().run(self.plan.model, self.plan.normalization, rows)
        return outputs.features[:PROBE_IMAGES]

    def store_statistics(self) -> None:
        """Keep the norm statistics of the passes so far, once their outputs have proved finite."""
        for (normalization, _), (measured, count) in self._measured.items():
            normalization.commit(measured, count)
        self._measured.clear()

    def _run_student(self, teacher: Outputs | None) -> Outputs:
        """The clean view, with gradient for the samples that a loss may train on."""
        plan, clean = self.plan, self.plan.clean_view
        trained = replace(clean, grad=plan.trains_clean_view)
        rows = plan.labeler.preselect(self.batch.rng.ids, teacher) if plan.preselects else None
        self._preselected = rows = None if rows is None else rows.cpu()
        if rows is None or rows.all():
            outputs = self._run(trained)
        elif not rows.any():
            outputs = self._run(clean)
        else:
            outputs = _merged(self._run(clean, ~rows), self._run(trained, rows))
        self._measured[plan.normalization, plan.model] = self.batch.measured, len(outputs.ids)
        return outputs

    def _run_each(self, views: Views, selected: Tensor | None = None) -> dict[str, Outputs]:
        """Equal views run once. Clean ones come last, since a network keeps its last statistics."""
        found: dict[str, Outputs] = {}
        for name, view in sorted(views.items(), key=lambda item: item[1].transform is None):
            narrowed = view.selected_only or (self.plan.selected_only and view.norm == "frozen")
            rows = selected if narrowed and not view.replay else None
            same = [found[other] for other in found if views[other] == view]
            found[name] = same[0] if same else self._run(view, rows)
        return found

    def _run(self, view: View, rows: Tensor | None = None) -> Outputs:
        batch = self.batch.over(view.replay.replay()) if view.replay else self.batch
        network = self.plan.network(view)
        norm = view.norm if isinstance(view.norm, Normalization) else None
        with torch.set_grad_enabled(view.grad):
            outputs = batch.run(network, norm, rows, view.transform, view.draw)
        if norm is not None and norm in self.plan.tracking:
            count = len(outputs.ids) if rows is None else int(rows.sum())
            self._measured[norm, network] = batch.measured, count
        return outputs


@torch.enable_grad()
def _merged(*parts: Outputs) -> Outputs:
    """Join passes over different rows of a batch. Each holds zeros outside its own."""
    sums: Any = {name: sum(getattr(part, name) for part in parts) for name in Activations._fields}
    return replace(parts[0], **sums)
