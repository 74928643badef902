"""Driving the step from a Lightning Trainer."""

import math
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from sfda._utils.errors import InputError
from sfda._utils.ranks import Ranks
from sfda.adapter import Adapter
from sfda.callbacks.curves import Curves
from sfda.data import ImageLoader
from sfda.data.loader import global_seed
from sfda.data.plain_labels import label_map
from sfda.models import SourceModel
from sfda.models.architecture import CUSTOM
from sfda.modules.trainer_checks import check_trainer
from sfda.types import Batch, Prediction, Step


class StepModule(LightningModule):
    """``fit`` adapts; ``test`` and ``predict`` are frozen.

    A subclass says which Adapter to drive. Callbacks read each batch from ``last_step``.
    """

    adapter: Adapter
    last_step: Step
    trains_source = False

    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.epoch_ends = False  # Whether the latest batch was the last of its epoch.
        self._fitted = False
        self._label_maps: dict[int, Tensor | None] = {}  # For plain loaders, by their index.
        # The step averages gradients itself, and keeps state equal by construction. So DDP is
        # told to ignore everything except this parameter, without which it would not start.
        self.anchor = nn.Parameter(torch.zeros(()))

    def adapter_to_fit(self, loader: ImageLoader | None, **placement: Any) -> Adapter:
        """Make the Adapter for ``fit``; ``placement`` goes to its constructor."""
        raise NotImplementedError

    def frozen_adapter(self, **placement: Any) -> Adapter:
        """Make the Adapter for a module that was not fitted."""
        raise InputError(f"Fit the {type(self).__name__} first.")

    def save(self, folder: str | Path) -> None:
        """Write the model folder."""
        self.adapter.save(folder)

    @property
    def model(self) -> SourceModel:
        return self.adapter.model

    def setup(self, stage: str) -> None:
        check_trainer(self.trainer, fitting=stage == "fit")
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # By design.
        ranks = Ranks(self.trainer.global_rank, self.trainer.world_size)
        if self._fitted:
            self.adapter.ranks = self.adapter.optimization.ranks = ranks
        elif stage == "fit":
            given = self.trainer.fit_loop._data_source.dataloader()
            loader = given if isinstance(given, ImageLoader) else None
            seed, size = (loader.seed, len(loader.images)) if loader else (global_seed(), None)
            self.adapter = self.adapter_to_fit(loader, seed=seed, num_samples=size, ranks=ranks)
            self._fitted = True
        else:
            self.adapter = self.frozen_adapter(ranks=ranks)
        named = [*self.adapter.named_parameters("adapter"), *self.adapter.named_buffers("adapter")]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
            self, [name for name, _ in named]
        )

    def configure_callbacks(self) -> list[Callback]:
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        return [] if any(isinstance(callback, Curves) for callback in callbacks) else [Curves()]

    def configure_optimizers(self) -> Optimizer:
        return self.adapter.optimization.optimizer

    def on_train_start(self) -> None:
        self._bind(self.trainer.train_dataloader)
        self.adapter.ranks.copy_first([*self.adapter.parameters(), *self.adapter.buffers()])

    def on_test_start(self) -> None:
        self._bind(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._bind(self.trainer.predict_dataloaders)

    def training_step(self, batch: Any, batch_idx: int) -> None:
        batch, epoch = self._as_batch(batch), self.current_epoch
        if batch_idx == 0 and self.adapter.surveyors(epoch):
            found = self._look_over(self.trainer.train_dataloader)
            self.adapter.survey(found, epoch, self._progress_after(0))
        progress = self._progress_after(batch_idx + 1)
        self.last_step = self.adapter.adapt(batch, self._optimize, epoch, progress)
        self.epoch_ends = batch_idx + 1 == self.trainer.num_training_batches
        self.adapter.arrivals += len(batch.ids)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Prediction:
        self.last_step = self.adapter.infer(self._as_batch(batch, dataloader_idx))
        return self.last_step.prediction

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.predict_step(batch, batch_idx, dataloader_idx)

    def frozen_pass(self, loader: ImageLoader) -> Iterator[Step]:
        """Predict all of a loader's images, in the order of their ids, and change nothing."""
        self._bind(loader)
        for batch in loader.in_order():
            with self.trainer.precision_plugin.forward_context():
                step = self.adapter.infer(batch.to(self.device))
            yield step

    @property
    def total_batches(self) -> float:
        """How many batches the whole fit has; infinite if that is not known."""
        epochs, steps = self.trainer.max_epochs or 1, self.trainer.max_steps
        by_epochs = self.trainer.num_training_batches * (epochs if epochs > 0 else math.inf)
        return min(by_epochs, steps if steps > 0 else math.inf)

    @property
    def run_ends(self) -> bool:
        """Whether the latest batch was the last of the fit."""
        trainer = self.trainer
        last_epoch = self.current_epoch + 1 == trainer.max_epochs
        out_of_steps = 0 < trainer.max_steps <= trainer.global_step
        return trainer.should_stop or out_of_steps or (last_epoch and self.epoch_ends)

    def _look_over(self, loader: Any) -> list[Tensor]:
        """Make the frozen pass ahead of an epoch. A sweep's cells have their first in common."""

        def run() -> list[Tensor]:
            return self.adapter.look_over(batch.to(self.device) for batch in loader.in_order())

        # A fingerprint knows nothing of a custom network's code, and ranks must pass together.
        unsure = self.model.architecture.backbone == CUSTOM or self.adapter.ranks.size > 1
        if self.current_epoch or unsure or self.adapter.plan.survey_views or not loader.cache.size:
            return run()
        rounding = self.device, self.trainer.precision, self.adapter.method.compile
        inputs = self.model.fingerprint(), loader.images.fingerprint(), loader.batch_size
        return loader.cache.recall((*inputs, *rounding), run)

    def _progress_after(self, batches: int) -> float:
        per_epoch = self.trainer.num_training_batches
        earlier = self.current_epoch * per_epoch if math.isfinite(per_epoch) else 0
        return min(1.0, (earlier + batches) / self.total_batches)

    def _optimize(self, loss: Tensor) -> bool:
        optimizer: Any = self.optimizers()
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        self.manual_backward(loss)
        finite = self.adapter.optimization.finish_gradients(
            loss, scaler.get_scale() if scaler else 1
        )
        # A scaler skips an overflow itself, and must see it to lower its scale.
        if finite or (scaler and loss.isfinite()):
            optimizer.step()
        optimizer.zero_grad()
        return finite

    def _as_batch(self, batch: Any, dataloader_idx: int = 0) -> Batch:
        """Take what a plain loader gives: images, (images, labels), or a mapping of both."""
        if isinstance(batch, Batch):
            return batch
        if isinstance(batch, Mapping):
            batch = batch.get("images", batch.get("image")), batch.get("labels", batch.get("label"))
        images, labels, *_ = (*batch, None) if isinstance(batch, list | tuple) else (batch, None)
        if not isinstance(labels, Tensor):
            labels = None
        elif (by_name := self._label_maps.get(dataloader_idx)) is not None:
            labels = by_name.to(labels.device)[labels]
        return self.adapter.as_batch(images, labels)

    def _bind(self, loaders: Any) -> None:
        for index, loader in enumerate(loaders if isinstance(loaders, list | tuple) else [loaders]):
            if isinstance(loader, ImageLoader):
                loader.bind(self.model, self.adapter.ranks, self.device)
            elif self.trainer.world_size > 1:
                raise InputError(
                    "Several ranks cannot share a plain DataLoader's batches exactly. "
                    "Use sfda.data.ImageLoader or sfda.modules.ImageDataModule."
                )
            else:
                self._label_maps[index] = label_map(loader, self.model.class_names)
