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
from torchvision.transforms.v2.functional import rgb_to_grayscale

from sfda._utils.errors import InputError, abbreviate
from sfda._utils.randomness import seeded
from sfda.models.architecture import CUSTOM, Architecture
from sfda.models.class_orders import ClassOrder, class_order
from sfda.models.folder import (
    load_strictly,
    read_config,
    read_weights,
    reading_config,
    write_folder,
)
from sfda.models.norm import is_norm_layer, replace_batch_norms
from sfda.models.preprocessing import Preprocessing, to_unit_range
from sfda.models.splitting import agree, private_copy, split_head
from sfda.models.tapered import restore_own_shares
from sfda.models.wrapping import split_network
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
            values = getattr(preprocessing, name)
            # Over channels-last pixels, one number is applied several times as fast as three.
            values = values[:1] if len(set(values)) == 1 else values
            self.register_buffer(name, torch.tensor(values).view(1, -1, 1, 1), persistent=False)
        self.register_buffer("prototypes", None)
        replace_batch_norms(self)
        self.eval()
        # Channels last is faster, but breaks the x.view(len(x), -1) of many a custom network.
        self.layout = torch.contiguous_format
        if architecture.backbone != CUSTOM:
            self.layout = torch.channels_last
            self.to(memory_format=self.layout)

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
    def wrap(cls, network: nn.Module, class_names: ClassOrder, **preprocessing: Any) -> Self:
        """Take a copy of a timm or torchvision classifier, or of any module with a linear head.

        timm and torchvision state their preprocessing. Any other network gets [0, 1] images at the
        size they come in, unless it can take only one.

        Args:
            network: The classifier, with its weights. It is left as it is.
            class_names: The classes in the order of its outputs.
            **preprocessing: Fields of ``Preprocessing``, such as image_size, mean and std.

        Example:
            >>> net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(4 * 14 * 14, 2))
            >>> model = SourceModel.wrap(net, ["cat", "dog"], mean=0.5, std=0.25)
            >>> model.preprocessing.image_size, model.feature_dim
            (16, 784)
        """
        with seeded(0), torch.inference_mode(False), torch.no_grad():
            parts, own, architecture = split_network(network, preprocessing)
            names = class_order(class_names)
            model = cls(parts.backbone, nn.Identity(), parts.head, own, names, architecture)
            if not agree(model.backbone(parts.inputs.clone()), parts.features):
                raise InputError(
                    f"{type(network).__name__} gives other logits once wrapped. It may be random "
                    "in eval mode, use its head twice, or have a BatchNorm of its own making."
                )
            return model.to(next(network.parameters()).device)

    @classmethod
    def load(
        cls, folder: str | PathLike[str], network: nn.Module | None = None, **preprocessing: Any
    ) -> Self:
        """Read a model folder. Nothing is downloaded, and no code that it names is imported.

        Args:
            folder: The model folder.
            network: The custom network that was wrapped, with any weights. It is left as it is.
            **preprocessing: Fields of ``Preprocessing`` that replace the stored ones.
        """
        folder = Path(folder)
        config, weights = read_config(folder), read_weights(folder, "model")
        with reading_config(folder), seeded(0):
            architecture, names = Architecture(**config["architecture"]), config["class_names"]
            own = Preprocessing(**config["preprocessing"] | preprocessing)
            if architecture.backbone != CUSTOM:
                layers = architecture.build(len(names), own.image_size, pretrained=False)[:3]
            elif network is not None:
                parts = split_head(private_copy(network), own.image_size, own.channels)
                layers = parts.backbone, nn.Identity(), parts.head
            else:
                raise InputError(
                    f"The model in {folder} has a custom network. Pass it in, as `network` or "
                    "--model.network my_file.MyNet."
                )
            model = cls(*layers, own, names, architecture)
        model.prototypes = weights.get("prototypes")
        restore_own_shares(model, weights)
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
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    def forward(self, images: Tensor) -> Activations:
        """Run (batch, 3, H, W) images of any size, uint8 or float in [0, 1]."""
        if images.shape[2:] != (self.preprocessing.image_size,) * 2:
            images = self.preprocessing.crop(self.preprocessing.resize(images))
        images = to_unit_range(images)
        if self.preprocessing.channels == 1:
            images = rgb_to_grayscale(images)
        inputs = (images - self.mean).div_(self.std)
        embeddings = self.backbone(inputs.contiguous(memory_format=self.layout)).float()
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
        raise InputError(f"Class names must differ, but these repeat: {abbreviate(repeated)}.")
    if taken := [name for name in names if name.strip().casefold() in (UNKNOWN, "")]:
        raise InputError(
            f"No source class may be called {taken[0]!r}: a prediction says {UNKNOWN!r} for other "
            "classes, and nothing for an unreadable image. Rename it."
        )
    return names
