"""From whatever a user names as their model to a SourceModel."""

import logging
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda._utils.randomness import seeded
from sfda.models.architecture import SMALL_CNN, Architecture
from sfda.models.class_orders import ClassOrder, class_order, distinct_names, standard_orders
from sfda.models.copying import own_network
from sfda.models.folder import CONFIG, read_config
from sfda.models.hub import is_published, load_published
from sfda.models.libraries import (
    TORCHVISION,
    TRANSFORMING_INPUT,
    build_named,
    is_named_network,
    with_tag,
)
from sfda.models.preprocessing import Preprocessing, checked_size, with_given
from sfda.models.research_checkpoints import SHOT_FILES, Parts, parts_in, read_shot
from sfda.models.source_model import SOURCE_STATISTICS, SourceModel
from sfda.models.state_dicts import load_foreign, state_dict_in
from sfda.models.weights import read_checkpoint
from sfda.models.wrapping import split_network, stated_fields

log = logging.getLogger(__name__)

MODEL_OPTIONS = (
    *("network", "class_names", "classes", "image_size", "mean", "std"),
    *("margin", "keep_aspect", "interpolation", "flips", "channels"),
)
"""The keywords of ``import_model`` that the commands offer."""


def is_model_folder(source: str | PathLike[str]) -> bool:
    """Whether it holds a config.json that is not that of transformers or timm."""
    return Path(source, CONFIG).is_file() and not is_published(str(source))


def import_model(
    source: str | PathLike[str],
    network: str | nn.Module | None = None,
    class_names: ClassOrder | None = None,
    classes: ClassOrder | None = None,
    **preprocessing: Any,
) -> SourceModel:
    """Read a model in any form that ``--model.source`` takes. Only a hub name downloads.

    Args:
        source: A model folder; a state dict, safetensors file or training checkpoint; a source
            checkpoint of SHOT, GLC, LEAD, COMET or GMM; or a model of timm or transformers, by its
            hub name or its folder.
        network: What the weights belong to: a timm name, ``torchvision:NAME``, ``small_cnn``, a
            module, or ``my_file.my_function``, which gives one when called without arguments.
        class_names: The classes in the order of the head's outputs.
        classes: Predict only among these.
        **preprocessing: As for ``SourceModel.wrap``.
    """
    given = stated_fields({name: v for name, v in preprocessing.items() if v is not None})
    if given.get("image_size"):
        given["image_size"] = checked_size("image_size", given["image_size"])
    with seeded(0), torch.inference_mode(False):
        model = _read(str(source), network, class_names, given)
        return model if classes is None else model.with_classes(classes)


def _read(
    source: str, network: str | nn.Module | None, order: ClassOrder | None, given: dict[str, Any]
) -> SourceModel:
    path, (file, _, choice) = Path(source), source.rpartition("#")
    shot = path.parent if path.name in SHOT_FILES else path
    if (shot / SHOT_FILES[0]).exists() and not (path / CONFIG).exists():
        return _from_parts(read_shot(shot), shot, order, given)
    if path.is_file():
        return _from_file(path, "", network, order, given)
    if choice and Path(file).is_file():
        return _from_file(Path(file), choice, network, order, given)
    if is_published(source):
        return _from_library(source, order, given)
    read_config(path)  # Says what is wrong with the path, ahead of any other mistake.
    if order is not None:
        raise InputError(
            f"{path} is a model folder, which names its classes: drop class_names. To predict "
            "among some of them, give classes."
        )
    return SourceModel.load(path, network, **given)


def _from_file(
    file: Path,
    choice: str,
    network: str | nn.Module | None,
    order: ClassOrder | None,
    given: dict[str, Any],
) -> SourceModel:
    content = read_checkpoint(file)
    if network is None and (parts := parts_in(content, file)):
        return _from_parts(parts, file, order, given)
    if network is None or order is None:
        raise InputError(
            f"{file} holds weights alone. Also give their network (such as resnet50, "
            f"{TORCHVISION}resnet50 or my_file.MyNet) and their class_names."
        )
    names = class_order(order)
    if network == SMALL_CNN:
        return _small_cnn(content, file, choice, names, given)
    if isinstance(network, str) and (is_named_network(network) or "." not in network):
        module = _named_network(network, len(names), content, file, choice, given)
    else:
        load_foreign(module := own_network(network), content, file, choice, is_own=True)
    return SourceModel.wrap(module, names, **given)


