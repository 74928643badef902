"""Bringing a user's classifier into the form of a SourceModel."""

import logging
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from sfda._utils.errors import InputError, abbreviate
from sfda.models.architecture import CUSTOM, Architecture
from sfda.models.folder import load_strictly
from sfda.models.libraries import likely_names, own_preprocessing
from sfda.models.preprocessing import Preprocessing
from sfda.models.splitting import Cut, agree, only_size, private_copy, split_head

log = logging.getLogger(__name__)


class Wrapped(NamedTuple):
    cut: Cut
    preprocessing: Preprocessing
    architecture: Architecture


def split_network(network: nn.Module, given: dict[str, Any]) -> Wrapped:
    """Cut a copy of ``network``, and find its preprocessing where ``given`` leaves that open."""
    if not isinstance(network, nn.Module):
        raise InputError(f"Expected a torch.nn.Module to wrap, got {type(network).__name__}.")
    known = [field.name for field in fields(Preprocessing)]
    if odd := set(given) - set(known):
        raise InputError(
            f"No option {abbreviate(sorted(odd))}: the options are {', '.join(known)}."
        )
    if ("mean" in given) != ("std" in given):
        raise InputError("Give mean and std together.")
    network = private_copy(network)
    kind, names = type(network).__name__, likely_names(network)
    # Nothing is known of other networks, not even whether a mirrored image keeps its class.
    options = (own_preprocessing(network, given.get("image_size")) or {"flips": False}) | given
    parts = split_head(network, options.get("image_size"), options.get("channels"))
    options["channels"] = parts.inputs.shape[1]
    options["image_size"] = size = options.get("image_size") or only_size(parts)
    if options["channels"] == 1 and "mean" not in given and len(options.get("mean", ())) == 3:
        del options["mean"], options["std"]  # Those of the colour network that it was made from.
    own = Preprocessing(**options)
    candidates = (Architecture(name, 0, is_parametrized(parts.head)) for name in names)
    architecture = next(
        (candidate for candidate in candidates if _rebuilds(candidate, parts)), None
    )
    if architecture is None and "mean" not in given:
        log.warning(
            "%s gets images %s, in [0, 1], with mean %s and std %s. Give image_size, mean and std "
            "if it was trained otherwise.",
            *(kind, f"of {size}×{size}" if size else "unresized", own.mean, own.std),
        )
    return Wrapped(parts, own, architecture or Architecture(CUSTOM, 0, False))


@torch.no_grad()
def _rebuilds(architecture: Architecture, parts: Cut) -> bool:
    """Whether its name alone gives this network back. A changed stride, say, shows only in use."""
    if parts.inputs.shape[1] != 3:
        return False
    try:
        size = parts.inputs.shape[-1]
        backbone, _, head, _ = architecture.build(parts.head.out_features, size, pretrained=False)
        load_strictly(backbone, parts.backbone.state_dict(), "the backbone")
        load_strictly(head, parts.head.state_dict(), "the head")
    except InputError:
        return False
    features = backbone(parts.inputs.clone())
    return agree(features, parts.features) and agree(head(features), parts.head(parts.features))
