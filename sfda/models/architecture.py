"""What a model folder records about a network, so that it can be built again."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from sfda._utils.errors import InputError, check_range
from sfda.models.copying import HOOKED
from sfda.models.heads import LinearSplit, NonlinearHead, Split, split_from
from sfda.models.hugging_face import TRANSFORMERS, build_classifier
from sfda.models.libraries import TORCHVISION, TRANSFORMING_INPUT, build_named, own_preprocessing
from sfda.models.preprocessing import Preprocessing, Size, checked_size, pair
from sfda.models.probing import find_inputs
from sfda.models.splitting import split_head

SMALL_CNN = "small_cnn"
CUSTOM = "custom"
"""The backbone of a wrapped network that no name can build."""


@dataclass(frozen=True)
class Architecture:
    """Backbone → optional bottleneck (linear, BatchNorm) → linear head.

    The first three fields describe a model to train. Wrapping and importing fill the others.

    Args:
        backbone: ``small_cnn``, a timm name such as ``resnet50.tv_in1k``, or ``torchvision:NAME``.
        bottleneck: The width of the bottleneck; 0 leaves it out.
        weight_norm: Whether the head is weight-normalised.
        split: Where the head of a wrapped network is.
        settings: The config of a network of transformers.
        transform_input: torchvision's option of that name, for GoogLeNet and Inception.
        hooked_weight_norm: Whether a wrapped head had the old form of weight norm.
        all_classes: The number of classes before some were chosen.
        chosen_classes: Their indices.
        new_classes: How many classes were added after those.
    """

    backbone: str
    bottleneck: int = 256
    weight_norm: bool = True
    split: Split | None = None
    settings: dict[str, Any] | None = None
    transform_input: bool | None = None
    hooked_weight_norm: bool | None = None
    all_classes: int | None = None
    chosen_classes: Sequence[int] | None = None
    new_classes: int | None = None

    def __post_init__(self) -> None:
        if self.transform_input is None and self.backbone in TRANSFORMING_INPUT:
            object.__setattr__(self, "transform_input", True)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        architecture = cls(**config)
        return replace(architecture, split=config.get("split") and split_from(config["split"]))

    def config(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def build(
        self, num_classes: int, image_size: Size | None, pretrained: bool
    ) -> tuple[nn.Module, nn.Module, nn.Linear, Preprocessing]:
        """Make the three parts, and the preprocessing of the standard recipe."""
        image_size = image_size and checked_size("image_size", image_size)
        if self.backbone == SMALL_CNN:
            backbone, preprocessing = _small_cnn(image_size or 32)
        else:
            backbone, preprocessing = self._named_backbone(image_size, pretrained)
        with torch.no_grad():
            width = backbone.eval()(torch.zeros(1, 3, *preprocessing.shape)).shape[1]
        bottleneck: nn.Module = nn.Identity()
        if check_range("bottleneck", self.bottleneck, 0, 2**16):
            bottleneck = nn.Sequential(
                _xavier_linear(width, self.bottleneck), nn.BatchNorm1d(self.bottleneck)
            )
        head = _xavier_linear(self.bottleneck or width, num_classes)
        return backbone, bottleneck, weight_norm(head) if self.weight_norm else head, preprocessing

    def network(
        self, outputs: int, image_size: Size | None, channels: int = 3, pretrained: bool = False
    ) -> nn.Module:
        """The library's whole classifier."""
        if self.backbone.startswith(TRANSFORMERS):
            class_name = self.backbone.removeprefix(TRANSFORMERS)
            return build_classifier(class_name, self.settings or {}, outputs)
        transforms = bool(self.transform_input)
        return build_named(self.backbone, outputs, image_size, pretrained, channels, transforms)

    def rebuild(self, preprocessing: Preprocessing) -> tuple[nn.Module, nn.Linear | NonlinearHead]:
        """The backbone and the head of a library's network that was wrapped, untrained."""
        assert self.split is not None
        outputs = int(check_range("outputs", self.split.outputs, 1, 2**20))
        network = self.network(outputs, preprocessing.image_size, preprocessing.channels)
        backbone, head = self.split.apply(network)
        if self.weight_norm:
            vars(weight_norm(head))[HOOKED] = ["weight"] if self.hooked_weight_norm else []
        return backbone, head

    def untrained(
        self,
        preprocessing: Preprocessing,
        num_classes: int,
        network: nn.Module | None,
        origin: object,
    ) -> tuple[nn.Module, nn.Module, nn.Linear | NonlinearHead]:
        """The backbone, bottleneck and head for stored weights. ``origin`` is for messages."""
        if self.backbone == CUSTOM:
            if network is None or self.split is None:
                raise InputError(
                    f"The model in {origin} has a custom network. Pass it in, as `network` or "
                    "--model.network my_file.MyNet."
                )
            try:
                backbone, head = self.split.apply(network)
            except AttributeError as error:
                raise InputError(f"The model in {origin} has another network: {error}.") from error
        elif self.split is not None:
            backbone, head = self.rebuild(preprocessing)
        else:
            count = self.all_classes or num_classes - (self.new_classes or 0)
            return self.build(count, preprocessing.image_size, pretrained=False)[:3]
        return backbone, nn.Identity(), head

    def memory_layout(self, backbone: nn.Module) -> torch.memory_format:
        """Channels last is faster, where it is safe.

        It breaks the ``x.view(len(x), -1)`` of many a network. And on a CPU, oneDNN writes past its
        buffer for the weight gradient of a strided 1×1 convolution with under 16 input channels
        (https://github.com/uxlfoundation/oneDNN/issues/6035).
        """
        overruns = any(
            layer.kernel_size == (1, 1)
            and max(layer.stride) > 1
            and layer.in_channels < 16 * layer.groups
            for layer in backbone.modules()
            if isinstance(layer, nn.Conv2d)
        )
        is_untested = self.backbone == CUSTOM or self.backbone.startswith(TRANSFORMERS)
        return torch.contiguous_format if overruns or is_untested else torch.channels_last

    def _named_backbone(
        self, image_size: Size | None, pretrained: bool
    ) -> tuple[nn.Module, Preprocessing]:
        # timm leaves out the head for 0 classes; torchvision's weights fit 1,000 alone.
        has_head = self.backbone.startswith(TORCHVISION)
        network = self.network(1000 if has_head else 0, image_size, pretrained=pretrained)
        own = own_preprocessing(network)
        size = image_size or own.get("image_size", 224)
        if has_head:
            parts = split_head(network, find_inputs(network, size, channels=3), 1000)
            if not isinstance(parts.split, LinearSplit):
                raise InputError(f"{self.backbone} has no linear head to replace. Take another.")
            network = parts.backbone
        # The recipe resizes to 256 for a crop of 224.
        rows, columns = (round(side / 7) for side in pair(size))
        return network, Preprocessing(size, own["mean"], own["std"], margin=(rows, columns))


def _xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _small_cnn(image_size: Size) -> tuple[nn.Module, Preprocessing]:
    """Three strided convolutions, for digit-sized images."""
    checked_size(f"image_size of {SMALL_CNN}", image_size, 8, 128)
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in [(3, 32, 5), (32, 64, 3), (64, 128, 3)]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride=2, padding=kernel // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    preprocessing = Preprocessing(image_size, mean=(0.5,) * 3, std=(0.5,) * 3, flips=False)
    return nn.Sequential(*layers, nn.Flatten()), preprocessing
