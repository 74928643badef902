"""The networks that can be built from a name, and so rebuilt from a model folder."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from sfda.errors import InputError, within
from sfda.models.preprocessing import Preprocessing

SMALL_CNN = "small_cnn"


@dataclass(frozen=True)
class Architecture:
    """Backbone → optional bottleneck (linear, BatchNorm) → linear head.

    Args:
        backbone: ``small_cnn``, or a timm name such as ``resnet50.tv_in1k``.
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
            backbone, preprocessing = _timm_backbone(self.backbone, image_size, pretrained)
        with torch.no_grad():
            size = preprocessing.image_size
            width = backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
        bottleneck: nn.Module = nn.Identity()
        if within("bottleneck", self.bottleneck):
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
    within(f"image_size of {SMALL_CNN}", image_size, 8, 128)
    layers: list[nn.Module] = []
    for inputs, outputs, kernel in [(3, 32, 5), (32, 64, 3), (64, 128, 3)]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride=2, padding=kernel // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    preprocessing = Preprocessing(image_size, mean=(0.5,) * 3, std=(0.5,) * 3, flips=False)
    return nn.Sequential(*layers, nn.Flatten()), preprocessing


def _timm_backbone(
    name: str, image_size: int | None, pretrained: bool
) -> tuple[nn.Module, Preprocessing]:
    import timm  # Slow to import, and the small CNN does without it.

    try:
        if not timm.is_model(name):
            raise InputError(f"Unknown backbone {name!r}: name {SMALL_CNN} or a timm model.")
        defaults = timm.get_pretrained_cfg(name)
        fixed_size = image_size and defaults and defaults.fixed_input_size
        options: dict[str, Any] = {"img_size": image_size} if fixed_size else {}
        backbone = timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except (RuntimeError, OSError) as error:
        raise InputError(f"Could not build the backbone {name!r}: {error}") from error
    config = timm.data.resolve_model_data_config(backbone)
    size = image_size or config["input_size"][-1]
    # The recipe resizes to 256 for a crop of 224.
    return backbone, Preprocessing(size, config["mean"], config["std"], margin=round(size / 7))
