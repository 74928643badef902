"""A frozen pretrained network that tells which images belong together."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfda._utils.errors import InputError, check_range
from sfda.component import DEFAULT_GUIDE, Memory, Task, View
from sfda.models import SourceModel
from sfda.models.libraries import is_named_network, own_preprocessing, with_tag
from sfda.models.preprocessing import to_unit_range
from sfda.types import Activations

# The default guide is trained on photographs, and makes nothing of images as small as digits.
SMALLEST_SIDE = 64


class Guide(Memory):
    """The network that ``--model.guide`` names. It fills the view "guide", which has no logits.

    It knows no classes and shares no errors with the source model, so it is an independent witness
    of similarity. Its weights are no part of any saved state.

    Args:
        image_size: The side to which images are resized for it. By default 128, or 126 for
            patches of 14 pixels.

    Attributes:
        name: None if there is no guide, and then there is no view either.
        width: The number of its features.
    """

    def __init__(self, image_size: int | None = None) -> None:
        super().__init__()
        self.image_size = image_size and int(check_range("image_size", image_size, 14, 1024))

    def setup(self, task: Task) -> None:
        self.name, self.width = None, 0
        if task.guide and not (is_digit_sized(task.model) and task.guide == DEFAULT_GUIDE):
            self.name = with_tag(task.guide)
            self.network = _Embedder(*_load(self.name, self.image_size))
            self.width = self.network(torch.zeros(1, 3, 1, 1)).features.shape[1]
            self.views = {"guide": View(self)}


def is_digit_sized(model: SourceModel) -> bool:
    return bool(model.preprocessing.image_size) and max(model.preprocessing.shape) < SMALLEST_SIDE


class _Embedder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, image_size: int) -> None:
        super().__init__()
        self.backbone, self.image_size = backbone.eval(), image_size
        for name in ("mean", "std"):
            values = torch.tensor(own_preprocessing(backbone)[name]).view(3, 1, 1)
            self.register_buffer(name, values)
        # Where the CPU has bfloat16, a transformer runs about three times as fast in it.
        has_bfloat16 = vars(torch.cpu).get("get_capabilities", dict)().get("avx512_bf16")
        self.dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        backbone.to(self.dtype)
        for layer in self.modules():  # As buffers that do not persist, they stay out of every file.
            for name, tensor in [
                *layer.named_parameters("", False),
                *layer.named_buffers("", False),
            ]:
                delattr(layer, name)
                layer.register_buffer(name, tensor.detach(), persistent=False)

    def forward(self, images: Tensor) -> Activations:
        with torch.autocast(images.device.type, enabled=False):
            size = self.image_size
            images = F.interpolate(to_unit_range(images), size, mode="bilinear", antialias=True)
            features = self.backbone(((images - self.mean) / self.std).to(self.dtype)).float()
        return Activations(features[:, :0], features, features)


def _load(name: str, image_size: int | None) -> tuple[nn.Module, int]:
    """Load a timm name or folder, or a file with the default guide's weights. Give its size too."""
    import timm

    options: dict[str, Any] = {"pretrained": True, "num_classes": 0}
    try:
        if Path(name).is_dir():
            source = f"local-dir:{name}"
            stored = json.loads(Path(name, "config.json").read_bytes())
            architecture, config = stored["architecture"], stored["pretrained_cfg"]
        elif Path(name).is_file() or is_named_network(name):
            architecture = source = DEFAULT_GUIDE if Path(name).is_file() else name
            config = vars(timm.get_pretrained_cfg(source))
            options |= {} if source == name else {"pretrained_cfg_overlay": {"file": name}}
        else:
            raise FileNotFoundError("it is neither a file nor a timm model")
        size = image_size or (126 if "patch14" in architecture else 128)
        options |= {"img_size": size} if config.get("fixed_input_size") else {}
        return timm.create_model(source, **options), size
    except Exception as error:  # The hub's client has its own kinds of error.
        cause = str(error).strip().partition("\n")[0][:120]
        raise InputError(
            f"Could not get the guide {name} ({cause}). Give --model.guide another timm name, a "
            f"timm model's folder, a file with the weights of {DEFAULT_GUIDE}, or null for none."
        ) from error