def _named_network(
    name: str, num_classes: int, content: Any, file: Path, choice: str, given: dict[str, Any]
) -> nn.Module:
    if name in TRANSFORMING_INPUT:
        log.warning(
            "%s is built with transform_input=True, as for its published weights. If yours was "
            "trained from scratch, give it as my_file.my_function instead.",
            name,
        )
    errors = []
    for outputs in [2, 1] if num_classes == 2 else [num_classes]:  # Two may share one logit.
        module = build_named(
            name, outputs, given.get("image_size"), False, given.get("channels", 3)
        )
        try:
            load_foreign(module, content, file, choice)
        except InputError as error:
            errors.append(error)
        else:
            return module
    hint = " Check class_names, image_size and channels." * ("another shape" in str(errors[0]))
    raise InputError(f"{errors[0]}{hint}")


def _small_cnn(
    content: Any, file: Path, choice: str, names: list[str], given: dict[str, Any]
) -> SourceModel:
    """The file holds a SourceModel's own keys, under whatever prefix."""
    weights = state_dict_in(content, file)

    def find(end: str) -> Tensor | None:
        return next((weights[key] for key in weights if key.endswith(end)), None)

    bias, is_normed = find("bottleneck.0.bias"), find("head.weight") is None
    architecture = Architecture(SMALL_CNN, 0 if bias is None else len(bias), is_normed)
    model = _by_recipe(architecture, names, given)
    for name in SOURCE_STATISTICS:
        setattr(model, name, find(name))
    load_foreign(model, content, file, choice)
    return model


def _from_parts(
    parts: Parts, origin: Path, order: ClassOrder | None, given: dict[str, Any]
) -> SourceModel:
    architecture, num_classes = parts.architecture(origin)
    if order is None:
        raise InputError(
            f"{origin} does not name its {num_classes} classes. Give class_names: a list, a text "
            f"file, or one of {', '.join(standard_orders())}."
        )
    names = class_order(order)
    if isinstance(order, str) and order in standard_orders():
        names = names[:num_classes]  # Under a category shift, the source holds the first classes.
    if len(names) != num_classes:
        raise InputError(f"{origin} has {num_classes} outputs, but {len(names)} classes are named.")
    model = _by_recipe(architecture, names, given)
    load_foreign(model, parts.weights(), origin)
    if (prototypes := parts.prototypes) is not None:
        if not isinstance(prototypes, Tensor) or prototypes.shape != model.head.weight.shape:
            raise InputError(f"The prototypes in {origin} are not one feature vector per class.")
        model.prototypes = prototypes.detach().float()
    return model


def _by_recipe(architecture: Architecture, names: list[str], given: dict[str, Any]) -> SourceModel:
    backbone, neck, head, own = architecture.build(len(names), given.get("image_size"), False)
    preprocessing = Preprocessing(**with_given(asdict(own), given))
    return SourceModel(backbone, neck, head, preprocessing, names, architecture)


def _from_library(source: str, order: ClassOrder | None, given: dict[str, Any]) -> SourceModel:
    network, own_order = load_published(source)
    if (order := order or own_order) is None:
        raise InputError(f"{source} does not name its classes. Give class_names.")
    names = distinct_names(class_order(order))
    wrapped = split_network(network, len(names), given, is_published=True)
    model = SourceModel.from_wrapped(wrapped, names)
    if tag := getattr(network, "pretrained_cfg", {}).get("tag"):
        backbone = with_tag(model.architecture.backbone, tag)
        model.architecture = replace(model.architecture, backbone=backbone)
    return model
