"""From whatever a user names as their model to a SourceModel."""

import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from sfda._utils.errors import InputError
from sfda.models.class_orders import ClassOrder, class_order, standard_orders
from sfda.models.folder import CONFIG, read_config
from sfda.models.libraries import TORCHVISION, build_named, is_named_network
from sfda.models.research_checkpoints import SHOT_FILES, Parts, parts_in, read_shot
from sfda.models.source_model import SourceModel
from sfda.models.splitting import private_copy
from sfda.models.weights import load_foreign, read_checkpoint, state_dict_in, under

HUB = "hf-hub:"
MODEL_OPTIONS = (
    *("network", "class_names", "classes", "image_size", "mean", "std"),
    *("margin", "keep_aspect", "interpolation", "flips", "channels"),
)
"""The keywords of ``import_model`` that the commands offer."""


def is_model_folder(source: str | PathLike[str]) -> bool:
    """Whether sfda wrote this folder. Those of transformers and timm hold a config.json too."""
    config = Path(source, CONFIG)
    return config.is_file() and b'"class_names"' in config.read_bytes()


def import_model(
    source: str | PathLike[str],
    network: str | nn.Module | None = None,
    class_names: ClassOrder | None = None,
    **preprocessing: Any,
) -> SourceModel:
    """Read a model in any form that ``--model.source`` takes. Only a hub name downloads.

    Args:
        source: A model folder; a state dict, safetensors file or Lightning checkpoint; a source
            checkpoint of SHOT, GLC, LEAD, COMET or GMM; or a timm hub name.
        network: What the weights belong to: a timm name, ``torchvision:NAME``, a module, or
            ``my_file.my_function``, which gives one when called without arguments.
        class_names: The classes in the order of the head's outputs.
        **preprocessing: Fields of ``Preprocessing`` that replace the model's own.
    """
    given = {name: value for name, value in preprocessing.items() if value is not None}
    name, path = str(source), Path(source)
    file, _, attribute = name.rpartition("#")
    if (path / SHOT_FILES[0]).exists() and not (path / CONFIG).exists():
        return _from_parts(read_shot(path), path, class_names, given)
    if path.is_file():
        return _from_file(path, "", network, class_names, given)
    if attribute and Path(file).is_file():
        return _from_file(Path(file), f"{attribute}.", network, class_names, given)
    if not path.exists() and (name.startswith(HUB) or is_named_network(name.removeprefix("timm/"))):
        return _from_hub(name.removeprefix("timm/"), class_names, given)
    read_config(path)  # Says what is wrong with the path, ahead of any other mistake.
    if class_names is not None:
        raise InputError(f"{path} is a model folder, which names its classes: drop class_names.")
    return SourceModel.load(path, None if network is None else _own_network(network), **given)


def _from_file(
    file: Path,
    prefix: str,
    network: str | nn.Module | None,
    order: ClassOrder | None,
    given: dict[str, Any],
) -> SourceModel:
    if file.name in SHOT_FILES:
        return _from_parts(read_shot(file.parent), file.parent, order, given)
    content = read_checkpoint(file)
    if network is None and (parts := parts_in(content, file)):
        return _from_parts(parts, file, order, given)
    if network is None or order is None:
        raise InputError(
            f"{file} holds weights alone. Also give their network (such as resnet50, "
            f"{TORCHVISION}resnet50 or my_file.MyNet) and their class_names."
        )
    names = class_order(order)
    if isinstance(network, str) and (is_named_network(network) or "." not in network):
        module = build_named(network, len(names), given.get("image_size"), pretrained=False)
    else:
        module = private_copy(_own_network(network))
    load_foreign(module, under(prefix, state_dict_in(content, file)), file)
    return SourceModel.wrap(module, names, **given)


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
    built = architecture.build(num_classes, given.get("image_size"), pretrained=False)
    model = SourceModel(*built[:3], replace(built[3], **given), names, architecture)
    load_foreign(model, parts.weights(), origin)
    if (prototypes := parts.prototypes) is not None:
        if not isinstance(prototypes, Tensor) or prototypes.shape != model.head.weight.shape:
            raise InputError(f"The prototypes in {origin} are not one feature vector per class.")
        model.prototypes = prototypes.detach().float()
    return model


def _from_hub(name: str, order: ClassOrder | None, given: dict[str, Any]) -> SourceModel:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset

    try:
        network: Any = timm.create_model(name, pretrained=True)
    except Exception as error:  # The hub's client has its own kinds of error.
        raise InputError(f"Could not get {name} from the hub: {str(error)[:200]}") from error
    names = order or network.pretrained_cfg.get("label_names")
    if isinstance(names, Mapping):
        names = [names[index] for index in sorted(names, key=int)]
    if not names and (subset := infer_imagenet_subset(network)):
        names = ImageNetInfo(subset).label_names()
    if not names:
        raise InputError(f"{name} does not name its classes. Give class_names.")
    return SourceModel.wrap(network, names, **given)


def _own_network(network: str | nn.Module) -> nn.Module:
    if isinstance(network, nn.Module):
        return network
    try:
        found = pkgutil.resolve_name(network)
        module = found if isinstance(found, nn.Module) else found()
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot make the network {network!r} ({error}). Name a class or function that needs "
            "no arguments, such as my_file.MyNet."
        ) from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{network} gave a {type(module).__name__}, not a torch.nn.Module.")
    return module
