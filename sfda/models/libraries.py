"""Classifiers of timm and torchvision: building them by name, and recognising them again."""

import math
import re
from typing import Any

import torchvision.models
from torch import nn

from sfda._utils.errors import InputError

TORCHVISION = "torchvision:"
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def is_named_network(name: str) -> bool:
    """Only these names reach a library. timm would take others for something to download."""
    if name.startswith(TORCHVISION):
        return name.removeprefix(TORCHVISION) in _torchvision_classifiers()
    import timm  # Slow to import, and the small CNN does without it.

    return bool(re.fullmatch(r"[\w.-]+", name)) and timm.is_model(name)


def build_named(name: str, num_classes: int, image_size: int | None, pretrained: bool) -> nn.Module:
    """Build a timm model, or ``torchvision:NAME``. Without ``pretrained``, nothing is fetched."""
    if not is_named_network(name):
        raise InputError(
            f"Unknown network {name!r}: name one of timm, such as resnet50.tv_in1k, or one of "
            f"torchvision, such as {TORCHVISION}resnet50."
        )
    options: dict[str, Any] = {"num_classes": num_classes}
    try:
        if name.startswith(TORCHVISION):
            name = name.removeprefix(TORCHVISION)
            options |= {"image_size": image_size} if image_size and name.startswith("vit") else {}
            options |= {"weights": "IMAGENET1K_V1"} if pretrained else {}
            return torchvision.models.get_model(name, **options).eval()
        import timm

        defaults = timm.get_pretrained_cfg(name)
        if image_size and defaults and defaults.fixed_input_size:
            options["img_size"] = image_size
        return timm.create_model(name, pretrained=pretrained, **options).eval()
    except (RuntimeError, OSError, AssertionError, ValueError) as error:
        raise InputError(f"Could not build the network {name!r}: {error}") from error


def likely_names(network: nn.Module) -> list[str]:
    """The names under which a library may have built ``network``, with whatever head."""
    if name := getattr(network, "pretrained_cfg", {}).get("architecture"):
        return [name] if is_named_network(name) else []
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    if not (layers and is_from_torchvision(network)):
        return []
    count = sum(p.numel() for p in network.parameters())
    count += 1000 * (layers[-1].in_features + 1) - sum(p.numel() for p in layers[-1].parameters())
    # A transformer's position embedding grows with its input. Others must match exactly: a ResNet
    # with a smaller first kernel is meant for other images.
    slack = 5e-3 if isinstance(network, torchvision.models.VisionTransformer) else 0
    return [
        TORCHVISION + name
        for name in _torchvision_classifiers()
        if torchvision.models.get_model_builder(name).__module__ == type(network).__module__
        and math.isclose(count, _first_weights(name).meta["num_params"], rel_tol=slack)
    ]


def is_from_torchvision(network: nn.Module) -> bool:
    return type(network).__module__.startswith("torchvision.models.")


def own_preprocessing(network: nn.Module, image_size: int | None) -> dict[str, Any]:
    """The fields of ``Preprocessing`` that the network's library states for it, if it has one."""
    if hasattr(network, "pretrained_cfg"):
        from timm.data import resolve_model_data_config

        config = resolve_model_data_config(network)
        built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
        size = image_size or (built_for or config["input_size"])[-1]
        return {
            "image_size": size,
            "margin": max(0, math.floor(size / config["crop_pct"]) - size),
            "keep_aspect": config["crop_mode"] != "squash",
            "interpolation": "bicubic" if config["interpolation"] == "bicubic" else "bilinear",
            "mean": config["mean"],
            "std": config["std"],
        }
    if names := likely_names(network):
        transform = _first_weights(names[0].removeprefix(TORCHVISION)).transforms()
        crop, side = transform.crop_size[0], transform.resize_size[0]
        size = image_size or getattr(network, "image_size", crop)
        return IMAGENET | {
            "image_size": size,
            "margin": round(size * side / crop) - size,
            "keep_aspect": True,
            "interpolation": transform.interpolation.value,
        }
    return IMAGENET if is_from_torchvision(network) else {}


def _torchvision_classifiers() -> list[str]:
    return torchvision.models.list_models(torchvision.models)


def _first_weights(name: str) -> Any:
    return next(iter(torchvision.models.get_model_weights(name)))
