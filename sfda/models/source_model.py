"""The classifier that a user brings, in the one form that the step works with."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from sfda.errors import InputError, some
from sfda.models.architecture import Architecture
from sfda.models.folder import load_strictly, read_config, read_weights, write_folder
from sfda.models.norm import is_norm_layer, replace_batch_norms
from sfda.models.preprocessing import Preprocessing, to_unit_range
from sfda.types import UNKNOWN, Activations

Part = Literal["all", "features", "norm", "head"]
"""Everything, all but the classifier, the norm layers' scale and shift, or the classifier."""


class SourceModel(nn.Module):
    """Images in [0, 1] go in; logits and features come out.

    The model is always in eval mode: dropout is off, and batch-norm layers use their stored
    statistics unless an Adapter applies another norm mode for a pass.

    Example:
        >>> model = SourceModel.create(Architecture("small_cnn"), ["cat", "dog"])
        >>> model(torch.rand(5, 3, 40, 60)).logits.shape
        torch.Size([5, 2])
    """

    mean: Tensor
    std: Tensor
    prototypes: Tensor | None
    """The mean source feature of each class, if the model was trained with ``save_prototypes``."""

    def __init__(
        self,
        backbone: nn.Module,
        bottleneck: nn.Module,
        head: nn.Linear,
        preprocessing: Preprocessing,
        class_names: Sequence[str],
        architecture: Architecture,
    ) -> None:
        super().__init__()
        self.class_names = _checked_names(class_names, head.out_features)
        self.preprocessing, self.architecture = preprocessing, architecture
        self.backbone, self.bottleneck, self.head = backbone, bottleneck, head
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name)).view(1, 3, 1, 1)
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("prototypes", None)
        replace_batch_norms(self)
        self.eval().to(memory_format=torch.channels_last)

    @classmethod
    def create(
        cls,
        architecture: Architecture,
        class_names: Sequence[str],
        image_size: int | None = None,
        pretrained: bool = False,
    ) -> Self:
        """Make a model with an untrained head."""
        parts = architecture.build(len(class_names), image_size, pretrained)
        return cls(*parts, class_names, architecture)

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        """Read a model folder. Nothing is downloaded."""
        folder = Path(folder)
        config, weights = read_config(folder), read_weights(folder, "model")
        try:
            architecture = Architecture(**config["architecture"])
            preprocessing, names = Preprocessing(**config["preprocessing"]), config["class_names"]
        except (KeyError, TypeError) as error:
            raise InputError(f"The config in {folder} is damaged: {error!r}.") from error
        parts = architecture.build(len(names), preprocessing.image_size, pretrained=False)
        model = cls(*parts[:3], preprocessing, names, architecture)
        model.prototypes = weights.get("prototypes")
        load_strictly(model, weights, folder)
        return model

    def save(self, folder: str | PathLike[str]) -> None:
        """Write a model folder. ``Adapter.save`` adds the predictor."""
        write_folder(Path(folder), self.config(), {"model": self})

    def config(self) -> dict[str, Any]:
        return {
            "architecture": asdict(self.architecture),
            "class_names": self.class_names,
            "preprocessing": asdict(self.preprocessing),
        }

    def fingerprint(self) -> str:
        """Changes with the weights, the classes and the preprocessing."""
        digest = hashlib.sha256(ascii(self.config()).encode())
        for tensor in self.state_dict().values():
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def forward(self, images: Tensor) -> Activations:
        """Run (batch, 3, H, W) images of any size, uint8 or float in [0, 1]."""
        if images.shape[2:] != (self.preprocessing.image_size,) * 2:
            images = self.preprocessing.crop(self.preprocessing.resize(images))
        inputs = (to_unit_range(images) - self.mean).div_(self.std)
        embeddings = self.backbone(inputs.contiguous(memory_format=torch.channels_last)).float()
        # Mixed precision is for the backbone; entropy and similarities need more digits.
        with torch.autocast(images.device.type, enabled=False):
            features = self.bottleneck(embeddings)
            return Activations(self.head(features), features, embeddings)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def part(self, part: Part) -> list[nn.Parameter]:
        """The parameters of one part."""
        if part == "norm":
            layers = filter(is_norm_layer, self.modules())
            return [weight for layer in layers for weight in layer.parameters(recurse=False)]
        features = [*self.backbone.parameters(), *self.bottleneck.parameters()]
        head = list(self.head.parameters())
        return {"all": features + head, "features": features, "head": head}[part]

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    @property
    def feature_dim(self) -> int:
        return self.head.in_features

    @property
    def embedding_dim(self) -> int:
        layers = (layer for layer in self.bottleneck.modules() if isinstance(layer, nn.Linear))
        return next(layers, self.head).in_features

    @property
    def device(self) -> torch.device:
        return self.mean.device


def _checked_names(class_names: Sequence[str], outputs: int) -> list[str]:
    names = [str(name) for name in class_names]
    if len(names) != outputs:
        raise InputError(f"The head has {outputs} outputs, but {len(names)} classes are named.")
    if len(names) < 2:
        raise InputError(f"A classifier needs at least two classes, got {len(names)}.")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"Class names must differ, but these repeat: {some(repeated)}.")
    if UNKNOWN in names:
        raise InputError(
            f"No source class may be called {UNKNOWN!r}: that is the name of the rest."
        )
    return names
