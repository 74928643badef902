"""The networks that can be built from a name, and so rebuilt from a model folder."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from sfda._utils.errors import check_range
from sfda.models.libraries import TORCHVISION, build_named, own_preprocessing
from sfda.models.preprocessing import Preprocessing
from sfda.models.splitting import split_head

SMALL_CNN = "small_cnn"
CUSTOM = "custom"
"""The backbone of a wrapped network that no name can build."""


@dataclass(frozen=True)
class Architecture:
    """Backbone → optional bottleneck (linear, BatchNorm) → linear head.

    Args:
        backbone: ``small_cnn``, a timm name such as ``resnet50.tv_in1k``, or ``torchvision:NAME``.
        bottleneck: The width of the bottleneck; 0 leaves it out.
        weight_norm: Whether the head is weight-normalised.
    """

    backbone: str
    bottleneck: int = 256
    weight_norm: bool = True

    def build(
        self, num_classes: int, image_size: int | None, pretrained: bool
    ) -> tuple[nn.Module, nn.Module, nn.Linear, Preprocessing]:
        """Make the three parts, and the preprocessing of the standard recipe."""
        if self.backbone == SMALL_CNN:
            backbone, preprocessing = _small_cnn(image_size or 32)
        else:
            backbone, preprocessing = _named_backbone(self.backbone, image_size, pretrained)
        with torch.no_grad():
            size = preprocessing.side - preprocessing.margin
            width = backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
        bottleneck: nn.Module = nn.Identity()
        if check_range("bottleneck", self.bottleneck, 0, 2**16):
            bottleneck = nn.Sequential(
                _xavier_linear(width, self.bottleneck), nn.BatchNorm1d(self.bottleneck)
            )
        head = _xavier_linear(self.bottleneck or width, num_classes)
        return backbone, bottleneck, weight_norm(head) if self.weight_norm else head, preprocessing


def _xavier_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _small_cnn(image_size: int) -> tuple[nn.Module, Preprocessing]:
    """Three strided convolutions, for digit-sized images."""
    check_range(f"image_size of {SMALL_CNN}", image_size, 8, 128)
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in [(3, 32, 5), (32, 64, 3), (64, 128, 3)]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride=2, padding=kernel // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    preprocessing = Preprocessing(image_size, mean=(0.5,) * 3, std=(0.5,) * 3, flips=False)
    return nn.Sequential(*layers, nn.Flatten()), preprocessing


def _named_backbone(
    name: str, image_size: int | None, pretrained: bool
) -> tuple[nn.Module, Preprocessing]:
    # timm leaves out the head for 0 classes; torchvision's weights fit 1,000 alone.
    has_head = name.startswith(TORCHVISION)
    network = build_named(name, 1000 if has_head else 0, image_size, pretrained)
    own = own_preprocessing(network, image_size)
    size = image_size or own.get("image_size", 224)
    backbone = split_head(network, size, channels=3).backbone if has_head else network
    # The recipe resizes to 256 for a crop of 224.
    return backbone, Preprocessing(size, own["mean"], own["std"], margin=round(size / 7))
