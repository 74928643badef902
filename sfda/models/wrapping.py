"""Learning a user's classifier's preprocessing, its head, and the name that builds it again."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from sfda._utils.errors import InputError
from sfda.models.architecture import CUSTOM, Architecture
from sfda.models.auxiliary import fit_auxiliary_heads
from sfda.models.copying import HOOKED, private_copy
from sfda.models.folder import load_strictly
from sfda.models.hugging_face import (
    TRANSFORMERS,
    image_processor,
    is_from_transformers,
    settings_of,
)
from sfda.models.libraries import likely_names, own_preprocessing
from sfda.models.preprocessing import Preprocessing, checked_size, with_given
from sfda.models.probing import agree, find_inputs, only_size
from sfda.models.splitting import Parts, run_parts, split_head
from sfda.models.transforms import measure_transform

log = logging.getLogger(__name__)

ESSENTIAL = ("image_size", "mean", "std")


class Wrapped(NamedTuple):
    parts: Parts
    inputs: Tensor  # What the logits and features of the parts belong to
    preprocessing: Preprocessing
    architecture: Architecture


def split_network(
    network: nn.Module, num_classes: int, given: Mapping[str, Any], is_published: bool = False
) -> Wrapped:
    """Split a copy of ``network``, and find its preprocessing where ``given`` leaves that open.

    Args:
        network: The classifier.
        num_classes: How many classes it tells apart.
        given: Fields of ``Preprocessing``, and perhaps a ``transform``.
        is_published: Whether it has the weights that its library's preprocessing belongs to.
    """
    network, given = private_copy(network), stated_fields(given)
    if ("mean" in given) != ("std" in given):
        raise InputError("Give mean and std together.")
    own = own_preprocessing(network)
    if is_from_transformers(network) and not set(ESSENTIAL) <= set(given):
        processor = image_processor(network)
        own, is_published = measure_transform(processor) if processor else {}, bool(processor)
    # Nothing is known of other networks, not even whether a mirrored image keeps its class.
    options = with_given(own or {"flips": False}, given)
    size = options.get("image_size") and checked_size("image_size", options["image_size"])
    inputs = find_inputs(network, size, given.get("channels"))
    options["channels"] = inputs.shape[1]
    options["image_size"] = size or only_size(network, inputs)
    if options["channels"] == 1 and "mean" not in given and len(options.get("mean", ())) == 3:
        del options["mean"], options["std"]  # Those of the colour network that it was made from.
    preprocessing = Preprocessing(**options)
    parts = split_head(network, inputs, num_classes)
    if not is_published and (assumed := [name for name in ESSENTIAL if name not in given]):
        log.warning(
            "Weights do not tell their preprocessing, so this is assumed: %s. If %s was trained "
            "otherwise, give its %s.",
            *(preprocessing, type(network).__name__, ", ".join(assumed)),
        )
    fitting = (a for a in _candidates(network, parts) if _rebuilds(a, preprocessing, parts, inputs))
    architecture = next(fitting, Architecture(CUSTOM, 0, False, parts.split))
    return Wrapped(parts, inputs, preprocessing, architecture)


def stated_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turn a ``transform`` among the options into fields of ``Preprocessing``."""
    fields = dict(given)
    if (transform := fields.pop("transform", None)) is not None:
        return measure_transform(transform) | fields
    return fields


def _candidates(network: nn.Module, parts: Parts) -> Iterator[Architecture]:
    form: dict[str, Any] = {"bottleneck": 0, "weight_norm": is_parametrized(parts.head)}
    form |= {"split": parts.split, "hooked_weight_norm": hasattr(parts.head, HOOKED) or None}
    if is_from_transformers(network):
        name = TRANSFORMERS + type(network).__name__
        yield Architecture(name, settings=settings_of(network), **form)
    for name in likely_names(network):
        yield Architecture(name, transform_input=vars(network).get("transform_input"), **form)


@torch.no_grad()
def _rebuilds(
    architecture: Architecture, preprocessing: Preprocessing, parts: Parts, inputs: Tensor
) -> bool:
    """Whether its name alone gives this network back. A changed stride, say, shows only in use."""
    try:
        backbone, head = architecture.rebuild(preprocessing)
        weights = fit_auxiliary_heads(backbone, parts.backbone.state_dict())
        load_strictly(backbone, weights, "the backbone")
        load_strictly(head, parts.head.state_dict(), "the head")
        logits, features = run_parts(backbone, head, inputs)
    except InputError, AttributeError, RuntimeError, AssertionError:
        return False
    return agree(features, parts.features) and agree(logits, parts.logits)
