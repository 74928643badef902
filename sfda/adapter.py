"""Adaptation without a Trainer, for live streams."""

from copy import deepcopy
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from sfda import presets
from sfda._utils.counting import Counting
from sfda._utils.errors import InputError
from sfda._utils.files import atomic_write, check_format
from sfda._utils.ranks import Ranks
from sfda.engine import storage
from sfda.engine.core import Stepper
from sfda.method import Method
from sfda.models import SourceModel
from sfda.models.folder import load_strictly
from sfda.models.preprocessing import check_images
from sfda.models.weights import read_checkpoint
from sfda.predictors import Predictor
from sfda.types import Batch, Prediction

STATE_FORMAT = 1


class Adapter(Stepper, Counting):
    """Answers for each batch of images, then learns from it. ``model`` is adapted in place.

    Args:
        model: The source model.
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
        seed: int = 0,
        num_samples: int | None = None,
        score_source: bool = False,
        ranks: Ranks | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(model, SourceModel):
            kind = type(model).__name__
            raise InputError(f"Expected a SourceModel, got {kind}: use SourceModel.wrap or .load.")
        method = Method(**options)
        super().__init__(model, method, seed, num_samples, score_source, ranks or Ranks())
        self.arrivals = 0
        self._start: dict[str, Any] | None = None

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
        folder, model = Path(folder), model or SourceModel.load(folder, network)
        stored = storage.stored_options(folder, predictor)
        adapter = cls(model, **options | (stored or {"predictor": predictor}))
        if stored:
            storage.load_state(folder, adapter.predictor, adapter.named_memories)
        return adapter

    def save(self, folder: str | PathLike[str]) -> None:
        """Write the model folder: the adapted network, and the predictor with its state."""
        storage.save_with_predictor(Path(folder), self.model, self.predictor, self.named_memories)

    def step(self, images: Tensor) -> Prediction:
        """Predict (batch, 3, H, W) images, uint8 or float in [0, 1], and then adapt to them."""
        with torch.inference_mode(False):
            batch = self.as_batch(images)
            self.mark_start()
            step = self.adapt(batch, self.optimization.optimize)
        self.arrivals += len(batch.ids)
        return step.prediction

    def predict(self, images: Tensor) -> Prediction:
        """Predict without adapting. An image gets the same answer alone as in any batch."""
        return self.infer(self.as_batch(images)).prediction

    def mark_start(self) -> None:
        """Keep a copy of the state for ``reset``, unless there is one. ``step`` calls this."""
        self._start = self._start or deepcopy(self._state())

    def reset(self) -> None:
        """Forget the stream: weights, statistics, memories and the optimiser start again."""
        if self._start is not None:
            self._load(deepcopy(self._start), "the first state")

    def save_state(self, path: str | PathLike[str]) -> None:
        """Write all that is needed to carry on with the stream later."""
        with atomic_write(Path(path)) as file:
            torch.save(self._state(), file)

    def load_state(self, path: str | PathLike[str]) -> None:
        """Carry on from ``save_state``, in an adapter with the same method and network."""
        state = read_checkpoint(Path(path))
        check_format(state, Path(path), STATE_FORMAT)
        self.mark_start()
        self._load(state, path)

    def as_batch(self, images: object, labels: Tensor | None = None) -> Batch:
        """Number and resize images that come from outside, as the next to arrive."""
        resized = self.model.preprocessing.resize(check_images(images))
        ids = self.arrivals + torch.arange(len(resized))
        return Batch(resized, ids, labels).to(self.model.device)

    def _state(self) -> dict[str, Any]:
        optimizer = self.optimization.optimizer.state_dict()
        return {"format": STATE_FORMAT, "state": self.state_dict(), "optimizer": optimizer}

    def _load(self, state: dict[str, Any], origin: object) -> None:
        load_strictly(self, state["state"], origin)
        self.optimization.optimizer.load_state_dict(state["optimizer"])
