"""Image classifiers of the transformers library, which is an extra."""

import json
import re
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from sfda._utils.errors import InputError, abbreviate

TRANSFORMERS = "transformers:"
# A timm wrapper's config would choose what timm downloads.
CLASSIFIER = re.compile(r"(?!Timm|Auto)\w+ForImageClassification\w*")
# Settings that choose code to fetch, or say where a model came from.
DROPPED = re.compile(r"_.*|.*implementation|auto_map|quantization_config|transformers_version")
# Settings that follow from the class names, or from computing in float32.
IMPLIED = ("id2label", "label2id", "num_labels", "dtype", "torch_dtype")


def is_from_transformers(network: nn.Module) -> bool:
    return type(network).__module__.startswith("transformers.models.")


def settings_of(network: Any) -> dict[str, Any]:
    """The part of a network's config that ``build_classifier`` needs, as plain data."""
    settings = _harmless(json.loads(network.config.to_json_string(use_diff=False)))
    return {key: value for key, value in settings.items() if key not in IMPLIED}


def build_classifier(class_name: str, settings: dict[str, Any], num_classes: int) -> nn.Module:
    """Build an untrained network. Nothing is fetched."""
    kind: Any = CLASSIFIER.fullmatch(class_name) and getattr(_library(), class_name, None)
    if not kind:
        raise InputError(f"The installed transformers has no classifier {class_name!r}.")
    config = kind.config_class.from_dict(_harmless(settings))
    config.num_labels = num_classes
    return kind(config).float().eval()


def load_classifier(source: str, settings: dict[str, Any]) -> nn.Module:
    """Read the weights of a folder or a hub repository, whose config.json holds ``settings``."""
    transformers = _library()
    try:
        config = transformers.AutoConfig.for_model(**_harmless(settings))
        network, report = transformers.AutoModelForImageClassification.from_pretrained(
            source,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"transformers cannot load {source} as an image classifier: {cause}"
        ) from error
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random.
        raise InputError(f"{source} is no trained classifier: it lacks {abbreviate(missing, 3)}.")
    return network


def image_processor(network: Any, download: bool = False) -> Any:
    """The processor that was saved beside the network, or None."""
    with suppress(OSError):
        if network.name_or_path:
            return _library().AutoImageProcessor.from_pretrained(
                network.name_or_path, local_files_only=not download, trust_remote_code=False
            )
    return None


def _harmless(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _harmless(value) for key, value in settings.items() if not DROPPED.fullmatch(key)}


def _library() -> Any:
    if not find_spec("transformers"):
        raise InputError("This is a transformers model: pip install 'sfda[transformers]'.")
    import transformers

    return transformers
