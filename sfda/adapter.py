"""The adaptation step, and the ``Adapter`` that runs it with or without a Trainer.

An image goes from ``step`` to ``adapt``, whose helpers follow it in the order of their calls.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from sfda import presets
from sfda._utils.counting import Counting
from sfda._utils.errors import InputError
from sfda._utils.files import atomic_write, check_archive, check_format
from sfda._utils.lock import Lock
from sfda._utils.pickling import allow_pickling
from sfda._utils.randomness import SampleRng, seeded
from sfda._utils.ranks import Ranks
from sfda.component import Component, Memory, components_in
from sfda.engine import migration, storage
from sfda.engine.baseline import baseline_for
from sfda.engine.guards import finite_rows, tidy_labels, tidy_prediction
from sfda.engine.inputs import Images, label_indices, resized_batch
from sfda.engine.objective import Objective
from sfda.engine.optimization import Optimization
from sfda.engine.plan import Plan
from sfda.engine.registry import MemoryRegistry
from sfda.engine.runner import Runner
from sfda.method import Method
from sfda.models import SourceModel
from sfda.models.folder import load_strictly, read_config
from sfda.models.tapered import normalization_for
from sfda.models.weights import read_checkpoint
from sfda.predictors import EntropyPredictor, Predictor
from sfda.pseudo_labelers import ThresholdLabeler
from sfda.types import Batch, Outputs, Prediction, PseudoLabels, Step, Update

Optimize = Callable[[Tensor], bool]
"""Makes an update from a loss, and tells whether it was finite and therefore made."""

STATE_FORMAT = 2  # Format 1 differs in the state of auto.

log = logging.getLogger(__name__)


class Adapter(Counting):
    """Predicts each batch of images, then learns from it. Threads may share one.

    Args:
        model: The source model.
        in_place: Adapt ``model`` itself, instead of a copy.
        seed: Decides the augmentations, and how the components' own layers start.
        num_samples: The number of images, if a driver can read them more than once.
        score_source: Also find what the unadapted model says, for a driver to score.
        ranks: The processes that a driver shares each batch among.
        **options: The fields of :class:`sfda.method.Method`.

    Example:
        >>> from sfda.models import Architecture
        >>> model = SourceModel.create(Architecture("small_cnn"), ["cat", "dog"])
        >>> adapter = Adapter.from_preset("comet", model, lr=1e-4)
        >>> adapter.step(torch.rand(4, 3, 48, 48)).labels.shape
        torch.Size([4])
    """

    counters = ("arrivals",)

    def __init__(
        self,
        model: SourceModel,
        *,
        in_place: bool = False,
        seed: int = 0,
        num_samples: int | None = None,
        score_source: bool = False,
        ranks: Ranks | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, SourceModel):
            kind = type(model).__name__
            raise InputError(f"Expected a SourceModel, got {kind}: use SourceModel.wrap or .load.")
        super().__init__()
        self.method, self.seed, self.ranks = Method(**options), seed, ranks or Ranks()
        self.arrivals, self._lock = 0, Lock()
        self._start: dict[str, Any] | None = None
        self._notice: str | None = None  # For the first step.
        with torch.inference_mode(False), seeded(seed):
            self.model = model if in_place else deepcopy(model)
            self._assemble(self.method, num_samples, score_source)

    def step(self, images: Images) -> Prediction:
        """Predict images, and then adapt to them.

        Args:
            images: One image or a list, of any sizes: paths, PIL images, arrays (H, W, channels)
                or tensors (3, H, W). The last two may be batches, and are uint8 or in [0, 1].
        """
        if self._notice:
            log.warning(self._notice)
            self._notice = None
        with self._lock, torch.inference_mode(False):
            batch = self.as_batch(images)
            self.mark_start()
            step = self.adapt(batch, self.optimization.optimize)
            self.arrivals += len(batch.ids)
        return step.prediction

    def adapt(self, batch: Batch, optimize: Optimize, epoch: int = 0, progress: float = 0) -> Step:
        """The step of every method: predict the batch, then learn from it."""
        random_crop = self.method.crop == "random"
        with self._running(batch, epoch, progress, random_crop) as runner:
            self._reveal(batch.labels)
            outputs = runner.forward()  # The student, and the views that components declared.
            seen = outputs.detach()
            if not finite_rows(seen).all():
                prediction, source = self._predict(seen), self._predict_unadapted(seen)
                return Step(seen, prediction, batch.labels, source, update="non-finite")

            runner.store_statistics()
            self._call("observe", seen)
            prediction, source = self._predict(seen), self._predict_unadapted(seen)
            pseudo = self._label(seen)
            self._call("observe_labels", seen, pseudo)

            losses: dict[str, Tensor] = {}
            update: Update = "none"
            if self.losses.has_signal(pseudo, seen.num_classes):
                losses, update = self._update(runner, outputs, pseudo, optimize)
            self.optimization.step_scheduler(losses)
            self._call("after_step", self.model)
            logged = self._take_logged()
        return Step(seen, prediction, batch.labels, source, pseudo, losses, update, logged)

    @contextmanager
    def _running(
        self, batch: Batch, epoch: int = 0, progress: float = 0, random_crop: bool = False
    ) -> Iterator[Runner]:
        """Give a batch's runner. Meanwhile only its networks have gradient and autocast."""
        rng = SampleRng(self.seed, epoch, batch.ids)
        runner = Runner(self.plan, batch, rng, self.ranks, random_crop, progress)
        with self._lock, torch.autocast(batch.images.device.type, enabled=False), torch.no_grad():
            yield runner

    def _reveal(self, labels: Tensor | None) -> None:
        for oracle in (component for component in self.components if component.oracle):
            if labels is None:
                raise InputError(f"{type(oracle).__name__} is an oracle: it needs labelled images.")
            oracle.reveal(labels)

    def _call(self, hook: str, *arguments: object) -> None:
        for component in self.components:
            getattr(component, hook)(*arguments)

    def _predict(self, outputs: Outputs) -> Prediction:
        """Samples whose outputs are not finite are predicted unknown."""
        cleaned = outputs.map(lambda values: values.nan_to_num(0, 0, 0))
        prediction, names = self.predictor(cleaned), self.model.class_names
        return tidy_prediction(prediction, cleaned, finite_rows(outputs), names, self.predictor)

    def _predict_unadapted(self, outputs: Outputs) -> Prediction | None:
        return self.baseline(outputs) if self.baseline else None

    def _label(self, outputs: Outputs) -> PseudoLabels:
        pseudo = tidy_labels(self.pseudo_labeler(outputs), outputs, self.pseudo_labeler)
        for weighting in self.weightings.values():
            weighted = replace(pseudo, weights=pseudo.weights * weighting(outputs, pseudo))
            pseudo = tidy_labels(weighted, outputs, weighting)
        return pseudo

    @torch.enable_grad()
    def _update(
        self, runner: Runner, outputs: Outputs, pseudo: PseudoLabels, optimize: Optimize
    ) -> tuple[dict[str, Tensor], Update]:
        outputs = runner.complete(outputs, pseudo)  # The views that only the losses read.
        terms = self.losses(outputs, pseudo)
        loss = torch.stack(list(terms.values())).sum()
        self.optimization.schedule(outputs.progress)
        with self.optimization.guard.watching(runner.probe):
            finite = optimize(loss)  # The backward pass, and the optimiser's step.
        if not finite:
            return {}, "non-finite"
        runner.store_statistics()
        return {name: term.detach() for name, term in terms.items()}, "made"

    def _take_logged(self) -> dict[str, Tensor]:
        logged = {k: v for part in self.components for k, v in part.take_logged().items()}
        scale = self.optimization.guard.scale
        return logged | ({"step_scale": torch.tensor(scale)} if scale < 1 else {})

    def teach(self, images: Images, names: Sequence[str]) -> None:
        """Hand the method labelled images, at any time. A name is a class, or "unknown".

        For a class that the model lacks, build the Adapter on ``model.with_new_classes(names)``.
        """
        with self._lock, torch.inference_mode(False):
            self.learn(self.as_batch(images), names)

    def learn(self, batch: Batch, names: Sequence[str]) -> None:
        """``teach`` for a driver, which gives this rank's share of the images and all the names."""
        learners = [component for component in self.components if component.learns_from_labels]
        if not learners:
            raise InputError("This method does not learn from labels. auto and distil do.")
        labels = label_indices(names, len(batch.ids), self.model.class_names)
        self.mark_start()
        with self._running(batch) as runner:
            outputs = runner.forward().detach()
            if not finite_rows(outputs).all():
                raise InputError("The model's outputs for a labelled image are not finite.")
            runner.store_statistics()
            for component in learners:
                component.learn(outputs, labels.to(self.model.device))

    def predict(self, images: Images) -> Prediction:
        """Predict without adapting. An image gets the same answer alone as in any batch."""
        return self.infer(self.as_batch(images)).prediction

    def infer(self, batch: Batch) -> Step:
        """Predict the batch from the stored statistics, and change nothing."""
        with self._running(batch) as runner:
            outputs = runner.frozen(self.plan.predictor_views)
            return Step(outputs, self._predict(outputs), batch.labels)

    def full_pass_readers(self, epoch: int) -> list[Component]:
        """The components that want a full-dataset pass ahead of this epoch."""
        due = ("once", "every_epoch") if epoch == 0 else ("every_epoch",)
        return [component for component in self.components if component.surveys in due]

    def full_dataset_pass(self, batches: Iterable[Batch]) -> list[Tensor]:
        """Make the full-dataset pass, over batches in the order of the ids.

        Returns:
            The logits and the features of the student, and then of each of ``plan.survey_views``.
        """
        rows = []
        for batch in batches:
            with self._running(batch) as runner:
                outputs = runner.frozen(self.plan.survey_views)
            views = outputs, *(outputs.views[name] for name in self.plan.survey_views)
            rows.append([part.clone() for view in views for part in (view.logits, view.features)])
        return [torch.cat(part) for part in zip(*rows, strict=True)]

    @torch.no_grad()
    def survey(self, found: Iterable[Tensor], epoch: int, progress: float) -> None:
        """Hand what ``full_dataset_pass`` found to the components that asked for it."""
        device = self.model.device
        parts = [part.to(device).nan_to_num(0, 0, 0) for part in found]
        rng = SampleRng(self.seed, epoch, torch.arange(len(parts[0])))
        outputs, *views = (
            Outputs(logits, features, features[:, :0], rng.ids.to(device), rng, progress)
            for logits, features in zip(parts[::2], parts[1::2], strict=True)
        )
        outputs = outputs.with_views(**dict(zip(self.plan.survey_views, views, strict=True)))
        with self._lock, torch.autocast(device.type, enabled=False):
            for component in self.full_pass_readers(epoch):
                component.survey(outputs)

    @classmethod
    def from_preset(cls, preset: str | Path, model: SourceModel, **overrides: Any) -> Self:
        """Use a preset's name or a YAML file, as ``--config`` does."""
        return cls(model, **presets.method_options(preset) | overrides)

    @classmethod
    def load(
        cls,
        folder: str | PathLike[str],
        model: SourceModel | None = None,
        predictor: Predictor | None = None,
        network: nn.Module | None = None,
        **options: Any,
    ) -> Self:
        """Read a model folder with its predictor, to ``predict`` as the adapted model did.

        Args:
            folder: The model folder.
            model: The folder's model, if it is loaded already.
            predictor: Another predictor, or the stored one if its class is your own.
            network: The folder's network, if it is a custom one.
            **options: Other options of the constructor, such as ``threshold``.
        """
        if model is None:
            model, options = SourceModel.load(folder, network), options | {"in_place": True}
        folder = Path(folder)
        stored = storage.stored_options(folder, predictor)
        if (
            stored
            and stored["memories"]
            and model.class_names != read_config(folder)["class_names"]
        ):
            raise InputError(
                "This folder's predictor was fitted to all its classes. With --model.classes, add "
                "--model.predictor EntropyPredictor."
            )
        adapter = cls(model, **options | (stored or {"predictor": predictor}))
        if stored:
            storage.load_state(folder, adapter.predictor, adapter.named_memories)
        if not adapter.plan.trains and adapter.method.norm == "frozen":
            adapter._notice = (
                "A model folder holds no method, so `step` leaves the network as it is. To carry "
                "on adapting, use Adapter.from_preset with the source model, and then load_state."
            )
        return adapter

    def save(self, folder: str | PathLike[str], overwrite: bool = False) -> None:
        """Write the model folder: the adapted network, and the predictor with its state.

        An unadapted model's folder, or the one that this model came from, needs ``overwrite``.
        """
        with self._lock:
            storage.save_with_predictor(
                Path(folder), self.model, self.predictor, self.named_memories, overwrite
            )

    def mark_start(self) -> None:
        """Keep a copy of the state for ``reset``, unless there is one. ``step`` calls this."""
        with self._lock, torch.inference_mode(False):
            self._start = self._start or deepcopy(self._state())

    def reset(self) -> None:
        """Forget the stream: weights, statistics, memories and the optimiser start again."""
        if self._start is not None:
            self._load(self._start, "the first state")

    def save_state(self, path: str | PathLike[str]) -> None:
        """Write all that is needed to carry on with the stream later. It is as private as that."""
        with self._lock, atomic_write(Path(path)) as file:
            torch.save(self._state(), file)

    def load_state(self, path: str | PathLike[str]) -> None:
        """Carry on from ``save_state``, in an adapter with the same method and network."""
        check_archive(Path(path))
        state = read_checkpoint(Path(path))
        check_format(state, Path(path), STATE_FORMAT)
        self.mark_start()
        self._load(state, path)

    def as_batch(self, images: Images, labels: Tensor | None = None) -> Batch:
        """Number and resize images that come from outside, as the next to arrive."""
        resized = resized_batch(images, self.model.preprocessing)
        ids = self.arrivals + torch.arange(len(resized))
        return Batch(resized, ids, labels).to(self.model.device)

    @property
    def named_memories(self) -> dict[str, Memory]:
        return cast(dict[str, Memory], dict(self.memories.items()))

    @property
    def guide(self) -> str | None:
        """The name of the guide that the method reads, if any."""
        return getattr(self.named_memories.get("guide"), "name", None)

    def __getstate__(self) -> dict[str, Any]:
        allow_pickling(self)
        return super().__getstate__()

    def _assemble(self, method: Method, num_samples: int | None, score_source: bool) -> None:
        """Set the method's components up around the model."""
        model = self.model
        self.normalization = normalization_for(method.norm, model)
        self.memories = nn.ModuleDict()  # First, so that its hooks run before its readers'.
        self.pseudo_labeler = method.pseudo_labeler or ThresholdLabeler()
        self.weightings = nn.ModuleDict({k: w for k, w in method.weightings.items() if w})
        self.losses = Objective({k: term for k, term in method.loss.items() if term})
        self.predictor = method.predictor or EntropyPredictor()
        if method.threshold is not None:
            self.predictor.threshold = method.threshold
        if method.unknown_share is not None:
            # The share is for the component that rejects first: a labeler's own predictor, if any.
            deciders = (part for part in self.modules() if isinstance(part, Predictor))
            next(deciders).expect_unknown(method.unknown_share)
            if method.unknown_share == 0:
                self.predictor.threshold = 1.0

        offline = method.offline and bool(num_samples)
        registry = MemoryRegistry(model, method.memories, num_samples, offline, method.guide)
        registry.set_up(self)
        registry.add_unasked()
        self.memories.update(registry.memories)
        surveys = registry.offline or any(part.surveys != "never" for part in components_in(self))
        self.baseline = baseline_for(method, self.predictor, surveys) if score_source else None
        if self.baseline:
            self.memories.update(registry.set_up(self.baseline))
        registry.narrow_views()
        self.components = components_in(self)
        roles = self.pseudo_labeler, self.losses, self.predictor
        self.plan = Plan(model, self.normalization, self.components, *roles, method.cuda_graphs)

        self.to(model.device)
        if method.compile:
            for network in filter(lambda part: isinstance(part, SourceModel), self.modules()):
                network.get_submodule("backbone").compile()
        in_model = set(model.parameters())
        extra = [weight for weight in self.parameters() if weight not in in_model]
        self.optimization = Optimization(model, extra, method, self.ranks)

    def _state(self) -> dict[str, Any]:
        return {"format": STATE_FORMAT, "state": self.state_dict()} | self.optimization.state_dict()

    def _load(self, state: dict[str, Any], origin: object) -> None:
        with self._lock, torch.inference_mode(False):
            load_strictly(self, migration.adapter_state(self, state["state"]), origin)
            self.optimization.load_state_dict(state)
