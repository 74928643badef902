"""Classifiers of timm and torchvision: building them by name, and recognising them again."""

import math
import re
from typing import Any

import torchvision.models
from torch import nn

from sfda._utils.errors import InputError
from sfda.models.copying import without_caches
from sfda.models.preprocessing import INTERPOLATIONS, Size, pair

TORCHVISION = "torchvision:"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# With their published weights these normalise the input once more, which no state dict shows.
TRANSFORMING_INPUT = (f"{TORCHVISION}googlenet", f"{TORCHVISION}inception_v3")


def is_named_network(name: str) -> bool:
    """Only these names reach a library. timm would take others for something to download."""
    if name.startswith(TORCHVISION):
        return name.removeprefix(TORCHVISION) in _torchvision_classifiers()
    import timm  # Slow to import, and the small CNN does without it.

    return bool(re.fullmatch(r"[\w.-]+", name)) and timm.is_model(name)


def build_named(
    name: str,
    num_classes: int,
    image_size: Size | None,
    pretrained: bool = False,
    channels: int = 3,
    transform_input: bool = True,
) -> nn.Module:
    """Build a timm model, or ``torchvision:NAME``. Without ``pretrained``, nothing is fetched."""
    if not is_named_network(name):
        raise InputError(
            f"Unknown network {name!r}: name one of timm, such as resnet50.tv_in1k, or one of "
            f"torchvision, such as {TORCHVISION}resnet50."
        )
    options: dict[str, Any] = {"num_classes": num_classes}
    try:
        if name.startswith(TORCHVISION):
            if name in TRANSFORMING_INPUT:
                options |= {"transform_input": transform_input, "init_weights": False}
            name = name.removeprefix(TORCHVISION)
            if image_size and name.startswith(("vit", "maxvit")):
                is_vit = name.startswith("vit")
                options |= (
                    {"image_size": image_size} if is_vit else {"input_size": pair(image_size)}
                )
            options |= {"weights": "IMAGENET1K_V1"} if pretrained else {}
            return torchvision.models.get_model(name, **options).eval()
        import timm

        defaults = timm.get_pretrained_cfg(name)
        if image_size and defaults and defaults.fixed_input_size:
            options["img_size"] = image_size
        options |= {"in_chans": channels} if channels != 3 else {}
        return without_caches(timm.create_model(name, pretrained=pretrained, **options).eval())
    except (RuntimeError, OSError, AssertionError, ValueError, TypeError) as error:
        raise InputError(f"Could not build the network {name!r}: {error}") from error


def with_tag(name: str, tag: str | None = None) -> str:
    """A timm name with the tag of its weights, by default those that it stands for today."""
    if name.startswith(TORCHVISION) or "." in name or not is_named_network(name):
        return name
    import timm

    tag = tag or getattr(timm.get_pretrained_cfg(name), "tag", None)
    is_known = f"{name}.{tag}" in timm.list_pretrained(f"{name}.*")
    return f"{name}.{tag}" if is_known else name


def likely_names(network: nn.Module) -> list[str]:
    """The names under which timm or torchvision may have built ``network``, with whatever head."""
    if name := getattr(network, "pretrained_cfg", {}).get("architecture"):
        return [name] if is_named_network(name) else []
    if not is_from_torchvision(network):
        return []
    family = [
        name
        for name in _torchvision_classifiers()
        if torchvision.models.get_model_builder(name).__module__ == type(network).__module__
    ]
    if len(family) > 1:
        # A transformer's position embedding grows with its input. Others must match exactly: a
        # ResNet with a smaller first kernel is meant for other images.
        slack = 5e-3 if isinstance(network, torchvision.models.VisionTransformer) else 0
        count = _size_with_imagenet_head(network)
        sizes = {name: _first_weights(name).meta["num_params"] for name in family}
        family = [name for name in family if math.isclose(count, sizes[name], rel_tol=slack)]
    return [TORCHVISION + name for name in family]


def is_from_torchvision(network: nn.Module) -> bool:
    return type(network).__module__.startswith("torchvision.models.")


def own_preprocessing(network: nn.Module) -> dict[str, Any]:
    """The fields of ``Preprocessing`` that timm or torchvision state for their weights."""
    if hasattr(network, "pretrained_cfg"):
        from timm.data import resolve_model_data_config

        config = resolve_model_data_config(network)
        built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
        size = pair(built_for or config["input_size"][1:])
        interpolation = config["interpolation"]
        return {
            "image_size": size,
            "margin": [max(0, math.floor(side / config["crop_pct"]) - side) for side in size],
            "keep_aspect": config["crop_mode"] != "squash",
            "interpolation": interpolation if interpolation in INTERPOLATIONS else "bilinear",
            "mean": config["mean"],
            "std": config["std"],
        }
    if names := likely_names(network):
        transform = _first_weights(names[0].removeprefix(TORCHVISION)).transforms()
        crop, resized = transform.crop_size[0], transform.resize_size[0]
        side: Any = getattr(network, "image_size", crop)
        return IMAGENET | {
            "image_size": side,
            "margin": round(side * resized / crop) - side,
            "keep_aspect": True,
            "interpolation": transform.interpolation.value,
        }
    return IMAGENET if is_from_torchvision(network) else {}


def _size_with_imagenet_head(network: nn.Module) -> int:
    """The number of parameters, if the last layer had 1,000 outputs."""
    head = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1]
    body = sum(p.numel() for p in network.parameters()) - sum(p.numel() for p in head.parameters())
    return body + 1000 * (head.weight.shape[1] + 1)


def _torchvision_classifiers() -> list[str]:
    return torchvision.models.list_models(torchvision.models)


def _first_weights(name: str) -> Any:
    return next(iter(torchvision.models.get_model_weights(name)))
