"""A method: the components and settings that a preset names."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sfda._utils.errors import InputError, check_choice, check_range, positive
from sfda.component import DEFAULT_GUIDE, Memory
from sfda.losses import Loss, Weighting
from sfda.models.norm import NormMode
from sfda.models.source_model import Part
from sfda.predictors import Predictor
from sfda.pseudo_labelers import PseudoLabeler

Crop = Literal["center", "random"]


def nesterov_sgd(params: Iterable[Any]) -> Optimizer:
    return torch.optim.SGD(params, momentum=0.9, nesterov=True)


def check_part_name(name: str) -> None:
    """Refuse a name that torch cannot give a loss term, a weighting or a memory."""
    if not isinstance(name, str) or not name or "." in name or hasattr(torch.nn.ModuleDict(), name):
        raise InputError(f"A component cannot be called {name!r}. Choose another name.")


@dataclass
class Method:
    """The options of ``Adapter``, of ``AdaptationModule`` and of ``--model``.

    Args:
        pseudo_labeler: Labels each batch. Without one, every sample gets the student's class.
        loss: Named terms; a term set to null is left out. Without any, no weight is trained.
        weightings: Named factors on the pseudo-labels' weights, likewise.
        predictor: Makes the predictions. Without one, an entropy above 0.5 is unknown.
        memories: Shared state by name, where a component's default does not suit.
        threshold: Replaces the predictor's threshold on the unknown score; 1 never rejects.
        unknown_share: The share of unknown images, if you know it; 0 never rejects.
        guide: For a method that reads a guide: a timm name or folder, a file with the default's
            weights, a SigLIP model, which also reads the class names, or null for none. The default
            is not used for images under 64 pixels.
        norm: The statistics that batch-norm layers use.
        trainable: The part of the model that is trained.
        optimizer: Makes the optimiser from parameter groups.
        lr: The learning rate.
        backbone_lr_scale: The backbone's share of that rate.
        lr_decay: Multiply the rate by (1 + 10·progress)^−0.75.
        lr_scheduler: Makes a torch scheduler from the optimiser, in place of ``lr_decay``. It steps
            once a batch.
        clip_norm: The largest gradient norm.
        max_step: The guard on the step's size. If one of the first updates changes the features by
            more than this share, all are held to 5% of it. Null turns the guard off.
        crop: Whether the student reads the centre, or a random crop and flip.
        offline: Let the method see all images first, and answer with the final model. More than
            one epoch implies it.
        compile: Run the backbone through torch.compile. It pays only on long runs.
        cuda_graphs: On a GPU, record the passes that recur, and replay them without Python. Turn it
            off for a network whose ``forward`` depends on Python values that change.
    """

    pseudo_labeler: PseudoLabeler | None = None
    loss: dict[str, Loss | None] = field(default_factory=dict)
    weightings: dict[str, Weighting | None] = field(default_factory=dict)
    predictor: Predictor | None = None
    memories: dict[str, Memory | None] = field(default_factory=dict)
    threshold: float | None = None
    unknown_share: float | None = None
    guide: str | None = DEFAULT_GUIDE
    norm: NormMode = "frozen"
    trainable: Part = "all"
    optimizer: Callable[[Iterable], Optimizer] = nesterov_sgd
    lr: float = 1e-3
    backbone_lr_scale: float = 0.1
    lr_decay: bool = False
    lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None
    clip_norm: float | None = None
    max_step: float | None = 0.4
    crop: Crop = "center"
    offline: bool = False
    compile: bool = False
    cuda_graphs: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.loss, dict):
            self.loss = {"main": self.loss}
        for name in (*self.loss, *self.weightings):
            check_part_name(name)
        check_range("lr", self.lr)
        check_range("backbone_lr_scale", self.backbone_lr_scale)
        if self.threshold is not None:
            check_range("threshold", self.threshold, 0, 1)
        if self.unknown_share is not None:
            check_range("unknown_share", self.unknown_share, 0, 1)
            if self.threshold is not None:
                raise InputError("Give threshold or unknown_share, not both.")
        self.guide = None if self.guide is None else str(self.guide)
        for name in ("clip_norm", "max_step"):
            if (limit := getattr(self, name)) is not None:
                positive(name, limit)
        for name, kind in {"norm": NormMode, "trainable": Part, "crop": Crop}.items():
            check_choice(name, getattr(self, name), kind)
        roles: list[tuple[type, Iterable[object]]] = [
            (PseudoLabeler, [self.pseudo_labeler]),
            (Loss, self.loss.values()),
            (Weighting, self.weightings.values()),
            (Predictor, [self.predictor]),
            (Memory, self.memories.values()),
        ]
        for base, parts in roles:
            for part in parts:
                if part is not None and not isinstance(part, base):
                    raise InputError(f"Expected an instance of a {base.__name__}, got {part!r}.")
