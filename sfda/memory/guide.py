"""A frozen pretrained network that tells which images belong together."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sfda._utils.errors import InputError, check_range
from sfda.component import DEFAULT_GUIDE, Memory, Task, View
from sfda.models import SourceModel
from sfda.models.hugging_face import load_zero_shot
from sfda.models.libraries import is_named_network, own_preprocessing, with_tag
from sfda.models.preprocessing import to_unit_range
from sfda.types import Activations

# The default guide is trained on photographs, and makes nothing of images as small as digits.
SMALLEST_SIDE = 64


class Guide(Memory):
    """The network that ``--model.guide`` names. It fills the view "guide".

    It shares no errors with the source model, so it is an independent witness of similarity. Only a
    vision-language guide gives logits: those of the class names. Its weights are in no saved state.

    Paper: [Co-learn](https://arxiv.org/abs/2212.07585).

    Args:
        image_size: The side to which images are resized for it. By default 128, 126 for patches of
            14 pixels, or 144 for a vision-language model.

    Attributes:
        name: None if there is no guide, and then there is no view either.
        width: The number of its features.
        reads_names: Whether it gives logits.

    Example:
        >>> from sfda.testing import prepared
        >>> prepared(Guide()).name is None  # The default is not used for so small an input.
        True
    """

    def __init__(self, image_size: int | None = None) -> None:
        super().__init__()
        self.image_size = image_size and int(check_range("image_size", image_size, 14, 1024))

    def setup(self, task: Task) -> None:
        self.name, self.width, self.reads_names = None, 0, False
        if task.guide and not (is_digit_sized(task.model) and task.guide == DEFAULT_GUIDE):
            self.name = with_tag(task.guide)
            self.network = _load(self.name, self.image_size, task.model.class_names)
            logits, features, _ = self.network(torch.zeros(1, 3, 1, 1))
            self.width, self.reads_names = features.shape[1], bool(logits.shape[1])
            self.views = {"guide": View(self)}


def is_digit_sized(model: SourceModel) -> bool:
    return bool(model.preprocessing.image_size) and max(model.preprocessing.shape) < SMALLEST_SIDE


def cpu_has_bfloat16() -> bool:
    """With it a transformer runs about three times as fast. Emulated, it is far slower."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


class _Embedder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: nn.Module, image_size: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.backbone, self.image_size = backbone.eval(), image_size
        for name, values in {"mean": mean, "std": std}.items():
            self.register_buffer(name, torch.tensor(values).view(3, 1, 1))
        self.dtype = torch.bfloat16 if cpu_has_bfloat16() else torch.float32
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
            logits, features = self._read(((images - self.mean) / self.std).to(self.dtype))
        return Activations(logits, features, features)

    def _read(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(inputs).float()
        return features[:, :0], features


class _ZeroShot(_Embedder):
    texts: Tensor

    def __init__(self, name: str, image_size: int | None, class_names: Sequence[str]) -> None:
        backbone, texts, processor = load_zero_shot(name, class_names)
        super().__init__(backbone, image_size or 144, processor.image_mean, processor.image_std)
        self.register_buffer("texts", texts, persistent=False)

    def _read(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.backbone(inputs, interpolate_pos_encoding=True).pooler_output.float()
        return F.normalize(features) @ self.texts.T, features


def _load(name: str, image_size: int | None, class_names: Sequence[str]) -> _Embedder:
    try:
        if _is_siglip(name):
            return _ZeroShot(name, image_size, class_names)
        return _from_timm(name, image_size)
    except Exception as error:  # The hub's client has its own kinds of error.
        cause = str(error).strip().partition("\n")[0][:120]
        raise InputError(
            f"Could not get the guide {name} ({cause}). Give --model.guide another timm name, a "
            f"timm model's folder, a file with the weights of {DEFAULT_GUIDE}, or null for none."
        ) from error


def _is_siglip(name: str) -> bool:
    """A transformers model's folder, or a repository such as google/siglip-base-patch16-224."""
    if Path(name).is_dir():
        return "model_type" in json.loads(Path(name, "config.json").read_bytes())
    return bool(re.fullmatch(r"[\w-]+/[\w-]*siglip[\w-]*", name, re.IGNORECASE))


def _from_timm(name: str, image_size: int | None) -> _Embedder:
    """Load a timm name or folder, or a file with the default guide's weights."""
    import timm

    options: dict[str, Any] = {"pretrained": True, "num_classes": 0}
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
    backbone = timm.create_model(source, **options)
    preprocessing = own_preprocessing(backbone)
    return _Embedder(backbone, size, preprocessing["mean"], preprocessing["std"])
