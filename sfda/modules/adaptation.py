"""Adapting a source model under a Trainer."""

import inspect
import logging
import math
from collections.abc import Callable, Iterable, Sized
from copy import deepcopy
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sfda import presets
from sfda._utils import lightning_internals
from sfda._utils.errors import InputError, abbreviate
from sfda.adapter import Adapter
from sfda.component import Memory
from sfda.data import ImageLoader, ImageSet, StreamLoader
from sfda.engine.inputs import resized_batch
from sfda.losses import Loss, Weighting
from sfda.method import Crop, Method
from sfda.models import SourceModel, import_model
from sfda.models.folder import read_config
from sfda.models.importing import MODEL_OPTIONS, is_model_folder
from sfda.models.norm import NormMode
from sfda.models.source_model import Part
from sfda.models.weights import read_checkpoint
from sfda.modules import checkpoint as checkpoints
from sfda.modules.driver import StepModule
from sfda.modules.hyperparameters import NOT_STORED, as_config
from sfda.predictors import Predictor
from sfda.pseudo_labelers import PseudoLabeler
from sfda.types import UNKNOWN, Batch

log = logging.getLogger(__name__)

METHOD_OPTIONS = [field.name for field in fields(Method)]


class AdaptationModule(StepModule):
    """Adapts a copy of a source model to the images that it is fitted on: read ``model``.

    A further ``fit`` carries an online method on, as one stream. A method that reads all images
    first keeps only the weights.

    Args:
        source: A model folder, a SourceModel, a file of weights, or a timm or transformers model
            by hub name or folder.
        score_source: Also score the unadapted model on the same images. This takes one more
            frozen pass, unless the method makes one anyway.
        at_new_domain: In a stream of domains in turn, whether all state carries on or starts again.
        network: What a file of weights belongs to, or a folder's custom network: a timm name,
            torchvision:NAME, or my_file.MyNet.
        class_names: For a file of weights, the classes in the order of its outputs: a list, a text
            file, or a standard order such as office31.
        image_size: The network's input: a side, or [height, width]. Images are resized straight to
            it, unless margin or keep_aspect say otherwise.
        mean: Subtracted from each channel of a [0, 1] image, instead of the model's own.
        std: Divides each channel, likewise.
        classes: Predict only among these of the model's classes: a list, a text file, or a folder
            of class folders.
        margin: Resize to this many pixels more, then crop the centre: 32 for Resize(256) and
            CenterCrop(224).
        keep_aspect: Scale the shorter side and crop the longer, as Resize(256) does.
        interpolation: How to resample.
        flips: Whether augmentations may mirror an image.
        channels: 1 for a network that reads grey images.
        state: A run's state.pt or a file of Adapter.save_state, to start from. The method must be
            the one that saved it.
    """

    # The options from `pseudo_labeler` on are the fields of Method, and have its descriptions.
    __doc__ = inspect.cleandoc(__doc__ or "")
    __doc__ += inspect.cleandoc(Method.__doc__ or "").partition("Args:")[2]

    def __init__(
        self,
        source: str | SourceModel,
        score_source: bool = True,
        at_new_domain: Literal["carry_on", "reset"] = "carry_on",
        network: str | None = None,
        class_names: list[str] | str | None = None,
        image_size: int | list[int] | None = None,
        mean: list[float] | float | None = None,
        std: list[float] | float | None = None,
        *,
        classes: list[str] | str | None = None,
        margin: int | list[int] | None = None,
        keep_aspect: bool | None = None,
        interpolation: Literal["bilinear", "bicubic", "nearest"] | None = None,
        flips: bool | None = None,
        channels: int | None = None,
        state: str | None = None,
        pseudo_labeler: PseudoLabeler | None = None,
        loss: dict[str, Loss | None] = {},  # noqa: B006
        weightings: dict[str, Weighting | None] = {},  # noqa: B006
        predictor: Predictor | None = None,
        memories: dict[str, Memory | None] = {},  # noqa: B006
        threshold: float | None = Method.threshold,
        unknown_share: float | None = Method.unknown_share,
        guide: str | None = Method.guide,
        norm: NormMode = Method.norm,
        trainable: Part = Method.trainable,
        optimizer: Callable[[Iterable], Optimizer] = Method.optimizer,
        lr: float = Method.lr,
        backbone_lr_scale: float = Method.backbone_lr_scale,
        lr_decay: bool = Method.lr_decay,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = Method.lr_scheduler,
        clip_norm: float | None = Method.clip_norm,
        max_step: float | None = Method.max_step,
        crop: Crop = Method.crop,
        offline: bool = Method.offline,
        compile: bool = Method.compile,
        cuda_graphs: bool = Method.cuda_graphs,
    ) -> None:
        given = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        super().__init__()
        given |= {name: value.copy() for name, value in given.items() if isinstance(value, dict)}
        self.method = Method(**{name: given[name] for name in METHOD_OPTIONS})
        self._unused_method = deepcopy(self.method)  # For a fit that must start afresh.
        if at_new_domain not in ("carry_on", "reset"):
            raise InputError(f"at_new_domain must be carry_on or reset, got {at_new_domain!r}.")
        self.score_source, self.resets, self.state = score_source, at_new_domain == "reset", state
        self._labelled: tuple[ImageSet, list[str]] | None = None
        # The Adapter takes it over. A checkpoint should name each weight once.
        self.unadapted = _own_model(source, {name: given[name] for name in MODEL_OPTIONS})
        is_path = not isinstance(source, SourceModel)
        self.folder = Path(str(source)) if is_path and is_model_folder(str(source)) else None
        named = {"source": source if is_path else None}
        self.save_hyperparameters(as_config(given | vars(self.method) | named))

    @classmethod
    def from_preset(cls, preset: str | Path, source: str | SourceModel, **overrides: Any) -> Self:
        """Use a preset's ``model`` section. Its epochs and batch size are yours to set."""
        return cls(source, **presets.method_options(preset) | overrides)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **options: Any
    ) -> Self:
        """Rebuild a module from any Trainer's checkpoint, without its source model.

        Like a YAML config, a checkpoint can name code to import. ``options`` override the stored
        ones.
        """
        checkpoint = checkpoints.read(checkpoint_path)
        stored = checkpoints.settings_in(checkpoint, without=options)
        method = {name: stored.pop(name) for name in METHOD_OPTIONS if name in stored}
        if missing := [name for name, value in method.items() if value == NOT_STORED]:
            raise InputError(f"{checkpoint_path} could not hold {abbreviate(missing)}: pass it in.")
        arguments = stored | presets.build_options(method, checkpoint_path) | options
        arguments = dict.fromkeys((*MODEL_OPTIONS, "state")) | arguments
        if "source" not in options:
            own = {name: arguments[name] for name in MODEL_OPTIONS}
            arguments["source"] = checkpoints.model_in(checkpoint, checkpoint_path, **own)
            arguments |= dict.fromkeys(MODEL_OPTIONS)
        load: Any = super().load_from_checkpoint
        return load(checkpoint_path, map_location, **{"weights_only": True} | arguments)

    @property
    def model(self) -> SourceModel:
        return self.adapter.model if hasattr(self, "adapter") else self.unadapted

    @property
    def pseudo_labeler(self) -> PseudoLabeler | None:
        return self.adapter.pseudo_labeler if self.is_fitted else self.method.pseudo_labeler

    @property
    def loss(self) -> dict[str, Loss | None]:
        return dict(self.method.loss)

    @property
    def weightings(self) -> dict[str, Weighting | None]:
        return dict(self.method.weightings)

    @property
    def predictor(self) -> Predictor | None:
        return self.adapter.predictor if hasattr(self, "adapter") else self.method.predictor

    @property
    def memories(self) -> dict[str, Any]:
        return self.adapter.named_memories if self.is_fitted else dict(self.method.memories)

    def adapter_to_fit(self, loader: ImageLoader | None, **placement: Any) -> Adapter:
        offline = self.method.offline or self._has_several_epochs()
        self._take_labels()
        if self.state and not self.is_fitted:
            self._load_saved_state(**placement)
        if self.is_fitted and self.is_streaming and not offline:
            adapter = self.adapter
        else:
            self._warn_of_fresh_state()
            adapter = self._new_adapter(offline, **placement)
        if self.resets:
            if not (isinstance(loader, StreamLoader) and loader.takes_turns):
                raise InputError("A reset at each domain needs --data.domains, in turn.")
            if offline or adapter.full_pass_readers(0):
                raise InputError("This method reads all images at once: fit each domain by itself.")
            adapter.mark_start()  # Now, ahead of any checkpoint that Lightning loads.
        return adapter

    def frozen_adapter(self) -> Adapter:
        if self.state:
            self._load_saved_state()
            return self.adapter
        names = "predictor", "threshold", "unknown_share", "guide", "memories"
        options = {name: getattr(self.method, name) for name in names}
        if self.folder is None:
            return Adapter(self.model, in_place=True, **options)
        return Adapter.load(self.folder, self.model, in_place=True, **options)

    def adapter_like(self, checkpoint: dict[str, Any]) -> Adapter:
        stored = checkpoint["sfda"]
        offline = self.method.offline or stored["offline"]
        return self._new_adapter(offline, seed=stored["seed"], num_samples=stored["num_samples"])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._labelled and not self.trainer.global_step:  # A resumed run has learnt them.
            self._teach(*self._labelled)
        if self.resets and batch_idx and batch_idx == self._domain_batches(batch_idx).start:
            self.adapter.reset()

    def _drive(self, adapter: Adapter) -> None:
        super()._drive(adapter)
        if hasattr(self, "unadapted"):
            del self.unadapted

    def _take_labels(self) -> None:
        """Read the data module's labelled images, and add their new classes to the model."""
        read = getattr(vars(self.trainer).get("datamodule"), "labelled_images", None)
        self._labelled = read and read(self.model.class_names)
        names = self._labelled[1] if self._labelled else []
        if new := sorted(set(names) - {*self.model.class_names, UNKNOWN}):
            if self.state or self.is_fitted:
                raise InputError(
                    f"A run that carries on cannot gain the classes {abbreviate(new)}. Fit afresh."
                )
            self.unadapted = self.model.with_new_classes(new)

    def _teach(self, images: ImageSet, names: list[str]) -> None:
        adapter, preprocessing = self.adapter, self.model.preprocessing
        for rows in torch.arange(len(images)).split(64):
            own = rows[adapter.ranks.share(len(rows))].tolist()
            # A rank without rows reads one image for its shape.
            pixels = (images.read(row, preprocessing.side) for row in own or [0])
            ids = adapter.arrivals + torch.arange(len(rows))
            batch = Batch(resized_batch(pixels, preprocessing)[: len(own)], ids)
            adapter.learn(batch.to(self.device), [names[row] for row in rows])

    def _new_adapter(self, offline: bool, **placement: Any) -> Adapter:
        if self.is_fitted:
            self.method = deepcopy(self._unused_method)
        options: dict[str, Any] = {"offline": offline, "score_source": self.score_source}
        options = vars(self.method) | options
        return Adapter(self.model, in_place=True, **placement, **options)

    def _load_saved_state(self, **placement: Any) -> None:
        adapter = self._new_adapter(offline=False, **placement)
        adapter.load_state(str(self.state))
        if adapter.optimization.scheduler is None:  # The state holds the earlier settings too.
            optimizer = adapter.optimization.optimizer
            for group in optimizer.param_groups:
                group.update(optimizer.defaults, lr=group["lr"])
        self._drive(adapter)
        self.is_fitted = True

    def _has_several_epochs(self) -> bool:
        trainer = self.trainer
        if trainer.max_epochs != -1 or trainer.max_steps == -1:
            return trainer.max_epochs != 1
        loader, limit = lightning_internals.train_loader(trainer), trainer.limit_train_batches
        try:
            batches = len(loader) if isinstance(loader, Sized) else math.inf
        except TypeError:  # A DataLoader over an iterable data set.
            batches = math.inf
        return trainer.max_steps > (min(batches, limit) if type(limit) is int else batches * limit)

    def _warn_of_fresh_state(self) -> None:
        if not self.trainer.is_global_zero:
            return
        if self.is_fitted:
            log.warning("This fit starts from the last one's weights, with all other state afresh.")
        elif self.folder and "components" in read_config(self.folder):
            log.warning(
                "%s is an adapted model. This fit starts from its weights, with all other state "
                "and the threshold afresh. --continue_from RUN carries on if RUN has a state.pt.",
                self.folder,
            )

    def _progress_after(self, batches: int) -> float:
        if not self.resets:
            return super()._progress_after(batches)
        domain = self._domain_batches(batches - 1)  # Schedules start again too.
        return (batches - domain.start) / len(domain)

    def _domain_batches(self, batch_idx: int) -> range:
        loader = self.trainer.train_dataloader
        assert isinstance(loader, StreamLoader)
        return loader.domain_batches(batch_idx)


def _own_model(source: object, options: dict[str, Any]) -> SourceModel:
    """A model that nobody else holds."""
    if isinstance(source, SourceModel):
        classes = options.pop("classes")
        if any(value is not None for value in options.values()):
            raise InputError("A SourceModel has its network, class names and preprocessing.")
        return deepcopy(source) if classes is None else source.with_classes(classes)
    if not isinstance(source, str | Path):
        raise InputError(f"Expected a SourceModel, got {type(source).__name__}: wrap it.")
    is_checkpoint = Path(source).suffix == ".ckpt" and Path(source).is_file()
    if is_checkpoint and checkpoints.is_ours(read_checkpoint(Path(source))):
        return checkpoints.model_in(checkpoints.read(source), source, **options)
    return import_model(source, **options)
