"""Training a source model: the same step, with the true labels as its pseudo-labels."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from sfda._utils.errors import InputError
from sfda._utils.randomness import seeded
from sfda.adapter import Adapter
from sfda.data import ImageLoader
from sfda.engine.registry import MemoryRegistry
from sfda.losses import CrossEntropyLoss
from sfda.memory import RunningMeanPrototypes
from sfda.models import Architecture, SourceModel
from sfda.models.architecture import SMALL_CNN
from sfda.modules import checkpoint as checkpoints
from sfda.modules.driver import StepModule
from sfda.pseudo_labelers import TrueLabeler


class SourceTrainingModule(StepModule):
    """Trains a classifier by the standard recipe, on the classes that its data holds.

    Args:
        backbone: A timm name, or small_cnn for digit-sized images.
        image_size: The side of the network's input. By default, the backbone's own.
        pretrained: Start a timm backbone from its published weights, at a tenth of the rate.
        bottleneck: The width of the features; 0 puts the head on the backbone.
        lr: The first learning rate. It decays by (1 + 10·progress)^−0.75.
        weight_decay: For SGD with Nesterov momentum.
        label_smoothing: For the cross-entropy.
        clip_norm: The largest gradient norm.
        save_prototypes: Store each class's mean feature with the model, for COMET-P. The folder
            then carries this much information about the source images.
        save_covariance: Store the prototypes, and the mean and covariance of all features, for
            OWTTT.
    """

    trains_source = True

    def __init__(
        self,
        backbone: str = "resnet50.tv_in1k",
        image_size: int | None = None,
        pretrained: bool = True,
        bottleneck: int = 256,
        lr: float = 1e-2,
        weight_decay: float = 1e-3,
        label_smoothing: float = 0.1,
        clip_norm: float | None = None,
        save_prototypes: bool = False,
        save_covariance: bool = False,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.architecture = Architecture(backbone, bottleneck)
        self.image_size, self.save_covariance = image_size, save_covariance
        self.save_prototypes = save_prototypes or save_covariance
        self.pretrained = pretrained and backbone != SMALL_CNN
        sgd = partial(torch.optim.SGD, momentum=0.9, nesterov=True, weight_decay=weight_decay)
        self.options: dict[str, Any] = {
            "pseudo_labeler": TrueLabeler(),
            "loss": {"cross_entropy": CrossEntropyLoss(label_smoothing=label_smoothing)},
            "optimizer": sgd,
            "lr": lr,
            "backbone_lr_scale": 0.1 if self.pretrained else 1.0,
            "lr_decay": True,
            "clip_norm": clip_norm,
            "max_step": None,
            "norm": "batch",
            "crop": "random",
            "threshold": 1.0,
            "offline": True,
        }

    def adapter_to_fit(self, loader: ImageLoader | None, **placement: Any) -> Adapter:
        if loader is None or len(names := loader.images.class_names) < 2:
            raise InputError("Source training needs an ImageLoader over two or more class folders.")
        if self.is_fitted:
            return self.adapter
        with seeded(loader.seed):
            model = SourceModel.create(self.architecture, names, self.image_size, self.pretrained)
        return Adapter(model, in_place=True, **placement, **self.options)

    def adapter_like(self, checkpoint: dict[str, Any]) -> Adapter:
        model = checkpoints.model_in(checkpoint, "The checkpoint")
        return Adapter(model, in_place=True, seed=checkpoint["sfda"]["seed"], **self.options)

    def setup(self, stage: str) -> None:
        if stage == "fit" or self.is_fitted:  # Otherwise a checkpoint must bring the model.
            super().setup(stage)

    def on_train_epoch_end(self) -> None:
        super().on_train_epoch_end()
        if self.save_prototypes and self.run_ends:
            means, labeler = RunningMeanPrototypes(), TrueLabeler()
            MemoryRegistry(self.model, {}, None, False).set_up(means)
            means.to(self.device)
            features = []
            for step in self.frozen_pass(self.trainer.train_dataloader):  # type: ignore[arg-type]
                labeler.reveal(step.labels)  # type: ignore[arg-type]
                means.observe_labels(step.outputs, labeler(step.outputs))
                features += [step.outputs.features] if self.save_covariance else []
            self.model.prototypes = means.means
            if features:
                self.model.feature_mean = torch.cat(features).mean(dim=0)
                self.model.feature_covariance = torch.cat(features).T.cov(correction=0)

    def save(self, folder: str | Path, overwrite: bool = False) -> None:
        """Write the model folder without a predictor: only here does the model never reject."""
        self.model.save(folder, overwrite)
