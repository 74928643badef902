"""Trained models of timm and transformers, from the Hugging Face hub or from their own folders."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from sfda._utils.errors import InputError
from sfda.models.class_orders import ClassOrder
from sfda.models.folder import CONFIG
from sfda.models.hugging_face import image_processor, load_classifier
from sfda.models.libraries import TORCHVISION, is_named_network

TIMM_HUB = "hf-hub:"
REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
MISTYPED_PATH = re.compile(r".*(/model|\.(pt|pth|ckpt|bin|tar|safetensors|onnx))")


class Published(NamedTuple):
    network: nn.Module
    class_names: ClassOrder | None


def is_published(source: str) -> bool:
    """Whether ``source`` is a library's own folder, or a hub name that no file here bears."""
    if (path := Path(source)).exists():
        return bool({"model_type", "pretrained_cfg"} & set(_settings(path / CONFIG)))
    is_repository = REPOSITORY.fullmatch(source) and not MISTYPED_PATH.fullmatch(source)
    return _is_timm_name(source) or bool(is_repository and not path.parent.exists())


def load_published(source: str) -> Published:
    """Only a hub name downloads."""
    if source.startswith(TORCHVISION):
        raise InputError(
            f"{source} is a network without weights: give it as `network`, with a file."
        )
    is_folder = Path(source).exists()
    if not is_folder and _is_timm_name(source):
        return _from_timm(source.removeprefix("timm/"))
    settings = _settings(Path(source, CONFIG) if is_folder else _download_config(source))
    if "model_type" not in settings:
        return _from_timm(f"local-dir:{source}" if is_folder else TIMM_HUB + source)
    network: Any = load_classifier(source, settings)
    image_processor(network, download=True)  # Wrapping then finds it in the cache.
    return Published(getattr(network, "timm_model", network), network.config.id2label)


def _is_timm_name(source: str) -> bool:
    return source.startswith(TIMM_HUB) or is_named_network(source.removeprefix("timm/"))


def _from_timm(name: str) -> Published:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    try:
        network: Any = timm.create_model(name, pretrained=True)
    except Exception as error:  # The hub's client has its own kinds of error.
        raise InputError(f"timm could not get {name}: {str(error)[:200]}") from error
    names = network.pretrained_cfg.get("label_names")
    if not names and (subset := infer_imagenet_subset(network)):
        names = ImageNetInfo(subset).label_names()
    return Published(network, names or None)


def _download_config(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, CONFIG))
    except Exception as error:  # Likewise.
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{repository} does not exist here, and the Hugging Face hub did not give it: {cause}"
        ) from error


def _settings(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_bytes())
    except OSError, ValueError:
        return {}
    return settings if isinstance(settings, dict) else {}
